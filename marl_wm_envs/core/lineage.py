"""Gives each copy of an environment episodes of its own."""

import os
from functools import cached_property
from typing import Any

import numpy as np


class Lineage:
    """Trainers copy an environment with its random state, so all copies would play the same episodes.

    A copy's first reset therefore gets a seed. It follows from the original's last seed and from how many copies were
    made since, so that one seed before the copying fixes them all. Those in other processes get any seed.
    """

    def __init__(self) -> None:
        self._ancestry: tuple[int, ...] = ()  # the last seed, then the number of the copy in each generation
        self._copies, self._owes_seed, self._process = 0, False, os.getpid()

    def seed_for(self, seed: int | None) -> int | None:
        """What to reset with, when the caller has given `seed`."""
        self._notice_move()
        if seed is not None or self._owes_seed:
            self.__dict__.pop("rng", None)
        if seed is not None:
            self._ancestry, self._copies = (seed,), 0
        elif self._owes_seed:
            seed = int(np.random.SeedSequence(self._ancestry or None).generate_state(1)[0] >> 1)
        self._owes_seed = False
        return seed

    @cached_property
    def rng(self) -> np.random.Generator:
        """Fixed by the last seed, and apart from the episodes' own chance."""
        return np.random.default_rng(np.random.SeedSequence(self._ancestry or None).spawn(1)[0])

    def _notice_move(self) -> None:
        if self._process != os.getpid():
            self._ancestry, self._owes_seed, self._process = (), True, os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        self._notice_move()
        self._copies += 1
        ancestry = self._ancestry and (*self._ancestry, self._copies)
        return self.__dict__ | {"_ancestry": ancestry, "_copies": 0, "_owes_seed": True}
