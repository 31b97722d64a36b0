"""Which steps of the given logs a model was fitted on, and which only look the same because the task repeats itself."""

from typing import NamedTuple

import numpy as np
import scipy

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.repeats import MOST_COPIES, Runs, copy_groups, occurrences, times_joined, turns
from marl_wm_envs.world_model.fitted_logs import FittedLogs, exact_steps, fingerprints, sketched
from marl_wm_envs.world_model.trust.alignment import Sketch, aligned

COINCIDENCE = 0.002
SHUFFLES = 100
SELDOM = 0.01  # A task repeats itself if more of its steps than this come again by chance.


class Recognised(NamedTuple):
    fitted: np.ndarray  # [steps]
    verified: bool  # false if the model cannot tell the other steps from fitted ones that were cut differently
    newer: np.ndarray  # [steps]: those that `fit` was surely not given, not even to hold out


def recognise(data: Dataset, logs: FittedLogs, typical_states: np.ndarray, held_out_share: float) -> Recognised:
    """`typical_states` [rows, features] are drawn from all the logs that `fit` was given."""
    found = _recognised(data, logs, typical_states, held_out_share)
    if logs.earlier is None:
        return found
    earlier = recognise(data, logs.earlier, typical_states, held_out_share)
    return Recognised(found.fitted | earlier.fitted, found.verified and earlier.verified, found.newer & earlier.newer)


def _recognised(data: Dataset, logs: FittedLogs, typical_states: np.ndarray, held_out_share: float) -> Recognised:
    given, known, hashes = fingerprints(data), logs.episodes, exact_steps(data)
    if (steps := logs.steps) is None:
        repeating = (occurrences(hashes[(turns(given) == 0)[data.step_episodes]]) > 1).mean() > SELDOM
        nothing = np.zeros((2, data.n_transitions), bool)
        fitted = _with_whole_episodes(data, nothing, given, known, np.zeros(len(known), bool), repeating)
        if not repeating and _share_found(typical_states, data, ~fitted) > 0.1 + 1.5 * held_out_share:
            return Recognised(np.ones_like(fitted), True, nothing[0])
        return Recognised(fitted, bool(np.isin(known, given).all() or fitted.mean() > 0.5), nothing[0])

    levels, chance = sketched(data, steps.projection), steps.chance.item()
    placed = aligned(Sketch.of(levels, data.lengths), steps.sketch, steps.lengths, steps.held_out)
    # A match may run on by chance into a short episode. Where that was not rounded, its exact steps tell.
    placed[0] &= steps.holds(hashes) | ~np.isin(given, known)[data.step_episodes]
    if chance > 0.5 and not np.isin(given, known).any():  # few states, which may have been rounded
        given = Runs(levels)(data.first_steps, data.lengths)
        known = Runs(steps.sketch)(np.cumsum(steps.lengths) - steps.lengths, steps.lengths)
    fitted = _with_whole_episodes(data, placed, given, known, steps.held_out, chance > 0)
    # Single steps, for rows that were shuffled or thinned out. Another policy may repeat more than the logs' did.
    unplaced = ~fitted & ~placed[1]
    distinct, which = np.unique(hashes[unplaced], return_inverse=True)
    found = steps.holds(distinct)
    if scipy.stats.binom.sf(found.sum() - 1, len(found), max(np.sqrt(chance), 1e-8)) < COINCIDENCE:
        fitted[unplaced] = found[which]
    return Recognised(fitted, True, ~fitted & ~placed[1] & ~np.isin(given, known)[data.step_episodes])


def _with_whole_episodes(
    data: Dataset, placed: np.ndarray, given: np.ndarray, known: np.ndarray, held_out: np.ndarray, repeating: bool
) -> np.ndarray:
    """[steps]: those `placed` [2, steps] among the fitted ones, and fitted episodes too short or too common for that.

    `given` and `known` [episodes] are hashes. `repeating` says that the task's steps come again by chance.
    """
    (fitted, held), episodes = placed, data.step_episodes
    kinds = np.unique(np.append(given, known), return_inverse=True)[1]
    given, known = kinds[: len(given)], kinds[len(given) :]
    counts = np.bincount(known[~held_out], minlength=kinds.max() + 1)
    twins, most = (counts[given] > 0)[episodes], counts.max() // times_joined(counts[counts > 0])
    if not repeating and most <= MOST_COPIES:
        return fitted | twins
    numbers = _fitted_numbers(given, known, held_out, counts)
    if not numbers.any():
        # Where the fitted logs have twins among themselves, some more of them prove nothing.
        return fitted & ~twins if most > 1 and fitted.mean() < 0.5 else fitted
    was_fitted, was_held = np.logical_or.reduceat(placed, data.first_steps, axis=1)
    whole = turns(given, was_held.astype(int) - was_fitted) < numbers[given]
    if (whole & ~was_fitted).any():
        groups, natural = copy_groups(data)
        whole |= np.isin(groups, groups[whole]) & ~natural & ~was_held
    exact = (numbers >= counts).all() or whole.all()  # else they are estimates, and a step's place says more
    return fitted | (whole[episodes] & (exact | ~held))


def _fitted_numbers(given: np.ndarray, known: np.ndarray, held_out: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[kinds]: how many given episodes of each kind are among the `counts` [kinds] fitted ones, and not new ones.

    `given` and `known` [episodes] are kinds in the order of the logs. No measure depends on which of two identical
    episodes is left out, so only their number has to be right.
    """
    rng, present = np.random.default_rng(0), np.bincount(given, minlength=len(counts))
    if _drawn_from(given, known[held_out], rng):
        return np.zeros_like(counts)
    totals, seen = np.bincount(known, minlength=len(counts)), counts[counts > 0]
    if times := (present[counts > 0] // seen).min():
        for part in (totals, counts):
            if (present == len(given) // part.sum() * part).all():
                return counts * (len(given) // part.sum())
        # Enough new logs of a task with few different episodes hold all the fitted ones too.
        luck = scipy.stats.poisson.sf(seen - 1, len(given) * seen / seen.sum()).prod()
        if luck < COINCIDENCE or known.tobytes() in given.tobytes() or not held_out.any():
            return counts * min(times, times_joined(present[present > 0]))
    if _drawn_from(given, known[~held_out], rng):
        return present
    if _drawn_from(given, known, rng):
        shares = counts / totals.clip(min=1)
    else:
        # Episodes that were fitted once come again by chance about as often as there are pairs (Good and Turing).
        distinct = counts // times_joined(seen)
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
