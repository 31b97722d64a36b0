"""Batch-constrained Q-learning (Fujimoto et al., 2019) with QMIX's mixer, as OG-MARL has it for teams."""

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
    LocalCritics,
    MonotonicMixer,
    Optimiser,
    Options,
    Scaling,
    nearly_greedy,
    soft_update,
    target_copy,
)
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.data.dataset import Dataset

# At the threshold's full distance, every agent leans the same way at every step, which no logged episode did.
REACH = 0.3


@dataclass(frozen=True, kw_only=True)
class BCQConfig(BaselineConfig):
    """Settings of MABCQ."""

    threshold: float = 0.4
    """An action is allowed if a clone finds it at least this share as likely as its likeliest."""
    action_samples: int = 10
    """The points within that limit among which a Box's action is chosen."""
    epsilon: float = 0.3
    """The chance of any allowed discrete action in play, which frees a team that is stuck in a loop."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(action_samples=self.action_samples)
        check_range(1e-6, 1, threshold=self.threshold)
        check_range(0, 1, epsilon=self.epsilon)


class BCQ(Agent[BCQConfig]):
    """Q-learning whose maximum runs only over the actions that a clone of the logs might take."""

    def build(self, scaling: Scaling) -> None:
        config, box = self.config, scaling.actions().box
        self.clone, self.critics = Actors(scaling, config), LocalCritics(scaling, config, members=1)
        self.mixer = MonotonicMixer(scaling.spec.n_agents, scaling.spec.state_size, config.width)
        self.scale_states = scaling.states()
        self.offsets = likely_offsets(box.cpu(), max(config.action_samples, box.shape[1]), config.threshold)

    def prepare(self, data: Dataset, updates: int) -> None:
        self.target, self.target_mixer = target_copy(self.critics), target_copy(self.mixer)
        networks = nn.ModuleList([self.clone, self.critics, self.mixer])
        self.optimiser = Optimiser(networks, self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        now, after = batch.now, batch.next
        with torch.no_grad():
            later = self.target_mixer(batch.of_next(self._best_values) * after.alive, self.scale_states(after.states))
            targets = self.replay.targets(batch, later)

        taken = self.critics(self.critics.encode(now.observations), batch.actions)[0]
        errors = self.mixer(taken * now.alive, self.scale_states(now.states)) - targets
        critic_loss = mean_where(batch.valid, errors.square())
        likelihoods = self.clone(now.observations, now.masks)[0].log_prob(batch.actions)
        clone_loss = -mean_where(batch.acting & batch.logged[..., None], likelihoods)

        self.optimiser.minimise(critic_loss + clone_loss)
        for target, online in ((self.target, self.critics), (self.target_mixer, self.mixer)):
            soft_update(target, online, self.config.target_rate)
        return {"critic_loss": critic_loss, "clone_loss": clone_loss}

    def act(
        self, observations: Tensor, masks: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        memories = (None, None) if memory is None else memory.chunk(2, -1)
        policy, of_clone = self.clone(observations, masks, memories[0])
        seen, (options, allowed) = self.critics.encode(observations, memories[1]), self._allowed(policy)
        values, width = self.critics.each(seen, options.actions)[0], policy.log_probs.shape[-1]
        choice = nearly_greedy(values[..., :width], allowed[..., :width], self.config.epsilon)
        if policy.mean is not None:
            choice = choice._replace(mean=options.best(values, allowed), box=policy.box).with_std()
        return choice, None if seen.memory is None else torch.cat([of_clone, seen.memory], -1)

    def _allowed(self, policy: ActionDistribution) -> tuple[Options, Tensor]:
        options = Options.of(policy, self.codec, self.offsets)
        return options, is_likely(options.chances, self.config.threshold) & options.legal

    def _best_values(self, frames: Frames) -> Tensor:
        """[..., agents]"""
        options, allowed = self._allowed(self.clone(frames.observations, frames.masks)[0])
        online, target = (
            q.each(q.encode(frames.observations), options.actions)[0] for q in (self.critics, self.target)
        )
        return double_q(online, target, allowed)


def is_likely(chances: Tensor, threshold: float) -> Tensor:
    """Whether each of `chances` [..., options] is at least `threshold` times the highest."""
    return chances >= threshold * chances.amax(-1, keepdim=True)


def likely_offsets(box: Tensor, count: int, threshold: float) -> Tensor:
    """[agents, count, width]: a Gaussian's mean, and points REACH of the way to `threshold` times its density."""
    directions = nn.functional.normalize(torch.randn(len(box), count, box.shape[1]) * box[:, None], dim=2)
    return REACH * directions * math.sqrt(-2 * math.log(threshold)) * (torch.arange(count) > 0)[:, None]
