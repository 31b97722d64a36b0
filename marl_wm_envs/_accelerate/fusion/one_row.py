"""Code for one row at a time, where a register holds neighbouring features."""

from collections import defaultdict

import numpy as np

from marl_wm_envs._accelerate.fusion.graph import Node, Op
from marl_wm_envs._accelerate.fusion.kernels import Kernels
from marl_wm_envs._accelerate.fusion.listing import Listing, Plan

LONG = {Op.SUM: Op.LONG_SUM, Op.DOT: Op.LONG_DOT}


class OneRow(Listing):
    """A node's results lie in one block, which a later node of its size gets once they are no longer needed.

    Each write fills a register, and the next overwrites what was too much.
    """

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        super().__init__(plan, kernels)
        self._free, ending, last_use = defaultdict[int, list](list), defaultdict(list), plan.last_uses(plan.nodes)
        self.cell_of[plan.inputs] = self._block(len(plan.inputs))
        for index, node in enumerate(plan.nodes):
            if node.op == Op.LINEAR:
                rows, columns = node.out.shape
                cells = self._block(rows * (columns + -columns % kernels.panel)).reshape(rows, -1)
                self.cell_of[node.out] = cells[:, :columns]
                self.write_matrix(node, cells[:, :: kernels.width])
            else:
                self.cell_of[node.out] = cells = self._block(len(node.out))
                self._write_elements(node)
            ending[last_use[node.out].max()].append(cells.ravel())
            for block in ending.pop(index, ()):
                self._free[len(block)].append(block)

    def _block(self, count: int) -> np.ndarray:
        if self._free[count]:
            return self._free[count].pop()
        first = self.n_cells + -self.n_cells % self.kernels.width
        self.n_cells = first + count + self.kernels.width
        return np.arange(first, first + count)

    def _write_elements(self, node: Node) -> None:
        width, out, operands = self.kernels.width, self.cell_of[node.out], [self.cell_of[x] for x in node.operands]
        if node.op in LONG and operands[0].shape[1] % width == 0:
            runs = [x.reshape(len(x), -1, width) for x in operands]
            if all((np.diff(run) == 1).all() for run in runs):
                self.write(LONG[node.op], out, [run[..., 0] for run in runs])
                return

        # In a run, each operand either always moves on to its neighbour or always stays.
        steps = np.column_stack([np.diff(x, axis=0, prepend=-2).reshape(len(x), x[0].size) for x in operands])
        follows = ((steps == 0) | (steps == 1)).all(1)
        follows[1:] &= ~follows[:-1] | (steps[1:] == steps[:-1]).all(1)
        places = np.arange(len(out))
        starts = np.flatnonzero((places - np.maximum.accumulate(np.where(follows, 0, places))) % width == 0)
        seconds = np.minimum(starts + 1, len(out) - 1)
        self.write(
            node.op, out[starts], [np.where(x[seconds] == x[starts] + 1, x[starts], ~x[starts]) for x in operands]
        )
