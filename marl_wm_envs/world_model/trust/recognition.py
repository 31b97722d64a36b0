"""Which steps of the given logs a model was fitted on, and which only look the same because the task repeats itself."""

from typing import NamedTuple

import numpy as np
import scipy

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.repeats import MOST_COPIES, copy_groups, occurrences, times_joined, turns
from marl_wm_envs.world_model.fitted_logs import FittedLogs, exact_steps, fingerprints, sketched
from marl_wm_envs.world_model.trust.alignment import Sketch, aligned

COINCIDENCE = 0.002
SHUFFLES = 100
SELDOM = 0.01  # A task repeats itself if more of its steps than this come again by chance.


class Recognised(NamedTuple):
    fitted: np.ndarray  # [steps]
    verified: bool  # false if the model cannot tell the other steps from fitted ones that were cut differently


def recognise(data: Dataset, logs: FittedLogs, typical_states: np.ndarray, held_out_share: float) -> Recognised:
    """`typical_states` [rows, features] are drawn from all the logs that `fit` was given."""
    given, hashes, episodes = fingerprints(data), exact_steps(data), data.step_episodes
    if (steps := logs.steps) is None:
        held_out, copies = np.zeros(len(logs.episodes), bool), np.zeros((2, data.n_transitions), bool)
        chance = (occurrences(hashes[(turns(given) == 0)[episodes]]) > 1).mean()
    else:
        sketch = Sketch.of(sketched(data, steps.projection), data.lengths)
        held_out, copies = steps.held_out, aligned(sketch, steps.sketch, steps.lengths, steps.held_out)
        chance = steps.chance.item()
    fitted, held = copies
    was_fitted, was_held = np.logical_or.reduceat(copies, data.first_steps, axis=1)

    # Whole episodes, for those that are too short or too common to be placed.
    kinds = np.unique(np.append(given, logs.episodes), return_inverse=True)[1]
    given, known = kinds[: len(given)], kinds[len(given) :]
    counts = np.bincount(known[~held_out], minlength=kinds.max() + 1)
    if chance > SELDOM or counts.max() > MOST_COPIES * times_joined(counts[counts > 0]):
        numbers = _fitted_numbers(given, known, held_out, counts)
        whole = turns(given, was_held.astype(int) - was_fitted) < numbers[given]
        if (whole & ~was_fitted).any():
            groups = copy_groups(data)
            whole |= np.isin(groups, groups[whole]) & ~was_held
        # Where all the fitted episodes are here, their numbers are exact.
        fitted = fitted | (whole[episodes] & (~held | (numbers == counts).all()))
    else:
        fitted = fitted | (counts[given] > 0)[episodes]

    if steps is None:
        if chance <= SELDOM and _share_found(typical_states, data, ~fitted) > 0.1 + 1.5 * held_out_share:
            return Recognised(np.ones_like(fitted), True)
        return Recognised(fitted, bool(fitted.any()))
    # Single steps, for rows that were shuffled or thinned out.
    unplaced = ~fitted & ~held
    distinct, which = np.unique(hashes[unplaced], return_inverse=True)
    found = steps.holds(distinct)
    if scipy.stats.binom.sf(found.sum() - 1, len(found), np.clip(2 * chance, 1e-7, 1)) < COINCIDENCE:
        fitted[unplaced] = found[which]
    return Recognised(fitted, True)


def _fitted_numbers(given: np.ndarray, known: np.ndarray, held_out: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[kinds]: how many given episodes of each kind are among the `counts` [kinds] fitted ones, and not new ones.

    `given` and `known` [episodes] are kinds in the order of the logs. No measure depends on which of two identical
    episodes is left out, so only their number has to be right.
    """
    rng, present = np.random.default_rng(0), np.bincount(given, minlength=len(counts))
    if _drawn_from(given, known[held_out], rng):
        return np.zeros_like(counts)
    if (present >= counts).all() or _drawn_from(given, known[~held_out], rng):
        return np.minimum(present, counts)
    if _drawn_from(given, known, rng):
        shares = counts / np.bincount(known, minlength=len(counts)).clip(min=1)
    else:
        # Episodes that were fitted once come again by chance about as often as there are pairs (Good and Turing).
        distinct = counts // times_joined(counts[counts > 0])
        single = distinct == 1
        expected = np.where(single, 2 * ((distinct == 2).sum() + 1) / max(1, single.sum()), distinct) / distinct.sum()
        luck, found = 1 - np.exp(-len(given) * expected[single].max(initial=0)), (present[single] > 0).sum()
        if scipy.stats.binom.sf(found - 1, single.sum(), luck) >= COINCIDENCE:
            return np.zeros_like(counts)
        copied = counts * (found / single.sum() - luck) / (1 - luck)
        shares = copied / (copied + max(0, len(given) - copied.sum()) * expected).clip(min=1e-12)
    return np.minimum((present * shares + rng.random(len(counts))).astype(int), counts)


def _drawn_from(given: np.ndarray, known: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether `given` is `known` with some left out, in an order that is no accident."""
    listed = known.tolist()

    def fits(kinds: np.ndarray) -> bool:
        rest = iter(listed)
        return all(kind in rest for kind in kinds.tolist())

    return fits(given) and not any(fits(rng.permutation(given)) for _ in range(SHUFFLES))


def _share_found(typical: np.ndarray, data: Dataset, steps: np.ndarray) -> float:
    """The share of the `typical` states [rows, features] from which one of the `steps` [steps] starts."""
    typical, states = np.unique(typical.astype(np.float32), axis=0), data.states[data.step_frames[steps]]
    table = np.concatenate([typical, states[np.isin(states.astype(np.float32), typical).all(1)]], dtype=np.float32)
    return float((occurrences(np.unique(table, axis=0, return_inverse=True)[1])[: len(typical)] > 1).mean())
