"""From raw columns to the inputs of tokens."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.nn.values import few_values, sentinel, tolerance

MOST_STEPS = 12
CLIP = 8.0


class Token(NamedTuple):
    """Tokens of one kind share weights and scales, input by input name."""

    kind: Hashable
    inputs: Mapping[Hashable, int]


class Features(Tables):
    """Every input is a clipped ramp of one column: its standard score, or a step between two of its few values."""

    kinds: Tensor  # [tokens]
    column: Tensor  # [tokens, inputs], as are the others
    shift: Tensor
    scale: Tensor
    limit: Tensor

    @classmethod
    def fit(cls, tokens: Sequence[Token], rows: np.ndarray, open_ended: bool = False) -> Self:
        """Choose the ramps from examples [rows, columns]. If `open_ended`, values that these lack stay apart too."""
        kinds = list(dict.fromkeys(token.kind for token in tokens))
        shared: dict[Hashable, dict[Hashable, list[int]]] = {kind: defaultdict(list) for kind in kinds}
        for token in tokens:
            for name, column in token.inputs.items():
                shared[token.kind][name].append(column)
        choose = _open_ramps if open_ended else _ramps
        ramps = {
            kind: [(name, ramp) for name, columns in inputs.items() for ramp in choose(rows[:, columns].ravel())]
            for kind, inputs in shared.items()
        }
        table = np.zeros((4, len(tokens), max([1, *map(len, ramps.values())])))
        for index, token in enumerate(tokens):
            for place, (name, ramp) in enumerate(ramps[token.kind]):
                if name in token.inputs:
                    table[:, index, place] = token.inputs[name], *ramp
        return cls(
            kinds=[kinds.index(token.kind) for token in tokens],
            column=table[0].astype(np.int64),
            shift=table[1],
            scale=table[2],
            limit=table[3],
        )

    @property
    def n_kinds(self) -> int:
        return int(self.kinds.max()) + 1

    @property
    def size(self) -> int:
        return self.column.shape[1]

    def forward(self, columns: Tensor) -> Tensor:
        """[columns, batch] to [1, tokens, batch, inputs]."""
        limit = self.limit[..., None]
        ramps = ((columns[self.column] - self.shift[..., None]) * self.scale[..., None]).clamp(-limit, limit)
        return ramps.transpose(1, 2)[None]


def _open_ramps(examples: np.ndarray) -> list[tuple[float, float, float]]:
    ramps = _ramps(examples)
    return ramps if ramps and ramps[0][2] == CLIP else [(examples.mean(dtype=float), 1.0, CLIP), *ramps]


def _ramps(examples: np.ndarray) -> list[tuple[float, float, float]]:
    """(shift, scale, limit) of each input that one feature gives. A constant gives none."""
    values = few_values(examples)
    steps = []
    if values is not None and len(values) <= MOST_STEPS:
        steps = [((low + high) / 2, 1 / (high - low), 0.5) for low, high in pairwise(values)]
        if len(values) <= 2:
            return [(shift, 2 * scale, 2 * limit) for shift, scale, limit in steps]
    elif (special := sentinel(examples)) is not None:
        gap = 10 * float(tolerance(examples))
        sides = [side for side in (-gap, gap) if examples.min() < special + side < examples.max()]
        steps = [(special + side, 1 / gap, 0.5) for side in sides]
    return [(examples.mean(dtype=float), 1 / examples.std(dtype=float), CLIP), *steps]
