"""From raw columns to the inputs of tokens."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from marl_wm_envs.core.scaling import few_values, in_same_units, scale_of, sentinel, tolerance
from marl_wm_envs.nn.tables import Tables

MOST_STEPS = 12
CLIP = 8.0

Ramps = dict[Hashable, tuple[float, float, float]]
"""The (shift, scale, limit) of inputs, by their roles. Those of one role share weights."""


class Token(NamedTuple):
    """Tokens of one kind share weights, input by input name."""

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
    def fit(
        cls,
        tokens: Sequence[Token],
        rows: np.ndarray,
        alike: bool = True,
        open_ended: bool = False,
        rounding: np.ndarray | None = None,
    ) -> Self:
        """Choose the ramps from examples [rows, columns].

        Tokens of one kind share their scales only if `alike`. If `open_ended`, values that the examples lack stay
        apart too. `rounding` [columns] is what a column may be off by, such as the difference of two large numbers.
        """
        kinds = list(dict.fromkeys(token.kind for token in tokens))

        @cache
        def choose(*columns: int) -> Ramps:
            examples = rows[:, columns].ravel()
            slack = max(float(tolerance(examples)), 0 if rounding is None else rounding[list(columns)].max())
            return (_open_ramps if open_ended else _ramps)(examples, slack)

        shared, places, entries = _columns_by_input(tokens), defaultdict[Hashable, dict[Hashable, int]](dict), []
        for index, (kind, inputs) in enumerate(tokens):
            for name, column in inputs.items():
                for role, ramp in choose(*(shared[kind, name] if alike else [column])).items():
                    entries.append((index, places[kind].setdefault((name, role), len(places[kind])), column, ramp))
        table = np.zeros((4, len(tokens), max([1, *map(len, places.values())])))
        for index, place, column, ramp in entries:
            table[:, index, place] = column, *ramp
        return cls(
            rows.dtype,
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
        """[columns, batch] to float32 [1, tokens, batch, inputs]."""
        limit = self.limit[..., None]
        ramps = ((columns[self.column] - self.shift[..., None]) * self.scale[..., None]).clamp(-limit, limit)
        return ramps.float().transpose(1, 2)[None]


def share_units(tokens: Sequence[Token], rows: np.ndarray) -> bool:
    """Whether, going by examples [rows, columns], tokens of one kind measure each input in the same units."""
    return all(in_same_units(list(rows[:, columns].T)) for columns in _columns_by_input(tokens).values())


def _columns_by_input(tokens: Sequence[Token]) -> dict[tuple[Hashable, Hashable], list[int]]:
    shared = defaultdict(list)
    for kind, inputs in tokens:
        for name, column in inputs.items():
            shared[kind, name].append(column)
    return shared


def _open_ramps(examples: np.ndarray, slack: float) -> Ramps:
    ramps = _ramps(examples, slack)
    if "score" in ramps:
        return ramps
    scale = scale_of(examples)
    return {"score": (float(scale.mean), 1 / (float(scale.high - scale.low) or 1), CLIP), **ramps}


def _ramps(examples: np.ndarray, slack: float) -> Ramps:
    """The inputs that one feature gives. A constant gives none."""
    values, steps = few_values(examples, slack), Ramps()
    if values is not None and len(values) <= MOST_STEPS:
        for rank, (low, high) in enumerate(pairwise(values.tolist())):
            if len(values) == 2:
                return {"flag": ((low + high) / 2, 2 / (high - low), 1.0)}
            steps[rank] = (low + high) / 2, 1 / (high - low), 0.5
        if not steps:
            return {}
    elif (special := sentinel(examples)) is not None:
        gap = max(10 * slack, 2 * float(np.spacing(examples.dtype.type(abs(special)))))
        sides = {"below": special - gap, "above": special + gap}
        steps = {side: (at, 1 / gap, 0.5) for side, at in sides.items() if examples.min() < at < examples.max()}
    scale = scale_of(examples)
    # The score cannot tell far values apart, such as the flows of a pump that mostly rests.
    if len(np.unique(examples[(examples < scale.low) | (examples > scale.high)])) > 1:
        steps["wide score"] = float(scale.mean), 2 / float(abs(examples - scale.mean).max()), CLIP
    return {"score": (float(scale.mean), 1 / (float(scale.std) or np.inf), CLIP), **steps}
