"""What an agent's update learns from."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Outputs = TypeVar("Outputs")


class Frames(NamedTuple):
    """Moments of episodes, in the task's own units."""

    states: Tensor
    """[..., features]"""
    observations: Tensor
    """[..., agents, features]"""
    masks: Tensor
    """[..., agents, actions]: true for a legal discrete action."""
    alive: Tensor
    """[..., agents]"""


class Batch(NamedTuple):
    """What `Agent.update` learns from. Its leading axes are [batch] for steps, and [batch, time] for sequences."""

    now: Frames
    """Before the step."""
    actions: Tensor
    """[..., agents, width]: one-hot for a discrete agent, standard scores for a Box, and zeros for an absent agent."""
    rewards: Tensor
    """[...]: the team's, scaled so that discounted returns have about a mean of 0 and a standard deviation of 1."""
    next: Frames
    """After the step."""
    valid: Tensor
    """[...]: false for a step of a sequence that must not count in a loss, such as padding."""
    logged: Tensor
    """[...]: false for a step that a world model imagined."""
    earlier: Tensor | None = None
    """[..., history, agents, features]: the observations before `now`, the latest first, if the agent has a history."""

    @property
    def continues(self) -> Tensor:
        """[...]: false if the task ended. It is true after a time limit, so that a learner bootstraps there."""
        return self.next.alive.any(-1)

    @property
    def acting(self) -> Tensor:
        """[..., agents]: true for an agent that acts in a valid step."""
        return self.now.alive & self.valid[..., None]

    @property
    def last(self) -> Tensor:
        """Of sequences, [batch, time]: true where no valid step follows."""
        return ~torch.nn.functional.pad(self.valid[:, 1:], (0, 1))

    @property
    def unrolled(self) -> Frames:
        """Of sequences, [batch, time + 1, ...]: the first frame, and then each next one."""
        return Frames(*(torch.cat([now[:, :1], after], 1) for now, after in zip(self.now, self.next, strict=True)))

    def of_next(self, network: Callable[[Frames], Outputs]) -> Outputs:
        """The tensors that `network` makes of `next`. In sequences it starts a frame earlier, to fill its memory."""
        if self.valid.ndim == 1:
            return network(self.next)
        return tree_map(lambda part: None if part is None else part[:, 1:], network(self.unrolled))

    def flat(self) -> "Batch":
        """With each step of a sequence as a row of its own."""
        return self if self.valid.ndim == 1 else combine(lambda part: part.flatten(0, 1), self)


def combine(function: Callable[..., Tensor], *batches: Batch) -> Batch:
    """Apply `function` to each tensor of one batch, or to the matching tensors of several."""
    return tree_map(lambda *parts: None if parts[0] is None else function(*parts), *batches)
