"""Finds where stretches of given logs stood in those that a model remembers, however they were cut or rounded."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from marl_wm_envs.data.repeats import Runs

SEEDS = (32_768, 4096, 512, 64, 16, 8, 4)  # lengths of the exact matches from which longer ones are grown
MARGIN = 4.0  # in nats: a match counts if chance would give one in about fifty reports
BEYOND_CHANCE = 2.0  # times the surprise of the best match between held-out and fitted steps


class Sketch(NamedTuple):
    levels: np.ndarray  # [steps] uint8
    cuts: np.ndarray  # [steps + 1]: where an episode starts or ends

    @classmethod
    def of(cls, levels: np.ndarray, lengths: np.ndarray) -> Self:
        cuts = np.zeros(len(levels) + 1, bool)
        cuts[np.append(0, np.cumsum(lengths))] = True
        return cls(levels, cuts)


class Match(NamedTuple):
    start: int
    end: int
    shift: int  # from a given step to the remembered one
    surprise: float


def aligned(given: Sketch, levels: np.ndarray, lengths: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """[2, given steps]: which are copies of fitted steps, and which of held-out ones.

    The remembered logs have `levels` [steps], and `lengths` and `held_out` [episodes].
    """
    held = np.repeat(held_out, lengths)
    # Held-out steps are no copies of fitted ones, so their best match shows what the task repeats by itself.
    sides = Sketch.of(levels[held], lengths[held_out]), Sketch.of(levels[~held], lengths[~held_out])
    natural = max((match.surprise for match in _matches(*sides, 0)), default=0)
    found = np.zeros((2, len(given.levels)), bool)
    for start, end, shift, _ in _matches(given, Sketch.of(levels, lengths), BEYOND_CHANCE * natural):
        there, unclaimed = held[start + shift : end + shift], ~found[:, start:end].any(0)
        found[:, start:end] |= np.stack([~there, there]) & unclaimed
    return found


def _matches(given: Sketch, known: Sketch, least: float) -> Iterator[Match]:
    """Those with a surprise above `least` that chance does not explain, roughly the longest first."""
    totals, unclaimed = np.append(0, _surprise(known.levels).cumsum()), np.ones(len(given.levels), bool)
    least = max(least, np.log(len(given.levels) * len(known.levels)) + MARGIN)
    given_runs, known_runs = Runs(given.levels), Runs(known.levels)
    for length in SEEDS:
        there = np.arange(0, len(known.levels) - length + 1, max(1, length // 8))
        there = there[totals[there + length] - totals[there] > np.log(len(known.levels)) + MARGIN]
        here = np.flatnonzero(unclaimed[: max(0, len(unclaimed) - length + 1)])
        if not len(there) or not len(here):
            continue
        (keys, first), wanted = np.unique(known_runs(there, length), return_index=True), given_runs(here, length)
        places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        hits = keys[places] == wanted
        here, there, seed = here[hits], there[first[places[hits]]], 0
        while seed < len(here):
            start, end = _grown(given, known, here[seed], there[seed])
            shift = there[seed] - here[seed]
            if (surprise := totals[end + shift] - totals[start + shift]) > least:
                unclaimed[start:end] = False
                yield Match(start, end, shift, surprise)
            seed = max(seed + 1, int(np.searchsorted(here, end - length + 1)))


def _grown(given: Sketch, known: Sketch, here: int, there: int) -> tuple[int, int]:
    """The start and end of the given steps that agree around a seed.

    A copy agrees until an episode ends on either side. Episodes that part sooner have only met by chance.
    """
    back = _agreeing(given.levels[:here][::-1], known.levels[:there][::-1])
    forth = _agreeing(given.levels[here:], known.levels[there:]) + 1
    cuts = np.flatnonzero(given.cuts[here - back : here + forth] | known.cuts[there - back : there + forth])
    return (here - back + cuts[0], here - back + cuts[-1]) if len(cuts) else (here, here)


def _agreeing(first: np.ndarray, second: np.ndarray) -> int:
    """For how many steps two sketches stay within one level of each other."""
    size, most = 0, min(len(first), len(second))
    while size < most:
        size = min(8 * size + 64, most)
        if (apart := first[:size] - second[:size] + 1 > 2).any():
            return int(apart.argmax())
    return most


def _surprise(levels: np.ndarray) -> np.ndarray:
    """[steps]: minus the log chance of each level after the one before it, going by all the other steps."""
    previous = np.roll(levels, 1).astype(int)
    counts, pairs = np.bincount(levels), 256 * previous + levels
    return np.log((counts[previous] + 1) / (np.bincount(pairs)[pairs] - 1 + 2 * counts[levels] / len(levels)))
