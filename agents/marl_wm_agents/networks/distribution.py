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

    def entropy(self) -> Tensor:
        """[..., agents], up to a constant for a Box."""
        terms = -self.log_probs.exp() * self.log_probs
        if self.box is not None and self.log_std is not None:
            terms = torch.where(self.box.any(-1, keepdim=True), self.log_std * self.box, terms)
        return terms.sum(-1)

    def choose(self, rng: np.random.Generator | None) -> np.ndarray:
        """Actions [..., agents, width] for `ActionCodec.decode`: drawn from `rng`, or without one the likeliest."""
        scores, mean, log_std, box = (None if part is None else part.cpu().numpy() for part in self)
        assert scores is not None
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        if mean is None or log_std is None or box is None:
            return scores
        return np.where(box, mean if rng is None else rng.normal(mean, np.exp(log_std)), scores)


def bounded_log_std(outputs: Tensor) -> Tensor:
    """Element by element. It starts about as wide as the logs."""
    low, high = LOG_STD_RANGE
    return low + (high - low) * (outputs + 1.5).sigmoid()


def gaussian_log_density(points: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Element by element."""
    return -0.5 * ((points - mean) * (-log_std).exp()).square() - log_std - 0.5 * math.log(2 * math.pi)
