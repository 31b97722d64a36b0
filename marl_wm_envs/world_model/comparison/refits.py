"""Models of one kind on random halves of the logs. Their spread measures the error of the model on all of them."""

from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.splitting import split_episodes
from marl_wm_envs.training.identity import digest, fingerprint
from marl_wm_envs.training.run import locked
from marl_wm_envs.training.source import source_hash
from marl_wm_envs.world_model.model import WorldModel, identity_of

FEWEST_BLOCKS = 4


class Refit(NamedTuple):
    model: WorldModel
    unseen: np.ndarray  # [episodes] of the logs


_REFITS = WeakKeyDictionary[WorldModel, dict[tuple, list[Refit]]]()


def refitted(
    model: WorldModel, data: Dataset, count: int, seed: int, progress: bool, folder: Path | None
) -> list[Refit]:
    """Half of the logs varies as much as a bootstrap sample does, costs half as much, and leaves the rest to check."""
    if len(np.unique(data.blocks)) < FEWEST_BLOCKS:
        raise DataError(f"an interval needs at least {FEWEST_BLOCKS} episodes: log more, or pass a shorter horizon")
    known = _REFITS.setdefault(model, {}).setdefault((digest(data), seed, folder), [])
    for index in range(len(known), count):
        half = split_episodes(data, 0.5, seed + index // 2)[index % 2]
        known.append(Refit(_fitted_like(model, data.select(half), seed + 1 + index, progress, folder), ~half))
    return known[:count]


def _fitted_like(model: WorldModel, data: Dataset, seed: int, progress: bool, folder: Path | None) -> WorldModel:
    kind = model.dynamics.refit_type

    def fit() -> WorldModel:
        return WorldModel.fit(data, model.config, dynamics=kind, seed=seed, device=model.device, progress=progress)

    if folder is None:
        return fit()
    path = folder / f"refit-{fingerprint([identity_of(model), digest(data), seed, source_hash()])}.safetensors"
    with locked(folder, wait=True):
        if not path.exists():
            fit().save(path)
    return WorldModel.load(path, model.device, dynamics=kind)
