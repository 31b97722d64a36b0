"""Gives each copy of an environment episodes of its own."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from marl_wm_envs.core.unshaped import is_unshaped


class Lineage:
    """Trainers copy an environment with its random state, so all copies would play the same episodes.

    A copy's first reset therefore gets a seed. It follows from the original's last seed and from how many copies were
    made since, so that one seed before the copying fixes them all. Those in other processes get any seed.

    The first reset after an evaluation gets one too, or training would replay the same episodes after each. A layer
    around a stream does without (`reseeds=False`), since the stream keeps training's seeds itself.
    """

    def __init__(self, reseeds: bool = True) -> None:
        self._reseeds, self._evaluated = reseeds, False
        self._ancestry: tuple[int, ...] = ()  # the last seed, then the number of the copy in each generation
        self._copies, self._owes_seed, self._process = 0, False, os.getpid()

    def seed_for(self, seed: int | None) -> int | None:
        """What to reset with, when the caller has given `seed`."""
        self._notice_move()
        if seed is not None and is_unshaped():
            self.rng, self._evaluated = _generator_of((seed,)), self._reseeds
            return seed
        if seed is None and self._evaluated:
            seed = _seed_of(self._ancestry and (*self._ancestry, 0, 1))  # no copy has the number 0
        if seed is not None or self._owes_seed:
            self.__dict__.pop("rng", None)
        if seed is not None:
            self._ancestry, self._copies = (seed,), 0
        elif self._owes_seed:
            seed = _seed_of(self._ancestry)
        self._owes_seed = self._evaluated = False
        return seed

    @cached_property
    def rng(self) -> np.random.Generator:
        """Fixed by the last seed, and apart from the episodes' own chance."""
        return _generator_of(self._ancestry)

    def _notice_move(self) -> None:
        if self._process != os.getpid():
            self._ancestry, self._owes_seed, self._process = (), True, os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        self._notice_move()
        self._copies += 1
        ancestry = self._ancestry and (*self._ancestry, self._copies)
        return self.__dict__ | {"_ancestry": ancestry, "_copies": 0, "_owes_seed": True, "_evaluated": False}


def _seed_of(ancestry: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(ancestry or None).generate_state(1)[0] >> 1)


def _generator_of(ancestry: tuple[int, ...]) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(ancestry or None).spawn(1)[0])
