"""An action of several parts as the one index, or the one vector, that arrays and networks hold."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import SpaceError
from marl_wm_envs.core.spaces import (
    CONTAINERS,
    MAX_FEATURES,
    check_observation_space,
    flat_bounds,
    flat_size,
    is_wide,
    leaves,
    parts,
)

MAX_COMBINATIONS = 256


def is_composite(space: spaces.Space) -> bool:
    return isinstance(space, (*CONTAINERS, spaces.MultiDiscrete, spaces.MultiBinary))


def check_action_space(space: spaces.Space, owner: str) -> None:
    for leaf in leaves(space):
        if not (isinstance(leaf, spaces.Discrete) or is_composite(leaf) or _is_continuous(leaf)):
            raise SpaceError(
                f"{owner} is the unsupported space {space}: actions must be Discrete, MultiDiscrete, MultiBinary, "
                "a Box of floats, or a Dict or Tuple of them"
            )
    check_observation_space(space, owner)
    if isinstance(space, spaces.Discrete) and space.n > MAX_FEATURES:
        raise SpaceError(f"{owner} has {space.n} actions, more than the limit of {MAX_FEATURES}")
    if (entries := sum(count or 1 for count in _counts(space))) > MAX_FEATURES:
        raise SpaceError(f"{owner} has {entries} options in its parts, more than the limit of {MAX_FEATURES}")


def _is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def _counts(space: spaces.Space) -> list[int]:
    """The options of each column; 0 for a Box's."""
    spans = [(_is_continuous(leaf), flat_bounds(leaf, np.float64)) for leaf in leaves(space)]
    return [0 if continuous else int(high - low + 1) for continuous, bounds in spans for low, high in bounds.T]


class ActionCode:
    """Between a composite action's flattened `values` and its code, which is a member of `space`.

    Where all parts are discrete and have few combinations, the code is the combination's index. Otherwise it is a
    vector with a score for each option of each discrete part, of which the highest counts, and each Box as it is.
    """

    def __init__(self, source: spaces.Space) -> None:
        self.source, self.counts = source, _counts(source)
        self._bounds = flat_bounds(source, np.float64)
        ends = np.cumsum([count or 1 for count in self.counts]).tolist()
        self.places = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        """Of each column among the scores, or in the parts' masks joined."""
        self.is_index = all(self.counts) and math.prod(self.counts) <= MAX_COMBINATIONS
        self.space: spaces.Space
        if self.is_index:
            self.space = spaces.Discrete(math.prod(self.counts))
        else:
            bounds = np.where(self.counts, [[0], [1]], self._bounds).repeat(np.diff([0, *ends]), 1)
            dtype = np.float64 if any(map(is_wide, filter(_is_continuous, leaves(source)))) else np.float32
            self.space = spaces.Box(*bounds.astype(dtype), dtype=dtype)

    def holds(self, values: np.ndarray) -> np.ndarray:
        """[..., columns]: false where a discrete part of `values` [..., columns] is none of its options."""
        return np.equal(self.counts, 0) | (values == values.round().clip(*self._bounds))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """[..., columns], which it `holds`, to [..., the code's size]."""
        columns = np.moveaxis(values - np.where(self.counts, self._bounds[0], 0), -1, 0)
        if self.is_index:
            return np.asarray(np.ravel_multi_index(tuple(columns.astype(int)), self.counts))[..., None]
        pairs = zip(columns[..., None], self.counts, strict=True)
        return np.concatenate([column == np.arange(n) if n else column for column, n in pairs], -1, dtype=float)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The inverse, from the start of `codes` [..., the code's size or more]."""
        if self.is_index:
            columns = list(np.unravel_index(codes[..., 0].astype(int), self.counts))
        else:
            pairs = zip(self.places, self.counts, strict=True)
            columns = [codes[..., place].argmax(-1) if n else codes[..., place.start] for place, n in pairs]
        return np.stack(columns, -1) + np.where(self.counts, self._bounds[0], 0)

    def joined_mask(self, mask: Any) -> np.ndarray:
        """[options of all parts], from a mask that is joined already, or is a tuple or dict as the action is."""
        return np.concatenate(_mask_pieces(self.source, mask)) != 0

    def split_mask(self, mask: np.ndarray) -> Any:
        """The inverse, in the form that the space's own `sample` takes."""
        return _sample_mask(self.source, (mask[place].astype(np.int8) for place in self.places))

    def encode_masks(self, masks: np.ndarray) -> np.ndarray:
        """[..., options of all parts] to [..., combinations]."""
        if masks.shape[-1] != sum(self.counts):
            raise ValueError(f"a mask has an entry for each option of each part, {sum(self.counts)} in all")
        legal = np.ones((*masks.shape[:-1], 1), bool)
        for place in self.places:
            part = masks[..., place] != 0
            part |= ~part.any(-1, keepdims=True)  # the environment still wants some value there
            legal = (legal[..., None] & part[..., None, :]).reshape(*masks.shape[:-1], -1)
        return legal

    def decode_mask(self, mask: np.ndarray) -> np.ndarray:
        """The inverse, for one mask. A model's need not be one that parts can express, and then this allows less."""
        if mask.all() or not mask.any():
            return np.full(sum(self.counts), mask[0])
        grid, first = mask.reshape(self.counts), np.unravel_index(mask.argmax(), self.counts)
        kept = [np.arange(count) == option for count, option in zip(self.counts, first, strict=True)]
        for axis, count in enumerate(self.counts):
            kept[axis] = np.ones(count, bool)
            kept[axis] = np.moveaxis(grid[np.ix_(*kept)], axis, 0).reshape(count, -1).all(1)
        return np.concatenate(kept)


def _mask_pieces(space: spaces.Space, mask: Any) -> list[np.ndarray]:
    if mask is None:
        return [np.ones(sum(_counts(space)))]
    if isinstance(space, spaces.MultiBinary) and np.size(mask) == flat_size(space):  # 0 or 1 fixes a bit, 2 frees it
        return [np.not_equal.outer(np.ravel(mask), [1, 0]).ravel()]
    by_part = isinstance(mask, Mapping) or (isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)))
    if by_part and isinstance(space, CONTAINERS):
        return [piece for key, part in parts(space) for piece in _mask_pieces(part, mask[key])]
    return [piece for own in mask for piece in _mask_pieces(space, own)] if by_part else [np.ravel(mask)]


def _sample_mask(space: spaces.Space, columns: Iterator[np.ndarray]) -> Any:
    if isinstance(space, CONTAINERS):
        own = {key: _sample_mask(part, columns) for key, part in parts(space)}
        return own if isinstance(space, spaces.Dict) else tuple(own.values())
    if isinstance(space, spaces.MultiBinary):
        bits = [next(columns) for _ in range(flat_size(space))]
        return np.array([2 if bit.all() else bit.argmax() for bit in bits], np.int8).reshape(space.shape)

    def nested(shape: tuple[int, ...]) -> Any:
        return tuple(nested(shape[1:]) for _ in range(shape[0])) if shape else next(columns)

    return nested(space.shape or ())
