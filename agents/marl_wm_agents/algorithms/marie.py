"""MARIE (Zhang et al., 2024): PPO in the imagination of a Transformer over tokens, which is `TokenDynamics`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from marl_wm_agents.algorithms.offline_mappo import OfflineMAPPO, OfflineMAPPOConfig
from marl_wm_agents.batch import Batch
from marl_wm_agents.losses import mean_where
from marl_wm_agents.networks import Optimiser, soft_update
from marl_wm_envs.core.errors import check_range
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics.tokens import TokenDynamics, TokenDynamicsConfig


@dataclass(frozen=True, kw_only=True)
class MARIEConfig(OfflineMAPPOConfig):
    """Settings of MARIE. Its rollouts are renewed often, since PPO learns from its own recent play."""

    cloning: float = 0.3
    """Weight of cloning the logs, which holds the agent where the model has seen play. MARIE itself plays online."""
    model_preset: str = "default"
    """The size of the model that it fits if it is given none: default, or paper."""
    model_updates: int | None = None
    """Gradient steps of that model. By default the preset's."""
    imagined_share: float = 0.75
    """The share of each batch's steps that comes from rollouts. The rest is for cloning."""
    rollout_every: int = 25
    """Updates between two rounds of rollouts."""
    rollout_episodes: int = 128
    """Rollouts in each round."""
    rollout_horizon: int | None = 15
    """The most steps in a rollout."""
    sequence_length: int = 15
    """The most steps in a sequence."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, cloning=self.cloning)
        self.model_config()

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """`default`, or `paper` for the size of the paper's model."""
        return cls(model_preset=name, **changes)

    def model_config(self) -> TokenDynamicsConfig:
        config = TokenDynamicsConfig.preset(self.model_preset)
        return config if self.model_updates is None else replace(config, updates=self.model_updates)


class MARIE(OfflineMAPPO):
    """Fits its own model unless it is given one. With any other model, it is PPO in that model, and not MARIE."""

    config_type, dynamics = MARIEConfig, TokenDynamics
    config: MARIEConfig

    def own_model(self) -> dict[str, Any]:
        return {"config": self.config.model_config(), "dynamics": self.dynamics}

    def prepare(self, data: Dataset, updates: int) -> None:
        networks = nn.ModuleList([self.actors, self.team, self.value])
        self.optimiser = Optimiser(networks, self.config.learning_rate, updates, self.config.weight_decay)

    def sample(self, index: int) -> Batch:
        if index % self.config.rollout_every == 0:  # the actors are about to play
            soft_update(self.played, self.actors, 1.0)
        return super().sample(index)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        policy, _ = self.actors(batch.now.observations, batch.now.masks)
        with torch.no_grad():
            played = self.played(batch.now.observations, batch.now.masks)[0].log_prob(batch.actions)
        losses = self.ppo_losses(batch._replace(valid=batch.valid & ~batch.logged), policy, played)
        cloning = -mean_where(batch.acting & batch.logged[..., None], policy.log_prob(batch.actions))
        self.optimiser.minimise(losses["critic_loss"] + losses["actor_loss"] + self.config.cloning * cloning)
        return losses | {"clone_loss": cloning}
