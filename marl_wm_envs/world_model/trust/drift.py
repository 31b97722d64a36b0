"""Whether newer logs lie elsewhere than those that a model was fitted on."""

import numpy as np
import scipy

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.trust.features import LoggedFeatures
from marl_wm_envs.world_model.trust.held_out import Measures

LEAST_SHIFT, CHANCE, FEWEST_EPISODES = 0.3, 0.02, 3  # the shift is in standard deviations of the fitted logs


def drifted(data: Dataset, newer: np.ndarray, typical: np.ndarray, features: LoggedFeatures) -> list[Measures]:
    """The features whose mean in the `newer` [steps] is not that of the `typical` [rows, features], largest first.

    Steps of one episode resemble each other, so it is the episodes that are counted.
    """
    newer = newer & data.alive[data.step_frames].all(1)
    episodes, counts = np.unique(data.step_episodes[newer], return_counts=True)
    if len(episodes) < FEWEST_EPISODES:
        return []
    usual, values = typical.astype(float), features.logged(data, data.step_frames[newer]).astype(float)
    means = np.add.reduceat(values, counts.cumsum() - counts) / counts[:, None]
    shift, std = values.mean(0) - usual.mean(0), np.maximum(usual.std(0), features.rounding)
    error = np.sqrt(means.var(0, ddof=1) / len(means) + std**2 / len(usual))
    limit = scipy.stats.t.isf(CHANCE / 2 / np.unique(shift).size, len(means) - 1)
    found = np.flatnonzero((abs(shift) > LEAST_SHIFT * std) & (abs(shift) > limit * error) & ~features.of_the_clock)
    return [
        {
            "name": features.names[column],
            "fitted": float(usual[:, column].mean()),
            "newer": float(values[:, column].mean()),
        }
        for column in sorted(found, key=lambda column: -abs(shift[column]) / std[column])
    ]
