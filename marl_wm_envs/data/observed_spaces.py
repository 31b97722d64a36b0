"""Makes a declared space hold the values that an environment really gave."""

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.spaces import MASK_KEY, flat_bounds, flat_size


def holding(space: spaces.Space, low: np.ndarray, high: np.ndarray) -> spaces.Space:
    """`space`, widened where `low` or `high` [features or more] lies outside it."""
    if isinstance(space, spaces.Dict):
        parts, start = [], 0
        for key, part in space.items():
            parts.append((key, part if key == MASK_KEY else holding(part, low[start:], high[start:])))
            start += 0 if key == MASK_KEY else flat_size(part)
        return spaces.Dict(parts)
    low, high, declared = low[: flat_size(space)], high[: flat_size(space)], flat_bounds(space, low.dtype.type)
    if (low >= declared[0]).all() and (high <= declared[1]).all():
        return space
    declared = flat_bounds(space, np.float64)
    bounds = np.reshape([np.minimum(declared[0], low), np.maximum(declared[1], high)], (2, *(space.shape or ())))
    if np.issubdtype(space.dtype, np.floating):
        return _box(bounds, np.promote_types(np.dtype(space.dtype), low.dtype).type)
    bounds = np.array([np.floor(bounds[0]), np.ceil(bounds[1])])
    if abs(bounds).max() >= 2**62:
        return _box(bounds, np.float64)
    whole = bounds.astype(np.int64)
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(whole[1] - whole[0] + 1, start=whole[0])
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(whole[1] - whole[0] + 1, start=whole[0])
    return _box(whole, np.dtype(space.dtype).type if (whole.astype(space.dtype) == whole).all() else np.int64)


def with_floats(space: spaces.Space, dtype: type) -> spaces.Space:
    """`space` with each of its Boxes of floats in `dtype`."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, part if key == MASK_KEY else with_floats(part, dtype)) for key, part in space.items()]
        )
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return _box(np.array([space.low, space.high]), dtype)
    return space


def _box(bounds: np.ndarray, dtype: type) -> spaces.Box:
    return spaces.Box(np.array(bounds[0], dtype), np.array(bounds[1], dtype), dtype=dtype)
