"""Behaviour cloning."""

from dataclasses import dataclass

from torch import Tensor

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import MemoryConfig
from marl_wm_agents.losses import mean_where
from marl_wm_agents.networks import ActionDistribution, Actors, Optimiser, Scaling
from marl_wm_envs.data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class BCConfig(MemoryConfig):
    """Settings of behaviour cloning."""


class BC(Agent[BCConfig]):
    """Fits each agent's logged actions by maximum likelihood, so that it plays as the logs do, noise included.

    >>> from marl_wm_envs import evaluate, make, record, scripted_policy
    >>> data = record(make("cn/2"), scripted_policy("cn/2"), episodes=4, seed=0)
    >>> agent = BC(seed=0).learn(data, updates=5)
    >>> evaluate(make("cn/2"), agent, episodes=2).returns.shape
    (2,)
    """

    config_type = BCConfig
    imitates = accelerated = True

    def build(self, scaling: Scaling) -> None:
        self.actors = Actors(scaling, self.config)

    def prepare(self, data: Dataset, updates: int) -> None:
        self.optimiser = Optimiser(self.actors, self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        policy, _ = self.actors(batch.now.observations, batch.now.masks)
        loss = -mean_where(batch.acting, policy.log_prob(batch.actions))
        self.optimiser.minimise(loss)
        return {"actor_loss": loss.detach()}

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        return self.actors(observations, masks, memory)
