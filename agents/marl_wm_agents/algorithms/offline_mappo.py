"""MAPPO's update on logs. The SOLAR paper gives no recipe, so a clone stands for the policy that played."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import SequenceConfig
from marl_wm_agents.losses import clipped_surrogate, generalised_advantages, mean_where, standardised
from marl_wm_agents.networks import ActionDistribution, Actors, Head, Optimiser, Scaling, TeamEncoder
from marl_wm_envs.core.errors import check_range
from marl_wm_envs.data.dataset import Dataset

LARGEST_LOG_RATIO = 3.0


@dataclass(frozen=True, kw_only=True)
class OfflineMAPPOConfig(SequenceConfig):
    """Settings of MAPPO on logs."""

    trace: float = 0.8
    """The lambda of generalised advantage estimation."""
    clip: float = 0.2
    """How far an action's probability may move from that of the policy that played, as a share."""
    entropy: float = 0.01
    """Weight of the entropy bonus."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, 1, trace=self.trace, clip=self.clip)
        check_range(0, entropy=self.entropy)


class OfflineMAPPO(Agent[OfflineMAPPOConfig]):
    """One round of PPO that never ends, since no new play arrives. It shows how little an online method gets so."""

    accelerated = True

    def build(self, scaling: Scaling) -> None:
        self.actors, self.played = Actors(scaling, self.config), Actors(scaling, self.config)
        self.team, self.value = TeamEncoder(scaling, self.config), Head(self.config.width, 2 * self.config.width, 1)

    def prepare(self, data: Dataset, updates: int) -> None:
        networks = nn.ModuleList([self.actors, self.played, self.team, self.value])
        self.optimiser = Optimiser(networks, self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        policy, played = (actors(batch.now.observations, batch.now.masks)[0] for actors in (self.actors, self.played))
        likelihoods = played.log_prob(batch.actions)
        losses = self.ppo_losses(batch, policy, likelihoods.detach())
        losses["clone_loss"] = -mean_where(batch.acting, likelihoods)
        self.optimiser.minimise(torch.stack(list(losses.values())).sum())
        return losses

    def ppo_losses(self, batch: Batch, policy: ActionDistribution, played: Tensor) -> dict[str, Tensor]:
        """`played` [batch, time, agents] are the actions' log-likelihoods under the policy that took them."""
        config, values = self.config, self.value(self.team(batch.unrolled)[1])[..., 0]
        with torch.no_grad():
            later = values[:, 1:].clamp(*self.replay.value_bounds) * batch.continues
            gains = generalised_advantages(batch.rewards, values[:, :-1], later, batch.last, self.gamma, config.trace)
            targets = values[:, :-1] + gains
        ratios = (policy.log_prob(batch.actions) - played).clamp(max=LARGEST_LOG_RATIO).exp()
        surrogate = clipped_surrogate(ratios, standardised(gains, batch.valid)[..., None], config.clip)
        return {
            "critic_loss": mean_where(batch.valid, (values[:, :-1] - targets).square()),
            "actor_loss": -mean_where(batch.acting, surrogate + config.entropy * policy.entropy()),
        }

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        return self.actors(observations, masks, memory)
