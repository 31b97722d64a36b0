"""OMAR (Pan et al., 2022): each agent's conservative critic, and a search that rectifies its actor."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import BaselineConfig
from marl_wm_agents.losses import mean_where
from marl_wm_agents.networks import (
    ActionDistribution,
    Actors,
    Encoding,
    LocalCritics,
    Optimiser,
    Options,
    Scaling,
    own_or_teams,
    soft_update,
    target_copy,
)
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.data.dataset import Dataset

FIRST_STD, SMOOTHING = 2.0, 0.2  # of the search, and of a Box's next action


@dataclass(frozen=True, kw_only=True)
class OMARConfig(BaselineConfig):
    """Settings of OMAR."""

    alpha: float = 0.3
    """Weight of the conservative penalty."""
    tau: float = 0.5
    """The share of the actors' loss that draws them to the best action that the search finds."""
    search_rounds: int = 3
    """How often the search fits its Gaussian again. Among discrete actions it tries all, once."""
    action_samples: int = 10
    """Box actions in each round of the search, and in the penalty."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(search_rounds=self.search_rounds, action_samples=self.action_samples)
        check_range(0, alpha=self.alpha)
        check_range(0, 1, tau=self.tau)


class OMAR(Agent[OMARConfig]):
    """An actor that only climbs a conservative critic stops at local peaks, so it also copies a search's best."""

    accelerated = True

    def build(self, scaling: Scaling) -> None:
        self.actors, self.critics = Actors(scaling, self.config), LocalCritics(scaling, self.config)

    def prepare(self, data: Dataset, updates: int) -> None:
        self.target = target_copy(self.critics)
        self.of_actors, self.of_critics = (
            Optimiser(network, self.config.learning_rate, updates, self.config.weight_decay)
            for network in (self.actors, self.critics)
        )

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, now, acting = self.config, batch.now, batch.acting
        with torch.no_grad():
            policy = batch.of_next(lambda frames: self.actors(frames.observations, frames.masks)[0])
            seen = batch.of_next(lambda frames: self.target.encode(frames.observations)._replace(memory=None))
            later = self.target(seen, self.codec.clipped(policy.with_std(SMOOTHING).sample())).amin(0)
            targets = self.replay.targets(batch, own_or_teams(later, batch.next.alive))

        policy, seen = self.actors(now.observations, now.masks)[0], self.critics.encode(now.observations)
        options = Options.drawn(policy.with_std(1.0), self.codec, config.action_samples)
        taken, others = self.critics(seen, batch.actions), self.critics.each(seen, options.actions)
        critic_loss = mean_where(acting, (taken - targets).square().mean(0))
        penalties = conservative_penalty(others, options.legal, taken, self.codec.box[:, 0]).mean(0)
        penalty = mean_where(acting & batch.logged[..., None], penalties)
        self.of_critics.minimise(critic_loss + config.alpha * penalty)

        seen, others = Encoding(seen.scores.detach(), seen.features.detach(), None), others[0].detach()
        best = options.best(others, options.legal)
        values = (policy.log_probs.exp() * others[..., : best.shape[-1]]).sum(-1)
        if policy.mean is not None:
            own = self.codec.clipped(policy.expected())
            found = searched(lambda a: self.critics.each(seen, a)[0], own.detach(), self._within_limits, config)
            best = policy.by_kind(best, found)
            values = torch.where(self.codec.box[:, 0], self.critics(seen, own)[0], values)
        losses = config.tau * policy.distance_to(best) - (1 - config.tau) * values
        self.of_actors.minimise(actor_loss := mean_where(acting, losses))
        soft_update(self.target, self.critics, config.target_rate)
        return {"critic_loss": critic_loss, "penalty": penalty, "actor_loss": actor_loss}

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        policy, kept = self.actors(observations, masks, memory)
        return policy.with_std(), kept

    def _within_limits(self, points: Tensor) -> Tensor:
        return points.clamp(self.codec.low[:, None], self.codec.high[:, None])


def conservative_penalty(others: Tensor, legal: Tensor, taken: Tensor, is_sampled: Tensor) -> Tensor:
    """logsumexp of the `legal` among `others` [..., agents, options], less the logged action's `taken` [..., agents].

    Where an agent's options are `is_sampled` [agents], the logged action joins them, which bounds the penalty.
    """
    total = others.masked_fill(~legal, -1e9).logsumexp(-1)
    return torch.where(is_sampled, total.logaddexp(taken), total) - taken


@torch.no_grad()
def searched(
    value: Callable[[Tensor], Tensor], start: Tensor, limited: Callable[[Tensor], Tensor], config: OMARConfig
) -> Tensor:
    """The best action that a Gaussian finds, which is fitted to its better draws, or else `start` [..., width].

    `value` takes actions [..., draws, width] to [..., draws].
    """
    best = start[..., None, :]
    mean, std = torch.zeros_like(best), torch.full_like(best, FIRST_STD)
    for _ in range(config.search_rounds):
        noise = torch.randn(*start.shape[:-1], config.action_samples, start.shape[-1], device=start.device)
        points = torch.cat([best, limited(mean + std * noise)], -2)
        values = value(points)
        best = points.gather(-2, values.argmax(-1)[..., None, None].expand_as(best))
        scores = (values - values.mean(-1, keepdim=True)) / values.std(-1, keepdim=True).clamp(min=1e-9)
        weights = (2 * scores).softmax(-1)[..., None]
        mean = (weights * points).sum(-2, keepdim=True)
        std = (weights * (points - mean).square()).sum(-2, keepdim=True).sqrt()
    return best[..., 0, :]
