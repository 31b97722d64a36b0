"""Small parts that algorithms share: heads, recurrence and target networks."""

from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import EnsembleLinear

Network = TypeVar("Network", bound=nn.Module)


class Head(nn.Module):
    """One hidden layer, from [..., inputs] to [..., outputs]. Its outputs start small."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden, self.last = EnsembleLinear(1, inputs, width), EnsembleLinear(1, width, outputs, gain=0.1)

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.hidden(features[None]).relu())[0]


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
