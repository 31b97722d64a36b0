"""Learns a linear policy in a model, by the cross-entropy method.

All candidates play the same logged days. That cancels the weather and the demand, which drown PPO's gradient.
"""

import numpy as np

from marl_wm_envs import BatchPolicy, Dataset, WorldModel

ROUNDS, CANDIDATES, ELITE, STARTS, FIRST_STD, SMOOTHING = 60, 48, 12, 8, 0.04, 0.5


class LinearPolicy(BatchPolicy):
    """All agents share the `weights` [candidates, features + 1, action]. Each candidate plays a block of the rows."""

    def __init__(self, data: Dataset, weights: np.ndarray) -> None:
        super().__init__(data.spec)
        seen = data.observations[data.step_frames]
        self.mean, self.std, self.weights = seen.mean((0, 1)), seen.std((0, 1)) + 1e-6, weights

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        scores = ((observations - self.mean) / self.std).reshape(len(self.weights), -1, observations.shape[2])
        actions = scores @ self.weights[:, :-1] + self.weights[:, -1:]
        return actions.reshape(-1, *self.spec.action_shape).clip(*self.spec.action_bounds).astype(self.spec.dtype)


def search(model: WorldModel, data: Dataset, seed: int) -> LinearPolicy:
    """Over two episodes' length, so that what is left in a store at the end of one counts."""
    rng, spec = np.random.default_rng(seed), data.spec
    mean = np.zeros((max(spec.observation_sizes) + 1, max(spec.action_sizes)))
    std = np.full(mean.shape, FIRST_STD)
    for done in range(ROUNDS):
        half = std * rng.normal(size=(CANDIDATES // 2, *mean.shape))
        drawn = mean + np.concatenate([half, -half])
        starts = np.tile(data.states[rng.choice(data.first_frames, STARTS)], (CANDIDATES, 1))
        played = model.rollout(starts, LinearPolicy(data, drawn), 2 * spec.horizon, len(starts), seed=seed + done)
        elite = drawn[played.returns.reshape(CANDIDATES, -1).mean(1).argsort()[-ELITE:]]
        std += SMOOTHING * (np.sqrt(np.square(elite - mean).mean(0)) - std)
        mean += SMOOTHING * (elite.mean(0) - mean)
    return LinearPolicy(data, mean[None])
