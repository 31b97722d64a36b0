"""What the models and the agents call. Off the CPU, or without a C compiler, both classes leave the work to torch."""

import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map

from marl_wm_envs.nn.fusion import kernels
from marl_wm_envs.nn.fusion.graph import Graph, TooLargeError
from marl_wm_envs.nn.fusion.listing import Plan
from marl_wm_envs.nn.fusion.program import Program
from marl_wm_envs.nn.fusion.tracing import Tracer

SWITCH = "MARL_WM_FUSION"
MANY_ROWS = 3  # from here on, a full register with idle lanes beats one row after another
FEWEST_UPDATES = 100  # below this, tracing costs more than it saves
CPU_CHUNK = 512  # rows that torch takes at once. More fall out of the processor's cache.

Result = TypeVar("Result")


def fuses(device: torch.device) -> bool:
    if device.type != "cpu" or os.environ.get(SWITCH) == "0":
        return False
    if kernels.build(many_rows=True) is None:
        message = f"found no working C compiler, so the CPU is used several times more slowly. {SWITCH}=0 silences this"
        warnings.warn(message, stacklevel=1)
        return False
    return True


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
        tracer, row = Tracer(graph), tree_map(lambda tensor: tensor[:1].detach().clone(), inputs)
        given = [graph.varying(tensor.numel()) for tensor in _leaves(row)]
        for tensor, slots in zip(_leaves(row), given, strict=True):
            tracer.assign(tensor, slots.reshape(tensor.shape))
        for tensor in changing:
            tracer.assign(tensor, graph.shared(tensor.detach().numpy()))
        with torch.random.fork_rng([]), sdpa_kernel(SDPBackend.MATH), torch.set_grad_enabled(bool(parameters)), tracer:
            results = _leaves(example := function(*row))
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
        self.form = tree_map(Tensor.detach, example)
        self.changing, self.pool = changing, np.concatenate(graph.pool)
        self._programs: dict[bool, Program] = {}

    def __call__(self, inputs: tuple[Any, ...], generator: torch.Generator | None = None) -> tuple[Any, np.ndarray]:
        """The function's results for all rows, and the gradients of `trained`, joined."""
        arrays = [tensor.numpy() for tensor in _leaves(inputs)]
        rows = len(arrays[0])
        for draw, count in zip((torch.rand, torch.randn), self.n_noises, strict=True):
            arrays += [draw(rows, count, generator=generator).numpy()] if count else []
        program = self._program(rows >= MANY_ROWS or bool(self.trained))
        if self.changing:
            now = np.concatenate([tensor.detach().numpy().ravel() for tensor in self.changing])
            self.pool[2 : 2 + len(now)] = now
            program.fill(self.pool)
        joined = np.empty((rows, len(self.plan.inputs)), np.float32)
        outputs, totals = program(np.concatenate([array.reshape(rows, -1) for array in arrays], 1, out=joined))
        results = [outputs[:, span].astype(dtype).reshape(rows, *shape) for span, shape, dtype in self.results]
        return _shaped_as(self.form, map(torch.from_numpy, results)), totals

    def _program(self, many_rows: bool) -> Program:
        if many_rows not in self._programs:
            built = kernels.build(many_rows=many_rows)
            assert built is not None
            self._programs[many_rows] = Program(self.plan, built, self.pool)
        return self._programs[many_rows]


# torch's own two functions for this take as long as a single episode's step.
def _leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | dict):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(part)]
    return [tree]


def _shaped_as(tree: Any, leaves: Iterator[Tensor]) -> Any:
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_shaped_as(part, leaves) for part in tree])
    return {key: _shaped_as(part, leaves) for key, part in tree.items()} if isinstance(tree, dict) else next(leaves)


def _trace(*arguments: Any) -> Trace | None:
    try:
        return Trace(*arguments)
    except TooLargeError:
        return None
    except NotImplementedError as error:  # another release of torch may reach the same result by other operations
        warnings.warn(f"{error} with torch {torch.__version__}, so the CPU is used more slowly", stacklevel=1)
        return None


class _Traced(list[Trace | None]):
    """Empty until the first call. Trainers copy an environment many times, and copies in one process share this."""

    def __init__(self, key: str) -> None:
        self.key, _TRACED[key] = key, self

    def __reduce__(self) -> tuple[Any, ...]:
        return _traced_for, (self.key,)


_TRACED = WeakValueDictionary[str, _Traced]()


def _traced_for(key: str) -> _Traced:
    return _Traced(key) if (found := _TRACED.get(key)) is None else found


class Fused(Generic[Result]):
    """`function(*inputs)` without gradients. A `generator` is passed on as its last argument.

    It takes tensors in tuples and gives tensors in tuples or dicts. All have the rows on their first axis, and no row
    may depend on another. Whole numbers must be below 2 ** 24. Of all else that it reads, only `watched` may change.
    """

    def __init__(self, function: Callable[..., Result], watched: Iterable[Tensor] = ()) -> None:
        self.function, self.watched = function, list(watched)
        self._traced: list[Trace | None] = [] if self.watched else _Traced(uuid.uuid4().hex)

    def __call__(self, *inputs: Any, generator: torch.Generator | None = None) -> Result:
        last = () if generator is None else (generator,)
        if not self._traced and fuses(_leaves(inputs)[0].device):
            spare = [torch.Generator() for _ in last]
            self._traced.append(_trace(lambda *row: self.function(*row, *spare), inputs, self.watched))
        if self._traced and (trace := self._traced[0]):
            return trace(inputs, generator)[0]
        if (first := _leaves(inputs)[0]).device.type != "cpu" or len(first) <= CPU_CHUNK:
            return self.function(*inputs, *last)
        chunks = (slice(start, start + CPU_CHUNK) for start in range(0, len(first), CPU_CHUNK))
        results = [self.function(*tree_map(itemgetter(rows), inputs), *last) for rows in chunks]
        return tree_map(lambda *parts: torch.cat(parts), *results)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | ({"_traced": []} if self.watched else {})  # a trace reads the original's tensors


class FusedLoss(Generic[Result]):
    """Sets the `grad` of `parameters` for the sum of a loss, and gives what else was computed with it.

    `function(*inputs)` gives the loss [rows] and those other tensors, as for `Fused`. `watched` are all further tensors
    that it reads and that change between calls, of which there will be `updates`.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Tensor, Result]],
        parameters: Iterable[Tensor],
        updates: int,
        watched: Iterable[Tensor] = (),
    ) -> None:
        self.function, self.parameters, self.watched = function, list(parameters), list(watched)
        self._due = updates >= FEWEST_UPDATES and fuses(self.parameters[0].device)
        self._trace: Trace | None = None

    def __call__(self, *inputs: Any) -> Result:
        if self._due:
            changing = [*self.parameters, *self.watched]
            self._due, self._trace = False, _trace(self.function, inputs, changing, self.parameters)
        if self._trace is None:
            for parameter in self.parameters:
                parameter.grad = None
            losses, rest = self.function(*inputs)
            losses.sum().backward()
            return tree_map(Tensor.detach, rest)
        (_, rest), totals = self._trace(inputs)
        trained = self._trace.trained
        for parameter, gradient in zip(
            trained, torch.from_numpy(totals).split([p.numel() for p in trained]), strict=True
        ):
            parameter.grad = gradient.view_as(parameter)
        return rest
