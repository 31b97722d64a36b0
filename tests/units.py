"""Small logs that can be written down in any units."""

import numpy as np

from marl_wm_envs import Dataset


def cart_arrays(episodes=100, steps=20):
    """Two carts, pushed at random. Each sees its noisy position, its gear, and a clock. Arrays have a row per step."""
    rng = np.random.default_rng(0)
    actions, seen = rng.uniform(-1, 1, (episodes, steps, 2, 1)), np.zeros((episodes, steps + 1, 2, 3))
    seen[:, 0, :, 0], seen[:, 0, :, 1] = rng.uniform(-1, 1, (episodes, 2)), rng.integers(3, size=(episodes, 2))
    seen[..., 2] = (rng.integers(1000, size=(episodes, 1, 2)) + np.arange(steps + 1)[:, None]) / 8
    for step in range(steps):
        position, gear = np.moveaxis(seen[:, step, :, :2], -1, 0)
        push = actions[:, step, :, 0]
        seen[:, step + 1, :, 0] = 0.9 * position + 0.1 * (1 + gear) * push + rng.normal(0, 0.01, (episodes, 2))
        seen[:, step + 1, :, 1] = np.clip(gear + (push > 0.5) - (push < -0.5), 0, 2)
    return {
        "observations": seen[:, :-1].reshape(-1, 2, 3).copy(),
        "next_observations": seen[:, 1:].reshape(-1, 2, 3).copy(),
        "actions": actions.reshape(-1, 2, 1),
        "rewards": -abs(seen[:, 1:, :, 0]).reshape(-1, 2),
        "episode_ids": np.repeat(np.arange(episodes), steps),
    }


def carts(episodes=100):
    return Dataset.from_arrays(**cart_arrays(episodes))
