"""Small logs with a known law, and latent models of them."""

import numpy as np
from gymnasium import spaces

from marl_wm_envs import Dataset, WorldModel, WorldModelConfig
from marl_wm_envs.core.policy import BatchPolicy

PUSH = spaces.Box(-1, 1, (1,))


class Holding(BatchPolicy):
    def __init__(self, spec, action):
        super().__init__(spec)
        self.action = action

    def act_batch(self, observations, masks):
        return np.full((len(observations), *self.spec.action_shape), self.action, self.spec.action_dtype)


def logged(seen, actions, rewards, space=PUSH, **more):
    """From [episodes, steps + 1, agents, features] and [episodes, steps, agents, ...]."""
    return Dataset.from_arrays(
        observations=seen[:, :-1],
        next_observations=seen[:, 1:],
        actions=actions,
        rewards=rewards,
        action_space=space,
        **more,
    )


def fit(data, **settings):
    return WorldModel.fit(
        data, WorldModelConfig(**{"updates": 400, "members": 2} | settings), dynamics="latent", device="cpu"
    )
