"""Code for one row at a time, where a register holds neighbouring features."""

import numpy as np

from marl_wm_envs.nn.fusion.graph import Node, Op
from marl_wm_envs.nn.fusion.kernels import Kernels
from marl_wm_envs.nn.fusion.listing import Listing, Plan

LONG = {Op.SUM: Op.LONG_SUM, Op.DOT: Op.LONG_DOT}


class OneRow(Listing):
    """Results lie one after another. Each write fills a register, and the next overwrites what was too much."""

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        super().__init__(plan, kernels)
        self.cell_of[plan.inputs] = self._append(len(plan.inputs))
        for node in plan.nodes:
            if node.op == Op.LINEAR:
                rows, columns = node.out.shape
                cells = self._append(rows * (columns + -columns % kernels.panel)).reshape(rows, -1)
                self.cell_of[node.out] = cells[:, :columns]
                self.write_matrix(node, cells[:, :: kernels.width])
            else:
                self.cell_of[node.out] = self._append(len(node.out))
                self._write_elements(node)
        self.n_cells += kernels.width

    def _append(self, count: int) -> np.ndarray:
        self.n_cells += -self.n_cells % self.kernels.width + count
        return np.arange(self.n_cells - count, self.n_cells)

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
