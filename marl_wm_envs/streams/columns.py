"""One vector that has a place for every column of several tasks' vectors, entity by entity."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.layout import Slot

OWN = "self"

Block = tuple[str, int]
"""A kind of entity, and which of that kind it is within one vector."""


class Column(NamedTuple):
    block: Block
    feature: str
    entity: str | None
    """By its name in the stream."""
    relative: bool


def columns_of(slots: Sequence[Slot], observer: str | None, names: Mapping[str | None, str]) -> list[Column]:
    """`names` gives the stream's name of each of the task's entities. An observer's own block is the same in all."""
    blocks: dict[str | None, Block] = {} if observer is None else {observer: (OWN, 0)}
    for slot in slots:
        blocks.setdefault(slot.entity, (slot.kind, sum(kind == slot.kind for kind, _ in blocks.values())))
    return [
        Column(blocks[slot.entity], feature, names.get(slot.entity), slot.relative)
        for slot in slots
        for feature in slot.features
    ]


class SharedVector:
    """The widest of `vectors` keeps its order, and what only the others have follows it."""

    def __init__(self, vectors: Sequence[Sequence[Column]]) -> None:
        columns = [column for vector in sorted(vectors, key=len, reverse=True) for column in vector]
        keys = dict.fromkeys((column.block, column.feature) for column in columns)
        self.places = {key: place for place, key in enumerate(keys)}
        self._relative = {(column.block, column.feature) for column in columns if column.relative}

    def indices(self, vector: Sequence[Column]) -> np.ndarray:
        return np.array([self.places[column.block, column.feature] for column in vector])

    def space(self, vectors: Sequence[Sequence[Column]], bounds: Sequence[np.ndarray], zero: bool) -> spaces.Box:
        """Holds each vector within its `bounds` [2, features], its padding, and with `zero` a vector of zeros."""
        padded = np.zeros((len(vectors) + zero, 2, len(self.places)), np.result_type(*bounds))
        for row, vector, limits in zip(padded, vectors, bounds, strict=False):
            row[:, self.indices(vector)] = limits
        return spaces.Box(padded[:, 0].min(0), padded[:, 1].max(0), dtype=padded.dtype.type)

    def slots(self, vectors: Sequence[Sequence[Column]], observer: str | None) -> list[Slot]:
        """As one observer reads it, given its `vectors`. A block that shows no one entity gets a name of its own."""
        shown = defaultdict(set)
        for vector in vectors:
            for column in vector:
                shown[column.block].add(column.entity)
        names: dict[Block, str | None] = {} if observer is None else {(OWN, 0): observer}
        for block, _ in self.places:
            if block not in names:
                clear = len(shown[block]) == 1 and not shown[block] & set(names.values())
                names[block] = shown[block].pop() if clear else f"{block[0]} {block[1]} of {observer or 'the state'}"
        runs = groupby(self.places, key=lambda key: (key[0], key in self._relative))
        return [Slot(names[block], block[0], [key[1] for key in run], relative) for (block, relative), run in runs]
