"""SOLAR's Algorithm 1, with a potential that counts the steps to go."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from marl_wm_agents.algorithms.cql import CQL, CQLConfig
from marl_wm_agents.batch import Batch
from marl_wm_agents.checks import check_model
from marl_wm_agents.config import ShapingConfig
from marl_wm_agents.imagined_replay import ImaginedReplay
from marl_wm_envs.core.errors import ConfigError, check_counts, check_range
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import Device, seeded
from marl_wm_envs.shaping.search import WeightSearch
from marl_wm_envs.training import plots
from marl_wm_envs.training.run import Run, opened
from marl_wm_envs.training.state import state_of
from marl_wm_envs.world_model.model import WorldModel

FIGURE = "shaping.png"


@dataclass(frozen=True, kw_only=True)
class SOLARConfig(ShapingConfig, CQLConfig):
    """Settings of SOLAR: CQL's, and the shaping's. `updates` includes those of the probes."""

    reliance: float = 0.5
    """With sparse rewards: how far the potential replaces the next value, until the agent gains in the model."""
    search_after: int = 10
    """Checkpoints in a row on a plateau, after which the search takes a step: these weights have had their turn."""
    probe_updates: int = 0
    """Updates of each of the eight probes in a step of the search. 0 keeps the weights fixed, and 25 suits a CPU."""
    probe_episodes: int = 128
    """Episodes in the model that score a probe."""
    probe_share: float = 0.25
    """The most of all updates that probes may take."""

    def __post_init__(self) -> None:
        CQLConfig.__post_init__(self)
        ShapingConfig.__post_init__(self)
        check_counts(2, probe_episodes=self.probe_episodes)
        check_counts(search_after=self.search_after)
        check_counts(0, probe_updates=self.probe_updates)
        check_range(0, 1, reliance=self.reliance)
        check_range(0, 0.25, probe_share=self.probe_share)

    def shaping_config(self) -> ShapingConfig:
        return self


class SOLAR(CQL):
    """CQL with a world model, whose rewards are shaped while its return in that model stagnates.

    >>> from marl_wm_envs import WorldModelConfig, make, record
    >>> data = record(make("grid-cn/2"), episodes=10, seed=0)
    >>> model = WorldModel.fit(data, WorldModelConfig(updates=5))
    >>> SOLAR(SOLARConfig(rollout_episodes=10)).learn(data, updates=5, model=model).history[0]["gate"]
    False
    """

    config_type = SOLARConfig
    needs_model, run_files = True, (FIGURE,)
    config: SOLARConfig
    replay: ImaginedReplay

    def __init__(self, config: SOLARConfig | None = None, *, seed: int = 0, device: Device = None) -> None:
        super().__init__(config, seed=seed, device=device)
        self.history: list[dict[str, Any]] = []
        """By checkpoint: `update`, `imagined_return`, `stagnation`, `plateau`, `gate`, `weights`, their `strength`
        and `probe_updates`."""

    def learn(
        self,
        dataset: Dataset,
        updates: int | None = None,
        *,
        model: WorldModel | None = None,
        progress: bool = False,
        run: Run | PathLike | None = None,
        after_update: Callable[[int], None] | None = None,
    ) -> Self:
        """Take `updates` gradient steps, probes included. A later call goes on, with gate and fading afresh.

        Without a `model`, one is fitted to `dataset` first. `run` is a folder for metrics, checkpoints and the figure
        of `draw`, from which the same call resumes.
        """
        super().learn(dataset, updates, model=model, progress=progress, run=run, after_update=after_update)
        with opened(run) as folder:
            if folder is not None:
                self.draw(folder.folder / FIGURE)
        return self

    def own_model(self) -> dict[str, Any]:
        return {}

    def check_sources(self, dataset: Dataset, model: WorldModel | None) -> None:
        super().check_sources(dataset, model)
        check_model(dataset.spec, model, "uncertainty", "rollout")

    def prepare(self, data: Dataset, updates: int) -> None:
        super().prepare(data, updates)
        last = self.history[-1]["weights"] if self.history else {}
        self.replay.apply({name: last.get(name, weight) for name, weight in self.replay.weights.items()})
        self.search = WeightSearch(list(self.replay.weights.values()), seed=self.replay.seed)
        self.budget, self.plateau_length = updates, 0
        self.probed = self.owed = 0  # the updates that probes have taken, and those of them not yet counted

    def sample(self, index: int) -> Batch | None:
        if self.owed:
            self.owed -= 1
            self.optimiser.done += 1
            return None
        self.replay.advance(index)
        if index % self.config.gate_every == 0:
            self._search_if_stalled(index)
            gate, replay = self.replay.gate, self.replay
            row: dict[str, Any] = {"update": self.updates_done, "imagined_return": replay.imagined_return}
            row |= {"stagnation": gate.stagnation, "plateau": gate.on_plateau, "gate": replay.is_shaping}
            row |= {"weights": dict(replay.weights), "strength": replay.strength, "probe_updates": self.probed}
            self.history.append(row)
        return self.replay.sample(*self.config.batch_shape())

    def targets(self, batch: Batch) -> Tensor:
        """A shaped reward holds the next potential, so to rely on that is to bootstrap less (Cheng et al., 2021)."""
        targets = super().targets(batch)
        if self.config.mode == "paper":
            return targets
        return targets.lerp(batch.rewards.flatten(), self.config.reliance * self.replay.shortfall)

    def draw(self, path: PathLike) -> None:
        """The paper's figure 5 as a PNG: the return in the model, stagnation, the gate and the weights."""
        if not self.history:
            raise ConfigError("this SOLAR agent has not learned yet: call learn(dataset) first")
        figure, axes = plots.panels(["Return in the model", "Stagnation", "Gate", "Weights"], columns=2)
        updates = [row["update"] for row in self.history]
        for axis, name in zip(axes[:2], ("imagined_return", "stagnation"), strict=True):
            axis.plot(updates, [row[name] for row in self.history], marker=".")
        held, edges = self.history, [*updates, self.updates_done]
        for name, fill in (("plateau", True), ("gate", False)):
            axes[2].stairs(np.array([row[name] for row in held], float), edges, fill=fill, label=name, linewidth=2)
        axes[2].legend(loc="center right")
        axes[2].set(yticks=[0, 1], yticklabels=["no", "yes"], ylim=(0, 1.05))
        for name in held[0]["weights"]:
            axes[3].stairs([row["strength"] * row["weights"][name] for row in held], edges, baseline=None, label=name)
        axes[3].legend()
        for axis in axes:
            axis.set(xlabel="update", xlim=(0, self.updates_done))
        plots.save(figure, path)

    def _search_if_stalled(self, index: int) -> None:
        config, cost = self.config, 2 * self.search.directions * self.config.probe_updates
        self.plateau_length = self.plateau_length + 1 if self.replay.gate.on_plateau else 0
        affordable = self.probed + cost <= config.probe_share * self.budget and index + 2 * cost < self.budget
        if self.plateau_length and self.plateau_length % config.search_after == 0 and cost and affordable:
            self.search.step(partial(self._probe, self.replay.seed + 1 + index))
            self.probed, self.owed = self.probed + cost, cost
            self._shape_with(self.search.weights)

    def _probe(self, seed: int, weights: np.ndarray) -> np.ndarray:
        """Learn a little with `weights`, score that, and undo it. Working in place keeps a captured update valid."""
        tensors = tree_leaves(state_of([self.actors, self.critic, self.target, self.optimiser, self.value_stds]))
        before = deepcopy(tensors)
        self._shape_with(weights)
        try:
            with seeded(seed, self.device):
                for _ in range(self.config.probe_updates):
                    self.update(self.replay.sample(*self.config.batch_shape()))
            return self.replay.play(self.config.probe_episodes, seed).returns
        finally:
            for tensor, value in zip(tensors, before, strict=True):
                tensor.copy_(value)

    def _shape_with(self, weights: np.ndarray) -> None:
        self.replay.apply(dict(zip(self.replay.weights, weights.tolist(), strict=True)))
