"""Which environments a view or a stream shows in float64. Most simulators that declare it lose nothing in float32."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_envs.core.arrays import pack_observations
from marl_wm_envs.core.env import Observations
from marl_wm_envs.core.spaces import flat_bounds, flatten, is_wide
from marl_wm_envs.core.spec import TaskSpec

LARGE = 2**16  # from here on, float32 cannot hold hundredths
WHOLE, WHOLE_IN_DOUBLE = 2**24, 2**53  # nor whole numbers
FAR = 100  # bounds that lie this many of their spans from zero waste two of float32's seven digits


def shown_spec(env: ParallelEnv, spec: TaskSpec, observations: Observations, has_state: bool) -> TaskSpec:
    """`spec`, of an `env` that was just reset, with `double_precision` only if its values or bounds call for it."""
    if not spec.double_precision or getattr(getattr(env, "task_spec", None), "double_precision", False):
        return spec
    packed = pack_observations(spec, observations, {})[0]
    values = [row for row, agent in zip(packed, spec.agents, strict=True) if is_wide(spec.observation_spaces[agent])]
    if has_state and is_wide(spec.state_space):
        values.append(flatten(spec.state_space, env.state(), np.float64))
    declared = [*spec.observation_spaces.values(), *spec.flat_action_spaces, *[spec.state_space] * has_state]
    bounds = [flat_bounds(space, np.float64) for space in declared if is_wide(space)]
    return replace(spec, double_precision=any(map(are_large, values)) or any(map(_are_demanding, bounds)))


def are_large(values: Any) -> bool:
    """Whether some are too large for float32, and have not been rounded to it already."""
    if isinstance(values, Mapping | tuple):
        return any(map(are_large, values.values() if isinstance(values, Mapping) else values))
    values = np.asarray(values)
    wide = values.dtype.kind in "iuf" and not np.can_cast(values.dtype, np.float32)
    return wide and bool((np.isfinite(values) & (abs(values) >= LARGE)).any())


def _are_demanding(bounds: np.ndarray) -> bool:
    """Of [2, features]. Vast ones, and wide ones around zero, only stand in for infinity."""
    low, high = bounds[:, (abs(bounds) <= WHOLE_IN_DOUBLE).all(0) & (bounds[0] < bounds[1])]
    size = np.maximum(-low, high)
    return bool(((size > FAR * (high - low)) | ((size > WHOLE) & (low >= 0))).any())


def box_dtype(spec: TaskSpec) -> type:
    """Of its Box actions in a view. Timestamps among the observations are no reason to widen them."""
    return spec.dtype if any(map(is_wide, spec.flat_action_spaces)) else np.float32


def shown_as(values: np.ndarray, dtype: type) -> np.ndarray:
    """A copy. The spaces are fixed by now, so a loss that the first reset did not foretell can only be named."""
    shown: np.ndarray = values.astype(dtype)
    if shown.itemsize < values.itemsize and ((abs(values) > WHOLE) & (values != shown)).any():
        warnings.warn(
            f"values beyond {WHOLE:,} are rounded to float32, since the first reset showed none that large: "
            "give their space finite bounds, from zero or more, to have them in float64",
            stacklevel=2,
        )
    return shown
