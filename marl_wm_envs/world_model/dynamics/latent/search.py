"""Finds the distances on which something depends, whatever the order of the columns."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import combinations

import numpy as np
import scipy
import torch
from torch import Tensor

from marl_wm_envs.world_model.dynamics.latent.distances import (
    KNOT_QUANTILES,
    NARROWEST_RAMP,
    Distance,
    lengths_of,
)
from marl_wm_envs.world_model.dynamics.latent.proposals import Term, bent_axes, declared, views_of
from marl_wm_envs.world_model.dynamics.latent.regression import Selection, most_related
from marl_wm_envs.world_model.frames import FrameFormat

FEWEST_ROWS, MOST_ROWS = 200, 6000
MOST_DISTANCES, MOST_PUSHES, MOST_LINEAR, ROUNDS = 24, 16, 64, 6
# Shares of the cross-validated error: what a term must remove to be taken, to be kept, and to have its axes moved.
TAKEN, KEPT, MOVED = 0.03, 0.01, 0.1
NEGLIGIBLE = 1e-3  # of the variance
SAME = 0.02  # of a mean distance
REFINEMENTS = 40


class Search:
    """Forward selection of distances, each of which may act through any curve, beside a linear fit.

    Args:
        format: Of the frames.
        frames: [rows, columns], denoised and in random order.
        linear: [rows, features], in standard scores: what may act linearly.
        fold: [rows], true for about half of the episodes.
    """

    def __init__(self, format: FrameFormat, frames: np.ndarray, linear: Tensor, fold: Tensor) -> None:
        self.format, self.frames, self.linear, self.fold = format, np.asfortranarray(frames), linear, fold
        self.possible = min(int(fold.sum()), int((~fold).sum())) >= FEWEST_ROWS // 2
        self.declared, self.views = declared(format), views_of(format, frames) if self.possible else []
        self._ramps = lru_cache(256)(self._computed_ramps)

    def distances(self, targets: Tensor) -> list[Distance]:
        """Those that explain `targets` [rows, 1 or agents]."""
        if not self.possible:
            return []
        selection = Selection(self.linear[:, most_related(self.linear, targets, MOST_LINEAR)], targets, self.fold)
        self._take(selection, self.declared, refined=False)
        for _ in range(ROUNDS):
            if selection.error <= NEGLIGIBLE * selection.total:
                break
            residuals, before = selection.residuals(), selection.error
            screened = [term for view in self.views for term in view.proposals(residuals)]
            self._take(selection, [*screened, *_nearer(selection.chosen)], refined=True)
            selection.prune(KEPT)
            if selection.error > (1 - TAKEN) * before:
                break
        return selection.chosen

    def pushes(self, targets: Tensor, suspects: Iterable[Distance]) -> list[Distance]:
        """The single offsets along which `targets` [rows, outputs] are pushed: `suspects`, a Layout's, or axes."""
        if not self.possible:
            return []
        known = [*suspects, *(distance for term in self.declared for distance in term)]
        known += bent_axes(self.format, self.frames, targets)
        blocks, lengths = {}, list[np.ndarray]()
        for offset in dict.fromkeys(offset for distance in known for offset in distance):
            vectors = np.stack([axis(self.frames) for axis in offset], 1)
            length = np.maximum(np.linalg.norm(vectors, axis=1), 1e-300)
            if any(abs(length / length.mean() - other).mean() < SAME for other in lengths):
                continue  # another observer's view of the same offset
            lengths.append(length / length.mean())
            directions = vectors / length[:, None]
            factors = torch.from_numpy(np.pad(directions, ((0, 0), (0, 1)), constant_values=1)).float()
            blocks[offset,] = (factors[..., None] * self._ramps((offset,)).relu()[:, None]).flatten(1)
        selection = Selection(self.linear[:, :0], targets, self.fold)
        for name in sorted(blocks, key=lambda name: -selection.gain_with(blocks[name]))[: 2 * MOST_DISTANCES]:
            is_full = len(selection.chosen) >= MOST_PUSHES
            if not is_full and selection.gain_with(blocks[name]) > TAKEN:
                selection.add(name, blocks[name])
        return selection.chosen

    def _take(self, selection: Selection, terms: Iterable[Term], refined: bool) -> None:
        """Add the best of `terms` for as long as one helps. A term that has stopped helping is not tried again."""
        open_terms = list(dict.fromkeys(terms))
        while open_terms and selection.error > NEGLIGIBLE * selection.total:
            errors = {term: self._error(selection, term) for term in open_terms}
            ranked = sorted(errors, key=errors.__getitem__)
            if not (helpful := [term for term in ranked if errors[term] < (1 - TAKEN) * selection.error]):
                return
            # Later ones wait for the next screening unless they are nearly as good: it may find better.
            gain = selection.error - errors[helpful[0]]
            open_terms = [term for term in helpful[1:] if not refined or selection.error - errors[term] > gain / 2]
            for distance in self._refined(selection, helpful[0]) if refined else helpful[0]:
                if distance not in selection.chosen:
                    selection.add(distance, self._ramps(distance))

    def _error(self, selection: Selection, term: Term) -> float:
        chosen = selection.chosen
        new = [distance for distance in term if distance not in chosen]
        is_allowed = 0 < len(new) <= MOST_DISTANCES - len(chosen)
        return selection.error_with([self._ramps(distance) for distance in new]) if is_allowed else np.inf

    def _refined(self, selection: Selection, term: Term) -> Term:
        """With the origins and the units of its axes fitted, as for a goal that no column shows."""
        count = len(term[0][0])
        if any(len(offset) != count for distance in term for offset in distance):
            return term
        stds = [axis(self.frames).std() for axis in term[0][0]]

        def moved(changes: np.ndarray) -> Term:
            edits = list(zip((changes[:count] * stds).tolist(), np.exp([0, *changes[count:]]).tolist(), strict=True))
            return tuple(
                tuple(
                    tuple(a._replace(origin=a.origin + by).scaled(f) for a, (by, f) in zip(offset, edits, strict=True))
                    for offset in distance
                )
                for distance in term
            )

        simplex = 0.3 * np.eye(2 * count, 2 * count - 1, -1)
        found = scipy.optimize.minimize(
            lambda changes: self._error(selection, moved(changes)),
            simplex[0],
            method="Nelder-Mead",
            options={"maxfev": REFINEMENTS, "initial_simplex": simplex},
        )
        return moved(found.x) if found.fun < (1 - MOVED) * self._error(selection, term) else term

    def _computed_ramps(self, distance: Distance) -> Tensor:
        """[rows, ramps], as `Distances` gives them."""
        lengths = lengths_of(distance, self.frames)
        lengths /= lengths.mean() or 1.0
        knots = np.quantile(lengths, KNOT_QUANTILES)
        ramps = ((knots[1:] - lengths[:, None]) / np.diff(knots).clip(NARROWEST_RAMP)).clip(max=1)
        ramps[:, :-1] = ramps[:, :-1].clip(0)
        return torch.from_numpy(ramps).float()


def _nearer(chosen: list[Distance]) -> Iterator[Term]:
    """The shorter of two distances that matter, as for the nearest of several goals."""
    for first, second in combinations(chosen[-8:], 2):
        yield (tuple(dict.fromkeys(first + second)),)
