"""Implicit constraint Q-learning for teams (Yang et al., 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import BaselineConfig, SequenceConfig
from marl_wm_agents.losses import advantage_weights, generalised_advantages, mean_where, standardised
from marl_wm_agents.networks import (
    ActionDistribution,
    Actors,
    Encoding,
    LinearMixer,
    LocalCritics,
    Optimiser,
    Options,
    Scaling,
    mixed,
    soft_update,
    target_copy,
)
from marl_wm_envs.core.errors import check_range
from marl_wm_envs.data.dataset import Dataset

ACTION_SAMPLES = 4  # behind an expectation over a Box


@dataclass(frozen=True, kw_only=True)
class ICQConfig(SequenceConfig, BaselineConfig):
    """Settings of MAICQ."""

    trace: float = 0.8
    """The lambda of its returns."""
    temperature: float = 1.5
    """Of the actors' weights, in standard deviations of the advantages. A lower one also magnifies their noise."""
    critic_temperature: float = 150.0
    """Of the weights of the next values, in standard deviations of the returns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, 1, trace=self.trace)
        check_range(1e-3, temperature=self.temperature, critic_temperature=self.critic_temperature)


class ICQ(Agent[ICQConfig]):
    """Learns values along the logged actions alone, and copies the actions that have an advantage."""

    accelerated = True

    def build(self, scaling: Scaling) -> None:
        self.actors, self.critics = Actors(scaling, self.config), LocalCritics(scaling, self.config, members=1)
        self.mixer = LinearMixer(scaling, self.config)

    def prepare(self, data: Dataset, updates: int) -> None:
        self.target, self.target_mixer = target_copy(self.critics), target_copy(self.mixer)
        networks = nn.ModuleList([self.actors, self.critics, self.mixer])
        self.optimiser = Optimiser(networks, self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, frames, acting = self.config, batch.unrolled, batch.acting
        policy, _ = self.actors(frames.observations, frames.masks)
        with torch.no_grad():
            options, seen = Options.drawn(policy, self.codec, ACTION_SAMPLES), self.target.encode(frames.observations)
            expected = (options.chances * self.target.each(seen, options.actions)[0]).sum(-1)
            taken = self.target(Encoding(seen.scores[:, :-1], seen.features[:, :-1], None), batch.actions)[0]
            weights, bias = self.target_mixer(frames)
            values, at_end = mixed(taken, weights[:, :-1], bias[:, :-1]), mixed(expected, weights, bias)[:, 1:]
            targets = icq_returns(batch, values, at_end.clamp(*self.replay.value_bounds), self.gamma, config)
            scores = standardised(taken - expected[:, :-1], acting) / config.temperature
            copied = advantage_weights(scores, acting) * weights[:, :-1] / mean_where(acting, weights[:, :-1])

        own = self.critics(self.critics.encode(batch.now.observations), batch.actions)[0]
        critic_loss = mean_where(batch.valid, (mixed(own, *self.mixer(batch.now)) - targets).square())
        actor_loss = -mean_where(acting, copied * policy.map(lambda part: part[:, :-1]).log_prob(batch.actions))

        self.optimiser.minimise(critic_loss + actor_loss)
        for target, online in ((self.target, self.critics), (self.target_mixer, self.mixer)):
            soft_update(target, online, config.target_rate)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        return self.actors(observations, masks, memory)


def icq_returns(batch: Batch, values: Tensor, at_end: Tensor, gamma: float, config: ICQConfig) -> Tensor:
    """Lambda-returns of the logged actions' `values`, each weighted by a softmax over the batch. All are [batch, time].

    Where a sequence has no next action, the actors' expected value `at_end` stands in.
    """
    weighted = advantage_weights(values / config.critic_temperature, batch.valid) * values
    later = torch.where(batch.last, at_end, weighted.roll(-1, 1)) * batch.continues
    return values + generalised_advantages(batch.rewards, values, later, batch.last, gamma, config.trace)
