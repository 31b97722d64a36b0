"""SuperSuit's and PettingZoo's common wrappers, inside and outside ours."""

from functools import partial

import numpy as np
import pytest
import supersuit
from pettingzoo.test import parallel_api_test
from pettingzoo.utils import BaseParallelWrapper, aec_to_parallel, parallel_to_aec, wrappers
from pettingzoo.utils.wrappers import MultiEpisodeParallelEnv, OrderEnforcingWrapper

from conformance import READS_INFO_MASKS, shortened
from fitted import barely_fitted
from marl_wm_envs import PotentialShaping, ResetNeededError, SolarShaping, TaskStream, WorldModelEnv, record
from stacks import stacked

WRAPPERS = {
    "pad_observations": supersuit.pad_observations_v0,
    "pad_action_space": supersuit.pad_action_space_v0,
    "agent_indicator": supersuit.agent_indicator_v0,
    "frame_stack": partial(supersuit.frame_stack_v2, stack_size=2),
    "flatten": supersuit.flatten_v0,
    "dtype": partial(supersuit.dtype_v0, dtype=np.float64),
    "clip_reward": partial(supersuit.clip_reward_v0, lower_bound=-100, upper_bound=100),
    "delay_observations": partial(supersuit.delay_observations_v0, delay=1),
    "sticky_actions": partial(supersuit.sticky_actions_v0, repeat_action_probability=0.2),
    "frame_skip": partial(supersuit.frame_skip_v0, num_frames=2),
    "black_death": supersuit.black_death_v3,
    "BaseParallelWrapper": BaseParallelWrapper,
    "MultiEpisodeParallelEnv": partial(MultiEpisodeParallelEnv, num_episodes=2),
    "to AEC and back": lambda env: aec_to_parallel(OrderEnforcingWrapper(parallel_to_aec(env))),
}
if hasattr(wrappers, "BlackDeathParallelV4"):  # which the lowest PettingZoo lacks
    WRAPPERS["BlackDeathParallelV4"] = wrappers.BlackDeathParallelV4
every_wrapper = pytest.mark.parametrize("name", WRAPPERS)


def imagined():
    return WorldModelEnv(barely_fitted("navigation"), horizon=6)


def bonuses_of_an_episode(env, seed=0):
    observations, bonuses = env.reset(seed=seed)[0], []
    while env.agents:
        assert all(env.observation_space(agent).contains(seen) for agent, seen in observations.items())
        observations, _, _, _, infos = env.step(dict.fromkeys(env.agents, 1))
        bonuses.append(infos.get("agent_0", {}).get("bonus", 0))
    return bonuses


@every_wrapper
def test_outside_all_of_ours(name):
    env = WRAPPERS[name](SolarShaping(TaskStream([imagined, shortened("cn/3", 6)], 20), gate=None))
    if READS_INFO_MASKS:
        parallel_api_test(env, 20)
    data = record(env, episodes=3)
    assert data.spec.observation_spaces["agent_0"] == env.observation_space("agent_0")
    assert data.truncated.any() or name == "black_death"  # which makes an ending of every time limit


@every_wrapper
def test_between_a_model_and_its_shaping(name):
    env = PotentialShaping(WRAPPERS[name](imagined()), lambda state: 1.0, 0.5, 1.0, throttle=lambda doubt: 0.5)
    bonuses = bonuses_of_an_episode(env)
    assert len(bonuses) >= 3 and bonuses[:3] == [-0.25] * 3


@every_wrapper
def test_inside_a_stream_and_the_one_line(name, brief_potentials):
    def task():
        return WRAPPERS[name](shortened("cn/2", 6)())

    env = SolarShaping(TaskStream([task, task]), gate=None, throttle=None)
    assert any([any(bonuses_of_an_episode(env, seed)) for seed in range(34)][-2:])


@every_wrapper
def test_evaluation_reaches_a_stream_through_it(name):
    env = PotentialShaping(WRAPPERS[name](stream := TaskStream(["cn/2"])), sum)
    env.training = False
    assert not stream.training


def test_only_one_empty_step_may_follow_the_end():
    (env := imagined()).reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 1))
    assert env.step({}) == ({},) * 5
    with pytest.raises(ResetNeededError, match="has ended"):
        env.step({})


@pytest.mark.parametrize(
    "name", sorted({"BlackDeathParallelV4", "pad_observations", "frame_stack", "to AEC and back"} & {*WRAPPERS})
)
def test_deaths_pass_through(name):
    env = WRAPPERS[name](stacked())
    env.reset(seed=0)
    steps = [env.step({agent: int(agent == "agent_0") for agent in env.agents}) for _ in range(6)]
    assert env.unwrapped.state()[0] == 0 and not any(step[1].get("agent_0") for step in steps[2:])
    assert not env.agents and steps[-1][3]["agent_1"]
