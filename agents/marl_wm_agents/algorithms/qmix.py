"""QMIX (Rashid et al., 2018), run on logs as it is. It shows what goes wrong with nothing to hold it near them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch, Frames
from marl_wm_agents.checks import check_discrete
from marl_wm_agents.config import BaselineConfig
from marl_wm_agents.losses import double_q, mean_where
from marl_wm_agents.networks import (
    ActionDistribution,
    Actors,
    MonotonicMixer,
    Optimiser,
    Scaling,
    nearly_greedy,
    soft_update,
    target_copy,
)
from marl_wm_envs.core.errors import check_range
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.model import WorldModel


@dataclass(frozen=True, kw_only=True)
class QMIXConfig(BaselineConfig):
    """Settings of QMIX."""

    epsilon: float = 0.05
    """The chance of a random action in play, which frees a team that is stuck in a loop."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, 1, epsilon=self.epsilon)


class QMIX(Agent[QMIXConfig]):
    """Double Q-learning of a team's value that is monotonic in each agent's utility. It needs discrete actions."""

    accelerated = True

    def check_sources(self, dataset: Dataset, model: WorldModel | None) -> None:
        check_discrete(dataset.spec, self.algorithm)
        super().check_sources(dataset, model)

    def build(self, scaling: Scaling) -> None:
        self.utilities, self.scale_states = Actors(scaling, self.config), scaling.states()
        self.mixer = MonotonicMixer(scaling.spec.n_agents, scaling.spec.state_size, self.config.width)

    def prepare(self, data: Dataset, updates: int) -> None:
        self.target_utilities, self.target_mixer = target_copy(self.utilities), target_copy(self.mixer)
        networks = nn.ModuleList([self.utilities, self.mixer])
        self.optimiser = Optimiser(networks, self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        now, after = batch.now, batch.next
        with torch.no_grad():
            online, target = batch.of_next(self._online_and_target)
            later = double_q(online, target, after.masks)
            later = self.target_mixer(later * after.alive, self.scale_states(after.states))
            targets = self.replay.targets(batch, later)

        taken = (self.utilities.encode(now.observations).scores * batch.actions).sum(-1)
        errors = self.mixer(taken, self.scale_states(now.states)) - targets
        self.optimiser.minimise(loss := mean_where(batch.valid, errors.square()))
        for slow, fast in ((self.target_utilities, self.utilities), (self.target_mixer, self.mixer)):
            soft_update(slow, fast, self.config.target_rate)
        return {"critic_loss": loss}

    def act(
        self, observations: Tensor, masks: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        seen = self.utilities.encode(observations, memory)
        return nearly_greedy(seen.scores, masks, self.config.epsilon), seen.memory

    def _online_and_target(self, frames: Frames) -> list[Tensor]:
        return [network.encode(frames.observations).scores for network in (self.utilities, self.target_utilities)]
