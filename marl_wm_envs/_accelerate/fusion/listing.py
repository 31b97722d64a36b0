"""Instructions as the tables of integers that `kernels.c` reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from marl_wm_envs._accelerate.fusion.graph import Node, Op, Slots
from marl_wm_envs._accelerate.fusion.kernels import Kernels


class Plan(NamedTuple):
    """Computes `outputs` for each row from its `inputs`."""

    nodes: list[Node]
    inputs: Slots
    outputs: Slots
    n_slots: int
    pool_size: int

    def table(self, value: int) -> np.ndarray:
        """One entry for each slot. The pool's, being negative, count from the end."""
        return np.full(self.n_slots + self.pool_size, value, np.int32)

    def last_uses(self, nodes: list[Node]) -> np.ndarray:
        """For each slot, the index of the last of `nodes` that reads it, or -1. An output is read after them all."""
        last = self.table(-1)
        for index, node in enumerate(nodes):
            for slots in node.reads:
                last[slots] = index
        last[self.outputs] = len(nodes)
        return last


class Listing:
    """The cells begin with the pool's entries `shared`. A subclass places the other slots, and writes the code."""

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        self.plan, self.kernels = plan, kernels
        read = plan.last_uses(plan.nodes) >= 0
        self.shared = np.flatnonzero(read[-np.arange(plan.pool_size)])
        self.n_cells = len(self.shared) + 1
        self.cell_of = plan.table(len(self.shared))  # that cell takes the results that nothing reads
        self.cell_of[-self.shared] = np.arange(len(self.shared))
        self._parts: list[ArrayLike] = []
        self._panels, self._offsets, self._n_weights = [np.zeros(0, np.int32)], dict[object, int](), 0

    def code(self) -> np.ndarray:
        inputs, outputs = self.cell_of[self.plan.inputs], self.cell_of[self.plan.outputs]
        parts = [[len(inputs), len(outputs)], inputs, outputs, *self._parts, [Op.END, 0]]
        return np.concatenate([np.ravel(part) for part in parts], dtype=np.int32)

    def weights(self) -> np.ndarray:
        """The pool's entry for each number of the panels."""
        return np.concatenate(self._panels)

    def write(self, op: Op, out: np.ndarray, operands: list[np.ndarray]) -> None:
        """An operation on cells: `out` [count], and operands [count] or [count, depth]."""
        depth = operands[0].shape[1:]
        self._parts += [[op, len(out), *depth], np.column_stack([out, np.stack(operands, -1).reshape(len(out), -1)])]

    def write_matrix(self, node: Node, out: np.ndarray) -> None:
        """`out` [rows, registers] has the cell of each register of results, for whole panels."""
        (x, y), panel = node.operands, self.kernels.panel
        if (key := (y.shape, y.tobytes())) not in self._offsets:
            padded = np.pad(y, ((0, 0), (0, -y.shape[1] % panel)))
            self._panels.append(-padded.reshape(len(y), -1, panel).swapaxes(0, 1).ravel())
            self._offsets[key], self._n_weights = self._n_weights, self._n_weights + padded.size
        self._parts += [[Op.LINEAR, *out.shape, len(y), self._offsets[key]], self.cell_of[x], out]
