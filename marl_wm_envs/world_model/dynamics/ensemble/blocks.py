"""Runs of neighbouring columns. A wide head learns one column of each run at a time."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import KindLinear

USUAL_BLOCKS = 64


class Blocks(nn.Module):
    """No block has columns of two tokens. A `turn` picks a column of each, by its place modulo the block's size."""

    columns: Tensor  # [blocks, longest], padded with the block's last column
    sizes: Tensor  # [blocks]
    token: Tensor  # [blocks]
    first_of_token: Tensor  # [blocks], a block
    scale: Tensor  # of what later columns read of a column. Unscaled, the sum of thousands would drown their tokens.

    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` has each column's token."""
        super().__init__()
        length = -(-len(tokens) // USUAL_BLOCKS)
        runs = [list(run) for _, run in groupby(range(len(tokens)), tokens.__getitem__)]
        blocks = [block for run in runs for block in np.array_split(run, -(-len(run) // length))]
        self.longest, owners = max(map(len, blocks)), [tokens[block[0]] for block in blocks]
        tables = {
            "columns": [np.pad(block, (0, self.longest - len(block)), "edge").tolist() for block in blocks],
            "sizes": list(map(len, blocks)),
            "token": owners,
            "first_of_token": [owners.index(owner) for owner in owners],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)
        self.register_buffer("scale", torch.tensor(len(tokens) ** -0.5))

    def picked(self, turn: Tensor) -> Tensor:
        """The columns [blocks] of a `turn` [blocks or 1]."""
        return self.columns[:, 0] + turn % self.sizes

    def sums(self, layer: KindLinear, inputs: Tensor, kinds: Tensor, turn: Tensor) -> list[Tensor]:
        """The layer's scaled outputs summed over each block, and over its columns before the picked one.

        `inputs` are [columns, batch, inputs], and both results [members, blocks, batch, outputs]. The sums are part of
        one matrix product, so no column's own output is ever stored.
        """
        columns, places = self.columns.flatten(), torch.arange(self.longest, device=inputs.device)
        rows = nn.functional.pad(inputs, (0, 1), value=1.0)[columns].unflatten(0, self.columns.shape)
        rows = rows.transpose(1, 2).flatten(2)
        weights = torch.cat([layer.weight, layer.bias], 2).permute(1, 2, 0, 3).index_select(0, kinds[columns])
        weights = weights.unflatten(0, self.columns.shape).flatten(3)
        sums = []
        for count in (self.sizes, turn % self.sizes):
            counted = weights * (self.scale * (places < count[:, None]))[..., None, None]
            sums.append(rows.bmm(counted.flatten(1, 2)).unflatten(2, (len(layer.weight), -1)).permute(2, 0, 1, 3))
        return sums
