"""The supported Gymnasium spaces, as flat vectors and as plain data.

A discrete value takes one column. A Dict's mask is kept apart from the vector.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import SpaceError

MASK_KEY = "action_mask"
MAX_FEATURES = 4096
MAX_GRID_SIDE = 15
CONTAINERS = (spaces.Dict, spaces.Tuple)


def check_observation_space(space: spaces.Space, owner: str) -> None:
    if isinstance(space, CONTAINERS):
        if not parts(space):
            raise SpaceError(f"{owner} is a {type(space).__name__} that holds no features: {space}")
        for _, part in _items(space):
            check_observation_space(part, owner)
    elif not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise SpaceError(
            f"{owner} is the unsupported space {space}: use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or "
            "Tuple of them"
        )
    elif _is_image(space):
        raise SpaceError(
            f"{owner} has shape {space.shape}: images are unsupported, and a grid has at most {MAX_GRID_SIDE} cells "
            "a side. Encode them as feature vectors"
        )
    if flat_size(space) > MAX_FEATURES:
        raise SpaceError(f"{owner} has {flat_size(space)} features, more than the limit of {MAX_FEATURES}")


def _is_image(space: spaces.Space) -> bool:
    """The longest axis may be a grid's channels, so the second longest decides."""
    shape = space.shape or ()
    return (len(shape) > 2 or (len(shape) == 2 and space.dtype == np.uint8)) and sorted(shape)[-2] > MAX_GRID_SIDE


def _items(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def parts(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space]]:
    """With their keys or indices, and without a mask."""
    return [(key, part) for key, part in _items(space) if key != MASK_KEY]


def leaves(space: spaces.Space) -> list[spaces.Space]:
    """The arrays in it, in the vector's order."""
    return [leaf for _, part in parts(space) for leaf in leaves(part)] if isinstance(space, CONTAINERS) else [space]


def with_leaves(space: spaces.Space, change: Callable[[spaces.Space], spaces.Space]) -> spaces.Space:
    """`change` is called on each of its `leaves` in order."""
    if not isinstance(space, CONTAINERS):
        return change(space)
    items = [(key, part if key == MASK_KEY else with_leaves(part, change)) for key, part in _items(space)]
    return spaces.Dict(items) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in items)


def flat_size(space: spaces.Space) -> int:
    if (shape := space.shape) is not None:
        return math.prod(shape)
    return sum(map(flat_size, leaves(space))) if isinstance(space, CONTAINERS) else 1


def is_wide(space: spaces.Space) -> bool:
    """Whether it is declared to hold values that float32 cannot tell apart."""
    if isinstance(space, CONTAINERS):
        return any(map(is_wide, leaves(space)))
    if np.issubdtype(space.dtype, np.floating):
        return not np.can_cast(np.dtype(space.dtype), np.float32)
    return bool(abs(flat_bounds(space, np.float64)).max(initial=0) > 2**24)


def flatten(space: spaces.Space, value: Any, dtype: type = np.float32, rows: tuple[int, ...] = ()) -> np.ndarray:
    """A member of `space` as a new vector [features]. If each array in it begins with the axes `rows`, so does this."""
    if space.shape is None and isinstance(space, CONTAINERS):
        return np.concatenate([flatten(part, value[key], dtype, rows) for key, part in parts(space)], -1)
    return np.array(value, dtype=dtype).reshape(*rows, flat_size(space))


def unflatten(space: spaces.Space, vector: np.ndarray, mask: np.ndarray | None = None) -> Any:
    """The member of `space` that the start of `vector` [..., features] holds. Each array keeps the leading axes."""
    rows = vector.shape[:-1]
    if type(space) is spaces.Box and space.dtype == np.float32:  # the usual case, at a fifth of the cost
        return vector[..., : space.low.size].astype(np.float32).reshape(rows + space.shape)
    if isinstance(space, CONTAINERS):
        value, offset = {}, 0
        for key, part in _items(space):
            if key == MASK_KEY:
                value[key] = unflatten(part, np.ones((*rows, flat_size(part))) if mask is None else mask)
            else:
                value[key] = unflatten(part, vector[..., offset:])
                offset += flat_size(part)
        return value if isinstance(space, spaces.Dict) else tuple(value.values())
    array = vector[..., : flat_size(space)].reshape(rows + (space.shape or ()))
    if not np.issubdtype(space.dtype, np.floating):
        array = np.rint(array)
    array = np.array(array, dtype=space.dtype)
    if isinstance(space, spaces.Box) and space.dtype != np.float32:  # float32 may have rounded past a bound
        return np.asarray(np.clip(array, space.low, space.high))
    return array[()] if isinstance(space, spaces.Discrete) else array


def flat_bounds(space: spaces.Space, dtype: type = np.float32) -> np.ndarray:
    """Lowest and highest values, [2, features]."""
    if isinstance(space, CONTAINERS):
        return np.concatenate([flat_bounds(leaf, dtype) for leaf in leaves(space)], axis=1)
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
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": list(map(to_plain, space))}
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
    if plain["type"] == "Tuple":
        return spaces.Tuple(map(from_plain, plain["parts"]))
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
