"""Small parts that algorithms share: recurrence, a mixer and target networks."""

from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


class Recurrence(nn.Module):
    """Adds to its input what a GRU remembers of the sequence so far."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)
        # It starts out keeping most of its memory at each step, or a cue would fade before a gradient reached it.
        with torch.no_grad():
            self.gru.get_parameter("bias_hh_l0")[width : 2 * width] = 1.5
            self.gru.get_parameter("weight_ih_l0").mul_(2)

    def forward(
        self, features: Tensor, memory: Tensor | None = None, over: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`features` [batch, time, ..., width] and `memory` [batch, ..., width] to the same two shapes.

        The memory is cleared after each step that is `over` [batch, time].
        """
        if over is not None:
            steps = []
            for step, cleared in zip(features.split(1, 1), over.unbind(1), strict=True):
                output, kept = self.forward(step, memory)
                steps.append(output)
                memory = kept = kept.masked_fill(cleared.view(-1, *[1] * (kept.ndim - 1)), 0)
            return torch.cat(steps, 1), kept
        by_row = features.movedim(1, -2)
        hidden = None if memory is None else memory.flatten(0, -2)[None].contiguous()
        outputs, hidden = self.gru(by_row.flatten(0, -3), hidden)
        return features + outputs.reshape(by_row.shape).movedim(-2, 1), hidden.reshape(features[:, 0].shape)


class MonotonicMixer(nn.Module):
    """QMIX's mixer (Rashid et al., 2018). The team's value never falls when an agent's value rises."""

    def __init__(self, n_agents: int, state_size: int, width: int = 32) -> None:
        super().__init__()
        self.first, self.first_bias = nn.Linear(state_size, n_agents * width), nn.Linear(state_size, width)
        self.second = nn.Linear(state_size, width)
        self.second_bias = nn.Sequential(nn.Linear(state_size, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, values: Tensor, states: Tensor) -> Tensor:
        """`values` [..., agents] and scaled `states` [..., features] to the team's value [...]."""
        weights = self.first(states).abs().unflatten(-1, (values.shape[-1], -1))
        hidden = nn.functional.elu((values[..., None] * weights).sum(-2) + self.first_bias(states))
        return (hidden * self.second(states).abs()).sum(-1) + self.second_bias(states)[..., 0]


def target_copy(online: Network) -> Network:
    """A copy that takes no gradients, to be moved by `soft_update`."""
    return deepcopy(online).requires_grad_(False)


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, rate: float) -> None:
    """Move each weight of `target` that share of the way towards `online` (Polyak averaging)."""
    torch._foreach_lerp_(list[Tensor](target.parameters()), list[Tensor](online.parameters()), rate)
    for own, other in zip(target.modules(), online.modules(), strict=True):
        if getattr(own, "track_running_stats", False):  # batch normalisation
            torch._foreach_copy_(list(own.buffers()), list(other.buffers()))
