"""Stable-Baselines3 and TorchRL learn a task with masks and deaths, in each of our environments."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import supersuit
import torch
from mpe2 import simple_speaker_listener_v4
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper
from torchrl.envs.utils import check_env_specs
from torchrl.objectives.value.functional import td0_return_estimate

from fitted import logs, model
from marl_wm_envs import SolarShaping, VectorShaping, VectorWorldModelEnv, evaluate, record
from marl_wm_envs.interop import UniformTeam
from marl_wm_envs.interop.sb3 import ParallelVecEnv, SB3Policy, WorldModelVecEnv
from stacks import GAMMA, STACKS, stacked
from toys import Ledge

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
every_stack = pytest.mark.parametrize("name", STACKS)
PPO_SETTINGS = {"n_steps": 32, "batch_size": 128, "n_epochs": 4, "learning_rate": 0.01, "gamma": GAMMA, "device": "cpu"}
LEARNED = 0.85 * Ledge.best_return


def through_supersuit(env, seed=0, copies=4):
    env = UniformTeam(env, replace_illegal=True, flag_time_limits=True)
    env.reset(seed=seed)
    envs = supersuit.pettingzoo_env_to_vec_env_v1(env)
    return supersuit.concat_vec_envs_v1(envs, copies, base_class="stable_baselines3")


def through_ours(env, seed=0, copies=4):
    (envs := ParallelVecEnv(env, copies, replace_illegal=True)).seed(seed)
    return envs


both_routes = pytest.mark.parametrize("vectorised", [through_supersuit, through_ours])


def real_return(policy):
    return evaluate(Ledge(), policy, 50).mean


def test_the_task_must_be_learned():
    assert logs("ledge").returns.mean() < 0.3 * Ledge.best_return
    assert logs("ledge").terminated.any() and not logs("ledge").masks.all()


@every_stack
def test_ppo_learns_through_supersuit(name):
    set_random_seed(0)
    learner = PPO("MlpPolicy", through_supersuit(STACKS[name](), copies=2), **PPO_SETTINGS).learn(2500)
    # Without masks it may keep trying an illegal action, whose replacement is not always the best.
    assert real_return(SB3Policy(learner, logs("ledge").spec)) > 0.6 * Ledge.best_return


@every_stack
def test_masked_ppo_learns_through_our_vector_environment(name):
    envs = ParallelVecEnv(STACKS[name](), 4)  # an illegal action would raise
    learner = MaskablePPO("MlpPolicy", envs, seed=0, **PPO_SETTINGS).learn(2500)
    assert real_return(SB3Policy(learner, envs.task_spec)) > LEARNED
    if name == "all three":
        assert all(copy.env.task_index == 1 and copy.env.gate.is_open for copy in envs.envs)


def test_masked_ppo_learns_in_a_shaped_batch():
    batch = VectorWorldModelEnv(model("ledge"), 4, autoreset_mode="same-step")
    envs = WorldModelVecEnv(VectorShaping(batch, sum, gamma=GAMMA))
    learner = MaskablePPO("MlpPolicy", envs, seed=0, **PPO_SETTINGS).learn(2500)
    assert real_return(SB3Policy(learner, envs.task_spec)) > LEARNED
    envs.reset()
    _, rewards, _, infos = envs.step(np.zeros(8, int))
    assert all(info["bonus"] < 0 for info in infos)
    assert rewards == pytest.approx([info["raw_reward"] + info["bonus"] for info in infos])
    envs.set_attr("training", False)
    envs.reset()
    assert not envs.step(np.zeros(8, int))[1].any() and envs.batch.state().shape == (4, 2)


@every_stack
def test_torchrl_learns(name):
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torchrl_ppo.py"))["train"]
    assert real_return(train(STACKS[name](), 1000, 0)) > LEARNED


def starts(envs):
    """[copies, resets, agents]"""
    return np.stack([envs.reset().reshape(-1, 2) for _ in range(12)], 1)


@every_stack
@both_routes
def test_copies_play_different_episodes_which_a_seed_fixes(name, vectorised):
    first, again, other = (starts(vectorised(STACKS[name](), seed, 2)) for seed in (0, 0, 1))
    assert len(np.unique(first, axis=0)) == 2
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@every_stack
@both_routes
def test_only_the_survivor_of_a_time_limit_is_bootstrapped(name, vectorised):
    envs = vectorised(STACKS[name](), copies=1)
    stays_on = envs.reset()[1].tolist()
    for step in range(1, 7):
        observations, rewards, dones, infos = envs.step(np.array([1, 0]))  # the first walks off the ledge
        assert dones.tolist() == [step == 6] * 2
        if 2 < step < 6:
            assert observations.tolist() == [[0], stays_on] and rewards[0] == 0
    assert [info["TimeLimit.truncated"] for info in infos] == [False, True]
    assert infos[1]["terminal_observation"].tolist() == stays_on


def test_unseeded_copies_of_a_foreign_environment_differ():
    assert len(np.unique(starts(ParallelVecEnv(Ledge(), 4)), axis=0)) == 4


def test_one_policy_plays_unlike_agents_in_their_own_task():
    envs = ParallelVecEnv(simple_speaker_listener_v4.parallel_env, 1)
    policy = SB3Policy(MaskablePPO("MlpPolicy", envs, device="cpu"), envs.task_spec)
    assert record(simple_speaker_listener_v4.parallel_env(), policy, 4).actions.max(0).tolist() == [2, 4]


def test_copies_in_other_processes_share_the_gate_and_differ():
    env = stacked(steps_per_task=None)
    uniform = UniformTeam(env, replace_illegal=True)
    uniform.reset(seed=0)
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(uniform), 2, num_cpus=2)
    try:
        seen = np.stack([envs.reset()[0].reshape(2, 2).copy() for _ in range(12)], 1)
        for _ in range(4 * Ledge.horizon):
            envs.step(np.zeros(4, int))
    finally:
        envs.close()
    assert not np.array_equal(*seen)
    assert env.gate.checkpoints == 2  # four episodes from each


def in_torchrl(env, seed=0):
    return PettingZooWrapper(env, True, {"team": env.possible_agents}, use_mask=True, done_on_any=False, seed=seed)


@every_stack
def test_torchrl_sees_deaths_and_bootstraps_time_limits(name):
    env = in_torchrl(STACKS[name]())
    check_env_specs(env, break_when_any_done="both")
    steps = env.rollout(20, TensorDictModule(lambda: torch.tensor([1, 0]), [], [("team", "action")]))
    last = steps[-1]["next", "team"]
    assert len(steps) == 6 and steps["team", "mask"][-1].tolist() == [False, True]
    later = td0_return_estimate(0.5, torch.ones(2, 1), torch.zeros(2, 1), terminated=last["terminated"])
    assert later.ravel().tolist() == [0, 0.5]


@every_stack
def test_torchrl_is_seeded(name):
    def first_sights(seed):
        env = in_torchrl(STACKS[name](), seed)
        return [env.reset()["team", "observation"].tolist() for _ in range(12)]

    assert first_sights(0) == first_sights(0) != first_sights(1)


def test_evaluation_through_the_vector_environment_is_raw(brief_potentials):
    env = SolarShaping(Ledge(), GAMMA, data=logs("ledge"), gate=None, throttle=None)
    (envs := ParallelVecEnv(env, 2)).reset()
    assert envs.step(np.zeros(4, int))[1].any()
    envs.set_attr("training", False)
    envs.reset()
    assert not envs.step(np.zeros(4, int))[1].any()
