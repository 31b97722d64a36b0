"""The supported Gymnasium spaces, as flat vectors and as plain data.

A discrete value takes one column. A Dict's mask is kept apart from the vector.
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import SpaceError

MASK_KEY = "action_mask"
MAX_FEATURES = 4096


def check_observation_space(space: spaces.Space, owner: str) -> None:
    if isinstance(space, spaces.Dict):
        if not _parts(space):
            raise SpaceError(f"{owner} is a Dict that holds no features: {space}")
        for part in space.values():
            check_observation_space(part, owner)
    elif not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise SpaceError(
            f"{owner} is the unsupported space {space}: use Box, Discrete, MultiDiscrete, MultiBinary or a Dict of them"
        )
    elif (axes := len(space.shape or ())) > 2 or (axes == 2 and space.dtype == np.uint8):
        raise SpaceError(f"{owner} has shape {space.shape}: images are unsupported, encode them as feature vectors")
    if flat_size(space) > MAX_FEATURES:
        raise SpaceError(f"{owner} has {flat_size(space)} features, more than the limit of {MAX_FEATURES}")


def check_action_space(space: spaces.Space, owner: str) -> None:
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        check_observation_space(space, owner)
    elif not isinstance(space, spaces.Discrete):
        raise SpaceError(f"{owner} is the unsupported space {space}: actions must be Discrete or a Box of floats")
    elif space.n > MAX_FEATURES:
        raise SpaceError(f"{owner} has {space.n} actions, more than the limit of {MAX_FEATURES}")


def _parts(space: spaces.Dict) -> list[tuple[str, spaces.Space]]:
    return [(key, part) for key, part in space.items() if key != MASK_KEY]


def flat_size(space: spaces.Space) -> int:
    if isinstance(space, spaces.Dict):
        return sum(flat_size(part) for _, part in _parts(space))
    return math.prod(space.shape or ())


def is_wide(space: spaces.Space) -> bool:
    """Whether it is declared to hold values that float32 cannot tell apart."""
    if isinstance(space, spaces.Dict):
        return any(is_wide(part) for _, part in _parts(space))
    if np.issubdtype(space.dtype, np.floating):
        return not np.can_cast(np.dtype(space.dtype), np.float32)
    return bool(abs(flat_bounds(space, np.float64)).max(initial=0) > 2**24)


def flatten(space: spaces.Space, value: Any, dtype: type = np.float32) -> np.ndarray:
    """A member of `space` as a new vector [features]."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([flatten(part, value[key], dtype) for key, part in _parts(space)])
    return np.array(value, dtype=dtype).reshape(flat_size(space))


def unflatten(space: spaces.Space, vector: np.ndarray, mask: np.ndarray | None = None) -> Any:
    """The member of `space` that the start of `vector` [features] holds."""
    if type(space) is spaces.Box and space.dtype == np.float32:  # the usual case, at a fifth of the cost
        return vector[: space.low.size].astype(np.float32).reshape(space.shape)
    if isinstance(space, spaces.Dict):
        value, offset = {}, 0
        for key, part in space.items():
            if key == MASK_KEY:
                value[key] = np.ones(part.shape or (), part.dtype) if mask is None else mask.astype(part.dtype)
            else:
                value[key] = unflatten(part, vector[offset:])
                offset += flat_size(part)
        return value
    array = vector[: flat_size(space)].reshape(space.shape or ())
    if not np.issubdtype(space.dtype, np.floating):
        array = np.rint(array)
    array = np.array(array, dtype=space.dtype)
    if isinstance(space, spaces.Box) and space.dtype != np.float32:  # float32 may have rounded past a bound
        return np.asarray(np.clip(array, space.low, space.high))
    return array[()] if isinstance(space, spaces.Discrete) else array


def flat_bounds(space: spaces.Space, dtype: type = np.float32) -> np.ndarray:
    """Lowest and highest values, [2, features]."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([flat_bounds(part, dtype) for _, part in _parts(space)], axis=1)
    bounds: tuple[Any, Any]
    if isinstance(space, spaces.Box):
        bounds = space.low, space.high
    elif isinstance(space, spaces.Discrete):
        bounds = space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        bounds = space.start, space.start + space.nvec - 1
    else:
        bounds = np.zeros(flat_size(space)), np.ones(flat_size(space))
    with np.errstate(over="ignore"):
        return np.array(bounds).reshape(2, -1).astype(dtype)


def widened(bounds: np.ndarray, tolerance: float) -> np.ndarray:
    """`bounds` [2, ...], each moved outwards by a share of its own size, and no wider than float32's range."""
    slack, largest = tolerance * np.maximum(1, abs(bounds.astype(np.float64))), np.finfo(np.float32).max
    return np.clip([bounds[0] - slack[0], bounds[1] + slack[1]], -largest, largest)


def to_plain(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, to_plain(part)] for key, part in space.items()]}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": dtype}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def from_plain(plain: dict[str, Any]) -> spaces.Space:
    if plain["type"] == "Dict":
        return spaces.Dict([(key, from_plain(part)) for key, part in plain["parts"]])
    if plain["type"] == "MultiBinary":
        return spaces.MultiBinary(plain["n"])
    dtype = np.dtype(plain["dtype"]).type
    if plain["type"] == "Box":
        return spaces.Box(np.array(plain["low"], dtype), np.array(plain["high"], dtype), dtype=dtype)
    if plain["type"] == "Discrete":
        return spaces.Discrete(plain["n"], start=plain["start"], dtype=dtype)
    return spaces.MultiDiscrete(plain["nvec"], dtype=dtype, start=plain["start"])


def unbounded(*shape: int, dtype: type = np.float32) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, dtype)
