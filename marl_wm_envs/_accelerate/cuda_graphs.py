"""CUDA graphs. A step of these networks is thousands of tiny kernels, which take longer to launch than to run."""

import gc
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from marl_wm_envs._accelerate.weights import Weights
from marl_wm_envs.nn.generators import generators
from marl_wm_envs.nn.settings import own_settings

SWITCH = "MARL_WM_CUDA_GRAPHS"
WARM_UP = 3  # calls before the capture, in which libraries make their handles and workspaces
MOST_FORMS = 64  # each graph keeps its own memory, so inputs that never repeat must not fill the device

Result = TypeVar("Result")

_CAPTURING = threading.RLock()  # torch allows one capture at a time, and no waiting for the whole device meanwhile


def captures(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get(SWITCH) != "0"


class Captured(Generic[Result]):
    """Replays `function` as one graph on CUDA, and plainly calls it elsewhere.

    It takes and gives tensors and plain values, in tuples or dicts. Each form of the inputs has a graph of its own: a
    form is their nesting, the tensors' shapes and dtypes, and the plain values. A replay runs no Python, so all else
    that changes between calls must live in tensors that are changed in place. A module's parameters and buffers may
    also be replaced, which costs another capture.
    """

    def __init__(
        self, function: Callable[..., Result], device: torch.device, generator: torch.Generator | None = None
    ) -> None:
        self.function, self.device, self.generator = function, device, generator
        self._calls, self._on = Counter[Hashable](), captures(device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, *inputs: Any) -> Result:
        form = _form(inputs) if self._on else None
        if form is None or (form not in self._calls and len(self._calls) >= MOST_FORMS):
            return self.function(*inputs)
        # A graph outlives the caller's modes: what it held from `inference_mode` could not be written to after it.
        with torch.cuda.device(self.device), own_settings():
            self._calls[form] += 1
            self._stream = self._stream or torch.cuda.Stream()
            if self._calls[form] <= WARM_UP:
                return self._aside(inputs, self._stream)
            if form not in self._graphs or self._graphs[form].is_stale():
                own = generators(self.device).get("cuda")
                with _CAPTURING:
                    self._graphs.pop(form, None)  # frees its memory first
                    self._graphs[form] = _Graph(self.function, inputs, self._stream, self.generator or own)
            return self._graphs[form].replay(inputs)

    def _aside(self, inputs: tuple[Any, ...], stream: torch.cuda.Stream) -> Result:
        """A real call, on the stream that the capture will use."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.function(*inputs)
        stream.synchronize()
        return _cloned(outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A graph cannot be copied. The copy captures its own."""
        return Captured, (self.function, self.device, self.generator)


class _Graph:
    def __init__(
        self,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        stream: torch.cuda.Stream,
        generator: torch.Generator | None,
    ) -> None:
        self._graph, self._inputs = torch.cuda.CUDAGraph(), _cloned(inputs)
        if generator is not None:
            self._graph.register_generator_state(generator)
        with _no_collection(), torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = tree_map_only(Tensor, Tensor.detach, function(*self._inputs))
        weights = Weights(function, opaque=(Captured,))
        self._weights = [t for m in weights.modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))]
        self._holders, self._places = weights.holders(self._weights), self._present_places()
        self._storages = [tensor.untyped_storage() for tensor in self._weights]  # so that no other gets their addresses

    def is_stale(self) -> bool:
        """A graph reads memory by its address, so it follows a change in place and no other."""
        return self._holders.changed() or self._present_places() != self._places

    def replay(self, inputs: tuple[Any, ...]) -> Any:
        for held, given in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            if isinstance(held, Tensor):
                held.copy_(given)
        self._graph.replay()
        return _cloned(self._outputs)

    def _present_places(self) -> list[object]:
        return [(tensor.data_ptr(), tensor.stride()) for tensor in self._weights]


def _form(inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None if they hold an object whose contents a graph could not follow."""
    leaves, nesting = tree_flatten(inputs)
    if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
        return None
    return nesting, *((x.dtype, x.shape) if isinstance(x, Tensor) else (type(x), x) for x in leaves)


def _cloned(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might destroy an old graph, which aborts a capture that is under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
