"""Finds rules for rare endings and rewards, by sequential covering.

A network can fit a few dozen events by their coordinates, and then misses the same event elsewhere. A rule has so few
parameters that those events are enough to choose it.
"""

from typing import NamedTuple

import numpy as np
import scipy
import torch

from marl_wm_envs.core.scaling import fences, few_values
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions, sampled
from marl_wm_envs.world_model.dynamics.ensemble.rules import Condition, Rules
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns
from marl_wm_envs.world_model.dynamics.ensemble.summaries import Summaries

RARE = 0.2  # of the steps
FEWEST_EVENTS, MOST_EVENTS = 8, 2000
MOST_REWARDS, MOST_RULES, MOST_CONDITIONS = 4, 3, 4
# An event's rules are kept only if they mark this share of its steps, and it happens on this share of those they mark.
LEAST_RECALL, LEAST_PRECISION = 0.9, 0.3
MOST_CELLS = 50_000_000  # of the table of summaries
CHUNK = 2048


class Cut(NamedTuple):
    """A limit on one of the summaries."""

    summary: int
    limit: float
    negated: bool


def find_rules(
    columns: StepColumns, steps: Transitions, held: Transitions, rounding: np.ndarray, blind: bool
) -> Rules | None:
    """None unless rules explain some rare event, both in `steps` and in the held-out steps `held`."""
    usable, checked = steps.logged | blind, held.logged | blind
    if not (events := _rare_events(steps, held, usable, checked)):
        return None
    geometry = Geometry.fit(columns.entities, steps.inputs[sampled(usable), : columns.format.size])
    size = len(Summaries.of(columns, geometry, steps.inputs[:1], rounding, blind).conditions)
    rng = np.random.default_rng(0)
    drawn = [rng.permutation(np.flatnonzero(event))[:MOST_EVENTS] for event, _ in events]
    rows = np.unique(np.concatenate([*drawn, rng.permutation(np.flatnonzero(usable))[: MOST_CELLS // size]]))
    summaries = Summaries.of(columns, geometry, steps.inputs[rows], rounding, blind)

    kept: list[list[Condition]] = []
    for event, held_event in events:
        if found := cover(summaries, event[rows]):
            marked, held_marked = (flags(Rules(geometry, found), part.inputs).any(1) for part in (steps, held))
            if _explains(marked & usable, event, 0) and _explains(held_marked & checked, held_event, 2):
                kept += [rule for rule in found if rule not in kept]
    return Rules(geometry, kept) if kept else None


def flags(rules: Rules, inputs: np.ndarray) -> np.ndarray:
    """[rows, step columns] to [rows, rules]."""
    return torch.cat([rules(chunk.T) for chunk in torch.from_numpy(inputs).split(CHUNK)], 1).T.numpy()


def cover(summaries: Summaries, event: np.ndarray) -> list[list[Condition]]:
    """Rules for the rows of `event` [rows], each for those that the earlier rules left."""
    rules: list[list[Condition]] = []
    left = np.ones(len(event), bool)
    while len(rules) < MOST_RULES and (event & left).any() and (cuts := _grow(summaries, event, left)):
        rules.append([summaries.conditions[c.summary]._replace(limit=c.limit, negated=c.negated) for c in cuts])
        left &= ~_passes(summaries, cuts)
    return rules


def _rare_events(
    steps: Transitions, held: Transitions, usable: np.ndarray, checked: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ending, and each rare reward being paid to someone, as masks of `steps` and of `held`."""

    def is_rare(event: np.ndarray) -> bool:
        return FEWEST_EVENTS <= event.sum() <= RARE * usable.sum()

    rewards = steps.rewards[steps.acting]
    # Rewards with many values fall into the usual ones, and those far below or above them, such as a bonus.
    edges = fences(rewards) if (values := few_values(rewards)) is None else (values[1:] + values[:-1]) / 2
    own, held_own = (np.where(part.acting, np.searchsorted(edges, part.rewards), -1) for part in (steps, held))
    paid = [((own == v).any(1) & usable, (held_own == v).any(1) & checked) for v in range(len(edges) + 1)]
    paid = sorted((pair for pair in paid if is_rare(pair[0])), key=lambda pair: pair[0].sum())[:MOST_REWARDS]
    if not is_rare(ended := steps.ended & usable):
        return paid
    return [(ended, held.ended & checked), *(pair for pair in paid if (pair[0] != ended).any())]


def _explains(marked: np.ndarray, event: np.ndarray, doubt: float) -> bool:
    """The hits may fall short of each share by `doubt` standard errors."""
    shares = (LEAST_RECALL, event.sum()), (LEAST_PRECISION, marked.sum())
    return all((marked & event).sum() >= p * n - doubt * np.sqrt(n * p * (1 - p)) for p, n in shares)


def _passes(summaries: Summaries, cuts: list[Cut]) -> np.ndarray:
    passes = np.ones(summaries.values.shape[1], bool)
    for cut in cuts:
        passes &= (summaries.values[cut.summary] <= cut.limit) != cut.negated
    return passes


def _grow(summaries: Summaries, event: np.ndarray, left: np.ndarray) -> list[Cut]:
    """One rule for the rows that are `left`. A cut must gain more likelihood than it costs to choose it."""
    totals = int((event & left).sum()), int((~event & left).sum())
    cost = np.log(2 * len(summaries.conditions) * totals[0])

    def worthwhile(others: list[Cut]) -> list[Cut]:
        inside = left & _passes(summaries, others)
        likelihood, cut = _best_cut(summaries, inside & event, inside & ~event, totals)
        without = _log_likelihood((inside & event).sum(), (inside & ~event).sum(), totals)
        return [cut] if cut is not None and likelihood > without + cost else []

    cuts: list[Cut] = []
    for _ in range(2 * MOST_CONDITIONS):
        if len(cuts) == MOST_CONDITIONS or not (added := worthwhile(cuts)):
            break
        # An earlier cut may only have stood in for the new one, so each is chosen again beside the others.
        earlier, cuts = cuts, added
        while earlier:
            earlier = earlier[1:]
            cuts = cuts + worthwhile(earlier + cuts)
    return cuts


def _best_cut(
    summaries: Summaries, events: np.ndarray, others: np.ndarray, totals: tuple[int, int]
) -> tuple[float, Cut | None]:
    """Of the rows `events` and `others` [rows]. The limit lies halfway to the nearest value that it leaves out."""
    best: tuple[float, Cut | None] = -np.inf, None
    event_rows, other_rows = np.flatnonzero(events), np.flatnonzero(others)
    for index, (values, slack) in enumerate(zip(summaries.values, summaries.slack, strict=True)):
        rising = [np.sort(values[rows]).astype(float) for rows in (event_rows, other_rows)]
        for sign, (wanted, unwanted) in ((1, rising), (-1, [-part[::-1] for part in rising])):
            hits, alarms = (np.searchsorted(part, wanted + slack, "right") for part in (wanted, unwanted))
            useful = hits * totals[1] > alarms * totals[0]
            likelihoods = np.where(useful, _log_likelihood(hits, alarms, totals), -np.inf)
            if likelihoods[at := likelihoods.argmax()] > best[0]:
                beyond = [*wanted[hits[at] :][:1], *unwanted[alarms[at] :][:1]]
                if beyond:
                    best = likelihoods[at], Cut(index, float(sign * (wanted[at] + min(beyond)) / 2), sign < 0)
    return best


def _log_likelihood(hits: np.ndarray, alarms: np.ndarray, totals: tuple[int, int]) -> np.ndarray:
    """Of `totals` events and other rows, if the event has one chance where a rule holds and another where it fails."""
    xlogy = scipy.special.xlogy
    sides = (hits, alarms), (totals[0] - hits, totals[1] - alarms)
    return np.sum([xlogy(a, a) + xlogy(b, b) - xlogy(a + b, a + b) for a, b in sides], 0)
