"""Conservative Q-learning with a central critic and decentralised actors (SOLAR, section 3.4)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import MemoryConfig, RolloutConfig
from marl_wm_agents.imagined_replay import ImaginedReplay
from marl_wm_agents.losses import mean_where
from marl_wm_agents.networks import ActionDistribution, Actors, Critic, Optimiser, Scaling, soft_update, target_copy
from marl_wm_agents.networks.candidates import draw, list_candidates
from marl_wm_agents.networks.critic import previous_actions
from marl_wm_agents.networks.inputs import thinned
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.core.scaling import scale_of
from marl_wm_envs.data.dataset import Dataset

ANCHOR_ROWS = 10_000
ENTROPY_BONUS = 0.05
LEAST_ANCHOR, ANCHOR_PER_ODDS = 0.05, 4.0
LEAST_STD = 0.25  # of the range of the imagined returns, where the logs have none
POLICY_SAMPLES = 4  # joint actions behind each expectation over the actors


@dataclass(frozen=True, kw_only=True)
class CQLConfig(RolloutConfig, MemoryConfig):
    """Settings of conservative Q-learning. None of them depends on the reward's units."""

    updates: int = 5000
    """Gradient steps of one call to `learn`."""
    alpha: float = 0.03
    """Weight of the conservative penalty, with values measured in their standard deviation in the logs."""
    temperature: float = 0.1
    """Softness of the actors, as a share of the standard deviation of value among an agent's actions.

    For a Box, the gain in value that offsets one unit of its anchor to the logs.
    """
    target_rate: float = 0.02
    """Share of the way that the target critic moves towards the critic at each update."""
    action_samples: int = 10
    """Joint actions drawn for the conservative penalty, and Box actions drawn to improve an actor."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(action_samples=self.action_samples)
        check_range(0, alpha=self.alpha)
        check_range(1e-6, temperature=self.temperature)
        check_range(1e-6, 1, target_rate=self.target_rate)

    def check_trainable(self, agents: int, device: torch.device) -> None:
        super().check_trainable(agents, device)
        sizes = {"batch_size": self.batch_size, "action_samples": self.action_samples}
        if device.type == "cpu":  # the critic values each sample
            check_memory(4 * agents * math.prod(map(int, sizes.values())), "training", **sizes)


class CQL(Agent[CQLConfig]):
    """Learns to play better than the logs, from the logs alone or mixed with a world model's rollouts.

    >>> from marl_wm_envs import make, record, scripted_policy
    >>> data = record(make("cn/2"), scripted_policy("cn/2", noise=0.5), episodes=4, seed=0)
    >>> CQL(seed=0).learn(data, updates=5)
    CQL(cn/2: 5 updates)
    """

    config_type = CQLConfig
    accelerated = True

    def build(self, scaling: Scaling) -> None:
        self.critic = Critic(scaling, self.config, members=2)
        self.actors = Actors(scaling, self.config)

    def prepare(self, data: Dataset, updates: int) -> None:
        config, bounds = self.config, self.replay.value_bounds
        self.target = target_copy(self.critic)
        networks = nn.ModuleList([self.actors, self.critic])
        self.optimiser = Optimiser(networks, config.learning_rate, updates, config.weight_decay)
        self.anchors = bounds.new_tensor(anchor_weights(data, self.codec.encode(data).cpu().numpy()))
        self.value_stds = torch.ones_like(self.anchors)  # among each agent's actions in the last batch
        # Logs that can earn only one return rank no actions. Actors that sharpened on noise would stop exploring.
        self.exploring = isinstance(self.replay, ImaginedReplay) and bool(self.replay.raw_bounds.diff() == 0)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, critic, targets = self.config, self.critic, self.targets(batch)
        policy = by_agent(self.actors(batch.now.observations, batch.now.masks)[0])
        tokens, _ = critic.encode(batch.now.states, batch.now.observations, None, previous_actions(batch.actions))
        now, actions, _, _, valid, logged, _ = batch.flat()
        candidates = list_candidates(self.codec, policy, now, actions, config.action_samples)
        effects = critic.effects(tokens, now.alive, candidates.actions)

        proposed = draw(candidates.proposal(), config.action_samples)
        values = critic.values(effects, torch.cat([candidates.logged, proposed], 2))
        critic_loss = mean_where(valid, (values[..., 0] - targets).square().mean(0))
        penalty = mean_where(valid & logged, conservative_penalty(values[..., 1:], values[..., 0]).mean(0))

        with torch.no_grad():
            q = critic.counterfactual_values(effects, draw(candidates.policy, POLICY_SAMPLES)).mean(0)
            wanted = improved_policy(q, candidates.eligible, config.temperature * self.value_stds)
            if policy.box is not None:
                # The plain gradient of Q, so that an actor leaves the logs only as far as it has much to gain.
                gains = (q - (candidates.policy * q).sum(-1, keepdim=True)) / config.temperature
                wanted = torch.where(policy.box[..., :1], candidates.policy * candidates.eligible * gains, wanted)
        acting, log_probs = now.alive.T & valid, policy.map(lambda part: part[:, :, None]).log_prob(candidates.actions)
        actor_loss = -mean_where(acting, (wanted * log_probs).sum(2))
        if policy.box is not None and policy.mean is not None and policy.log_std is not None:
            # This holds Box actors near the logs, since the penalty's few samples do not cover their space.
            costs = box_anchor(policy.mean, policy.log_std, actions.transpose(0, 1), self.anchors[:, None, None])
            actor_loss = actor_loss + mean_where(acting & logged, (costs * policy.box).sum(2))

        self.optimiser.minimise(critic_loss + config.alpha * penalty + actor_loss)
        soft_update(self.target, critic, config.target_rate)
        self._track_value_stds(q, candidates.eligible & valid[:, None])
        value = self.scaling.returns(self.gamma)(mean_where(valid & logged, values[..., 0].mean(0)))
        metrics = {"critic_loss": critic_loss, "penalty": penalty, "actor_loss": actor_loss, "value": value}
        return {name: metric.detach() for name, metric in metrics.items()}

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        """[steps], from the target critic's lower twin."""
        now, after, actor_memory, critic_memory = batch.now, batch.next, None, None
        if self.config.recurrent:
            actor_memory = self.actors(now.observations[:, 0], now.masks[:, 0])[1]
            critic_memory = self.target.encode(now.states[:, 0], now.observations[:, 0])[1]
        policy = by_agent(self.actors(after.observations, after.masks, actor_memory)[0])
        tokens, _ = self.target.encode(after.states, after.observations, critic_memory, batch.actions)
        batch = batch.flat()
        candidates = list_candidates(self.codec, policy, batch.next, batch.actions, POLICY_SAMPLES)
        effects = self.target.effects(tokens, batch.next.alive, candidates.actions)
        values = self.target.values(effects, draw(candidates.policy, POLICY_SAMPLES)).amin(0)
        # Without the bounds, errors that the actors seek out feed on themselves.
        return bellman_target(batch.rewards, batch.continues, values.clamp(*self.replay.value_bounds), self.gamma)

    def act(self, observations: Tensor, masks: Tensor, memory: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        return self.actors(observations, masks, memory)

    def _track_value_stds(self, values: Tensor, eligible: Tensor) -> None:
        """Both are [agents, steps, candidates]."""
        choosing, stds = (eligible.sum(2) > 1).sum(1), value_stds(values, eligible).sum(1)
        self.value_stds.copy_(torch.where(choosing > 0, stds / choosing, self.value_stds))
        if self.exploring and isinstance(self.replay, ImaginedReplay):
            span = self.replay.raw_bounds.diff()
            self.value_stds.clamp_(min=torch.where(span > 0, LEAST_STD * span, 1.0))


def by_agent(policy: ActionDistribution) -> ActionDistribution:
    """From [..., agents, width] to [agents, steps, width]."""
    return policy.map(lambda part: part.flatten(0, -3).transpose(0, 1))


def bellman_target(rewards: Tensor, continues: Tensor, next_values: Tensor, gamma: float) -> Tensor:
    """SOLAR eq. 14. `next_values` [batch, samples] are for joint actions that the actors drew; the rest is [batch]."""
    return rewards + gamma * continues * next_values.mean(-1)


def conservative_penalty(proposed: Tensor, logged: Tensor) -> Tensor:
    """The bracket of SOLAR eq. 15, from values of `proposed` [..., samples] and `logged` [...] joint actions.

    The logged action counts among the samples, which bounds the penalty from below.
    """
    values = torch.cat([logged[..., None], proposed], -1)
    return values.logsumexp(-1) - math.log(values.shape[-1]) - logged


def value_stds(values: Tensor, eligible: Tensor) -> Tensor:
    """The standard deviation of the `eligible` among `values`, from [..., candidates] to [...]."""
    shares = eligible / eligible.sum(-1, keepdim=True).clamp(min=1)
    return (shares * (values - (shares * values).sum(-1, keepdim=True)).square()).sum(-1).sqrt()


def improved_policy(values: Tensor, eligible: Tensor, tau: Tensor) -> Tensor:
    """softmax(Q / tau), which maximises the actors' objective of SOLAR section 3.4 with an entropy bonus.

    All are [agents, batch, candidates], but `tau` [agents]. A row with nothing eligible gets zeros.
    """
    scores = values / tau.clamp(min=1e-9)[:, None, None]
    return scores.masked_fill(~eligible, torch.finfo(scores.dtype).min).softmax(-1) * eligible


def box_anchor(mean: Tensor, log_std: Tensor, logged: Tensor, weight: Tensor) -> Tensor:
    """TD3+BC's term (Fujimoto and Gu, 2021) in standard scores of the logs, element by element.

    Alone, it gives the logs' mean action, with a deviation of sqrt(ENTROPY_BONUS / 2).
    """
    return weight * (mean - logged).square() + (2 * log_std).exp() - ENTROPY_BONUS * log_std


def anchor_weight(observations: np.ndarray, actions: np.ndarray) -> float:
    """From one agent's [rows, features] and codes [rows, size]: grows with the odds that the first explain the second.

    Random logs try every action everywhere, and hold an actor to none. Purposeful ones show only their own.
    """
    mean, std, low, high = scale_of(observations)
    usual = (observations >= low) & (observations <= high)
    rows = usual.all(1) | (usual.all(1).mean() < 0.5)  # a far reading would bend the whole fit
    seen, taken = (np.where(usual, observations - mean, 0) / np.where(std > 0, std, 1))[rows], actions[rows]
    seen, taken = seen - seen.mean(0), taken - taken.mean(0, dtype=float)
    weights, _, rank, _ = np.linalg.lstsq(seen, taken, rcond=1e-5)
    freedom = (len(seen) - 1) / max(len(seen) - 1 - rank, 1)  # or few rows would explain anything
    unexplained = freedom * np.square(taken - seen @ weights).sum() / max(np.square(taken).sum(), 1e-12)
    return LEAST_ANCHOR + ANCHOR_PER_ODDS * float(1 / np.clip(unexplained, 0.1, 1) - 1)


def anchor_weights(data: Dataset, actions: np.ndarray) -> list[float]:
    """One for each agent, from the encoded `actions` [steps, agents, width]. That of a discrete one is not used."""
    weights = []
    for agent, count in enumerate(data.spec.action_counts):
        if count or not len(steps := thinned(np.flatnonzero(data.alive[data.step_frames, agent]))[:ANCHOR_ROWS]):
            weights.append(0.0)
        else:
            weights.append(anchor_weight(data.observations[data.step_frames[steps], agent], actions[steps, agent]))
    return weights
