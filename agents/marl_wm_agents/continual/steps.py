"""Transitions with the observations that preceded them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.replay import Batch, Replay, steps_with_outcome
from marl_wm_agents.values import ValueScale
from marl_wm_envs.data.episodes import Episodes

# Of the rows. It keeps a policy sound where it starts within an episode, and from merely repeating its last move.
WITHOUT_HISTORY = 0.25


class Sample(NamedTuple):
    batch: Batch
    histories: Tensor
    """[batch, agents, moments, features], back from the present. An episode's first frame stands for all before it."""

    @property
    def next_histories(self) -> Tensor:
        return torch.cat([self.batch.after.observations[:, :, None], self.histories[:, :, :-1]], 2)

    def joined(self, other: "Sample") -> "Sample":
        return Sample(self.batch.joined(other.batch), torch.cat([self.histories, other.histories]))


class Steps:
    def __init__(self, data: Episodes, codes: ActionCodec, values: ValueScale, history: int) -> None:
        known, device = steps_with_outcome(data), codes.box.device
        self.replay, self.lags = Replay.of(data, codes, values), torch.arange(1 + history, device=device)
        ages = np.arange(data.n_transitions) - data.first_steps[data.step_episodes]
        self.ages = torch.as_tensor(ages[known], device=device)

    def sample(self, size: int) -> Sample:
        replay, device = self.replay, self.ages.device
        steps = torch.randint(len(self.ages), (size,), device=device)
        ages = self.ages[steps] * (torch.rand(size, device=device) >= WITHOUT_HISTORY)
        rows = replay.starts[steps, None] - torch.minimum(self.lags, ages[:, None])
        return Sample(replay.take(steps), replay.frames.observations[rows].transpose(1, 2))

    def state_dict(self) -> dict[str, Tensor]:
        return self.replay.state_dict() | {"ages": self.ages}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.replay.load_state_dict({name: tensor for name, tensor in state.items() if name != "ages"})
        self.ages = state["ages"].to(self.ages.device)
