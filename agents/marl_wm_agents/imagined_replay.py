"""Mixes a world model's rollouts into any offline agent's batches, and shapes their rewards."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from marl_wm_agents.batch import Batch, combine
from marl_wm_agents.config import RolloutConfig, ShapingConfig
from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.values import ValueScale
from marl_wm_agents.replay import Replay, Steps, steps_with_outcome
from marl_wm_agents.shaping import PotentialFeatures, certainties, shortfall
from marl_wm_envs.core.policy import BatchPolicy, Memory
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.generators import generators
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.training.state import Attributes, State
from marl_wm_envs.world_model.model import WorldModel
from marl_wm_envs.world_model.rollout import Rollout


class ImaginedReplay(Replay):
    """Draws a share of each batch from short rollouts of the agent, which start at logged steps.

    If the config asks for shaping, SOLAR's potential is added to the rewards while its gate is open. Until then, the
    same random numbers are drawn as without shaping. `policy` gives the agent as it is now.
    """

    def __init__(
        self,
        data: Dataset,
        actions: ActionCodec,
        returns: ValueScale,
        model: WorldModel,
        policy: Callable[[], BatchPolicy],
        config: RolloutConfig,
        history: int = 0,
    ) -> None:
        super().__init__(data, actions, returns, config.discount(data.spec.horizon), history)
        self.data, self.model, self.policy, self.config, self.seed = data, model, policy, config, _seed()
        self.returns: ValueScale
        self.raw_bounds = self.value_bounds.clone()
        """As `value_bounds`, but without the room that shaping needs."""
        self.rollouts: Steps = tree_map(lambda tensor: tensor[:0], self.steps)
        self.origins = self.steps.starts[:0]  # the logged step at which each rollout starts, for sequences
        self._applied: Tensor | None = None
        self.weights: dict[str, float] = {}
        """The weight of each feature of the potential."""
        self._saved = ["rollouts", "origins", "raw_bounds"]
        if shaping := config.shaping_config():
            self.shaping: ShapingConfig = shaping
            self.features = PotentialFeatures(shaping, data, model, self.gamma)
            threshold = shaping.threshold * self.features.scale if shaping.gate == "threshold" else None
            self.gate = PlateauGate(threshold=threshold, hold=shaping.hold, seed=self.seed)
            self.weights = {
                n: shaping.novelty_weight if n == "novelty" else shaping.weight for n in self.features.names
            }
            self.imagined_bonuses, self.imagined_return = self.steps.rewards.new_zeros(0, len(self.weights)), 0.0
            self.certainties = self.steps.rewards.new_zeros(0)  # of each imagined step
            self.shortfall = self.raw_bounds.new_zeros(())
            """While steps to go shape: the share of the episodes in the model that get no further than the logs."""
            self.strength = 1.0
            """From 0 to 1: what fading has left of the weights and of `shortfall`."""
            self._saved += ["gate", "weights", "imagined_bonuses", "certainties", "shortfall", "strength"]
            self.apply(self.weights)

    @property
    def is_shaping(self) -> bool:
        return bool(self.weights) and (self.shaping.gate == "open" or self.gate.is_open)

    def advance(self, update: int) -> None:
        """Renew the rollouts and feed the gate, when each is due."""
        if self.config.imagined_share and update % self.config.rollout_every == 0:
            self._imagine()
        if self.weights and update % self.shaping.gate_every == 0:
            played = self.play(self.shaping.gate_episodes, self.seed)
            self.gate.update(played.returns)
            self.imagined_return = float(played.returns.mean())
            share = 0.0
            if self.is_shaping and "steps" in self.weights:  # nearness is no stand-in for a value
                share, fade = shortfall(played.to_dataset(), self.data), self.shaping.fade
                # Once the model teaches more than the logs show, a potential of a few logged successes only misleads.
                self.strength = min(1.0, max(0.0, self.strength + (-fade if share < self._logged_shortfall else fade)))
            self.shortfall.fill_(self.strength * share)
            self.apply(self.weights)

    def play(self, episodes: int, seed: int) -> Rollout:
        """Whole episodes of the agent in the model, with raw rewards."""
        return self.model.rollout(None, self.policy(), None, episodes, seed=seed)

    def apply(self, weights: dict[str, float]) -> None:
        """Shape all batches with these weights from now on, if the gate is open."""
        self.weights = weights
        self._applied = self.strength * self.raw_bounds.new_tensor(list(weights.values())) if self.is_shaping else None
        room = sum(weights.values()) * self.features.scale / float(self.returns.std) if self.is_shaping else 0.0
        self.value_bounds.copy_(self.raw_bounds + self.raw_bounds.new_tensor([-room, room]))

    def sample(self, size: int, length: int | None = None) -> Batch:
        share = self.config.imagined_share
        if share and length is not None:  # an imagined sequence has fewer steps that count than a logged one
            long, short = min(length, _mean_length(self.steps)), _mean_length(self.rollouts)
            share = share * long / (share * long + (1 - share) * short)
        count = min(size - 1, round(share * size))
        indices, valid = self.draw(size - count, length)
        batch = self.take(self.steps, indices, valid)
        # Logged steps are shaped too, or a critic would fit two different rewards.
        if self._applied is not None and self.shaping.mode == "invariant":
            batch = batch._replace(rewards=batch.rewards + self._logged_bonuses[indices] @ self._applied)
        if not count:
            return batch
        imagined = (
            self._single_steps(count) if length is None else self._sequences(count, self.sequences(length).length)
        )
        return combine(lambda *parts: torch.cat(parts), batch, imagined)

    def state_dict(self) -> State:
        return Attributes(self, *self._saved).state_dict()

    def load_state_dict(self, state: State) -> None:
        Attributes(self, *self._saved).load_state_dict(state)
        self.apply(self.weights)

    def _imagine(self) -> None:
        config, policy, starts = self.config, self.policy(), dict[str, Any]()
        if config.batch_shape()[1] is not None:
            self.origins = torch.randint(len(self.steps.starts), (config.rollout_episodes,), device=self.device)
            steps = np.flatnonzero(steps_with_outcome(self.data))[self.origins.cpu().numpy()]
            starts = {"steps": steps, "memory": self._memory_before(policy, steps)}
        sizes: dict[str, Any] = {"episodes": config.rollout_episodes, "horizon": config.rollout_steps()}
        seed = int(torch.randint(2**31, ()))
        imagined = self.model.branch(self.data, policy, **sizes, seed=seed, pessimism=config.pessimism, **starts)
        self.rollouts = self.load(imagined)
        if self.weights:
            self.imagined_bonuses = self._bonuses(imagined)
            if self.shaping.doubt:
                self.certainties = self.raw_bounds.new_tensor(certainties(imagined, self.model, self.shaping.doubt))
        # Pessimism, or a model of other logs, can pay what these logs never do. Other imagined steps are no evidence.
        logged, rewards = self.data.team_rewards, imagined.team_rewards
        if (novel := (rewards < logged.min()) | (rewards > logged.max())).any():
            low, high = self.returns.bounds(rewards[novel], imagined.team_ended[novel], self.gamma)
            self.raw_bounds[0].clamp_(max=low)
            self.raw_bounds[1].clamp_(min=high)
            self.apply(self.weights)

    def _warm_up_steps(self, origins: Tensor) -> Tensor:
        """How many logged steps precede each rollout in its sequence. They only warm up the agent's memory."""
        length = self.sequences(self.config.sequence_length).length  # type: ignore[attr-defined]
        most = max(length - self.config.rollout_steps(), length // 2) * getattr(self.config, "recurrent", False)
        return self.steps.ages[origins].clamp(max=most)

    def _memory_before(self, policy: BatchPolicy, steps: np.ndarray) -> Memory:
        data, counts, memory = self.data, self._warm_up_steps(self.origins).cpu().numpy(), None
        for lag in range(counts.max(), 0, -1):
            frames = data.step_frames[steps] - np.minimum(lag, counts)
            if (memory := policy.act_with_memory(data.observations[frames], data.masks[frames], memory)[1]) is not None:
                memory[counts < lag] = 0
        return memory

    def _single_steps(self, count: int) -> Batch:
        indices = torch.randint(len(self.rollouts.starts), (count,), device=self.device)
        return self._imagined_steps(indices, torch.ones_like(indices, dtype=torch.bool))

    def _sequences(self, count: int, length: int) -> Batch:
        firsts = (self.rollouts.ages == 0).nonzero()[:, 0]
        lasts = torch.cat([firsts[1:], firsts.new_tensor([len(self.rollouts.ages)])]) - 1
        chosen = torch.randint(len(firsts), (count, 1), device=self.device)
        origins, first, last = self.origins[chosen], firsts[chosen], lasts[chosen]
        offsets = torch.arange(length, device=self.device) - self._warm_up_steps(origins)
        valid = (offsets >= 0) & (first + offsets <= last)
        logged = self.take(self.steps, origins + offsets.clamp(max=0), valid)
        imagined = self._imagined_steps((first + offsets.clamp(min=0)).minimum(last), valid)

        def joined(before: Tensor, after: Tensor) -> Tensor:
            return torch.where((offsets < 0).view(*offsets.shape, *[1] * (before.ndim - 2)), before, after)

        return combine(joined, logged, imagined)

    def _imagined_steps(self, indices: Tensor, valid: Tensor) -> Batch:
        if self.weights and self.shaping.doubt:
            draws = torch.rand(len(valid), *[1] * (valid.ndim - 1), device=self.device)  # one for a whole sequence
            valid = valid & (draws < self.certainties[indices])
        batch = self.take(self.rollouts, indices, valid, logged=False)
        if self._applied is None:
            return batch
        return batch._replace(rewards=batch.rewards + self.imagined_bonuses[indices] @ self._applied)

    @cached_property
    def _logged_shortfall(self) -> float:
        return shortfall(self.data, self.data)

    @cached_property
    def _logged_bonuses(self) -> Tensor:
        return self._bonuses(self.data)

    def _bonuses(self, data: Dataset) -> Tensor:
        """[steps that can be drawn, features], in the units of a batch's rewards."""
        bonuses = self.features.bonuses(data)[steps_with_outcome(data)] / float(self.returns.std)
        return self.raw_bounds.new_tensor(bonuses)


def _mean_length(steps: Steps) -> float:
    return len(steps.ages) / max(len(steps.frames.alive) - len(steps.ages), 1)


def _seed() -> int:
    """That of this call to `learn`, without drawing a number."""
    return generators(torch.device("cpu"))["cpu"].initial_seed()
