"""What a policy does in the model, held against the logs."""

import numpy as np
import torch

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.rollout import Rollout
from marl_wm_envs.world_model.trust.held_out import Measures

MOST_REFERENCES = 50_000
MOST_QUERIES = 4000


def policy_measures(rollout: Rollout, data: Dataset, fitted: Dataset, held_out: Dataset, seed: int) -> Measures:
    returns, logged = rollout.returns, data.returns
    slack = 1e-4 * max(1.0, abs(logged).max())
    visited = rollout.states[:, :-1][rollout.taken]
    fitted_states, held_out_states = (part.states[part.step_frames] for part in (fitted, held_out))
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
    rng, spread = np.random.default_rng(seed), fitted.std(0, dtype=float)
    centre, spread = fitted.mean(0, dtype=float), np.where(spread > 0, spread, 1)

    def scaled(states: np.ndarray, most: int) -> torch.Tensor:
        return torch.from_numpy((states[rng.permutation(len(states))[:most]] - centre) / spread)

    references = scaled(fitted, MOST_REFERENCES)

    def distances(states: np.ndarray) -> np.ndarray:
        # As lists: small tensors kept between the large ones would pin over a gigabyte of freed memory.
        chunks = scaled(states, MOST_QUERIES).split(64)
        return np.concatenate([torch.cdist(chunk, references).amin(1).tolist() for chunk in chunks])

    usual = np.quantile(distances(held_out), 0.99)
    return float((distances(visited) > usual + 1e-4).mean())
