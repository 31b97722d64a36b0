"""Code for a register of rows at a time. A number then fills a cache line, so order and reuse decide the speed."""

import numpy as np

from marl_wm_envs._accelerate.fusion.graph import Node, Op
from marl_wm_envs._accelerate.fusion.kernels import Kernels
from marl_wm_envs._accelerate.fusion.listing import Listing, Plan

MOST_PIECES = 8  # of one matrix product
FEWEST_TO_SPLIT = 64  # numbers that a node reads


def in_pieces(plan: Plan, tile_rows: int) -> tuple[list[Node], list[list[int]]]:
    """Nodes cut up by the last piece that they wait for, which parts the members. Also, what each waits for."""
    made_by, pieces, waits = plan.table(-1), list[Node](), []
    for node in plan.nodes:
        count = len(node.out)
        if node.op == Op.LINEAR:
            rows = tile_rows * -(-count // (tile_rows * MOST_PIECES))
            parts = np.split(np.arange(count), range(rows, count, rows))
        else:
            last = np.max([made_by[x].reshape(count, -1).max(1) for x in node.operands], 0)
            order = last.argsort(kind="stable")
            cuts = 1 + np.flatnonzero(np.diff(last[order]))
            parts = np.split(order, cuts if sum(x.size for x in node.operands) >= FEWEST_TO_SPLIT else [])
        for piece in map(node.take, parts):
            makers = np.unique(np.concatenate([made_by[x].ravel() for x in piece.reads]))
            waits.append(makers[makers >= 0].tolist())
            made_by[piece.out] = len(pieces)
            pieces.append(piece)
    return pieces, waits


def depth_first(pieces: list[Node], waits: list[list[int]]) -> list[Node]:
    """Whatever has just become ready goes next, and finds its operands in the cache."""
    missing, followers = list(map(len, waits)), [list[int]() for _ in pieces]
    for index in reversed(range(len(pieces))):
        for maker in waits[index]:
            followers[maker].append(index)
    ready, ordered = [index for index in reversed(range(len(pieces))) if not missing[index]], []
    while ready:
        ordered.append(pieces[index := ready.pop()])
        for follower in followers[index]:
            missing[follower] -= 1
            ready += [] if missing[follower] else [follower]
    return ordered


class ManyRows(Listing):
    """A slot has a cell only while it is needed, and the cell that was freed last is used next."""

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        super().__init__(plan, kernels)
        nodes, waste = depth_first(*in_pieces(plan, kernels.tile_rows)), len(self.shared)
        self._last_use, self._free = plan.last_uses(nodes), list[int]()
        order = 1 + self._last_use[1 : plan.n_slots].argsort(kind="stable")
        _, *ending = np.split(order, np.searchsorted(self._last_use[order], np.arange(len(nodes) + 1)))

        self._place(plan.inputs)
        for node, ended in zip(nodes, ending, strict=False):
            out = self._place(node.out)
            if node.op == Op.LINEAR:
                padding = np.full((len(out), -out.shape[1] % kernels.panel), waste)
                self.write_matrix(node, np.column_stack([out, padding]))
            else:
                self.write(node.op, out, [self.cell_of[x] for x in node.operands])
            self._free += self.cell_of[ended].tolist()

    def _place(self, slots: np.ndarray) -> np.ndarray:
        needed = slots[self._last_use[slots] >= 0]
        kept, fresh = max(len(self._free) - len(needed), 0), max(len(needed) - len(self._free), 0)
        self.cell_of[needed] = [*self._free[kept:], *range(self.n_cells, self.n_cells + fresh)]
        del self._free[kept:]
        self.n_cells += fresh
        return self.cell_of[slots]
