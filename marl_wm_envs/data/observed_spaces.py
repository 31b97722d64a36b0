"""Makes a declared space hold the values that an environment really gave."""

from itertools import accumulate

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.spaces import flat_bounds, flat_size, leaves, with_leaves


def holding(space: spaces.Space, low: np.ndarray, high: np.ndarray) -> spaces.Space:
    """`space`, widened where `low` or `high` [features or more] lies outside it."""
    starts = accumulate(map(flat_size, leaves(space)), initial=0)
    return with_leaves(space, lambda leaf: _holding(leaf, low[(start := next(starts)) :], high[start:]))


def _holding(space: spaces.Space, low: np.ndarray, high: np.ndarray) -> spaces.Space:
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

    def changed(leaf: spaces.Space) -> spaces.Space:
        if isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating):
            return _box(np.array([leaf.low, leaf.high]), dtype)
        return leaf

    return with_leaves(space, changed)


def _box(bounds: np.ndarray, dtype: type) -> spaces.Box:
    return spaces.Box(np.array(bounds[0], dtype), np.array(bounds[1], dtype), dtype=dtype)
