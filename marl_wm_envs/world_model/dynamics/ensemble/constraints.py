"""Finds what is exactly linear in the logs, so that no network has to approximate it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from marl_wm_envs.core.scaling import tolerance

ROWS_PER_REGRESSOR = 4
MOST_REGRESSORS = 128
RESOLVED = 1e-7  # of a column's standard deviation: the least residual that a covariance in float64 can show


class LinearConstraint(NamedTuple):
    """A value as `bias` plus a weighted sum of columns."""

    terms: dict[int, float]
    bias: float = 0.0

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """[rows, columns] to [rows]."""
        return rows[:, list(self.terms)] @ np.array(list(self.terms.values())) + self.bias


def exact_constraints(
    rows: np.ndarray, regressors: int, first_target: int = 0, slack: np.ndarray | None = None
) -> dict[int, LinearConstraint]:
    """A constraint for each column from `first_target` on that earlier ones, among the first `regressors`, fix.

    `slack` [columns] is the difference that counts as rounding.
    """
    mean, slack = rows.mean(0, dtype=float), tolerance(rows) if slack is None else slack
    mean = np.where(np.ptp(rows, axis=0) > 0, mean, rows[0])  # a constant's, free of the sum's rounding
    covariance = np.zeros((rows.shape[1], rows.shape[1]))
    for start in range(0, len(rows), 8192):
        centred = rows[start : start + 8192] - mean
        covariance += centred.T @ centred / len(rows)
    std = np.sqrt(covariance.diagonal())

    # A Cholesky factorisation that skips each column which adds nothing to those before it.
    basis: list[int] = []
    factor, dependent = np.zeros((min(regressors, len(std)), len(std))), []
    for column in range(len(std)):
        shared = factor[: len(basis), column]
        residual = np.sqrt(max(covariance[column, column] - shared @ shared, 0))
        if residual > max(slack[column] / 4, RESOLVED * std[column]):
            if column < regressors:
                later = covariance[column, column + 1 :] - shared @ factor[: len(basis), column + 1 :]
                factor[len(basis), column:] = np.append(residual, later / residual)
                basis.append(column)
        elif column >= first_target and (len(rows) > ROWS_PER_REGRESSOR * len(basis) or std[column] == 0):
            dependent.append(column)

    factor, constraints = factor[: len(basis)], {}
    solved = scipy.linalg.solve_triangular(factor[:, basis], factor[:, dependent], check_finite=False)
    for column, weights in zip(dependent, solved.T, strict=True):
        kept = np.array(basis, int)[abs(weights) * std[basis] > slack[column]]
        constraint = _tidy_constraint(rows, rows[:, column], kept, slack[column])
        if abs(constraint(rows) - rows[:, column]).max() <= 10 * slack[column]:
            constraints[column] = constraint
    return constraints


def usual_constraint(
    rows: np.ndarray, values: np.ndarray, regressors: Sequence[int], slack: float
) -> LinearConstraint | None:
    """A constraint that gives most of `values` [rows] within `slack`, as for a body that now and then collides."""
    if not 0 < len(regressors) <= MOST_REGRESSORS or len(values) < 4 * ROWS_PER_REGRESSOR * len(regressors):
        return None
    stride = max(1, len(values) // 2000)
    rows, values, columns = rows[::stride], values[::stride].astype(float), np.array(regressors)
    std = (rows[:, columns] - rows[0, columns]).std(0, dtype=float)
    columns, std = columns[std > 0], std[std > 0]
    design = np.column_stack([(rows[:, columns] - rows[:, columns].mean(0, dtype=float)) / std, np.ones(len(rows))])
    trust, centred = np.ones(len(rows)), values - values.mean()
    for attempt in range(24):  # least absolute deviations first, then ever less patience with outliers
        weighted = design.T * trust / trust.sum()
        weights = np.linalg.solve(weighted @ design + 1e-10 * np.eye(len(weighted)), weighted @ centred)
        errors = abs(design @ weights - centred)
        trust = 1 / np.maximum(errors, max(slack, np.quantile(errors, 0.3))) ** (1 if attempt < 10 else 2)
    if (fits := errors <= slack).mean() < 0.4:
        return None
    return _tidy_constraint(rows[fits], values[fits], columns[abs(weights[:-1]) > slack], slack)


def _tidy_constraint(rows: np.ndarray, values: np.ndarray, columns: np.ndarray, slack: float) -> LinearConstraint:
    """Least squares on `columns`, with round numbers where they fit, so that a copy stays a copy for ever."""
    chosen = rows[:, columns].astype(float)
    means, mean = chosen.mean(0), values.mean(dtype=float)
    std = np.where(np.ptp(chosen, axis=0) > 0, chosen.std(0), np.inf)
    weights = np.linalg.lstsq((chosen - means) / std, values - mean, rcond=1e-7)[0] / std
    weights = np.where(abs(weights - weights.round(3)) < slack / 10 / std, weights.round(3), weights)
    bias = float(mean - means @ weights)
    terms = {int(column): float(weight) for column, weight in zip(columns, weights, strict=True) if weight}
    return LinearConstraint(terms, round(bias, 3) if abs(bias - round(bias, 3)) < slack / 10 else bias)
