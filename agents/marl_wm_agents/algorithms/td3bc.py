"""TD3+BC (Fujimoto and Gu, 2021) for a team: twin central critics, and actors that are held near the logs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import BaselineConfig
from marl_wm_agents.losses import mean_where
from marl_wm_agents.networks import ActionDistribution, Actors, Critic, Optimiser, Scaling, soft_update, target_copy
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(BaselineConfig):
    """Settings of MA-TD3-BC."""

    alpha: float = 0.25
    """Weight of the value against cloning. It is a tenth of the paper's, since values are centred on zero here."""
    actor_every: int = 2
    """Updates of the critics for each of the actors."""
    smoothing: float = 0.2
    """The noise on a Box's next action, in standard deviations of the logged ones."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(actor_every=self.actor_every)
        check_range(0, alpha=self.alpha)
        check_range(1e-6, smoothing=self.smoothing)


class TD3BC(Agent[TD3BCConfig]):
    """Climbs the critic's gradient while it clones. A discrete action is a hard Gumbel sample."""

    def build(self, scaling: Scaling) -> None:
        self.actors = Actors(scaling, self.config)
        self.critic = Critic(scaling, replace(self.config, recurrent=False), members=2)

    def prepare(self, data: Dataset, updates: int) -> None:
        config = self.config
        self.target_actors, self.target = target_copy(self.actors), target_copy(self.critic)
        self.of_critic = Optimiser(self.critic, config.learning_rate, updates, config.weight_decay)
        steps = -(-updates // config.actor_every)
        self.of_actors = Optimiser(self.actors, config.learning_rate, steps, config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, now, after = self.config, batch.now, batch.next
        with torch.no_grad():
            policy = batch.of_next(lambda frames: self.target_actors(frames.observations, frames.masks)[0])
            actions = self.codec.clipped(policy.with_std(config.smoothing).sample())
            later = self.target(after.states, after.observations, after.alive, actions).amin(0)
            targets = self.replay.targets(batch, later)

        tokens = self.critic.tokens(now.states, now.observations)
        errors = self.critic.value_of(tokens, now.alive, batch.actions) - targets
        self.of_critic.minimise(critic_loss := mean_where(batch.valid, errors.square().mean(0)))
        if self.updates_done % config.actor_every:
            return {"critic_loss": critic_loss}

        policy = self.actors(now.observations, now.masks)[0].with_std()
        values = self.critic.value_of(tokens.detach(), now.alive, self.codec.clipped(policy.sample()))[0]
        cloning = mean_where(batch.acting & batch.logged[..., None], policy.distance_to(batch.actions))
        self.of_actors.minimise(actor_loss := cloning - normalised_value(values, batch.valid, config.alpha))
        for target, online in ((self.target, self.critic), (self.target_actors, self.actors)):
            soft_update(target, online, min(config.actor_every * config.target_rate, 1))
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        policy, kept = self.actors(observations, masks, memory)
        return policy.with_std(), kept


def normalised_value(values: Tensor, counted: Tensor, alpha: float) -> Tensor:
    """The mean of lambda Q, with lambda = alpha / mean |Q| held constant. Both tensors have one shape."""
    return alpha * mean_where(counted, values) / mean_where(counted, values.detach().abs()).clamp(min=1e-3)
