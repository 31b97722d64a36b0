"""The distribution of a team's actions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

ILLEGAL = -1e9  # finite, so that it can be multiplied by zero
LOG_STD_RANGE = math.log(0.02), math.log(2.0)  # in standard deviations of the logged actions


class ActionDistribution(NamedTuple):
    """A masked categorical for each discrete agent, and a Gaussian for each with a Box. All are [..., agents, width].

    It stands in for torch.distributions, which cannot mix the two in one tensor. The last three are None if no agent
    has a Box.
    """

    log_probs: Tensor
    mean: Tensor | None = None
    log_std: Tensor | None = None
    box: Tensor | None = None
    """Which entries belong to a Box."""

    @classmethod
    def of(cls, outputs: Tensor, masks: Tensor, log_std: Tensor | None, box: Tensor) -> "ActionDistribution":
        """`outputs` are logits, or means where `box` [agents, width] is true. `masks` are [..., agents, actions]."""
        legal = nn.functional.pad(masks, (0, outputs.shape[-1] - masks.shape[-1]))
        log_probs = outputs.masked_fill(~legal, ILLEGAL).log_softmax(-1)
        if log_std is None:
            return cls(log_probs)
        return cls(log_probs, outputs, log_std.expand_as(outputs), box.expand_as(outputs))

    def map(self, function: Callable[[Tensor], Tensor]) -> "ActionDistribution":
        """With each of its tensors reshaped or indexed by `function`."""
        return ActionDistribution(function(self[0]), *(None if part is None else function(part) for part in self[1:]))

    def log_prob(self, actions: Tensor) -> Tensor:
        """Encoded `actions` [..., agents, width] to [..., agents]."""
        terms = actions * self.log_probs
        if self.box is not None and self.mean is not None and self.log_std is not None:
            terms = torch.where(self.box, gaussian_log_density(actions, self.mean, self.log_std), terms)
        return terms.sum(-1)

    def distance_to(self, actions: Tensor) -> Tensor:
        """[..., agents]: the cross-entropy of encoded discrete `actions`, or the mean square error of a Box's mean."""
        squares = None
        if self.box is not None and self.mean is not None:
            squares = (self.mean - actions).square() / self.box.sum(-1, keepdim=True).clamp(min=1)
        return self.by_kind(-actions * self.log_probs, squares).sum(-1)

    def entropy(self) -> Tensor:
        """[..., agents], up to a constant for a Box."""
        terms = -self.log_probs.exp() * self.log_probs
        if self.box is not None and self.log_std is not None:
            terms = torch.where(self.box.any(-1, keepdim=True), self.log_std * self.box, terms)
        return terms.sum(-1)

    def expected(self) -> Tensor:
        """The mean encoded action: the chance of each discrete one, or a Box's mean."""
        return self.by_kind(self.log_probs.exp(), self.mean)

    def sample(self, greedy: bool = False) -> Tensor:
        """Encoded actions, drawn from torch. A discrete one has the gradient of its Gumbel-softmax."""
        scores, mean = self.log_probs, self.mean
        if not greedy:
            scores = scores - torch.empty_like(scores).exponential_().clamp(min=1e-20).log()
            if mean is not None and self.log_std is not None:
                mean = mean + self.log_std.exp() * torch.randn_like(mean)
        places, soft = torch.arange(scores.shape[-1], device=scores.device), scores.softmax(-1)
        return self.by_kind((scores.argmax(-1, keepdim=True) == places) + (soft - soft.detach()), mean)

    def with_std(self, std: float = 1e-6) -> "ActionDistribution":
        """With that deviation for every Box, in those of the logged actions. By default it has next to none."""
        return self if self.mean is None else self._replace(log_std=0 * self.mean.detach() + math.log(std))

    def by_kind(self, discrete: Tensor, continuous: Tensor | None) -> Tensor:
        """`continuous` for an agent with a Box, and `discrete` for the others. All are [..., agents, width]."""
        if self.box is None or continuous is None:
            return discrete
        return torch.where(self.box[..., :1], continuous * self.box, discrete)

    def choose(self, rng: np.random.Generator | None) -> np.ndarray:
        """Actions [..., agents, width] for `ActionCodec.decode`: drawn from `rng`, or without one the likeliest."""
        scores, mean, log_std, box = (None if part is None else part.cpu().numpy() for part in self)
        assert scores is not None
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        if mean is None or log_std is None or box is None:
            return scores
        return np.where(box, mean if rng is None else rng.normal(mean, np.exp(log_std)), scores)


def nearly_greedy(values: Tensor, allowed: Tensor, epsilon: float) -> ActionDistribution:
    """The best of the `allowed` among `values` [..., agents, actions], but any of them with the chance `epsilon`."""
    values = values.masked_fill(~allowed, ILLEGAL)
    best, legal = (values >= values.amax(-1, keepdim=True)).float(), allowed.float()
    chances = (1 - epsilon) * best / best.sum(-1, True) + epsilon * legal / legal.sum(-1, True).clamp(min=1)
    return ActionDistribution(torch.where(chances > 0, chances.clamp(min=1e-30).log(), ILLEGAL))


def bounded_log_std(outputs: Tensor) -> Tensor:
    """Element by element. It starts about as wide as the logs."""
    low, high = LOG_STD_RANGE
    return low + (high - low) * (outputs + 1.5).sigmoid()


def gaussian_log_density(points: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Element by element."""
    return -0.5 * ((points - mean) * (-log_std).exp()).square() - log_std - 0.5 * math.log(2 * math.pi)
