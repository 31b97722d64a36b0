"""CUDA graphs. A step of these networks is thousands of tiny kernels, which take longer to launch than to run."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map

SWITCH = "MARL_WM_CUDA_GRAPHS"
WARM_UP = 3  # calls before the capture, in which libraries make their handles and workspaces

Result = TypeVar("Result")


def captures(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get(SWITCH) != "0"


class Captured(Generic[Result]):
    """Replays `function` as one graph on CUDA, and plainly calls it elsewhere.

    It takes and gives tensors, in tuples or dicts, of the same shapes at every call. A replay runs no Python, so all
    else that changes between calls must live in tensors that are changed in place.
    """

    def __init__(
        self, function: Callable[..., Result], device: torch.device, generator: torch.Generator | None = None
    ) -> None:
        self.function, self.device, self.generator = function, device, generator
        self._calls, self._on = 0, captures(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Any) -> Result:
        if not self._on:
            return self.function(*inputs)
        with torch.cuda.device(self.device):
            self._calls += 1
            if self._calls <= WARM_UP:
                return self._aside(inputs)
            if self._graph is None:
                self._graph = self._capture(inputs)
            for held, given in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
                held.copy_(given)
            self._graph.replay()
            return tree_map(torch.clone, self._outputs)

    def _aside(self, inputs: tuple[Any, ...]) -> Result:
        """A real call, away from the default stream, as a capture will be."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.function(*inputs)
        torch.cuda.synchronize()
        return tree_map(torch.clone, outputs)

    def _capture(self, inputs: tuple[Any, ...]) -> torch.cuda.CUDAGraph:
        graph, self._inputs = torch.cuda.CUDAGraph(), tree_map(torch.clone, inputs)
        if self.generator is not None:
            graph.register_generator_state(self.generator)
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            self._outputs = self.function(*self._inputs)
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        """A graph cannot be copied. The copy captures its own."""
        return Captured, (self.function, self.device, self.generator)
