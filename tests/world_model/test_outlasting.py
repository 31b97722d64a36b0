"""Staying alive is a gain, and is not paid where the logs cannot support it."""

import numpy as np
import pytest
from gymnasium import spaces

from fitted import always, tiny
from marl_wm_envs import Dataset, WorldModel, WorldModelEnv

STEPS = 10


def paid_outside_the_logs(reward, terminated):
    """At each of 30 steps of an action that was never logged. Each logged episode has ten steps of that `reward`."""
    rows = np.arange(20 * STEPS)
    data = Dataset.from_arrays(
        observations=(rows % 2)[:, None, None],
        next_observations=(1 - rows % 2)[:, None, None],
        actions=np.zeros((len(rows), 1), int),
        rewards=np.full(len(rows), reward),
        terminated=terminated & (rows % STEPS == STEPS - 1),
        episode_ids=rows // STEPS,
        action_space=spaces.Discrete(2),
    )
    model = WorldModel.fit(data, tiny(updates=3), device="cpu")
    env = WorldModelEnv(model, horizon=30, termination_fn=lambda *_: False)
    observations, infos = env.reset(seed=0)
    return [env.step(always(agent_0=1)(observations, infos))[1]["agent_0"] for _ in range(30)]


def test_pay_falls_as_the_logged_episodes_end():
    assert paid_outside_the_logs(1.0, True) == pytest.approx(np.exp(-np.arange(30) / STEPS), rel=1e-4)


@pytest.mark.parametrize(("reward", "terminated"), [(1.0, False), (-1.0, True)])
def test_costs_and_tasks_without_an_ending_keep_their_rewards(reward, terminated):
    assert paid_outside_the_logs(reward, terminated) == pytest.approx([reward] * 30)
