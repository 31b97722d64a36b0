"""A function of rows, traced once and then run as native code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from marl_wm_envs._accelerate.fusion import kernels
from marl_wm_envs._accelerate.fusion.graph import Graph
from marl_wm_envs._accelerate.fusion.listing import Plan
from marl_wm_envs._accelerate.fusion.program import Code, Program
from marl_wm_envs._accelerate.fusion.tracing import PlainAttention, Tracer

MANY_ROWS = 3  # from here on, a full register with idle lanes beats one row after another
CPU = torch.device("cpu")


class Trace:
    """`function` on the first row of `inputs`, and the gradient of its first result for `parameters`.

    Whatever else it reads counts as constant, apart from `changing`, which must include the parameters.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        changing: Sequence[Tensor] = (),
        parameters: Sequence[Tensor] = (),
    ) -> None:
        graph = Graph(tiled_products=bool(parameters))
        tracer, row = Tracer(graph), tree_map_only(Tensor, lambda tensor: tensor[:1].detach().clone(), inputs)
        given = [graph.varying(tensor.numel()) for tensor in leaves(row)]
        for tensor, slots in zip(leaves(row), given, strict=True):
            tracer.assign(tensor, slots.reshape(tensor.shape))
        for tensor in changing:
            tracer.assign(tensor, graph.shared(tensor.detach().numpy()))
        with torch.set_grad_enabled(bool(parameters)), PlainAttention(), tracer:
            results = leaves(example := function(*row))
            gradients = torch.autograd.grad(results[0].sum(), parameters, allow_unused=True) if parameters else ()

        def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
            return np.concatenate([np.zeros(0, np.int32), *map(np.ravel, parts)])

        self.trained = [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]
        outputs = joined(map(tracer.slots, results))
        totals = joined(tracer.slots(gradient) for gradient in gradients if gradient is not None)
        nodes, needed = graph.pruned(joined([outputs, totals]))
        noises = [slots[needed[slots]] for slots in map(joined, tracer.noises)]
        self.plan = Plan(nodes, joined([*given, *noises]), outputs, totals, graph.n_slots, graph.pool_size)
        self.n_noises = list(map(len, noises))
        spans = pairwise(np.cumsum([0, *(result.numel() for result in results)]).tolist())
        self.results = [
            (slice(*span), result.shape[1:], result.detach().numpy().dtype)
            for span, result in zip(spans, results, strict=True)
        ]
        self.form = tree_map_only(Tensor, Tensor.detach, example)
        self.read, self.pool = tracer.read, np.concatenate(graph.pool)
        self._codes: dict[bool, Code] = {}
        self._programs: dict[bool, Program] = {}

    def fill(self, changing: Sequence[Tensor]) -> None:
        """Take over their present values. No other thread may be running the trace."""
        now = np.concatenate([self.pool[:2], *(tensor.detach().numpy().ravel() for tensor in changing)])
        self.pool[: len(now)] = now
        for program in self._programs.values():
            program.fill(self.pool)

    def filled(self, changing: Sequence[Tensor]) -> Self:
        """A copy with their present values, which shares the code."""
        other = copy(self)
        other.pool, other._programs = self.pool.copy(), {}
        other.fill(changing)
        return other

    def program(self, rows: int) -> Program:
        if (many_rows := rows >= MANY_ROWS or bool(self.trained)) not in self._programs:
            if many_rows not in self._codes:
                built = kernels.build(many_rows=many_rows) or kernels.build(many_rows=True)
                assert built is not None
                self._codes[many_rows] = Code.of(self.plan, built)
            self._programs[many_rows] = Program(self.plan, self._codes[many_rows], self.pool)
        return self._programs[many_rows]

    def __call__(self, inputs: list[Tensor], generator: torch.Generator | None = None) -> tuple[Any, np.ndarray]:
        """From the `leaves` of the inputs, the results for all rows and the gradients of `trained`, joined."""
        arrays = [tensor.numpy() for tensor in inputs]
        rows = len(arrays[0])
        for draw, count in zip((torch.rand, torch.randn), self.n_noises, strict=True):
            if count:
                arrays.append(draw(rows, count, generator=generator, dtype=torch.float32, device=CPU).numpy())
        joined = np.empty((rows, len(self.plan.inputs)), np.float32)
        np.concatenate([array.reshape(rows, -1) for array in arrays], 1, out=joined)
        outputs, totals = self.program(rows)(joined)
        results = [outputs[:, span].astype(dtype).reshape(rows, *shape) for span, shape, dtype in self.results]
        return _shaped_as(self.form, map(torch.from_numpy, results)), totals


# torch's own two functions for this take as long as a single episode's step.
def leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | dict):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part)]
    return [] if tree is None else [tree]


def _shaped_as(tree: Any, tensors: Iterator[Tensor]) -> Any:
    if tree is None:
        return None
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_shaped_as(part, tensors) for part in tree])
    return {key: _shaped_as(part, tensors) for key, part in tree.items()} if isinstance(tree, dict) else next(tensors)
