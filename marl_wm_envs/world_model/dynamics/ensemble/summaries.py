"""The numbers on which a rule may set a limit. As order statistics, they treat entities of one kind alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from marl_wm_envs.core.scaling import tolerance
from marl_wm_envs.nn.geometry import TIED, Geometry
from marl_wm_envs.world_model.dynamics.ensemble.rules import NORMS, Condition, distances, subsets
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns

SMALL_COUNT, MOST_NEIGHBOURS = 6, 3
MOST_MATCHED = 6  # a matching is checked on every subset
PAIRS_AT_ONCE = 2**20


class Summaries(NamedTuple):
    """A condition holds on a row if its value there is at most its limit."""

    conditions: list[Condition]
    values: np.ndarray  # [conditions, rows]
    slack: np.ndarray  # [conditions]: the difference that counts as rounding

    @classmethod
    def of(
        cls, columns: StepColumns, geometry: Geometry, rows: np.ndarray, rounding: np.ndarray, blind: bool
    ) -> "Summaries":
        """Of the steps `rows` [rows, step columns]. If `blind`, none reads the next frame."""
        frames = [columns.frames[0]] if blind else [columns.after, columns.frames[0]]
        found = list(_of_features(columns, rows, rounding, [*frames, *(() if blind else [columns.change])]))
        for frame, norm in product(frames if geometry.size else [], NORMS):
            chunks = np.array_split(rows, -(-len(rows) * len(columns.entities) ** 2 // PAIRS_AT_ONCE))
            parts = [list(_of_distances(columns, geometry, chunk, int(frame[0]), norm)) for chunk in chunks]
            found += [(same[0][0], np.concatenate([v for _, v in same]), TIED) for same in zip(*parts, strict=True)]
        conditions, values, slack = zip(*found, strict=True)
        return cls(list(conditions), np.stack(values), np.array(slack))


def _counts(size: int, most: int = SMALL_COUNT) -> list[int]:
    """A few, all but one, and all."""
    return [count for count in range(1, size + 1) if count <= most or count >= size - 1]


def _of_features(
    columns: StepColumns, rows: np.ndarray, rounding: np.ndarray, frames: list[np.ndarray]
) -> Iterator[tuple[Condition, np.ndarray, float]]:
    shared: dict[Hashable, list[int]] = defaultdict(list)
    for when, frame in enumerate(frames):
        for entity in columns.entities:
            for feature, column in entity.columns.items():
                shared[entity.kind, feature, when].append(int(frame[column]))
    for index, entity in enumerate(columns.entities):
        for name, column in columns.action_inputs(index).items():
            shared[entity.kind, name].append(int(column))
    groups = [*shared.values(), [columns.last_step]]
    if columns.format.spec.layout is None:  # nothing says that its agents are alike
        groups += [[column] for group in groups if len(group) > 1 for column in group]
    for group in groups:
        ordered = np.sort(rows[:, group], 1)
        slack = max(float(tolerance(ordered.ravel())), rounding[group].max())
        for least in _counts(len(group)):
            yield Condition(group, least), ordered[:, least - 1].copy(), slack


def _of_distances(
    columns: StepColumns, geometry: Geometry, rows: np.ndarray, frame: int, norm: str
) -> Iterator[tuple[Condition, np.ndarray]]:
    kinds: dict[str, list[int]] = defaultdict(list)
    for index, entity in enumerate(columns.entities):
        if entity.position or entity.at_origin:
            kinds[entity.kind].append(index)
    apart = distances(geometry, torch.from_numpy(rows[:, frame : frame + columns.format.size].T), norm).numpy()
    for group, others in product(kinds.values(), repeat=2):
        between = apart[group][:, others]
        nearest, condition = np.sort(between, 1), Condition(group, len(group), norm, frame, others)
        for neighbours in _counts(len(others) - (group == others), MOST_NEIGHBOURS):
            ordered = np.sort(nearest[:, neighbours - 1], 0)
            for least in _counts(len(group)):
                yield condition._replace(least=least, neighbours=neighbours), ordered[least - 1]
        if group != others and 1 < len(group) <= min(len(others), MOST_MATCHED):
            needed = [np.sort(between[list(s)].min(0), 0)[len(s) - 1] for s in subsets(len(group))]
            yield condition._replace(exclusive=True), np.max(needed, 0)
