"""Implicit Q-learning (Kostrikov et al., 2022), with critics of its own for each agent."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import BaselineConfig
from marl_wm_agents.losses import advantage_weights, expectile_loss, mean_where, standardised
from marl_wm_agents.networks import (
    ActionDistribution,
    Actors,
    Head,
    LocalCritics,
    Optimiser,
    Scaling,
    own_or_teams,
    soft_update,
    target_copy,
)
from marl_wm_envs.core.errors import check_range
from marl_wm_envs.data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class IQLConfig(BaselineConfig):
    """Settings of implicit Q-learning."""

    expectile: float = 0.7
    """Of the logged actions' values, which the state's value learns. At 0.5 it is that of the logged policy."""
    beta: float = 3.0
    """How much more the actors copy a better action, for each standard deviation of the advantages."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0.5, 0.999, expectile=self.expectile)
        check_range(0, beta=self.beta)


class IQL(Agent[IQLConfig]):
    """Values only logged actions, and copies the better ones. It is not PyMARL's independent Q-learning."""

    accelerated = True

    def build(self, scaling: Scaling) -> None:
        self.actors, self.critics = Actors(scaling, self.config), LocalCritics(scaling, self.config)
        self.value = Head(2 * self.config.width, 2 * self.config.width, 1)

    def prepare(self, data: Dataset, updates: int) -> None:
        self.target, networks = target_copy(self.critics), nn.ModuleList([self.actors, self.critics, self.value])
        self.optimiser = Optimiser(networks, self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, now, acting = self.config, batch.now, batch.acting
        with torch.no_grad():
            taken = self.target(self.target.encode(now.observations), batch.actions).amin(0)
            later = batch.of_next(lambda frames: self.value(self.critics.encode(frames.observations).features))
            targets = self.replay.targets(batch, own_or_teams(later[..., 0], batch.next.alive))

        seen = self.critics.encode(now.observations)
        advantages = taken - self.value(seen.features)[..., 0]
        value_loss = mean_where(acting, expectile_loss(advantages, config.expectile))
        critic_loss = mean_where(acting, (self.critics(seen, batch.actions) - targets).square().mean(0))

        weights = advantage_weights(config.beta * standardised(advantages.detach(), acting), acting)
        policy, _ = self.actors(now.observations, now.masks)
        actor_loss = -mean_where(acting, weights * policy.log_prob(batch.actions))

        self.optimiser.minimise(value_loss + critic_loss + actor_loss)
        soft_update(self.target, self.critics, config.target_rate)
        return {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        return self.actors(observations, masks, memory)
