"""Other models of the same logs. How far they differ from the user's model measures its error."""

from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.splitting import split_episodes
from marl_wm_envs.training.identity import digest, fingerprint
from marl_wm_envs.training.run import locked
from marl_wm_envs.training.source import source_hash
from marl_wm_envs.world_model.choice import PATHS, scored_stretches
from marl_wm_envs.world_model.dynamics.autoregressive import Autoregressive, AutoregressiveConfig
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.config import DynamicsConfig
from marl_wm_envs.world_model.dynamics.forecasts import Forecasts
from marl_wm_envs.world_model.dynamics.sequences import usable_steps
from marl_wm_envs.world_model.model import WorldModel, identity_of

FEWEST_BLOCKS = 4
LEEWAY = 0.05  # in nats, by which the rival's forecasts may trail


class Refit(NamedTuple):
    model: WorldModel
    unseen: np.ndarray  # [episodes] of the logs


_FITTED = WeakKeyDictionary[WorldModel, dict[tuple, WorldModel]]()


class Refitter(NamedTuple):
    """Each model is fitted once for as long as `model` lives, and is also kept in the `folder` if there is one."""

    model: WorldModel
    data: Dataset
    seed: int
    progress: bool
    folder: Path | None

    def halves(self, count: int) -> list[Refit]:
        """Of the model's kind. Half of the logs varies as much as a bootstrap sample does, and costs half as much."""
        model, data, refits = self.model, self.data, []
        if len(np.unique(data.blocks)) < FEWEST_BLOCKS:
            raise DataError(f"an interval needs at least {FEWEST_BLOCKS} episodes: log more, or pass a shorter horizon")
        for index in range(count):
            half = split_episodes(data, 0.5, self.seed + index // 2)[index % 2]
            kind, seed = model.dynamics.refit_type, self.seed + 1 + index
            refits.append(Refit(self._fitted(kind, model.config, data.select(half), seed, model.device), ~half))
        return refits

    def rival(self, halves: list[Refit]) -> WorldModel | None:
        """One of another kind, for the errors that all `halves` share. It counts if it forecasts as well as they do."""
        model, data = self.model, self.data
        if model.dynamics.uses_hints:  # the rival would credit the actions with what they only give away
            return None
        updates = min(model.config.updates, AutoregressiveConfig.updates)
        config = AutoregressiveConfig(updates=updates, exogenous=tuple(model.dynamics.exogenous_columns.tolist()))
        rival = self._fitted(Autoregressive, config, data, self.seed, torch.device("cpu"))
        held_out = split_episodes(data, config.held_out, self.seed)[1]
        usable, lead = usable_steps(data, rival.dynamics.history), []
        for refit in halves[:2]:
            rows = np.flatnonzero(usable & (held_out & refit.unseen)[data.step_episodes])
            starts = scored_stretches(data, rows, model.dynamics.frame_size)
            if len(starts[0]):
                ours, its = (Forecasts.of(m.dynamics, data, *starts, PATHS).score() for m in (refit.model, rival))
                lead.append(ours.loss - its.loss)
        return rival if lead and np.mean(lead) > -LEEWAY else None

    def _fitted(
        self, kind: type[Dynamics], config: DynamicsConfig, data: Dataset, seed: int, device: torch.device
    ) -> WorldModel:
        def fit() -> WorldModel:
            return WorldModel.fit(data, config, dynamics=kind, seed=seed, device=device, progress=self.progress)

        def kept(folder: Path) -> WorldModel:
            path = folder / f"refit-{fingerprint([identity_of(self.model), *key, source_hash()])}.safetensors"
            with locked(folder, wait=True):
                if not path.exists():
                    fit().save(path)
            return WorldModel.load(path, device, dynamics=kind)

        known, key = _FITTED.setdefault(self.model, {}), (kind.__name__, digest(data), seed)
        if (key, self.folder) not in known:
            known[key, self.folder] = fit() if self.folder is None else kept(self.folder)
        return known[key, self.folder]
