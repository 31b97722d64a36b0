"""What a model remembers of the steps that it was fitted on, so that a report can leave them out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.scaling import ENOUGH_ROWS, few_values, scale_of
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.episodes import ranges
from marl_wm_envs.data.repeats import ROWS_AT_ONCE, mixed, step_hashes

LEVELS = 16  # of a sketch, to a standard deviation
# The Bloom filter has 32 bits for each step until it is this large, and never fewer than 6.
FILTER_BITS = 2**23
PREFIX, EARLIER = "provenance.steps.", "provenance.earlier."


class LoggedSteps(NamedTuple):
    """All the steps that `fit` was given, in their order, at under two bytes each in large logs."""

    sketch: np.ndarray  # [steps] uint8: a random projection of the state and the actions, which rounding hardly moves
    projection: np.ndarray  # [2, columns]: its origin and its weights
    lengths: np.ndarray  # [episodes]
    held_out: np.ndarray  # [episodes]
    bloom: np.ndarray  # [bytes]: a Bloom filter of the fitted steps
    chance: np.ndarray  # the share of the distinct held-out steps that are in it too

    @classmethod
    def of(cls, training: Dataset, held_out: Dataset, order: np.ndarray) -> Self:
        """`order` [episodes] puts the episodes of both, laid end to end, as they were logged."""
        rng, size = np.random.default_rng(0), training.n_transitions
        rows = rng.permutation(size)[:ENOUGH_ROWS]
        sample = _table(training, rows, training.step_frames[rows])
        scale = scale_of(sample)
        # A column far from zero counts for less, so that float32's rounding of it does not show.
        unit = np.where(scale.std > 0, np.maximum(scale.std, 2e-5 * abs(scale.mean)), np.inf)
        weights = rng.uniform(0.5, 1.5, len(unit)) * rng.choice([-1, 1], len(unit)) / unit
        projection = np.stack([scale.mean, LEVELS * weights / (np.linalg.norm(weights * scale.std) or 1)])
        sketch = np.concatenate([sketched(part, projection) for part in (training, held_out)])

        bits = np.zeros(8 * min(4 * size, max(FILTER_BITS // 8, 6 * size // 8)), bool)
        for places in _places(exact_steps(training), len(bits), size):
            bits[places] = True
        lengths = np.append(training.lengths, held_out.lengths)
        steps = ranges((np.cumsum(lengths) - lengths)[order], lengths[order])
        sides = order >= training.n_episodes
        found = cls(sketch[steps], projection, lengths[order].astype(np.int32), sides, np.packbits(bits), np.zeros(1))
        again = found.holds(np.unique(exact_steps(held_out)))
        # Steps whose features all take few values will repeat at some time, even if no held-out one did.
        discrete = all(few_values(column) is not None for column in sample.T)
        return found._replace(chance=np.array([max(again.sum(), discrete) / len(again)]))

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        """[steps]: true for the `exact_steps` that were fitted on, and in large logs for a few others."""
        bits, size = np.unpackbits(self.bloom).view(bool), int(self.lengths[~self.held_out].sum())
        return np.logical_and.reduce([bits[places] for places in _places(hashes, len(bits), size)])


class FittedLogs(NamedTuple):
    episodes: np.ndarray  # [episodes], their fingerprints in the order of the logs
    steps: LoggedSteps | None  # A file of format 1 has none, and only the episodes that were fitted on.
    earlier: "FittedLogs | None" = None  # of the model that this one was updated from

    @classmethod
    def of(cls, training: Dataset, held_out: Dataset) -> Self:
        order = np.argsort(np.append(training.blocks, held_out.blocks), kind="stable")
        episodes = np.append(fingerprints(training), fingerprints(held_out))
        return cls(episodes[order], LoggedSteps.of(training, held_out, order))

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor]) -> Self:
        if "provenance.fitted_on" in tensors:
            return cls(tensors["provenance.fitted_on"].numpy(), None)
        steps = LoggedSteps(*(tensors[PREFIX + name].numpy() for name in LoggedSteps._fields))
        earlier = {name.removeprefix(EARLIER): tensor for name, tensor in tensors.items() if name.startswith(EARLIER)}
        return cls(tensors["provenance.episodes"].numpy(), steps, cls.read(earlier) if earlier else None)

    def tensors(self) -> dict[str, Tensor]:
        """For the model's checkpoint. Every name starts with "provenance."."""
        if self.steps is None:
            return {"provenance.fitted_on": torch.from_numpy(self.episodes)}
        arrays = {PREFIX + name: array for name, array in self.steps._asdict().items()}
        earlier = {} if self.earlier is None else {EARLIER + name: t for name, t in self.earlier.tensors().items()}
        return earlier | {n: torch.from_numpy(a) for n, a in (arrays | {"provenance.episodes": self.episodes}).items()}


def fingerprints(data: Dataset) -> np.ndarray:
    """[episodes], the same whether the logs are kept in float32 or in float64."""
    if data.spec.double_precision:
        data = replace(data, spec=replace(data.spec, double_precision=False))
    return data.fingerprints()


def exact_steps(data: Dataset) -> np.ndarray:
    """[steps]: a hash of each one's state and actions, likewise."""
    return step_hashes(data, data.states, data.actions, np.float32)


def sketched(data: Dataset, projection: np.ndarray) -> np.ndarray:
    """[steps] uint8. The values wrap around, so that far ones stay apart."""
    (origin, weights), now = projection, data.step_frames
    chunks = np.split(np.arange(len(now)), range(ROWS_AT_ONCE, len(now), ROWS_AT_ONCE))
    levels = [((_table(data, rows, now[rows]) - origin) * weights).sum(1) for rows in chunks]
    return (np.concatenate(levels).round() % 256).astype(np.uint8)


def _table(data: Dataset, rows: np.ndarray, frames: np.ndarray) -> np.ndarray:
    return np.column_stack([data.states[frames], data.actions[rows].reshape(len(rows), -1)]).astype(float)


def _places(hashes: np.ndarray, bits: int, entries: int) -> Iterator[np.ndarray]:
    """The bits [steps] that `hashes` set in a Bloom filter, once for each of its hash functions."""
    for _ in range(round(np.log(2) * bits / entries)):
        hashes = mixed(hashes)
        yield hashes % np.uint64(bits)
