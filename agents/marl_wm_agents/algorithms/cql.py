"""CQL's updates."""

from copy import deepcopy
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.acting import ActorPolicy
from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.actor import Actors, Choices
from marl_wm_agents.networks.candidates import draw, list_candidates
from marl_wm_agents.config import CQLConfig
from marl_wm_agents.networks.critic import Critic
from marl_wm_agents.equations import (
    anchor_weight,
    bellman_target,
    box_anchor,
    conservative_penalty,
    improved_policy,
    value_spreads,
)
from marl_wm_agents.networks.inputs import thinned
from marl_wm_agents.replay import Batch, Replay
from marl_wm_agents.values import ValueScale
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs._accelerate.cuda_graphs import Captured
from marl_wm_envs._accelerate.fusion.fused import FusedLoss
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.training.trainer import Journal, all_finite
from marl_wm_envs.training.state import Attributes, Part

ANCHOR_ROWS = 10_000
LEAST_SPREAD = 0.25  # of the range of the imagined returns, where the logs have none
POLICY_SAMPLES = 4  # joint actions behind each expectation over the actors


class RolloutModel(Protocol):
    """What CQL uses of a WorldModel."""

    @property
    def spec(self) -> TaskSpec: ...

    def branch(
        self, data: Dataset, policy: BatchPolicy, *, episodes: int, horizon: int, seed: int, pessimism: float | None
    ) -> Dataset: ...


def anchor_weights(data: Dataset, codes: ActionCodec) -> list[float]:
    """One for each agent. That of a discrete one is not used."""
    spec, actions, weights = data.spec, codes.encode(data).cpu().numpy(), []
    for agent, count in enumerate(spec.action_counts):
        if count or not len(steps := thinned(np.flatnonzero(data.alive[data.step_frames, agent]))[:ANCHOR_ROWS]):
            weights.append(0.0)
        else:
            weights.append(anchor_weight(data.observations[data.step_frames[steps], agent], actions[steps, agent]))
    return weights


class Weights(NamedTuple):
    """Each sums to one over a batch."""

    logged: Tensor  # [batch]
    acting: Tensor  # [batch, agents]
    anchored: Tensor  # [batch, agents]: acting in a logged row


class Training:
    """What lives for one call to `learn`. Calling it takes one update."""

    def __init__(
        self, config: CQLConfig, actors: Actors, critic: Critic, data: Dataset, model: RolloutModel | None, updates: int
    ) -> None:
        self.config, self.actors, self.critic, self.data, self.model = config, actors, critic, data, model
        self.gamma, self.has_boxes = config.discount(actors.spec.horizon), not all(actors.spec.action_counts)
        self.scale = ValueScale(float(critic.centre), float(critic.spread), self.gamma)
        self.bounds = actors.codes.low.new_tensor(self.scale.bounds(data.team_rewards, data.team_ended))
        self.target = deepcopy(critic).requires_grad_(False)
        self.lagging: list[Tensor] = list(self.target.parameters())
        self.leading: list[Tensor] = list(critic.parameters())
        self.optimiser = Optimiser(nn.ModuleList([actors, critic]), config.learning_rate, updates, config.weight_decay)
        self.logs = Replay.of(data, actors.codes, self.scale)
        self.rollouts, self.policy = self.logs.emptied(), ActorPolicy(actors, 0, live=True)
        self.anchors = self.bounds.new_tensor(anchor_weights(data, actors.codes))
        self.spreads = torch.ones_like(self.anchors)  # of each agent's values in the last batch, which sets its tau
        # Logs that can earn only one return rank no actions. Actors that sharpened on noise would stop exploring.
        self.exploring = model is not None and bool(self.bounds[0] == self.bounds[1])
        imagined = 0 if model is None else round(config.imagined_share * config.batch_size)
        self.n_logged = max(1, config.batch_size - imagined)
        self.parts: dict[str, Part] = {
            "optimiser": self.optimiser,
            "target": self.target,
            "rollouts": self.rollouts,
            "values": Attributes(self, "bounds", "spreads"),
        }
        self.leeway = torch.zeros_like(self.bounds)  # by which shaping may move a value past the bounds
        watched = [*self.lagging, self.bounds, self.leeway, self.spreads]
        self._differentiate = FusedLoss(self.losses, self.optimiser.parameters, updates, watched)
        self._captured = Captured(self.update, self.bounds.device)

    def __call__(self, turn: int, journal: Journal) -> dict[str, Tensor] | None:
        if self.rollouts_are_due(turn):
            self.check_actors(journal)
            self.imagine()
        return self.draw_and_update()

    def rollouts_are_due(self, turn: int) -> bool:
        return self.n_logged < self.config.batch_size and turn % self.config.rollout_every == 0

    def check_actors(self, journal: Journal) -> None:
        if not all_finite(self.actors.parameters()):  # or the model would be blamed for their actions
            raise journal.diverged("a weight is NaN")

    def draw_and_update(self) -> dict[str, Tensor]:
        n_imagined = self.config.batch_size - self.n_logged
        batch = self.logs.sample(self.n_logged)
        return self._captured(batch.joined(self.rollouts.sample(n_imagined)) if n_imagined else batch)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One gradient step on `batch`, whose first `n_logged` rows are from the logs."""
        alive, rows = batch.now.alive, len(batch.rewards)
        logged = torch.arange(rows, device=alive.device) < self.n_logged
        anchored = alive & logged[:, None]
        weights = Weights(logged / self.n_logged, alive / alive.sum(), anchored / anchored.sum())
        measures, spreads, has_choice = self._differentiate(batch, weights)
        self.optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.lagging, self.leading, self.config.target_rate)
        choosing = has_choice.sum(0)
        self.spreads.copy_(torch.where(choosing > 0, spreads.sum(0) / choosing, self.spreads))
        if self.exploring:
            span = self.bounds[1] - self.bounds[0]
            self.spreads.clamp_(min=torch.where(span > 0, LEAST_SPREAD * span, 1.0))
        return self.scale.reported({name: values.sum() for name, values in measures.items()})

    def losses(self, batch: Batch, weights: Weights) -> tuple[Tensor, tuple[dict[str, Tensor], Tensor, Tensor]]:
        """Each row's part of the loss and of the metrics, [batch]. Then, for each agent, its spread of values and
        whether it had a choice, [batch, agents]."""
        config, actors, critic, now = self.config, self.actors, self.critic, batch.now
        choices = actors(now.observations, now.masks)
        candidates = list_candidates(actors, choices, now, batch.actions, config.action_samples)
        appraisal = critic(now, candidates.actions)

        proposed = draw(candidates.proposal(), config.action_samples)
        values = critic.values(appraisal, torch.cat([candidates.logged, proposed], 2))
        critic_loss = (values[..., 0] - self.targets(batch)).square().mean(0) / config.batch_size
        penalty = conservative_penalty(values[..., 1:], values[..., 0]).mean(0) * weights.logged

        with torch.no_grad():
            worth = critic.counterfactual_values(appraisal, draw(candidates.policy, POLICY_SAMPLES)).mean(0)
            spreads = value_spreads(worth, candidates.eligible).T
            wanted = improved_policy(worth, candidates.eligible, config.temperature * self.spreads)
            if self.has_boxes:
                # The plain gradient of Q, so that an actor leaves the logs only as far as it has much to gain.
                gains = (worth - (candidates.policy * worth).sum(-1, keepdim=True)) / config.temperature
                wanted = torch.where(
                    actors.codes.box[:, :1, None], candidates.policy * candidates.eligible * gains, wanted
                )
        actor_loss = -((wanted * actors.log_likelihood(choices, candidates.actions)).sum(2).T * weights.acting).sum(1)
        if self.has_boxes:
            actor_loss = actor_loss + (self.anchor(choices, batch).T * weights.anchored).sum(1)

        value = values[..., 0].mean(0) * weights.logged
        measures = {"critic_loss": critic_loss, "penalty": penalty, "actor_loss": actor_loss, "value": value}
        return critic_loss + config.alpha * penalty + actor_loss, (measures, spreads, candidates.eligible.sum(2).T > 1)

    def anchor(self, choices: Choices, batch: Batch) -> Tensor:
        """[agents, batch]. Holds Box actors near the logs, since the penalty's few samples do not cover their space."""
        costs = box_anchor(choices.mean, choices.log_std, batch.actions.transpose(0, 1), self.anchors[:, None, None])
        return (costs * self.actors.codes.box[:, None]).sum(2)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        """[batch], in the critic's units."""
        after, target = batch.after, self.target
        choices = self.actors(after.observations, after.masks)
        candidates = list_candidates(self.actors, choices, after, batch.actions, POLICY_SAMPLES)
        values = target.values(target(after, candidates.actions), draw(candidates.policy, POLICY_SAMPLES)).amin(0)
        # Without the bounds, errors that the actors seek out feed on themselves.
        return bellman_target(batch.rewards, after.alive.any(1), values.clamp(*(self.bounds + self.leeway)), self.gamma)

    def imagine(self) -> Dataset:
        """Replace the rollouts."""
        config, model = self.config, self.model
        assert model is not None
        policy_seed, model_seed = torch.randint(2**31, (2,)).tolist()
        self.policy.reset(policy_seed)
        imagined = model.branch(
            self.data,
            self.policy,
            episodes=config.rollout_episodes,
            horizon=config.rollout_horizon,
            seed=model_seed,
            pessimism=config.pessimism,
        )
        # Pessimism, or a model of other logs, can pay what these logs never do. Other imagined steps are no evidence.
        logged, rewards = self.data.team_rewards, imagined.team_rewards
        if (novel := (rewards < logged.min()) | (rewards > logged.max())).any():
            low, high = self.scale.bounds(rewards[novel], imagined.team_ended[novel])
            self.bounds[0].clamp_(max=low)
            self.bounds[1].clamp_(min=high)
        self.rollouts.load_state_dict(Replay.of(imagined, self.actors.codes, self.scale).state_dict())
        return imagined
