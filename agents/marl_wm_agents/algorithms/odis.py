"""ODIS (Zhang et al., 2023): discovers a few discrete skills in the logs, and then learns which to use."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch, Frames
from marl_wm_agents.config import BaselineConfig
from marl_wm_agents.losses import double_q, mean_where
from marl_wm_agents.networks import (
    ActionDistribution,
    Actors,
    Head,
    LinearMixer,
    Optimiser,
    Scaling,
    TeamEncoder,
    mixed,
    soft_update,
    target_copy,
)
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class ODISConfig(BaselineConfig):
    """Settings of ODIS."""

    skills: int = 3
    """How many there are."""
    discovery_share: float = 1 / 3
    """The share of the updates that discovers them."""
    beta: float = 0.001
    """Weight of the skills' divergence from a uniform choice."""
    alpha: float = 0.03
    """Weight of the conservative penalty, with values measured in their standard deviation in the logs."""
    prediction: float = 1.0
    """Weight of predicting the logged skill from an agent's own observations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(skills=self.skills)
        check_range(0.01, 0.99, discovery_share=self.discovery_share)
        check_range(0, beta=self.beta, alpha=self.alpha, prediction=self.prediction)


class SkillEncoder(nn.Module):
    """q(z_i | s, a): names each agent's skill from the state and the joint action."""

    def __init__(self, scaling: Scaling, config: ODISConfig) -> None:
        super().__init__()
        self.team = TeamEncoder(scaling, config)
        self.head = Head(config.width + 2 * scaling.actions().box.shape[1], 2 * config.width, config.skills)

    def forward(self, frames: Frames, actions: Tensor) -> ActionDistribution:
        """From encoded `actions` [..., agents, width], a distribution over the skills."""
        teams = actions.sum(-2, keepdim=True) / frames.alive.sum(-1).clamp(min=1)[..., None, None]
        inputs = torch.cat([self.team(frames)[0] / 4, 2 * actions, teams.expand_as(actions)], -1)
        return ActionDistribution((10 * self.head(inputs)).log_softmax(-1))


class SkillValues(nn.Module):
    """Each agent's guess at the logged skill, and from that and its history a utility of each skill."""

    def __init__(self, scaling: Scaling, config: ODISConfig) -> None:
        super().__init__()
        self.encoder, size = Actors(scaling, config), 2 * config.width
        self.guess, self.utilities = Head(size, size, config.skills), Head(size + config.skills, size, config.skills)

    def forward(self, observations: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The utilities and the guess's log chances, both [..., agents, skills], and the memory."""
        seen = self.encoder.encode(observations, memory)
        guess = self.guess(seen.features).log_softmax(-1)
        return self.utilities(torch.cat([seen.features, guess.exp()], -1)), guess, seen.memory


class ODIS(Agent[ODISConfig]):
    """Each call to `learn` goes through both stages. Along a stream it is fine-tuned so, with the same few skills."""

    def build(self, scaling: Scaling) -> None:
        config = self.config
        self.skill_encoder, self.decoder = SkillEncoder(scaling, config), Actors(scaling, config, config.skills)
        self.values, self.mixer = SkillValues(scaling, config), LinearMixer(scaling, config)

    def prepare(self, data: Dataset, updates: int) -> None:
        config, first = self.config, math.ceil(self.config.discovery_share * updates)
        self.discovered_at = self.updates_done + first
        self.target, self.target_mixer = target_copy(self.values), target_copy(self.mixer)
        skills, values = nn.ModuleList([self.skill_encoder, self.decoder]), nn.ModuleList([self.values, self.mixer])
        self.of_skills = Optimiser(skills, config.learning_rate, first, config.weight_decay)
        self.of_values = Optimiser(values, config.learning_rate, max(updates - first, 1), config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        return self._discover(batch) if self.updates_done < self.discovered_at else self._coordinate(batch)

    def act(
        self, observations: Tensor, masks: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        memories = (None, None) if memory is None else memory.chunk(2, -1)
        utilities, _, of_values = self.values(observations, memories[0])
        skills = ActionDistribution(utilities).sample(greedy=True)
        policy, of_decoder = self.decoder(observations, masks, memories[1], skills)
        return policy, None if of_values is None else torch.cat([of_values, of_decoder], -1)

    def _discover(self, batch: Batch) -> dict[str, Tensor]:
        posterior, counted = self.skill_encoder(batch.now, batch.actions), batch.acting & batch.logged[..., None]
        policy, _ = self.decoder(batch.now.observations, batch.now.masks, None, posterior.sample())
        decoder_loss = -mean_where(counted, policy.log_prob(batch.actions))
        divergence = mean_where(counted, math.log(self.config.skills) - posterior.entropy())
        self.of_skills.minimise(decoder_loss + self.config.beta * divergence)
        return {"decoder_loss": decoder_loss, "divergence": divergence}

    def _coordinate(self, batch: Batch) -> dict[str, Tensor]:
        config, now = self.config, batch.now
        with torch.no_grad():
            skills = self.skill_encoder(now, batch.actions).sample(greedy=True)
            online, target = batch.of_next(lambda f: [q(f.observations)[0] for q in (self.values, self.target)])
            later = mixed(double_q(online, target, online.isfinite()), *self.target_mixer(batch.next))
            targets = self.replay.targets(batch, later)

        (utilities, guess, _), mixing = self.values(now.observations), self.mixer(now)
        errors = mixed((utilities * skills).sum(-1), *mixing) - targets
        critic_loss = mean_where(batch.valid, errors.square())
        penalty = mean_where(batch.valid & batch.logged, greedy_gap(utilities, skills, mixing[0].detach()))
        guess_loss = -mean_where(batch.acting & batch.logged[..., None], (skills * guess).sum(-1))
        self.of_values.minimise(critic_loss + config.alpha * penalty + config.prediction * guess_loss)
        for slow, fast in ((self.target, self.values), (self.target_mixer, self.mixer)):
            soft_update(slow, fast, config.target_rate)
        return {"critic_loss": critic_loss, "penalty": penalty, "guess_loss": guess_loss}


def greedy_gap(utilities: Tensor, skills: Tensor, weights: Tensor) -> Tensor:
    """[...]: the team's value of the best skills, less that of the logged `skills` [..., agents, skills]."""
    return (weights * (utilities.amax(-1) - (utilities * skills).sum(-1))).sum(-1)
