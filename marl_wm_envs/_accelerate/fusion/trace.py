"""A function of rows, traced once and then run as native code."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from marl_wm_envs._accelerate.fusion import kernels
from marl_wm_envs._accelerate.fusion.graph import Graph
from marl_wm_envs._accelerate.fusion.interpreter import Interpreter
from marl_wm_envs._accelerate.fusion.listing import Plan
from marl_wm_envs._accelerate.fusion.program import Code, Program
from marl_wm_envs._accelerate.fusion.tracing import PlainAttention, Tracer
from marl_wm_envs._accelerate.weights import storage_of

MANY_ROWS = 3  # from here on, a full register with idle lanes beats one row after another
NOISE_ORDER = torch.rand, torch.randn  # among a program's inputs, after the function's own
CPU = torch.device("cpu")


class Trace:
    """`function` on the first row of `inputs`, for any values of the parameters among `tensors`.

    Whatever else it reads is built in as a constant.
    """

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], tensors: Sequence[Tensor]) -> None:
        tracer = Tracer(graph := Graph())
        row = tree_map_only(Tensor, lambda tensor: tensor[:1].detach().clone(), inputs)
        given = [graph.varying(*tensor.shape) for tensor in tensors_in(row)]
        for tensor, slots in zip(tensors_in(row), given, strict=True):
            tracer.assign(tensor, slots)
        starts = {}
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, torch.nn.Parameter):
                starts[index] = graph.pool_size
                tracer.assign(tensor, graph.shared(tensor.detach().numpy()))
        with torch.no_grad(), PlainAttention(), tracer:
            results = tensors_in(example := function(*row))

        outputs = _joined(map(tracer.slots, results))
        nodes, needed = graph.pruned(outputs)
        self.draws = [(sampler, needed[slots]) for sampler, slots in tracer.draws]
        """Each draw in order, and which of its numbers a result depends on."""
        noises = [_joined(slots[needed[slots]] for by, slots in tracer.draws if by is s) for s in NOISE_ORDER]
        self.plan = Plan(nodes, _joined([*given, *noises]), outputs, graph.n_slots, graph.pool_size)
        self.noise_sizes = [(s, len(slots)) for s, slots in zip(NOISE_ORDER, noises, strict=True) if len(slots)]
        spans = pairwise(np.cumsum([0, *(result.numel() for result in results)]).tolist())
        self.results = [
            (slice(*span), result.shape[1:], result.detach().numpy().dtype)
            for span, result in zip(spans, results, strict=True)
        ]
        self.form, self.pool = tree_map_only(Tensor, Tensor.detach, example), np.concatenate(graph.pool)
        self.read = [index for index, tensor in enumerate(tensors) if storage_of(tensor) in tracer.read]
        self.pool_starts: Mapping[int, int] = {index: starts[index] for index in self.read if index in starts}
        """Of the parameters that it reads. Like `read`, it goes by their places in `tensors`."""
        self.passed, self.failed = set[Hashable](), False  # what `check` has found
        self._codes: dict[bool, Code] = {}

    def program(self, many_rows: bool, pool: np.ndarray) -> Program | Interpreter:
        """With the values of `pool` in it."""
        if (general := kernels.build(many_rows=True)) is None:
            return Interpreter(self.plan, pool)
        if many_rows not in self._codes:
            self._codes[many_rows] = Code.of(self.plan, kernels.build(many_rows=many_rows) or general)
        return Program(self.plan, self._codes[many_rows], pool)


class NativeFunction:
    """A trace with the values that the parameters among `tensors` have now."""

    def __init__(self, trace: Trace, tensors: Sequence[Tensor]) -> None:
        self.trace, self._pool, self._programs = trace, trace.pool.copy(), dict[bool, Program | Interpreter]()
        for index, start in trace.pool_starts.items():
            self._pool[start : start + tensors[index].numel()] = tensors[index].detach().numpy().ravel()

    def __call__(self, arrays: list[np.ndarray], generator: torch.Generator | None) -> Any:
        """From the function's inputs, each [rows, ...], its result."""
        rows, trace = len(arrays[0]), self.trace
        noises = [
            sampler(rows, size, generator=generator, dtype=torch.float32, device=CPU).numpy()
            for sampler, size in trace.noise_sizes
        ]
        return _shaped_as(trace.form, map(torch.from_numpy, self.run(arrays + noises)))

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """From the inputs and then the noise, the tensors of the result. All are [rows, ...]."""
        rows, trace = len(arrays[0]), self.trace
        if (many_rows := rows >= MANY_ROWS) not in self._programs:
            self._programs[many_rows] = trace.program(many_rows, self._pool)
        joined = np.empty((rows, len(trace.plan.inputs)), np.float32)
        np.concatenate([array.reshape(rows, -1) for array in arrays], 1, out=joined)
        outputs = self._programs[many_rows](joined)
        return [outputs[:, span].astype(dtype).reshape(rows, *shape) for span, shape, dtype in trace.results]


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int32), *map(np.ravel, parts)])


# torch's own functions for trees take as long as a single episode's step.
def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, tuple | dict):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part)]
    return [tree]


def tensors_in(tree: Any) -> list[Tensor]:
    found = [leaf for leaf in leaves(tree) if leaf is not None]
    if others := [leaf for leaf in found if not isinstance(leaf, Tensor)]:
        raise NotImplementedError(f"a {type(others[0]).__name__} cannot be fused")
    return found


def _shaped_as(tree: Any, tensors: Iterator[Tensor]) -> Any:
    if tree is None:
        return None
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_shaped_as(part, tensors) for part in tree])
    return {key: _shaped_as(part, tensors) for key, part in tree.items()} if isinstance(tree, dict) else next(tensors)
