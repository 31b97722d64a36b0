"""The part of a task that is exact: what never changes, and what follows linearly from something else."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.scaling import scale_of, tolerance
from marl_wm_envs.nn.tables import SparseLinear, Tables
from marl_wm_envs.world_model.dynamics.ensemble.constraints import LinearConstraint, exact_constraints
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns


class Structure(Tables):
    """One row per column of a frame. A column that is neither `static`, `stepped` nor `derived` is learned."""

    static: Tensor  # keeps its value through an episode
    stepped: Tensor  # follows from the frame and the actions before it
    derived: Tensor  # follows from other columns of its own frame
    step_constraints: SparseLinear
    frame_constraints: SparseLinear
    whole: Tensor
    bounds: Tensor  # [2, columns], of the spaces
    reach: Tensor  # [2, columns]: the logged range and as much again on each side, which stops a runaway
    std: Tensor

    @classmethod
    def fit(cls, columns: StepColumns, steps: Transitions) -> tuple[Self, np.ndarray]:
        """Also gives the difference that counts as rounding, [frame columns]."""
        size, state_size, valid = columns.format.size, columns.format.spec.state_size, steps.valid
        before, after = steps.inputs[:, :size], steps.after
        frames = np.concatenate([before, after[steps.logged]])
        present = np.concatenate([columns.shown(torch.from_numpy(steps.acting)).T.numpy(), valid[steps.logged]])

        seen = [frames[rows | ~rows.any(), column] for column, rows in enumerate(present.T)]
        changes = np.where(valid & present[: len(valid)], after - before, 0)
        slack = np.array([tolerance(values, moves) for values, moves in zip(seen, changes.T, strict=True)])
        static = ((abs(after - before) <= slack) | ~valid).all(0)
        in_state = np.arange(size) < state_size
        # A state may be reset to values that break a coincidence of the logs, so its static columns stay copies.
        derived = {
            c: constraint
            for c, constraint in _constraints(frames, present, slack, size, 0).items()
            if not (static[c] and in_state[c])
        }
        is_derived = np.isin(np.arange(size), list(derived))

        actions = np.concatenate([columns.actions.ravel(), columns.alive])
        causes = np.concatenate([columns.frames[:, :state_size].ravel(), actions])
        stepped = _step_constraints(steps, causes, np.flatnonzero(in_state & ~static & ~is_derived), slack)
        # The state can stand in for an action that the logs took only in one situation. Other play would break that.
        for column, constraint in _step_constraints(steps, actions, np.array(list(stepped), int), slack).items():
            stepped[column] = min(constraint, stepped[column], key=lambda found: len(found.terms))

        bounds, (low, high) = columns.format.bounds(), np.transpose([(values.min(), values.max()) for values in seen])
        structure = cls(
            frames.dtype,
            static=static & ~is_derived,
            stepped=np.isin(np.arange(size), list(stepped)),
            derived=is_derived,
            step_constraints=_with_copies(stepped, size, frames.dtype),
            frame_constraints=_with_copies(derived, size, frames.dtype),
            whole=(frames == frames.round()).all(0),
            bounds=bounds,
            reach=np.clip([2 * low - high, 2 * high - low], *bounds),
            std=[scale_of(values).std for values in seen],
        )
        return structure, slack

    @property
    def learned(self) -> np.ndarray:
        """[frame columns]"""
        return ~(self.static | self.stepped | self.derived).cpu().numpy()

    def fixed_by_state(self, state_size: int) -> np.ndarray:
        """[frame columns]: the state, and what is derived from it alone."""
        return ((self.frame_constraints.index < state_size) | (self.frame_constraints.weight == 0)).all(1).cpu().numpy()

    def step(self, before: Tensor) -> Tensor:
        """The next frame [frame columns, batch] as far as constraints give it; other columns keep their values."""
        after = self.step_constraints(before)
        return torch.where(self.stepped[:, None], self._tidy(after, self.reach), after)

    def derive(self, frame: Tensor) -> Tensor:
        """`frame` [frame columns, batch] with its derived columns brought up to date."""
        return torch.where(self.derived[:, None], self._tidy(self.frame_constraints(frame), self.bounds), frame)

    def _tidy(self, frame: Tensor, limits: Tensor) -> Tensor:
        return torch.where(self.whole[:, None], frame.round(), frame).clamp(*limits[..., None])


def _step_constraints(
    steps: Transitions, causes: np.ndarray, wanted: np.ndarray, slack: np.ndarray
) -> dict[int, LinearConstraint]:
    """For those of the next frame's columns `wanted` that follow from the step columns `causes`."""
    if not len(wanted) or not steps.logged.any():
        return {}
    rows = np.column_stack([steps.inputs[:, causes], steps.after[:, wanted]])[steps.logged]
    usable = np.pad(steps.valid[:, wanted], ((0, 0), (len(causes), 0)), constant_values=True)[steps.logged]
    slacks = np.concatenate([tolerance(rows[:, : len(causes)]), slack[wanted]])
    return {
        int(wanted[index - len(causes)]): LinearConstraint(
            {causes[c]: w for c, w in constraint.terms.items()}, constraint.bias
        )
        for index, constraint in _constraints(rows, usable, slacks, len(causes), len(causes)).items()
    }


def _constraints(
    rows: np.ndarray, valid: np.ndarray, slack: np.ndarray, regressors: int, first_target: int
) -> dict[int, LinearConstraint]:
    """Constraints found where everyone is present, and kept if they hold wherever their column is `valid`."""
    complete = valid.all(1)
    if not complete.any():
        return {}
    return {
        column: constraint
        for column, constraint in exact_constraints(rows[complete], regressors, first_target, slack).items()
        if (abs(constraint(rows) - rows[:, column]) <= 10 * slack[column])[valid[:, column]].all()
    }


def _with_copies(constraints: Mapping[int, LinearConstraint], size: int, dtype: np.dtype) -> SparseLinear:
    filled = [constraints.get(column, LinearConstraint({column: 1.0})) for column in range(size)]
    return SparseLinear.of(
        [constraint.terms for constraint in filled], [constraint.bias for constraint in filled], dtype
    )
