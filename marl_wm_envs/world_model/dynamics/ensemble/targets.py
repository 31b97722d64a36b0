"""Reads off the logs what each predicted column can do: which values it takes, and how it may change."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from marl_wm_envs.core.scaling import FAR, fences, few_values, nearest, sentinel, tolerance
from marl_wm_envs.nn.tables import SparseLinear, Tables
from marl_wm_envs.world_model.dynamics.ensemble.constraints import MOST_REGRESSORS, LinearConstraint, usual_constraint

# The classes of a continuous column.
CONSTRAINED, UNCHANGED, SENTINEL, MOVED = range(4)
# Something is ruled out only when it was never seen in this many chances.
EVIDENCE = 200
# A feature that the network alone moves in this share of the steps has nothing else to hold it back.
ALWAYS_MOVED = 0.95
TAIL = 0.001
# Where more tokens share a feature, all are searched for a linear constraint only if one of the first few has one.
MANY_TOKENS, FIRST_FEW = 12, 3


class Examples(NamedTuple):
    """A predictor's training data."""

    inputs: np.ndarray  # [rows, input columns]
    outputs: np.ndarray  # [rows, output columns]
    valid: np.ndarray  # [rows, output columns]
    given: np.ndarray  # [rows, output columns]: whether later columns are conditioned on this one


class Target(NamedTuple):
    """An output column to predict from a token. Targets with one `feature` share weights.

    `previous`, `condition` and `regressors` are input columns: its last value, a flag on which its possible changes
    depend, and what a linear constraint for it may use. With `after_first`, the flag is the first target instead.
    """

    column: int
    token: int
    feature: Hashable
    previous: int | None = None
    condition: int | None = None
    regressors: Sequence[int] = ()
    after_first: bool = False


class Targets(Tables):
    """One row per predicted column, token by token. `classes` is the most that any column has."""

    column: Tensor
    token: Tensor
    feature: Tensor
    previous: SparseLinear
    constraint: SparseLinear  # the previous value where there is no constraint
    # [columns, 2]. A constraint that gives more or less has read a code such as -999, and yields to the mean.
    constraint_limits: Tensor
    condition: SparseLinear
    after_first: Tensor
    continuous: Tensor
    whole: Tensor  # only whole numbers were seen
    values: Tensor  # [columns, classes]
    allowed_classes: Tensor  # [columns, condition, classes]
    allowed_moves: Tensor  # [columns, condition, (down, none, up)]
    marked: Tensor  # a value that later columns get a flag for, such as no health left
    slack: Tensor
    mean: Tensor
    std: Tensor
    move_size: Tensor  # the typical distance from the constraint, where it fails
    low: Tensor
    high: Tensor
    temperature: Tensor  # of the classes, calibrated on held-out data
    widening: Tensor  # of the Gaussians, likewise

    @classmethod
    def fit(cls, targets: Sequence[Target], examples: Examples, bounds: np.ndarray, alike: bool) -> Self:
        """`bounds` [2, output columns] limit what is sampled. Targets of one feature share statistics if `alike`."""
        targets, dtype = list(targets), examples.outputs.dtype
        by_feature = defaultdict(list)
        for index, target in enumerate(targets):
            by_feature[target.feature].append(index)
        rows: list[dict[str, Any]] = [{} for _ in targets]
        features: dict[Hashable, int] = {}
        for feature, members in by_feature.items():
            apart = not alike and all(examples.valid[:, targets[index].column].any() for index in members)
            hopeful = len(members) <= MANY_TOKENS
            for place, group in enumerate([[index] for index in members] if apart else [members]):
                chosen = [
                    targets[i] if hopeful or place < FIRST_FEW else targets[i]._replace(regressors=()) for i in group
                ]
                described = _describe(chosen, examples, targets[0].column)
                hopeful |= any(row["constraint"] is not row["previous"] for row in described)
                for index, row in zip(group, described, strict=True):
                    rows[index] = row | {"feature": features.setdefault((feature, row["continuous"]), len(features))}
        classes = max(len(row["values"]) for row in rows)
        for row in rows:
            missing = classes - len(row["values"])
            row["values"] = np.pad(row["values"], (0, missing), "edge")
            row["allowed_classes"] = np.pad(row["allowed_classes"], ((0, 0), (0, missing)))
        tables: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
        for name in ("previous", "constraint"):
            tables[name] = SparseLinear.of(
                [constraint.terms for constraint in tables[name]],
                [constraint.bias for constraint in tables[name]],
                dtype,
            )
        columns = [target.column for target in targets]
        low, high = np.transpose(tables.pop("reach")).clip(*bounds[:, columns])
        return cls(
            dtype,
            **tables,
            column=columns,
            token=[target.token for target in targets],
            condition=SparseLinear.of([{} if t.condition is None else {t.condition: 1.0} for t in targets]),
            after_first=[target.after_first for target in targets],
            low=low,
            high=high,
            temperature=np.ones(len(targets)),
            widening=np.ones(len(targets)),
        )


def _describe(targets: Sequence[Target], examples: Examples, first_column: int) -> list[dict[str, Any]]:
    """The table rows of targets that are one feature."""
    inputs, outputs, valid, _ = examples

    def pooled(per_target: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([array[valid[:, t.column]] for array, t in zip(per_target, targets, strict=True)])

    after = pooled([outputs[:, target.column] for target in targets])
    seen, changes = after, None
    if targets[0].previous is not None:
        lasts = pooled([inputs[:, target.previous] for target in targets])
        seen, changes = np.concatenate([after, lasts]), after - lasts
    slack = float(tolerance(seen, changes))
    values = few_values(seen, slack)
    special = sentinel(after) if values is None else float(values[0])
    usual = _without_code(seen, special) if values is None else seen
    mean = float(usual.mean(dtype=float))
    previous = [
        LinearConstraint({}, mean) if t.previous is None else LinearConstraint({t.previous: 1.0}) for t in targets
    ]
    before = pooled([constraint(inputs) for constraint in previous])
    constraints = []
    for target, fallback in zip(targets, previous, strict=True):
        # Rows on the sentinel, such as an absent entity's, would hide the constraint of the others.
        rows = np.flatnonzero(valid[:, target.column] & (outputs[:, target.column] != special))
        rows = rows[:: max(1, len(rows) // 4000)]
        constraints.append(_usual_constraint(target, examples, rows, slack) or fallback)
    constrained, span = pooled([constraint(inputs) for constraint in constraints]), float(np.ptp(usual))
    constraint_limits = usual.min() - FAR * span, usual.max() + FAR * span
    if not (astray := (constrained < constraint_limits[0]) | (constrained > constraint_limits[1])).any():
        constraint_limits = -np.inf, np.inf
    residual = after - np.where(astray, mean, constrained)
    reach = -np.inf, np.inf
    if values is None:
        table = np.array([0, 0, mean if special is None else special, 0])
        hits = [abs(residual) <= slack, abs(after - before) <= slack, abs(after - table[SENTINEL]) <= slack]
        classes, moves = np.select(hits, [CONSTRAINED, UNCHANGED, SENTINEL], MOVED), np.ones(len(after), int)
        residual = residual[classes == MOVED]
        if targets[0].previous is not None and len(residual) > ALWAYS_MOVED * len(after):
            reach = tail_reach(seen)
    else:
        table, classes = values, nearest(values, after)
        moves = np.sign(classes - nearest(values, before)) + 1

    flags = pooled([_flag(target, examples, first_column) for target in targets])
    allowed_classes, allowed_moves = np.ones((2, len(table)), bool), np.ones((2, 3), bool)
    for flag in (0, 1):
        if (flags == flag).sum() >= EVIDENCE:
            allowed_classes[flag] = np.bincount(classes[flags == flag], minlength=len(table)) > 0
            allowed_moves[flag] = np.bincount(moves[flags == flag], minlength=3) > 0
    std = max((usual - usual[0]).std(dtype=float), slack)
    lowest = seen.min()
    marked = lowest if (seen == lowest).mean() >= 0.01 or special is None else special
    shared = {
        "continuous": values is None,
        "whole": bool((seen == seen.round()).all()),
        "values": table,
        "allowed_classes": allowed_classes,
        "allowed_moves": allowed_moves,
        "reach": reach,
        "constraint_limits": constraint_limits,
        "marked": marked,
        "slack": slack,
        "mean": mean,
        "std": std,
        "move_size": np.sqrt(np.mean(residual**2)) if residual.any() else std,
    }
    return [
        shared | {"previous": last, "constraint": constraint}
        for last, constraint in zip(previous, constraints, strict=True)
    ]


def _usual_constraint(target: Target, examples: Examples, rows: np.ndarray, slack: float) -> LinearConstraint | None:
    """From the `rows` of the examples. Only the regressors are copied, since a step may have thousands of columns."""
    if not 0 < len(columns := np.array(target.regressors)) <= MOST_REGRESSORS:
        return None
    inputs, values = examples.inputs[np.ix_(rows, columns)], examples.outputs[rows, target.column]
    found = usual_constraint(inputs, values, range(len(columns)), slack)
    return found and found._replace(terms={int(columns[index]): weight for index, weight in found.terms.items()})


def _without_code(seen: np.ndarray, special: float | None) -> np.ndarray:
    """`seen` [rows] without a sentinel that lies far from the rest."""
    low, high = fences(seen)
    return seen if special is None or low <= special <= high else seen[seen != special]


def tail_reach(seen: np.ndarray) -> tuple[float, float]:
    """The range of `seen`, and as much again as each of its tails is long. At a hard limit, a tail has no length.

    >>> tail_reach(np.array([0.0] * 500 + [1.0] * 500 + [3.0]))
    (0.0, 5.0)
    """
    ordered = np.sort(seen)
    depth = min(max(round(TAIL * len(seen)), EVIDENCE), len(seen) - 1)
    return float(2 * ordered[0] - ordered[depth]), float(2 * ordered[-1] - ordered[-1 - depth])


def _flag(target: Target, examples: Examples, first_column: int) -> np.ndarray:
    if target.after_first:
        return examples.outputs[:, first_column] > 0.5
    return (
        np.zeros(len(examples.inputs), bool) if target.condition is None else examples.inputs[:, target.condition] > 0.5
    )
