"""How far the logs reach. Members can agree beyond them, and constraints never disagree, so this is measured apart."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.scaling import scale_of, tolerance
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns

LARGEST_EXCESS = 100.0


class LoggedRange(Tables):
    """One row for each feature of the state and the observations, and then for each axis of a Box action."""

    column: Tensor  # among those known before a step
    owner: Tensor  # the agent without whom it is blank, or -1
    low: Tensor
    high: Tensor
    std: Tensor

    @classmethod
    def fit(cls, columns: StepColumns, parts: Sequence[Transitions]) -> Self:
        watched, rows = _watched(columns), []
        for column, owner in watched:
            seen = [part.inputs[part.acting[:, owner] | (owner < 0), column] for part in parts]
            if column < columns.format.size:
                seen += [part.after[part.valid[:, column], column] for part in parts]
            if len(values := np.concatenate(seen)):
                slack = max(float(tolerance(values)), 1e-6 * float(abs(values).max()) * (not np.ptp(values)))
                rows.append((values.min() - slack, values.max() + slack, max(float(scale_of(values).std), slack)))
            else:
                rows.append((-np.inf, np.inf, 1.0))
        return cls._of(columns, *np.transpose(rows))

    @classmethod
    def unknown(cls, columns: StepColumns) -> Self:
        """One that nothing lies outside."""
        ones = np.ones(len(_watched(columns)))
        return cls._of(columns, -np.inf * ones, np.inf * ones, ones)

    @classmethod
    def _of(cls, columns: StepColumns, low: np.ndarray, high: np.ndarray, std: np.ndarray) -> Self:
        column, owner = np.transpose(_watched(columns))
        return cls(columns.format.spec.dtype, column=column, owner=owner, low=low, high=high, std=std)

    def excess(self, before: Tensor, alive: Tensor) -> Tensor:
        """[batch]: the furthest that a column of `before` [columns, batch] lies outside, in standard deviations."""
        values, present = before[self.column], nn.functional.pad(alive, (0, 1), value=True).T[self.owner]
        outside = torch.maximum(self.low[:, None] - values, values - self.high[:, None]).clamp(min=0)
        return torch.where(present, (outside / self.std[:, None]).clamp(max=LARGEST_EXCESS), 0).amax(0)

    def action_bounds(self, columns: StepColumns) -> np.ndarray:
        """The spec's, [2, agents, widest action], with each Box narrowed to the logged actions."""
        spec, limits = columns.format.spec, torch.stack([self.low, self.high]).cpu().numpy()
        boxes = (np.arange(max(spec.action_sizes)) < np.array(spec.action_sizes)[:, None]).T & ~spec.full_masks.any(1)
        bounds = spec.action_bounds.copy()
        bounds[:, boxes.T] = limits[:, columns.format.observation_offsets[-1] :].clip(*bounds[:, boxes.T])
        return bounds


def _watched(columns: StepColumns) -> list[tuple[int, int]]:
    format, spec = columns.format, columns.format.spec
    features = [(column, format.owners[column]) for column in range(format.observation_offsets[-1])]
    return features + [
        (columns.actions[0, agent, axis], agent)
        for agent, (count, size) in enumerate(zip(spec.action_counts, spec.action_sizes, strict=True))
        for axis in range(0 if count else size)
    ]
