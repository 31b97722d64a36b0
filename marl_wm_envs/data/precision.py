"""Keeps values apart that float32 would merge."""

from dataclasses import replace

import numpy as np

from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.observed_spaces import with_floats

LARGEST = np.finfo(np.float32).max
MERGED = "whole numbers that even float64 cannot tell apart"
MERGED_CURE = "Subtract an origin from them, or use a coarser unit"


def in_double_precision(spec: TaskSpec) -> TaskSpec:
    return replace(
        spec,
        observation_spaces={agent: with_floats(space, np.float64) for agent, space in spec.observation_spaces.items()},
        action_spaces={agent: with_floats(space, np.float64) for agent, space in spec.action_spaces.items()},
        state_space=with_floats(spec.state_space, np.float64),
        double_precision=True,
    )


def merged_integers(values: np.ndarray) -> tuple[int, int] | None:
    """The row and column of one of `values` [rows, columns] that float64 would merge with another."""
    if values.dtype.kind not in "iu" or values.size == 0:
        return None
    for column in np.flatnonzero((values.max(0) > 2**53) | (values.min(0).astype(float) < -(2**53))):
        distinct, rows = np.unique(values[:, column], return_index=True)
        if (same := np.diff(distinct.astype(float)) == 0).any():
            return int(rows[same.argmax() + 1]), int(column)
    return None
