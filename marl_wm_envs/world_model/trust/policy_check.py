"""What a policy does in the model, held against the logs."""

import numpy as np
import torch

from marl_wm_envs.core.scaling import scale_of, tolerance
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.splitting import split_episodes
from marl_wm_envs.world_model.rollout import Rollout
from marl_wm_envs.world_model.trust.held_out import Measures
from marl_wm_envs.world_model.trust.logs_check import tame_returns

MOST_REFERENCES = 50_000
MOST_QUERIES = 4000
FARTHEST = (
    100.0  # standard deviations. Larger ones, as of an absent agent's zeros, would cost the distances their precision.
)


def policy_measures(rollout: Rollout, data: Dataset, usable: np.ndarray, new: np.ndarray, seed: int) -> Measures:
    """Of the logs, only the `usable` [steps] count. The model was not fitted on those that are `new` [steps]."""
    returns, logged, paid = rollout.returns, tame_returns(data, usable), data.team_rewards[usable]
    rounding = tolerance(paid) + 2 * np.finfo(data.spec.dtype).eps * abs(paid).max()
    slack = max(1e-4 * np.ptp(logged), data.lengths.max() * rounding)
    visited = rollout.states[:, :-1][rollout.taken]
    # Distances need two sets of steps, also where all of the data is new to the model or none is.
    if not (new.any() and (usable & ~new).any()) and len(np.unique(data.blocks)) > 1:
        new = split_episodes(data, 0.1, seed)[1][data.step_episodes]
    sides = [side if side.any() else usable for side in (usable & ~new, usable & new)]
    fitted_states, held_out_states = (data.states[data.step_frames[side]] for side in sides)
    return {
        "episodes": len(returns),
        "imagined_return": float(returns.mean()),
        "standard_error": float(returns.std() / np.sqrt(max(1, len(returns) - 1))),
        "highest_imagined_return": float(returns.max()),
        "share_beyond_logged": float((returns > logged.max() + slack).mean()),
        "share_far_from_data": share_far(visited, fitted_states, held_out_states, seed),
        "share_uncertain": float((rollout.uncertainty[rollout.taken] > 0.5).mean()),
    }


def share_far(visited: np.ndarray, fitted: np.ndarray, held_out: np.ndarray, seed: int = 0) -> float:
    """The share of `visited` states that lie further from any `fitted` one than 99% of the `held_out` ones do.

    All are [rows, features]. No network has a say, so members that are wrong alike cannot hide it.
    """
    rng = np.random.default_rng(seed)
    mean, std, _, _ = scale_of(fitted[rng.permutation(len(fitted))[:MOST_REFERENCES]])
    # A constant has no unit but its rounding, and any other value of it is far.
    unit = np.where(std > 0, std, np.maximum(1e4 * np.finfo(visited.dtype).eps * abs(mean), 1e-30))

    def scaled(states: np.ndarray, most: int) -> torch.Tensor:
        return torch.from_numpy(((states[rng.permutation(len(states))[:most]] - mean) / unit).clip(-FARTHEST, FARTHEST))

    references = scaled(fitted, MOST_REFERENCES)

    def distances(states: np.ndarray) -> np.ndarray:
        # As lists: small tensors kept between the large ones would pin over a gigabyte of freed memory.
        chunks = scaled(states, MOST_QUERIES).split(64)
        return np.concatenate([torch.cdist(chunk, references).amin(1).tolist() for chunk in chunks])

    usual = np.quantile(distances(held_out), 0.99)
    return float((distances(visited) > usual + 1e-4).mean())
