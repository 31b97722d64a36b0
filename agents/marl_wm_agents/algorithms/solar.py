"""SOLAR's Algorithm 1."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from marl_wm_agents.checks import check_model
from marl_wm_agents.config import SOLARConfig
from marl_wm_agents.algorithms.cql import CQL
from marl_wm_agents.solar.training import ShapedTraining
from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.training import plots
from marl_wm_envs.training.run import Run, opened
from marl_wm_envs.world_model.model import WorldModel, identity_of

FIGURE = "shaping.png"


class SOLAR(CQL):
    """CQL with a world model, whose rewards are shaped while its return in that model stagnates.

    >>> from marl_wm_envs import WorldModelConfig, make, record
    >>> data = record(make("grid-cn/2"), episodes=10, seed=0)
    >>> model = WorldModel.fit(data, WorldModelConfig(updates=5))
    >>> SOLAR(SOLARConfig(rollout_episodes=10)).learn(data, updates=5, model=model).history[0]["gate"]
    False
    """

    algorithm = "SOLAR"
    config_type = SOLARConfig
    config: SOLARConfig
    _records = ("metrics", "history")

    def __init__(self, config: SOLARConfig | None = None, *, seed: int = 0, device: Device = None) -> None:
        super().__init__(config, seed=seed, device=device)
        self.history: list[dict[str, Any]] = []
        """By checkpoint: `update`, `imagined_return`, `stagnation`, `plateau`, `gate`, `weights`, `probe_updates`."""

    def learn(
        self,
        dataset: Dataset,
        updates: int | None = None,
        *,
        model: Any = None,
        progress: bool = False,
        run: Run | PathLike | None = None,
        after_update: Callable[[int], None] | None = None,
    ) -> Self:
        """Take `updates` gradient steps, probes included. A later call goes on, with a gate that starts afresh.

        Without a `model`, one is fitted to `dataset` first. `run` is a folder for metrics, checkpoints and the figure
        of `draw`, from which the same call resumes.
        """
        self._check_sources(dataset, model)
        check_counts(updates=1 if updates is None else updates)
        if model is None:
            model = WorldModel.fit(dataset, seed=self.seed, device=self.device, progress=progress, run=run)
        check_model(dataset.spec, model, "uncertainty", "rollout")

        def start(data: Dataset, count: int) -> ShapedTraining:
            last = self.history[-1]["weights"] if self.history else None
            return ShapedTraining(self.config, self._actors, self._critic, data, model, count, last, self._note)

        identity = None if run is None else identity_of(model)
        self._train(dataset, updates, progress, run, start, after_update, model=identity)
        with opened(run) as folder:
            if folder is not None:
                self.draw(folder.folder / FIGURE)
        return self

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
            axes[3].stairs([row["weights"][name] for row in held], edges, baseline=None, label=name)
        axes[3].legend()
        for axis in axes:
            axis.set(xlabel="update", xlim=(0, self.updates_done))
        plots.save(figure, path)

    def _note(self, row: dict[str, Any]) -> None:
        self.history.append({"update": self.updates_done, **row})
