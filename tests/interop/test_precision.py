"""Views and streams keep float64 where float32 would blur values, and only there."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from marl_wm_envs import TaskStream, evaluate, record
from marl_wm_envs.interop import GymView, PyMARLView, UniformTeam
from marl_wm_envs.interop.sb3 import ParallelVecEnv, SB3Policy
from stacks import Shifts
from toys import Corridor

NOW = 1_700_000_000


def clock(origin=NOW, low=-np.inf, high=np.inf, dtype=np.float64):
    return Shifts(origin, spaces.Box(low, high, (1,), dtype), a="3 cut", b="3 cut")


def parallel(env):
    env.reset()
    seen = env.step(dict.fromkeys(env.agents, 0))[0][env.agents[0]]
    assert env.observation_space(env.agents[0]).contains(seen) and env.state_space.contains(env.state())
    return seen, env.state()


def gym(env, observe):
    (view := GymView(env, observe)).reset()
    seen = view.step([0, 0])[0]
    assert view.observation_space.contains(seen)
    return [seen]


def pymarl(env):
    (view := PyMARLView(env, 0, 9)).step([0, 0])
    return view.get_obs()[0], view.get_state()


def sb3(env):
    (envs := ParallelVecEnv(env, 1)).reset()
    return [envs.step(np.zeros(2, int))[0][0]]


VIEWS = {  # each gives vectors that begin with the first agent's observation after one step
    "uniform": lambda make: parallel(UniformTeam(make())),
    "gym": lambda make: gym(make(), "observations"),
    "gym state": lambda make: gym(make(), "state"),
    "pymarl": lambda make: pymarl(make()),
    "sb3": lambda make: sb3(make()),
    "stream": lambda make: parallel(TaskStream([make, partial(Shifts, a="1 cut", b="1 cut", c="1 cut")])),
    "uniform stream": lambda make: parallel(UniformTeam(TaskStream([make]))),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("arguments", "dtype"),
    [
        ((NOW,), np.float64),
        ((NOW, 0, 2**62, np.int64), np.float64),
        ((5_400_000.25,), np.float64),
        ((5000.0001, 5000, 5030), np.float64),
        ((0, 0, 2e9), np.float64),
        ((0.5,), np.float32),
        ((0.5, -1e10, 1e10), np.float32),
        ((0, 0, 99, np.int64), np.float32),
    ],
)
def test_a_view_is_as_wide_as_the_values_need(view, arguments, dtype):
    for shown in VIEWS[view](partial(clock, *arguments)):
        assert shown.dtype == dtype and shown[0].item() == arguments[0] + 11


def test_a_loss_that_the_first_reset_did_not_foretell_is_named():
    (env := GymView(toy := clock(0))).reset()
    toy.origin = NOW
    with pytest.warns(UserWarning, match="finite bounds"):
        env.step([0, 0])


@pytest.mark.parametrize("origin", [NOW, 0])  # of the stream's own task
def test_padded_logs_keep_their_timestamps(origin):
    data = TaskStream([partial(clock, origin), Corridor]).adapt(record(clock(), episodes=1), 0)
    assert (data.observations[:, 0].max(1) - NOW).tolist() == [10, 11, 12, 13]
    assert (data.states.max(1) - NOW).tolist() == [20, 21, 22, 23]


def test_stable_baselines3_runs_on_timestamps():
    envs = VecNormalize(ParallelVecEnv(clock(), 1))
    learner = PPO("MlpPolicy", envs, n_steps=6, batch_size=12, n_epochs=1, seed=0, device="cpu").learn(12)
    assert evaluate(clock(), SB3Policy(learner, envs.task_spec), 1).mean == 4.5
    assert envs.get_original_obs().ravel().tolist() == [NOW + 10, NOW + 20]
