"""How a state moves and is read: linearly in each block, plus one network for all that is not linear."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.latent.block import Block
from marl_wm_envs.world_model.dynamics.latent.distances import Distances
from marl_wm_envs.world_model.dynamics.latent.kalman import LEAST_NOISE
from marl_wm_envs.world_model.dynamics.latent.network import LOG_STDS, Correction, gaussian_loss
from marl_wm_envs.world_model.dynamics.latent.runs import Series
from marl_wm_envs.world_model.dynamics.latent.stores import Stores
from marl_wm_envs.world_model.support import LARGEST_EXCESS

LEAST_CHANCE = 1e-3  # of a surprise. Below it a step is exact, and has no uncertainty.
FEW_SURPRISES, NARROW, WIDE = 12, 64, 128


class Moved(NamedTuple):
    state: Tensor  # [batch, state]
    expected: Tensor  # [batch, state]
    disagreement: Tensor  # [batch], in standard scores
    excess: Tensor  # [batch]


class Filtered(NamedTuple):
    """What is known of the moments `now` of some runs, from their past."""

    now: slice
    mean: Tensor  # [runs, state]
    roots: list[Tensor]  # of each block's covariance
    offsets: Tensor  # [runs, state]: what the network added to the prediction


class _Single(Tables):
    """A block's linear part in float32, for imagination."""

    moves: Tensor
    drift: Tensor
    loadings: Tensor
    levels: Tensor
    sensor_std: Tensor
    sizes: Tensor  # [surprises]: each one's variance in the state's standard scores


class Transition(nn.Module):
    """The network gives the mean and the log deviation of each surprise, and the logit that there is any."""

    gain: Tensor  # of the network's mean: zero if the linear part alone forecasts better
    spread: Tensor  # of the process noise, calibrated on held-out steps

    def __init__(self, blocks: Sequence[Block], distances: Distances, stores: Stores, members: int) -> None:
        super().__init__()
        self.blocks, self.distances, self.stores = nn.ModuleList(blocks), distances, stores
        self.sizes, self.widths = [b.model.size for b in blocks], [len(b.colour) for b in blocks]
        self.size, self.surprises, self.gated = sum(self.sizes), sum(self.widths), all(b.exact for b in blocks)
        width, ramps = NARROW if self.surprises <= FEW_SURPRISES else WIDE, distances.size
        # Beside the distances, the linear part is fitted anew: alone, it credits the actions with what they follow.
        plain, corners = len(distances.projection), len(stores.shift)
        direct = ramps + corners + plain * (ramps + corners > 0 and len(blocks) == 1)
        self.network = Correction(members, plain + corners, ramps, direct, width, 2 * self.surprises + 1)
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("spread", torch.ones(()))
        self.refresh()

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], prefix: str, members: int) -> Self:
        count = sum(name.startswith(f"{prefix}.blocks.") and name.endswith(".sensors") for name in tensors)
        blocks = [Block.read(tensors, f"{prefix}.blocks.{index}") for index in range(count)]
        distances, stores = Distances.read(tensors, f"{prefix}.distances"), Stores.read(tensors, f"{prefix}.stores")
        return cls(blocks, distances, stores, members)

    @property
    def parts(self) -> list[Block]:
        return list(cast(Sequence[Block], self.blocks))

    def refresh(self) -> None:
        """Call it after a block's model has changed."""
        self.singles = nn.ModuleList(
            _Single(
                moves=block.model.transition[:-1],
                drift=block.model.transition[-1],
                loadings=block.model.readout[:-1],
                levels=block.model.readout[-1],
                sensor_std=block.sensor_std,
                sizes=block.colour.square().sum(1) / self.size,
            )
            for block in self.parts
        )

    def features(self, causes: Tensor) -> Tensor:
        """The network's inputs, from `causes` [batch, state + inputs]."""
        found = [part(causes) for part in (self.stores, self.distances) if len(part.shift)]
        return joined([causes, *found])

    def loss(self, outputs: Tensor, surprised: Tensor, surprises: Tensor, unsure: Tensor) -> Tensor:
        """`surprises` and their variances `unsure` are [batch, surprises], and count where `surprised` [batch, 1]."""
        mean, log_std, logit = outputs.split([self.surprises, self.surprises, 1], 2)
        loss = gaussian_loss(mean, log_std, surprises, unsure).sum(2, keepdim=True) * surprised
        if self.gated:
            loss = loss + nn.functional.softplus(torch.where(surprised, -logit, logit))
        return loss.mean(0)[:, 0]

    def forward(self, state: Tensor, inputs: Tensor, generator: torch.Generator | None) -> Moved:
        """From `state` [batch, state] and `inputs` [batch, inputs]. With no `generator`, it takes the mean."""
        causes = torch.cat([state, inputs], 1)
        outputs = self.network(self.features(causes))
        mean, log_std, logit = outputs.mean(0).split([self.surprises, self.surprises, 1], 1)
        variances = (outputs[..., : self.surprises] - mean).square().mean(0)
        drawn = mean = self.gain * mean
        if generator is not None:
            noise = torch.randn(mean.shape, generator=generator, device=mean.device)
            drawn = torch.addcmul(mean, log_std.clamp(*LOG_STDS).exp(), self.spread * noise)
        if self.gated:
            chance = logit.sigmoid()
            chance = chance * (chance > LEAST_CHANCE)
            mean, variances = chance * mean, chance.square() * variances
            dice = 0.5 if generator is None else torch.rand(chance.shape, generator=generator, device=mean.device)
            drawn = drawn * (dice < chance)

        moved = []
        pieces = [_split(part, self.widths) for part in (drawn, mean, variances)]
        for block, single, own, *parts in zip(
            self.blocks, self.singles, _split(state, self.sizes), *pieces, strict=True
        ):
            read = causes if len(self.sizes) == 1 else torch.cat([own, inputs[:, block.inputs]], 1)
            linear = torch.addmm(single.drift, read, single.moves)
            free = [torch.addmm(linear, part, block.colour) for part in parts[:2]]
            if len(self.stores.shift):  # what an empty store cannot give must not arrive anywhere else
                free = [torch.addmm(part, part.clamp(*block.reach) - part, block.spill) for part in free]
            after, expected = (part.clamp(*block.reach) for part in free)
            length = torch.addmm(block.centre, read, block.metric).square().sum(1).sqrt()
            variance = (parts[2] * single.sizes).sum(1) + (length * block.standard_error).square() / len(self.sizes)
            moved.append(Moved(after, expected, variance, length - block.furthest))
        states, means, variance, excess = zip(*moved, strict=True)
        # In many dimensions a logged length is long, so what lies beyond it counts for half.
        beyond = excess[0] if len(excess) == 1 else torch.stack(excess).amax(0)
        return Moved(
            joined(states), joined(means), sum(variance[1:], variance[0]).sqrt(), (beyond / 2).clamp(0, LARGEST_EXCESS)
        )

    def readings(self, state: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """[batch, its sensors], block by block and in standard scores. Only a `generator` adds the sensors' noise."""
        found = []
        for single, own in zip(cast(Sequence[_Single], self.singles), _split(state, self.sizes), strict=True):
            scores = torch.addmm(single.levels, own, single.loadings)
            if generator is not None:
                noise = torch.randn(scores.shape, generator=generator, device=scores.device)
                scores = torch.addcmul(scores, single.sensor_std, noise)
            found.append(scores)
        return joined(found)

    @torch.no_grad()
    def filter(self, series: Series, from_start: bool = True) -> Iterator[Filtered]:
        """Unless the runs are `from_start` of their episodes, they begin with no more than the usual state known."""
        blocks, has_gaps = self.parts, series.runs.has_gaps
        for slices in series.runs.by_group():
            priors = [(b.model.start if from_start else b.model.usual) for b in blocks]
            predicted = [(prior.mean[None], prior.covariance[None]) for prior in priors]
            offsets = series.readings.new_zeros(slices[0].stop - slices[0].start, self.size).double()
            for now, later in zip(slices, [*slices[1:], None], strict=True):
                readings, seen = series.readings[now].double(), series.seen[now]
                beliefs = [
                    block.model.update(
                        mean + offset, covariance, readings[:, block.sensors], seen[:, block.sensors], has_gaps
                    )
                    for block, (mean, covariance), offset in zip(
                        blocks, predicted, _split(offsets, self.sizes), strict=True
                    )
                ]
                yield Filtered(now, mean := joined([b.mean for b in beliefs]), [b.root for b in beliefs], offsets)
                if later is not None:
                    inputs = series.inputs[now][: later.stop - later.start]
                    offsets = self._offsets(mean[: len(inputs)].float(), inputs).double()
                    predicted = [
                        block.model.predict(belief.mean, belief.root, inputs[:, block.inputs].double())
                        for block, belief in zip(blocks, beliefs, strict=True)
                    ]

    def states(self, series: Series) -> tuple[Tensor, Tensor]:
        """The filter's means and offsets, [moments, state]."""
        _, means, _, offsets = zip(*(found._replace(roots=[]) for found in self.filter(series)), strict=True)
        return torch.cat(means), torch.cat(offsets)

    def drawn(
        self, series: Series, moments: np.ndarray, from_start: bool, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The filter's means at all moments of the series, and a state drawn for each of `moments`: [count, state]."""
        device = series.readings.device
        means, states = [], torch.zeros(len(moments), self.size, device=device, dtype=torch.float64)
        if generator is not None:
            states = self.spread * torch.randn(states.shape, generator=generator, device=device).double()
        for now, mean, roots, _ in self.filter(series, from_start):
            if len(asked := np.flatnonzero((moments >= now.start) & (moments < now.stop))):
                rows, places = (torch.from_numpy(part).to(device) for part in (asked, moments[asked] - now.start))
                deviations = [
                    noise @ root[0].T if len(root) == 1 else (root[places] @ noise[..., None])[..., 0]
                    for noise, root in zip(_split(states[rows], self.sizes), roots, strict=True)
                ]
                # What is left is the least noise that the filter must assume, and no noise of the task.
                states[rows] = mean[places] + nn.functional.hardshrink(joined(deviations), 10 * LEAST_NOISE)
            means.append(mean.float())
        return torch.cat(means), states.float()

    def _offsets(self, state: Tensor, inputs: Tensor) -> Tensor:
        outputs = self.network(self.features(torch.cat([state, inputs], 1))).mean(0)
        mean = self.gain * outputs[:, : self.surprises] * (outputs[:, -1:].sigmoid() if self.gated else 1)
        return joined([part @ block.colour for part, block in zip(_split(mean, self.widths), self.parts, strict=True)])


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)


def _split(rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return (rows,) if len(sizes) == 1 else rows.split(sizes, 1)
