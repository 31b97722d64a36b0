"""Guesses which columns are the axes of an offset. A Layout tells; without one, many pairs are screened."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.entities import Entity, state_entities
from marl_wm_envs.world_model.dynamics.latent.distances import Axis, Distance, Offset
from marl_wm_envs.world_model.frames import FrameFormat

Term = tuple[Distance, ...]
"""Distances that are tried together, such as the same one in each agent's view."""

SCREENED_ROWS = 2000
MOST_DIFFERENCES, PAIRED, PROPOSED = 1000, 20, 5
MOST_DECLARED = 200
UNLIKE = 3.0  # columns whose standard deviations differ by more are taken to be in different units
MOST_BENT, BENT = 4000, 12  # the axes that are screened for a curved effect, and those that are proposed
NEAR = (0.45, 0.2)  # in mean distances: the radii of the ramps that screen for contacts


def declared(format: FrameFormat) -> list[Term]:
    """From a Layout: the distance between any two entities, and from each to the nearest of each kind."""
    placed = [entity for entity in state_entities(format.spec) if entity.position]

    def offset(start: Entity, end: Entity) -> Offset:
        axes = []
        for axis in range(len(start.position)):
            weights = defaultdict[int, float](float)
            for entity, sign in ((end, 1), (start, -1)):
                for columns in filter(None, (entity.position, entity.origin)):
                    weights[columns[axis]] += sign
            axes.append(Axis(tuple(weights.items())))
        return tuple(axes)

    nearest, pairs = defaultdict[tuple, list[Distance]](list), defaultdict[tuple, list[Distance]](list)
    for entity in placed:
        for kind in dict.fromkeys(other.kind for other in placed):
            if others := tuple(offset(entity, e) for e in placed if e.kind == kind and e is not entity):
                nearest[entity.kind, kind].append(others)
    for start, end in combinations(placed, 2):
        pairs[start.kind, end.kind].append((offset(start, end),))
    by_kinds = [tuple(distances) for distances in (*nearest.values(), *pairs.values())]
    return list(dict.fromkeys([*by_kinds, *((distance,) for term in by_kinds for distance in term)]))[:MOST_DECLARED]


def bent_axes(format: FrameFormat, frames: np.ndarray, residuals: Tensor) -> list[Distance]:
    """The axes along which `residuals` [rows, outputs] bend most, as they do at a wall or a limit.

    An axis is a feature of `frames` [rows, columns], or the sum or difference of two that one agent sees in like units.
    A sum is the place of something whose offset is logged.
    """
    frames, residuals = frames[:SCREENED_ROWS, : format.observation_offsets[-1]], residuals[:SCREENED_ROWS]
    std, owners = frames.std(0), format.owners[: frames.shape[1]]
    alike = (owners[:, None] == owners) & (std[:, None] < UNLIKE * std) & (std < UNLIKE * std[:, None])
    pairs = np.random.default_rng(0).permutation(np.argwhere(np.triu(alike, 1)))[: MOST_BENT // 2].tolist()
    axes = [Axis(((column, 1.0),)) for column in np.flatnonzero(std).tolist()]
    axes += [Axis(((first, 1.0), (second, sign))) for first, second in pairs for sign in (1.0, -1.0)]
    if not axes:
        return []
    values = np.stack([axis(frames) for axis in axes])
    scores = torch.from_numpy((values - values.mean(1, keepdims=True)) / (values.std(1, keepdims=True) + 1e-300))
    powers = torch.linalg.qr(scores.float().clamp(-3, 3)[..., None] ** torch.arange(4))[0][..., 2:]
    explained = (powers.mT @ (residuals / residuals.norm(dim=0).clamp(min=1e-12))).square().sum(1).amax(1)
    best = explained.argsort(descending=True, stable=True)[:BENT].tolist()
    return [((axes[index]._replace(origin=float(values[index].mean())),),) for index in best]


def views_of(format: FrameFormat, frames: np.ndarray) -> list["View"]:
    """One for each group of agents with equal spaces, and one of the whole of `frames` [rows, columns]."""
    spec, alike = format.spec, defaultdict(list)
    for agent, size in enumerate(spec.observation_sizes):
        alike[size, spec.action_counts[agent]].append(agent)
    starts = np.array(format.observation_offsets)
    groups = [(starts[agents, None] + np.arange(size), agents) for (size, _), agents in alike.items() if agents[1:]]
    groups.append((np.arange(starts[-1])[None], []))
    views = [View(frames, columns[:, np.ptp(frames, axis=0)[columns].all(0)], agents) for columns, agents in groups]
    return [view for view in views if view.axes]


class View:
    """Columns [viewers, features] that mean the same to each viewer. An axis is one feature, or a difference of two."""

    def __init__(self, frames: np.ndarray, columns: np.ndarray, agents: list[int]) -> None:
        self.columns, self.agents, self.plain = columns, agents, columns.shape[1]
        values = frames[:SCREENED_ROWS, columns].T  # [features, viewers, rows]
        mean, std = values.mean((1, 2)), values.std((1, 2)) + 1e-300
        scores = ((values - mean[:, None, None]) / std[:, None, None]).reshape(self.plain, values[:1].size)
        related = scores @ scores.T / max(scores.shape[1], 1)
        comparable = (std[:, None] < UNLIKE * std) & (std < UNLIKE * std[:, None])
        comparable &= (abs(mean[:, None] - mean) < UNLIKE * (std[:, None] + std)) & (related < 1 - 1e-6)
        first, second = np.nonzero(np.triu(comparable, 1))
        kept = np.argsort(-related[first, second], kind="stable")[:MOST_DIFFERENCES]
        # A column that straddles zero is usually an offset already.
        self.origins = np.append(np.where(abs(mean) < 2 * std, 0, mean), np.zeros(len(kept)))
        self.axes = [(f,) for f in range(self.plain)] + list(zip(first[kept], second[kept], strict=True))
        self.sizes, self.squares = np.zeros(len(self.axes)), torch.zeros(len(self.axes), *values.shape[1:])
        for index, (axis, origin) in enumerate(zip(self.axes, self.origins, strict=True)):  # all at once take gigabytes
            along = values[axis[0]] - (values[axis[-1]] if axis[1:] else origin)
            self.sizes[index] = np.sqrt(np.square(along).mean()) + 1e-300
            self.squares[index] = torch.from_numpy(np.square(along / self.sizes[index]))

    def proposals(self, residuals: Tensor) -> Iterator[Term]:
        """The distances that correlate best with `residuals` [rows, 1 or agents], in each view and at their nearest."""
        residuals = residuals[:SCREENED_ROWS] - residuals[:SCREENED_ROWS].mean(0)
        alone = self._scores([(axis,) for axis in range(len(self.axes))], residuals)
        ranked = alone.amax(0).argsort(descending=True, stable=True).tolist()
        best = [a for a in ranked if a < self.plain][:PAIRED] + [a for a in ranked if a >= self.plain][:PAIRED]
        pairs = [pair for pair in combinations(best, 2) if self._are_apart(pair)]
        paired = self._scores(pairs, residuals) if pairs else alone[:, :0]
        for pooling in range(len(alone)):
            leaders = [pairs[index] for index in paired[pooling].argsort(descending=True, stable=True)[:PROPOSED]]
            if triples := [(*pair, a) for pair in leaders[:1] for a in best if self._are_apart((*pair, a))]:
                leaders.append(triples[self._scores(triples, residuals)[pooling].argmax()])
            for axes in [(int(alone[pooling].argmax()),), *leaders]:
                offsets = tuple(self._offset(axes, columns) for columns in self.columns)
                yield (offsets,) if pooling else tuple((offset,) for offset in offsets)

    def _are_apart(self, axes: tuple[int, ...]) -> bool:
        features = [feature for axis in axes for feature in self.axes[axis]]
        return len(set(features)) == len(features)

    def _factors(self, axes: np.ndarray) -> np.ndarray:
        """For `axes` [..., count]: what brings each to the units of the first."""
        ratios = self.sizes[axes[..., :1]] / self.sizes[axes]
        return np.where((ratios < UNLIKE) & (ratios > 1 / UNLIKE), 1.0, ratios)

    def _offset(self, axes: tuple[int, ...], columns: np.ndarray) -> Offset:
        signed = [zip(columns[list(self.axes[axis])].tolist(), (1.0, -1.0), strict=False) for axis in axes]
        parts = zip(signed, self.origins[list(axes)].tolist(), self._factors(np.array(axes)).tolist(), strict=True)
        return tuple(Axis(tuple(terms), origin).scaled(factor) for terms, origin, factor in parts)

    def _scores(self, offsets: list, residuals: Tensor) -> Tensor:
        """[poolings, offsets]: the variance that each explains in every viewer's view, and by its nearest viewer."""
        table, found = np.array(offsets), []
        weights = torch.from_numpy(np.square(self._factors(table) * self.sizes[table] / self.sizes[table[:, :1]]))
        own = residuals.T[self.agents].flatten()[:, None] if self.agents and residuals.shape[1] > 1 else None
        for axes, weight in zip(torch.from_numpy(table).split(32), weights.float().split(32), strict=True):
            lengths = (self.squares[axes] * weight[..., None, None]).sum(1).sqrt()
            curves = _curves(lengths / lengths.mean((1, 2), keepdim=True).clamp(min=1e-12))
            each = _explained(curves.mean(2), residuals)
            if own is not None:
                each = torch.maximum(each, _explained(curves.flatten(2), own))
            nearest = [curves[0].amin(1), *curves[1:].amax(2)]
            found.append(torch.stack([each, _explained(torch.stack(nearest), residuals)][: len(self.columns)]))
        return torch.cat(found, 1)


def _curves(lengths: Tensor) -> Tensor:
    return torch.stack([lengths, *((radius - lengths).relu() for radius in NEAR)])


def _explained(curves: Tensor, residuals: Tensor) -> Tensor:
    """[offsets]: by the best of `curves` [curves, offsets, rows], of the centred `residuals` [rows, outputs]."""
    spread = curves.square().sum(2) - curves.sum(2).square() / curves.shape[2]
    return ((curves @ residuals).square().sum(2) / spread.clamp(min=1e-3)).amax(0)
