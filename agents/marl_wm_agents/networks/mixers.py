"""From each agent's value to the team's."""

import torch
from torch import Tensor, nn

from marl_wm_agents.batch import Frames
from marl_wm_agents.config import NetworkConfig
from marl_wm_agents.networks.critic import StateEncoder
from marl_wm_agents.networks.layers import Head
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_envs.nn.layers import normalised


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
        # A sum over the hidden units would start out magnifying each agent's value, and its errors, several times.
        return (hidden * self.second(states).abs()).mean(-1) + self.second_bias(states)[..., 0]


class TeamEncoder(StateEncoder):
    """What a central network knows of each agent and of the whole, by attention over the state's entities."""

    def __init__(self, scaling: Scaling, config: NetworkConfig) -> None:
        super().__init__(scaling, config, members=1)

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """[..., agents, config.width] and [..., config.width]."""
        tokens = normalised(self.tokens(frames.states, frames.observations))[0].transpose(0, 1)
        tokens = tokens.unflatten(0, frames.alive.shape[:-1])
        return tokens[..., : frames.alive.shape[-1], :], tokens[..., -1, :]


class LinearMixer(nn.Module):
    """The team's value is sum_i w_i(s) Q_i + b(s). The weights are positive, and about one over the team's size."""

    def __init__(self, scaling: Scaling, config: NetworkConfig) -> None:
        super().__init__()
        self.team = TeamEncoder(scaling, config)
        self.weights, self.bias = Head(2 * config.width, config.width, 1), Head(config.width, config.width, 1)

    def forward(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """The weights [..., agents], which are zero for an absent agent, and the bias [...]."""
        own, whole = self.team(frames)
        weights = 2 * self.weights(torch.cat([own, whole[..., None, :].expand_as(own)], -1))[..., 0].sigmoid()
        return weights * frames.alive / frames.alive.sum(-1, keepdim=True).clamp(min=1), self.bias(whole)[..., 0]


def mixed(values: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """`values` [..., agents] to the team's [...], by what a `LinearMixer` gave."""
    return (weights * values).sum(-1) + bias
