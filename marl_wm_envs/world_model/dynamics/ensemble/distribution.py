"""The distribution of one column: a class, and a mixture of Gaussians for the class "moved"."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from marl_wm_envs.world_model.dynamics.ensemble.targets import MOVED, Targets

RULED_OUT = -40.0  # finite, so that a held-out surprise has a finite loss
REACH = 4  # changes by more classes than this share a logit
COMPONENTS = 3
LONGEST_MOVE = 1e6
NEGLIGIBLE = -25.0  # a log ratio far below float32's precision


class Support(NamedTuple):
    """What each column may become, given a batch of inputs. Shapes start with [columns, batch or 1]."""

    previous: Tensor
    constraint: Tensor
    candidates: Tensor  # [columns, batch, classes], the value of each class
    shifts: Tensor  # [columns, batch, classes], which of the logits for a change each class gets
    constrained: Tensor  # [columns, batch, classes]
    penalties: Tensor  # [columns, batch, classes]
    flagged_penalties: Tensor  # the same if the first target turns out true
    continuous: Tensor
    whole: Tensor
    marked: Tensor
    slack: Tensor
    mean: Tensor
    std: Tensor
    move_size: Tensor
    low: Tensor
    high: Tensor
    temperature: Tensor
    widening: Tensor

    @classmethod
    def of(cls, targets: Targets, inputs: Tensor) -> Self:
        """From `inputs` [input columns, batch]."""
        previous, constraint = targets.previous(inputs), targets.constraint(inputs)
        lowest, highest = targets.constraint_limits.T[..., None]
        constraint = torch.where((constraint < lowest) | (constraint > highest), targets.mean[:, None], constraint)
        continuous, slack = targets.continuous[:, None, None], targets.slack[:, None, None]
        values, index = targets.values[:, None], torch.arange(targets.values.shape[1], device=inputs.device)
        atoms = torch.where(index == 0, constraint[..., None], torch.where(index == 1, previous[..., None], values))
        candidates = torch.where(continuous, atoms, values)
        constrained = (candidates - constraint[..., None]).abs() <= slack
        distance = (candidates - previous[..., None]).abs()
        shifts = torch.where(continuous, 0, index - distance.argmin(-1, keepdim=True))
        repeated = continuous & (index < MOVED) & ((constrained & (index > 0)) | ((distance <= slack) & (index > 1)))

        stays = ~continuous & (shifts == 0)
        allowed = [
            (targets.allowed_classes[:, flag, None] | stays)
            & targets.allowed_moves[:, flag].gather(1, shifts.sign().flatten(1) + 1).view_as(shifts)
            for flag in (0, 1)
        ]
        now = torch.where(targets.condition(inputs)[..., None] > 0.5, allowed[1], allowed[0])
        flagged = torch.where(targets.after_first[:, None, None], allowed[1], now)
        return cls(
            previous,
            constraint,
            candidates,
            shifts.clamp(-REACH, REACH) + REACH,
            constrained & ~continuous,
            RULED_OUT * (~now | repeated),
            RULED_OUT * (~flagged | repeated),
            *(getattr(targets, name)[:, None] for name in cls._fields[7:]),
        )

    def take(self, columns: Tensor | slice) -> "Support":
        return Support(*(part[columns] for part in self))

    def penalties_after(self, first: Tensor) -> Tensor:
        """[columns, batch, classes], given the value `first` [batch] of the first target."""
        return torch.where(first[:, None] > 0.5, self.flagged_penalties, self.penalties)

    def classes(self, values: Tensor) -> Tensor:
        """The class of each of `values` [columns, batch]."""
        distance = (self.candidates - values[..., None]).abs()
        hits = distance[..., :MOVED] <= self.slack[..., None]
        atom = torch.where(hits.any(-1), hits.byte().argmax(-1), MOVED)
        return torch.where(self.continuous, atom, distance.argmin(-1))

    def describe(self, values: Tensor, given: Tensor) -> Tensor:
        """What later columns read of `values` [columns, batch], as [columns, batch, 6]; zeros unless `given`."""
        change, surprise = values - self.previous, values - self.constraint
        parts = [
            torch.ones_like(values),
            change.sign() * (change.abs() > self.slack),
            2.0 * (surprise.abs() > self.slack),
            2.0 * (values == self.marked),
            surprise / self.move_size,
            (values - self.mean) / self.std,
        ]
        return torch.stack(parts, -1).clamp(-5, 5).float() * given[..., None]


class ColumnDistribution(NamedTuple):
    """Each member's prediction. The mixture is in units of `move_size`, measured from the constraint."""

    support: Support
    logits: Tensor  # [members, columns, batch, classes]
    mixture: Tensor | None  # [members, columns, batch, 3 * components]; None if no column is continuous

    def _gaussians(self) -> tuple[Tensor, Tensor, Tensor]:
        """Log weights, means and log deviations, each [members, columns, batch, components]."""
        assert self.mixture is not None
        weights, means, widths = self.mixture.chunk(3, -1)
        floor = torch.where(self.support.whole, 0.2 / self.support.move_size, 0.003).log()[..., None]
        widths = torch.logaddexp(widths.clamp(max=3), floor) + self.support.widening.log()[..., None]
        return weights - _log_total(weights)[..., None], means, widths

    def pooled_logits(self) -> Tensor:
        """[columns, batch, classes]. A geometric mean: one unsure member does not make a sure step random."""
        return self.logits.mean(0) / self.support.temperature[..., None]

    def losses(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Negative log-likelihoods [members, columns, batch] of the class of `values`, and of the move if any."""
        support, classes = self.support, self.support.classes(values)
        of_class = (
            _log_total(self.logits)
            - self.logits.gather(-1, classes.expand(len(self.logits), -1, -1)[..., None])[..., 0]
        )
        if self.mixture is None:
            return of_class, torch.zeros_like(of_class)
        weights, means, widths = self._gaussians()
        # A jump to a sentinel is no move, and its score could overflow.
        moves = ((values - support.constraint) / support.move_size).clamp(-LONGEST_MOVE, LONGEST_MOVE)
        scores = (moves[..., None] - means) * (-widths).exp()
        of_move = 0.5 * math.log(2 * math.pi) - _log_total(weights - widths - 0.5 * scores.square())
        return of_class, of_move * (support.continuous & (classes == MOVED))

    def expectations(self) -> tuple[Tensor, Tensor]:
        """Each member's mean [members, columns, batch], within the column's limits and free of them.

        Both are measured from the constraint, so that a distant origin costs no precision. Past the logs the limits
        make all members agree, so only the free means show their disagreement.
        """
        support = self.support
        chances = (self.logits / support.temperature[..., None]).softmax(-1)
        moves = support.continuous[..., None] & (torch.arange(chances.shape[-1], device=chances.device) == MOVED)
        expected = (chances * torch.where(moves, 0, support.candidates - support.constraint[..., None])).sum(-1)
        if self.mixture is None:
            return expected, expected
        weights, means, _ = self._gaussians()
        move, chance = support.move_size * (weights.exp() * means).sum(-1), support.continuous * chances[..., MOVED]
        limited = move.clamp(support.low - support.constraint, support.high - support.constraint)
        return expected + chance * limited, expected + chance * move

    def sample(self, generator: torch.Generator | None, certain: bool = False) -> Tensor:
        """[columns, batch]. With `certain`, the likeliest class is taken; with no `generator`, also the mean move."""
        support, logits = self.support, self.pooled_logits()
        classes = logits.argmax(-1, keepdim=True) if certain or generator is None else _draw(logits, generator)
        values = support.candidates.gather(-1, classes)[..., 0]
        if self.mixture is not None:
            weights, means, widths = self._gaussians()
            member_means = (weights.exp() * means).sum(-1, keepdim=True)
            move = member_means.mean(0)
            if generator is not None:  # the shape of a random member's mixture, about the mean of all
                weights, means, widths = (
                    p.permute(1, 2, 0, 3).flatten(2) for p in (weights, means - member_means, widths)
                )
                picked = _draw(weights, generator)
                noise = torch.randn(picked.shape, generator=generator, device=picked.device)
                move = move + means.gather(-1, picked) + widths.gather(-1, picked).exp() * noise
            moved = support.continuous & (classes[..., 0] == MOVED)
            values = torch.where(moved, support.constraint + support.move_size * move[..., 0], values)
            values = torch.where(support.whole, values.round(), values).clamp(support.low, support.high)
        return values


def _log_total(logs: Tensor) -> Tensor:
    """logsumexp over the last axis, with no gradient for negligible terms.

    Theirs would be subnormal numbers, which double the time of an update on Intel processors.
    """
    top = logs.detach().amax(-1, keepdim=True)
    return (logs - top).clamp(min=NEGLIGIBLE).exp().sum(-1).log() + top[..., 0]


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """[..., classes] to a sampled index [..., 1]."""
    uniform = torch.rand(logits.shape, generator=generator, device=logits.device).clamp(1e-9, 1 - 1e-7)
    return (logits - (-uniform.log()).log()).argmax(-1, keepdim=True)
