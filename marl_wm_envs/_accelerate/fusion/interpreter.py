"""Runs a Plan on NumPy, for a machine with no C compiler. Calls cost little, as their arrays are bound ahead."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from marl_wm_envs._accelerate.fusion.graph import Node, Op, Slots
from marl_wm_envs._accelerate.fusion.listing import Plan

LANES = (1, 8, 32, 128)  # rows that are computed at once


def _where(condition: np.ndarray, first: np.ndarray, second: np.ndarray, out: np.ndarray) -> None:
    out[...] = np.where(condition, first, second)


FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.LESS: np.less,
    Op.AT_MOST: np.less_equal,
    Op.EQUAL: np.equal,
    Op.WHERE: _where,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.SQRT: np.sqrt,
    Op.ABS: np.abs,
    Op.ROUND: np.rint,
    Op.TRUNC: np.trunc,
    Op.SUM: partial(np.add.reduce, axis=1),
    Op.DOT: partial(np.einsum, "cdl,cdl->cl"),
}


def _stacked(nodes: list[Node]) -> Iterator[Node]:
    """With a first axis on each matrix product, along which those that follow each other alike are one call."""
    groups: list[list[Node]] = []
    for node in nodes:
        first = groups[-1][0] if groups else node
        is_alike = node.op == first.op == Op.LINEAR and _shapes(node) == _shapes(first)
        # Slots are numbered in the order of their making, so this one reads no result of the group.
        if groups and is_alike and node.operands[0].max() < first.out.min():
            groups[-1].append(node)
        else:
            groups.append([node])
    for group in groups:
        out, *operands = map(np.stack, zip(*((node.out, *node.operands) for node in group), strict=True))
        yield Node(Op.LINEAR, out, tuple(operands)) if group[0].op == Op.LINEAR else group[0]


def _shapes(node: Node) -> list[tuple[int, ...]]:
    return [slots.shape for slots in node.operands]


class Interpreter:
    """A plan with the values of one pool in it. Threads may share it."""

    def __init__(self, plan: Plan, pool: np.ndarray) -> None:
        self._plan = plan = plan._replace(nodes=list(_stacked(plan.nodes)))
        self._pool, self._idle = pool, defaultdict[int, list["_Bound"]](list)
        shared = np.flatnonzero((last_use := plan.last_uses(plan.nodes))[-np.arange(plan.pool_size)] >= 0)
        self._shared, self._cell_of = pool[shared, None], plan.table(0)
        self._cell_of[-shared] = np.arange(len(shared))
        self._cell_of[plan.inputs] = len(shared) + np.arange(len(plan.inputs))
        # A node's results lie in one block, which a later node of its size gets once they are no longer needed.
        self._n_cells = len(shared) + len(plan.inputs)
        free, ending = defaultdict[Any, list[Any]](list), defaultdict[Any, list[Any]](list)
        for index, node in enumerate(plan.nodes):
            if not free[size := node.out.size]:
                free[size].append(self._n_cells + np.arange(size))
                self._n_cells += size
            self._cell_of[node.out.ravel()] = block = free[size].pop()
            ending[last_use[node.out].max()].append(block)
            for block in ending.pop(index, ()):
                free[len(block)].append(block)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Float32 [rows, inputs] to [rows, outputs]."""
        outputs, start = np.empty((len(inputs), len(self._plan.outputs)), np.float32), 0
        with np.errstate(all="ignore"):
            while start < len(inputs):
                lanes = next((count for count in LANES if 2 * count > len(inputs) - start), LANES[-1])
                try:
                    bound = self._idle[lanes].pop()
                except IndexError:
                    bound = _Bound(self, lanes)
                bound.run(inputs[start : start + lanes], outputs[start : start + lanes])
                self._idle[lanes].append(bound)
                start += lanes
        return outputs


class _Bound:
    """Cells [cells, lanes] of its own, and the calls that fill them."""

    def __init__(self, source: Interpreter, lanes: int) -> None:
        plan, first = source._plan, len(source._shared)
        self._pool, self._cell_of = source._pool, source._cell_of
        self._cells, self._calls = np.zeros((source._n_cells, lanes), np.float32), list[Callable[[], object]]()
        self._cells[:first] = source._shared
        self._gathered = np.zeros((3, max((x.size for n in plan.nodes for x in n.reads), default=0), lanes), np.float32)
        self._inputs, self._outputs = self._cells[first : first + len(plan.inputs)], self._cell_of[plan.outputs]
        for node in plan.nodes:
            self._bind(node)

    def run(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        """Both are [at most lanes, numbers]."""
        self._inputs[:, : len(inputs)] = inputs.T
        for call in self._calls:
            call()
        outputs[:] = self._cells.take(self._outputs, 0).T[: len(inputs)]

    def _bind(self, node: Node) -> None:
        first = self._cell_of[node.out.flat[0]]
        out = self._cells[first : first + node.out.size].reshape(*node.out.shape, -1)
        operands = [self._operand(slots, spare) for slots, spare in zip(node.reads, self._gathered, strict=False)]
        if node.op != Op.LINEAR:
            call = partial(FUNCTIONS[node.op], *operands, out=out)
        elif out.shape[-1] == 1:
            call = partial(np.matmul, operands[0][..., 0], self._pool[-node.operands[1]], out[..., 0])
        else:
            call = partial(np.matmul, self._pool[-node.operands[1]].mT[:, None].copy(), operands[0], out)
        self._calls.append(call)

    def _operand(self, slots: Slots, spare: np.ndarray) -> np.ndarray:
        """[*slots.shape, lanes]: a view if their cells are evenly spaced, and otherwise gathered into `spare`."""
        if (slots <= 0).all():
            return self._pool[-slots][..., None]
        cells, (row, lane) = self._cell_of[slots].astype(np.intp), self._cells.strides
        steps = [int(np.diff(cells, axis=axis).flat[0]) if size > 1 else 0 for axis, size in enumerate(cells.shape)]
        if all((np.diff(cells, axis=axis) == step).all() for axis, step in enumerate(steps)):
            shape, strides = (*cells.shape, self._cells.shape[1]), (*(row * step for step in steps), lane)
            return np.ndarray(shape, np.float32, self._cells, row * cells.flat[0], strides)
        gathered = spare[: cells.size].reshape(*cells.shape, -1)
        self._calls.append(partial(self._cells.take, cells, 0, gathered, "clip"))
        return gathered
