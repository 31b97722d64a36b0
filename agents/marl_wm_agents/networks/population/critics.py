"""OMIGA's critics: each agent's Q and V from its own observations, and a mixer that reads the state."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_agents.batch import Frames
from marl_wm_agents.config import NetworkConfig
from marl_wm_agents.networks.population.layers import (
    ActionOutput,
    AgentPooling,
    EntityScores,
    PopulationEncoder,
    RelationLayer,
)
from marl_wm_agents.networks.population.task import TaskInputs
from marl_wm_envs.nn.layers import EnsembleLinear, normalised


class Values(NamedTuple):
    """In standard units of the task's returns."""

    q: Tensor
    """[batch, agents], as are `v` and `weights`"""
    v: Tensor
    weights: Tensor
    """Zero for an absent agent."""
    bias: Tensor
    """[batch]"""
    state_features: Tensor
    """[batch, agents, 2 * width]: the state, as it bears on each agent."""


class TeamScores(NamedTuple):
    groups: list[EntityScores]
    state: EntityScores
    alive: Tensor

    @classmethod
    def of(cls, task: TaskInputs, frames: Frames, histories: Tensor) -> "TeamScores":
        """`histories` are [batch, agents, moments, features]."""
        state = EntityScores.of(task.world, task.state_columns(frames)[None], task.identities[:, None])
        return cls([EntityScores.seen_by(group, histories) for group in task.groups], state, frames.alive)


class Critics(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        width = config.width
        self.encoder, self.summary, self.gains = (
            PopulationEncoder(config, attends=False),
            AgentPooling(config),
            ActionOutput(1),
        )
        self.levels = EnsembleLinear(1, 2 * width, 2, gain=0.1)
        self.world, self.relating = PopulationEncoder(config, attends=False), RelationLayer(config)
        self.state_layer = EnsembleLinear(1, 2 * width, 2 * width, gain=1.4)
        self.mixer = EnsembleLinear(1, 2 * width, 2, gain=0.1)

    def forward(self, task: TaskInputs, scores: TeamScores, actions: Tensor) -> Values:
        """`actions` are encoded. Q is quadratic in a Box."""
        parts = []
        for group, seen in zip(task.groups, scores.groups, strict=True):
            tokens, context = self.summary(self.encoder(seen))
            gain = (self.gains(group, tokens, context) * group.basis(actions)).sum(-1)
            parts.append(self.levels(context)[0] + nn.functional.pad(gain, (0, 1)))
        q, v = task.joined(parts).unbind(-1)

        world = normalised(self.relating(self.world(scores.state)))
        agents = world[:, : (count := task.spec.n_agents)]
        state_features = self.state_layer(torch.cat([agents, world.mean(1, keepdim=True).expand_as(agents)], -1)).relu()
        weights, biases = self.mixer(state_features)[0].transpose(0, 1).unbind(-1)
        weights = 2 * weights.sigmoid() * scores.alive / count**0.5
        return Values(q, v, weights, biases.mean(1), state_features[0].transpose(0, 1))
