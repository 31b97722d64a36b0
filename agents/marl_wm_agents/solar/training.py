"""Simulate, evaluate, shape: what SOLAR does between CQL's updates."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.actor import Actors
from marl_wm_agents.config import SOLARConfig
from marl_wm_agents.cql_training import Training
from marl_wm_agents.networks.critic import Critic
from marl_wm_agents.replay import steps_with_outcome
from marl_wm_agents.solar.features import Features
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import seeded
from marl_wm_envs.training.trainer import Journal
from marl_wm_envs.training.state import Attributes, Part, State
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.shaping.search import WeightSearch
from marl_wm_envs.world_model.model import WorldModel


class ShapedTraining(Training):
    """Until the gate first opens, it draws the same random numbers as CQL's, and so learns bit for bit the same."""

    config: SOLARConfig
    model: WorldModel

    def __init__(
        self,
        config: SOLARConfig,
        actors: Actors,
        critic: Critic,
        data: Dataset,
        model: WorldModel,
        updates: int,
        weights: dict[str, float] | None,
        note: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__(config, actors, critic, data, model, updates)
        self.features, self.updates, self.note = Features(config, data, model, self.gamma), updates, note
        self.seed = torch.initial_seed()
        threshold = config.threshold * self.features.scale if config.gate == "threshold" else None
        self.gate = PlateauGate(threshold=threshold, hold=config.hold, seed=self.seed)
        known = {"novelty": config.novelty_weight} | (weights or {})
        first = [known.get(name, config.weight) for name in self.features.names]
        self.search = WeightSearch(first, seed=self.seed)
        self.stalled = self.probed = self.owed = 0  # checkpoints, and then updates
        self.raw_logged, self.raw_imagined = self.logs.rewards, self.rollouts.rewards
        self.imagined_bonuses = self.raw_imagined.new_zeros(0, len(first))
        counts = Attributes(self, "stalled", "probed", "owed")
        self.parts |= {"gate": self.gate, "search": self.search, "counts": counts, "bonuses": self}

    def __call__(self, turn: int, journal: Journal) -> dict[str, Tensor] | None:
        if self.owed:  # a probe has taken this update
            self.owed -= 1
            self.optimiser.done += 1
            return None
        if self.rollouts_are_due(turn):
            self.check_actors(journal)
            self.imagined_bonuses, self.raw_imagined = self._bonuses(self.imagine()), self.rollouts.rewards
            self.shape(self.search.weights)
        if turn % self.config.gate_every == 0:
            self.check_actors(journal)
            self.checkpoint(turn)
        return self.draw_and_update()

    @property
    def shaping(self) -> bool:
        return self.config.gate == "open" or self.gate.is_open

    def checkpoint(self, turn: int) -> None:
        config, returns = self.config, self.returns(self.config.gate_episodes, self.seed)
        self.gate.update(returns)
        self.stalled = self.stalled + 1 if self.gate.on_plateau else 0

        cost = 2 * self.search.directions * config.probe_updates
        affordable = self.probed + cost <= config.probe_share * self.updates and turn + 2 * cost < self.updates
        if self.stalled and self.stalled % config.search_after == 0 and cost and affordable:
            self.search.step(partial(self.probe, self.seed + 1 + turn))
            self.probed, self.owed = self.probed + cost, cost
        self.shape(self.search.weights)
        weights = dict(zip(self.features.names, self.search.weights.tolist(), strict=True))
        verdict = {"imagined_return": float(returns.mean()), "stagnation": self.gate.stagnation}
        self.note(
            {
                **verdict,
                "plateau": self.gate.on_plateau,
                "gate": self.shaping,
                "weights": weights,
                "probe_updates": self.probed,
            }
        )

    def returns(self, episodes: int, seed: int) -> np.ndarray:
        """Raw ones, of whole episodes in the model."""
        return self.model.rollout(None, self.policy, None, episodes, seed=seed).returns

    def probe(self, seed: int, weights: np.ndarray) -> np.ndarray:
        """Learn a little with `weights`, score that, and undo it. Working in place keeps the captured update valid."""
        changed: list[Part] = [self.actors, self.critic, self.target, self.optimiser, self.parts["values"]]
        before = deepcopy([part.state_dict() for part in changed])
        self.shape(weights)
        try:
            with seeded(seed, self.bounds.device):
                for _ in range(self.config.probe_updates):
                    self.draw_and_update()
            return self.returns(self.config.probe_episodes, seed)
        finally:
            for part, state in zip(changed, before, strict=True):
                part.load_state_dict(state)

    def shape(self, weights: np.ndarray) -> None:
        """Give every step that can be drawn today's bonus."""
        self.logs.rewards, self.rollouts.rewards = self.raw_logged, self.raw_imagined
        self.leeway.zero_()
        if not self.shaping:
            return
        mix = self.raw_logged.new_tensor(weights)
        self.rollouts.rewards = self.raw_imagined + self.imagined_bonuses @ mix
        if self.config.mode == "invariant":
            self.logs.rewards = self.raw_logged + self.logged_bonuses @ mix
        self.leeway.copy_(mix.new_tensor([-1, 1]) * mix.sum() * (self.features.scale / self.scale.std))

    @cached_property
    def logged_bonuses(self) -> Tensor:
        return self._bonuses(self.data)

    def _bonuses(self, data: Dataset) -> Tensor:
        """[steps that can be drawn, features], in the critic's units."""
        return self.raw_logged.new_tensor(self.features.bonuses(data)[steps_with_outcome(data)] / self.scale.std)

    def state_dict(self) -> State:
        return {"raw_imagined": self.raw_imagined.clone(), "imagined_bonuses": self.imagined_bonuses}

    def load_state_dict(self, state: State) -> None:
        """Last of the parts, since it needs the others."""
        self.raw_imagined, self.imagined_bonuses = (state[name].to(self.bounds.device) for name in self.state_dict())
        self.shape(self.search.weights)
