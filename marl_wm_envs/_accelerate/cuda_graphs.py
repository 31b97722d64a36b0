"""CUDA graphs. A step of these networks is thousands of tiny kernels, which take longer to launch than to run."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map

from marl_wm_envs._accelerate.weights import Weights
from marl_wm_envs.nn.generators import generators
from marl_wm_envs.nn.settings import own_settings

SWITCH = "MARL_WM_CUDA_GRAPHS"
WARM_UP = 3  # calls before the capture, in which libraries make their handles and workspaces

Result = TypeVar("Result")

_CAPTURING = threading.RLock()  # torch allows one capture at a time, and no waiting for the whole device meanwhile


def captures(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get(SWITCH) != "0"


class Captured(Generic[Result]):
    """Replays `function` as one graph on CUDA, and plainly calls it elsewhere.

    It takes and gives tensors, in tuples or dicts, of the same shapes at every call. A replay runs no Python, so all
    else that changes between calls must live in tensors that are changed in place. A module's parameters and buffers
    may also be replaced, which costs another capture.
    """

    def __init__(
        self, function: Callable[..., Result], device: torch.device, generator: torch.Generator | None = None
    ) -> None:
        self.function, self.device, self.generator = function, device, generator
        self._calls, self._on = 0, captures(device)
        self._graph: _Graph | None = None
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, *inputs: Any) -> Result:
        if not self._on:
            return self.function(*inputs)
        # A graph outlives the caller's modes: what it held from `inference_mode` could not be written to after it.
        with torch.cuda.device(self.device), own_settings():
            self._calls += 1
            self._stream = self._stream or torch.cuda.Stream()
            if self._calls <= WARM_UP:
                return self._aside(inputs, self._stream)
            if self._graph is None or self._graph.is_stale():
                own = generators(self.device).get("cuda")
                with _CAPTURING:
                    self._graph = None  # frees its memory first
                    self._graph = _Graph(self.function, inputs, self._stream, self.generator or own)
            return self._graph.replay(inputs)

    def _aside(self, inputs: tuple[Any, ...], stream: torch.cuda.Stream) -> Result:
        """A real call, on the stream that the capture will use."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.function(*inputs)
        stream.synchronize()
        return tree_map(torch.clone, outputs)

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
        self._graph, self._inputs = torch.cuda.CUDAGraph(), tree_map(torch.clone, inputs)
        if generator is not None:
            self._graph.register_generator_state(generator)
        with _no_collection(), torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = function(*self._inputs)
        weights = Weights(function, opaque=(Captured,))
        self._weights = [t for m in weights.modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))]
        self._holders, self._places = weights.holders(self._weights), self._present_places()
        self._storages = [tensor.untyped_storage() for tensor in self._weights]  # so that no other gets their addresses

    def is_stale(self) -> bool:
        """A graph reads memory by its address, so it follows a change in place and no other."""
        return self._holders.changed() or self._present_places() != self._places

    def replay(self, inputs: tuple[Any, ...]) -> Any:
        for held, given in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            held.copy_(given)
        self._graph.replay()
        return tree_map(torch.clone, self._outputs)

    def _present_places(self) -> list[object]:
        return [(tensor.data_ptr(), tensor.stride()) for tensor in self._weights]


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
