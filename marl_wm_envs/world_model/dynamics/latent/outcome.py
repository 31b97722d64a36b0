"""What a step between two states pays, who goes on after it, what is legal then, and which readings go missing."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.scaling import few_values, nearest, scale_of
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.latent.distances import Distances
from marl_wm_envs.world_model.dynamics.latent.network import LOG_STDS, Correction, gaussian_loss
from marl_wm_envs.world_model.dynamics.latent.regression import ridge

WIDTH, SHARE = 64, 0.5
MOST_CLASSES = 12
RULED_OUT = 40.0
LEAST_UNIT = 1e-4  # of a reward's standard deviation


class Logged(NamedTuple):
    """One row for each step. A head is one agent's reward, or the team's if it is shared."""

    inputs: Tensor  # [steps, inputs]
    flags: Tensor  # [steps, flags]
    counted: Tensor  # [steps, flags]
    rewards: np.ndarray  # [steps, heads]
    paid: np.ndarray  # [steps, phases, heads]: true in the step's own phase, for those who acted
    blinding: "Blinding"
    muted: slice  # of the inputs

    def with_blinded_rows(self) -> "Logged":
        """Each step once more without its change of state, for the flags that must not read that."""
        if not (blind := self.blinding.flags).any():
            return self
        return self._replace(
            inputs=torch.cat([self.inputs, self.blinding(self.inputs)]),
            flags=self.flags.repeat(2, 1),
            counted=torch.cat([self.counted & ~blind, self.counted & blind]),
            rewards=np.tile(self.rewards, (2, 1)),
            paid=np.concatenate([self.paid, np.zeros_like(self.paid)]),
        )


class Blinding(Tables):
    """A logged state changes less where a reading is missing, and an imagined one does not.

    So a flag that comes with a missing reading is predicted without the change, which would give it away.
    """

    flags: Tensor  # [flags]
    change_std: Tensor  # [state]

    def forward(self, inputs: Tensor) -> Tensor:
        """`inputs` [batch, columns] of a step, as if the state had stayed as it was before it."""
        size = len(self.change_std)
        after, change = inputs[:, :size], inputs[:, size : 2 * size]
        return torch.cat([after - change * self.change_std, 0 * change, inputs[:, 2 * size :]], 1)


class Rewards(Tables):
    """A reward has a law for each phase: the steps that its agent outlives and, if any agent leaves, its last."""

    values: Tensor  # [classes]; none if rewards are continuous
    mean: Tensor  # [phases, heads]
    unit: Tensor  # [phases, heads]: what a linear fit leaves
    std: Tensor  # [heads]
    limits: Tensor  # [2, heads]. No step pays more than a logged one did. It may cost more.


class Outcome(nn.Module):
    """The outputs are the logits of the flags, and then each reward's logits, or its mean and log deviation."""

    def __init__(self, rewards: Rewards, distances: Distances, blinding: Blinding, members: int) -> None:
        super().__init__()
        self.blinding, self.is_blinded, flags = blinding, bool(blinding.flags.any()), len(blinding.flags)
        self.rewards, self.distances, self.flags, self.classes = rewards, distances, flags, len(rewards.values)
        self.shape = *rewards.mean.shape, self.classes or 2
        plain, ramps, outputs = len(distances.projection), distances.size, flags + int(np.prod(self.shape))
        self.network = Correction(members, plain, ramps, plain + ramps, WIDTH, outputs)

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], prefix: str, members: int) -> Self:
        rewards, blinding = Rewards.read(tensors, f"{prefix}.rewards"), Blinding.read(tensors, f"{prefix}.blinding")
        return cls(rewards, Distances.read(tensors, f"{prefix}.distances"), blinding, members)

    @classmethod
    def fit(
        cls, name: str, steps: Logged, held: Logged, distances: Distances, config: WorldModelConfig, trainer: Trainer
    ) -> Self:
        self = cls(_described(steps), distances, steps.blinding, config.members)
        self.network.muted = steps.muted
        steps, held = steps.with_blinded_rows(), held.with_blinded_rows()
        inputs, checked = (self.features(part.inputs) for part in (steps, held))
        fitted = self.network.fitted
        laws = fitted[:, self.flags :].unflatten(1, self.shape)
        hits, chances = (steps.flags & steps.counted).sum(0), steps.counted.sum(0).clamp(min=1)
        fitted[-1, : self.flags] = (hits / chances).logit().clamp(-RULED_OUT, RULED_OUT)
        if self.classes:
            classes = torch.from_numpy(nearest(self.rewards.values.numpy(), steps.rewards))
            counts = torch.einsum(
                "sph,shc->phc", torch.from_numpy(steps.paid).float(), torch.eye(self.classes)[classes]
            )
            laws[-1] = (counts / counts.sum(2, keepdim=True).clamp(min=1)).log().clamp(min=-RULED_OUT)
        else:
            self._regress(laws, inputs, steps, checked, held)
        examples, checks = ([rows, *self._targets(part)] for rows, part in ((inputs, steps), (checked, held)))
        if logits := fitted.shape[1] if self.classes else self.flags:
            self.network.fit_logits(torch.arange(logits), self.loss, examples, checks)
        self.network.learn(name, self.loss, lambda: (examples, checks), config, SHARE, trainer)
        return self

    def adapt(self, name: str, steps: Logged, held: Logged, config: WorldModelConfig, trainer: Trainer) -> None:
        """Go on from the present weights."""
        found, limits = _described(steps).limits, self.rewards.limits
        limits.copy_(torch.stack([limits[0].minimum(found[0]), limits[1].maximum(found[1])]))
        parts = [part._replace(blinding=self.blinding).with_blinded_rows() for part in (steps, held)]
        sides, self.network.muted = [[self.features(p.inputs), *self._targets(p)] for p in parts], steps.muted
        self.network.learn(name, self.loss, lambda: sides, config, SHARE, trainer)

    @torch.no_grad()
    def unexplained(self, steps: Logged) -> float:
        """The share of the rewards' variance that it misses, given who leaves."""
        last = torch.from_numpy(steps.paid[:, -1]) if self.shape[0] > 1 else None
        errors = self.pay(self(steps.inputs), last, None)[1].mean(0) - torch.from_numpy(steps.rewards)
        return float((errors / self.rewards.std)[torch.from_numpy(steps.paid).any(1)].square().mean())

    def features(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs, self.distances(inputs)], 1) if self.distances.count else inputs

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, inputs] to [members, batch, outputs]."""
        outputs = self.network(self.features(inputs))
        if not self.is_blinded:
            return outputs
        blind = nn.functional.pad(self.blinding.flags, (0, outputs.shape[2] - self.flags))
        return torch.where(blind, self.network(self.features(self.blinding(inputs))), outputs)

    def loss(self, outputs: Tensor, values: Tensor, counted: Tensor, paid: Tensor) -> Tensor:
        """`values` [batch, flags + phases * heads] are the flags, and each reward's class or score."""
        logits, laws = outputs[..., : self.flags], outputs[..., self.flags :].unflatten(2, (-1, self.shape[2]))
        flags, rewards = values[:, : self.flags], values[:, self.flags :]
        if self.classes:
            losses = laws.logsumexp(3) - laws.gather(3, rewards.long().expand(len(laws), -1, -1)[..., None])[..., 0]
        else:
            losses = gaussian_loss(laws[..., 0], laws[..., 1], rewards)
        of_flags = nn.functional.softplus(logits * (1 - 2 * flags))
        return ((of_flags * counted).sum(2) + (losses * paid).sum(2)).mean(0)

    def pay(self, outputs: Tensor, last: Tensor | None, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Rewards [batch, heads] and each member's mean [members, batch, heads], where `last` [batch, heads] leave."""
        table, laws = self.rewards, outputs[..., self.flags :].unflatten(2, self.shape)
        law, mean, unit = laws[:, :, 0], table.mean[0], table.unit[0]
        if last is not None:
            law = torch.where(last[..., None], laws[:, :, 1], law)
            mean, unit = torch.where(last, table.mean[1], mean), torch.where(last, table.unit[1], unit)
        pooled = law.mean(0)
        if self.classes:
            if generator is not None:
                uniform = torch.rand(pooled.shape, generator=generator, device=pooled.device).clamp(1e-9, 1 - 1e-7)
                pooled = pooled - (-uniform.log()).log()
            chosen = table.values.expand_as(pooled).gather(2, pooled.argmax(2, keepdim=True))[..., 0]
            return chosen, (law.softmax(3) * table.values).sum(3)
        score = pooled[..., 0]
        if generator is not None:
            noise = torch.randn(score.shape, generator=generator, device=score.device)
            score = torch.addcmul(score, pooled[..., 1].clamp(*LOG_STDS).exp(), noise)
        return (mean + unit * score).clamp(*table.limits), mean + unit * law[..., 0]

    def _regress(self, laws: Tensor, inputs: Tensor, steps: Logged, checked: Tensor, held: Logged) -> None:
        """Fill `laws` [inputs + 1, phases, heads, 2] with a linear fit, and measure rewards in what it leaves."""
        table = self.rewards
        for phase, (paid, held_paid) in enumerate(
            zip(steps.paid.swapaxes(0, 1), held.paid.swapaxes(0, 1), strict=True)
        ):
            scores, held_scores = (self._scores(part.rewards, phase) for part in (steps, held))
            for alike in (kinds := np.unique(paid, axis=1, return_inverse=True)[1].ravel()) == np.unique(kinds)[
                :, None
            ]:
                if (rows := paid[:, alike.argmax()]).any():
                    others = held_paid[:, alike].all(1)
                    weights = ridge(
                        inputs[rows], scores[rows][:, alike], checked[others], held_scores[others][:, alike]
                    )
                    errors = torch.addmm(weights[-1], inputs[rows], weights[:-1]) - scores[rows][:, alike]
                    left = errors.square().mean(0).sqrt().clamp(min=LEAST_UNIT)
                    laws[:, phase, alike, 0] = weights / left
                    table.unit[phase, alike] *= left

    def _scores(self, rewards: np.ndarray, phase: int) -> Tensor:
        return ((torch.from_numpy(rewards) - self.rewards.mean[phase]) / self.rewards.unit[phase]).float()

    def _targets(self, steps: Logged) -> list[Tensor]:
        paid, phases = torch.from_numpy(steps.paid).flatten(1), range(self.shape[0])
        if self.classes:
            rewards = [torch.from_numpy(nearest(self.rewards.values.numpy(), steps.rewards)).float() for _ in phases]
        else:
            rewards = [self._scores(steps.rewards, phase) for phase in phases]
        return [torch.cat([steps.flags.float(), torch.cat(rewards, 1) * paid], 1), steps.counted, paid]


def _described(steps: Logged) -> Rewards:
    acted = np.any(steps.paid, axis=1)
    own = [rewards[rows | ~rows.any()] for rewards, rows in zip(steps.rewards.T, acted.T, strict=True)]
    values = few_values(steps.rewards[acted])
    mean, std, low, high = np.transpose([(*scale_of(part)[:2], part.min(), part.max()) for part in own])
    std, phases = np.where(std > 0, std, 1.0), steps.paid.shape[1]
    return Rewards(
        steps.rewards.dtype,
        values=np.zeros(0) if values is None or len(values) > MOST_CLASSES else values,
        mean=np.tile(mean, (phases, 1)),
        unit=np.tile(std, (phases, 1)),
        std=std,
        limits=[2 * low - high, high],
    )
