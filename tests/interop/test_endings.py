"""A truncation stays a truncation, and a termination a termination, in every view."""

from functools import partial

import numpy as np
import pytest
import supersuit
import torch
from pettingzoo.test import parallel_api_test
from stable_baselines3 import DQN

from fitted import always, tiny
from marl_wm_envs import PotentialShaping, TaskStream, VectorWorldModelEnv, WorldModel, record
from marl_wm_envs.interop import EPyMARLView, GymView, PyMARLView, UniformTeam, VectorGymView
from marl_wm_envs.interop.sb3 import ParallelVecEnv, WorldModelVecEnv
from stacks import Shifts

MIXES = {  # the plans of a and b; who is truncated; whether the team is
    ("2 cut", "4 cut"): ([True, True], True),
    ("2 cut", "4 dead"): ([True, False], False),
    ("2 dead", "4 cut"): ([False, True], True),
    ("4 dead", "4 cut"): ([False, True], True),
    ("2 both", "4 cut"): ([False, True], True),
    ("2 cut", "4 both"): ([True, False], False),
    ("3 cut 1", "4 dead"): ([True, False], False),
    ("4 dead 2", "3 cut"): ([False, True], False),
}
every_mix = pytest.mark.parametrize("plans", MIXES, ids=", ".join)


def shifts(plans):
    return Shifts(a=plans[0], b=plans[1])


def last_observations(plans):
    return [10 * index + int(plan[0]) for index, plan in enumerate(plans, 1)]


@every_mix
def test_a_uniform_team_tells_at_the_end_how_each_agent_ended(plans):
    env, cut = UniformTeam(shifts(plans)), MIXES[plans][0]
    for _ in range(2):
        env.reset()
        *early, (seen, _, terminated, truncated, _) = (env.step({"a": 0, "b": 0}) for _ in range(4))
        assert not env.agents and not any(flag for step in early for part in step[2:4] for flag in part.values())
        assert list(truncated.values()) == cut == [not flag for flag in terminated.values()]
        assert np.ravel(list(seen.values()))[cut].tolist() == np.array(last_observations(plans))[cut].tolist()
    parallel_api_test(env)


@pytest.mark.parametrize("how", ["cut", "dead"])
def test_an_agent_that_never_joins_ends_as_its_team_does(how):
    assert (
        record(UniformTeam(Shifts(a="9 cut 8", b=f"2 {how}")), episodes=1).truncated[-1].tolist() == [how == "cut"] * 2
    )


def test_flags_for_those_who_have_left_change_nothing():
    class Stale(Shifts):
        def step(self, actions):
            *step, infos = super().step(actions)
            if not self.agents:
                step[2]["a"] = step[3]["b"] = True
            return *step, infos

    data = record(UniformTeam(Stale(a="1 cut", b="1 dead", c="3 cut")), episodes=1)
    assert data.truncated[-1].tolist() == [True, False, True]


def through_supersuit(env):
    envs = supersuit.pettingzoo_env_to_vec_env_v1(UniformTeam(env, flag_time_limits=True))
    return supersuit.concat_vec_envs_v1(envs, 1, base_class="stable_baselines3")


@every_mix
@pytest.mark.parametrize("vectorised", [partial(ParallelVecEnv, episodes=1), through_supersuit])
def test_stable_baselines3_bootstraps_on_the_agents_own_last_step(plans, vectorised):
    envs = vectorised(shifts(plans))
    envs.reset()
    for _ in range(2):
        steps = [envs.step(np.zeros(2, int)) for _ in range(4)]
        for index, (plan, cut) in enumerate(zip(plans, MIXES[plans][0], strict=True)):
            ends = [(t, infos[index]) for t, (_, _, dones, infos) in enumerate(steps, 1) if dones[index]]
            assert [t for t, _ in ends] == (sorted({int(plan[0]), 4}) if cut else [4])
            assert all(info["TimeLimit.truncated"] == cut for _, info in ends)
            if cut:
                finals = [info["terminal_observation"].item() for _, info in ends]
                assert finals == [last_observations(plans)[index], 0][: len(ends)]


def test_a_learner_values_a_truncated_agent_as_one_that_goes_on():
    class Unchanging(Shifts):
        def observe(self, agent):
            return np.float32([1 if agent == "a" else -1])

    envs = ParallelVecEnv(Unchanging(a="1 cut", b="2 cut"), 1)
    settings = {"target_update_interval": 40, "train_freq": 1, "policy_kwargs": {"net_arch": [16]}, "device": "cpu"}
    learner = DQN("MlpPolicy", envs, 0.02, 500, 20, gamma=0.5, seed=0, **settings).learn(600)
    assert learner.q_net(torch.tensor([[1.0], [-1.0]])).amax(1).tolist() == pytest.approx([2, 4], abs=0.1)  # r / 0.5


@every_mix
def test_a_team_ends_as_its_last_agents_do(plans):
    timed_out = MIXES[plans][1]
    views = GymView(shifts(plans)), EPyMARLView(shifts(plans), episode_limit=4), PyMARLView(shifts(plans), 0, 9)
    views[0].reset(), views[1].reset()
    gym, epymarl, pymarl = ([view.step([0, 0]) for _ in range(4)] for view in views)
    expected = [(False, False)] * 3 + [(not timed_out, timed_out)]
    assert [step[2:4] for step in gym] == [step[2:4] for step in epymarl] == expected
    assert [(over, info["episode_limit"]) for _, over, info in pymarl] == [(False, False)] * 3 + [(True, timed_out)]


def test_a_team_is_bootstrapped_without_those_who_died_on_its_last_step():
    env, pymarl = GymView(Shifts(a="1 dead", b="1 cut")), PyMARLView(Shifts(a="1 dead", b="1 cut"), 0, 9)
    env.reset(), pymarl.step([0, 0])
    assert env.step([0, 0])[0].tolist() == pymarl.get_state().tolist() == [0, 21]
    assert pymarl.get_avail_actions() == [[1, 0], [1, 1]]


def test_a_missing_last_observation_is_not_taken_for_zeros():
    class Terse(Shifts):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {agent: observations[agent] for agent in self.agents}, *rest

    (envs := ParallelVecEnv(Terse(a="1 cut", b="2 cut"), 1)).reset()
    assert envs.step(np.zeros(2, int))[3][0]["terminal_observation"].tolist() == [10]


@every_mix
@pytest.mark.parametrize("learner_bootstraps", [True, False])
def test_the_teams_bonuses_cancel_out_whoever_leaves(plans, learner_bootstraps):
    shaped = PotentialShaping(shifts(plans), lambda _: 8.0, 0.5, 1.0, learner_bootstraps=learner_bootstraps)
    (env := GymView(shaped)).reset()
    steps = [env.step([0, 0]) for _ in range(4)]
    bonuses = [reward - info["raw_reward"] for _, reward, _, _, info in steps]
    assert bonuses == [-4, -4, -4, -4 if MIXES[plans][1] and learner_bootstraps else -8]
    assert bonuses == [step[4]["bonus"] for step in steps]


def test_a_team_is_paid_rightly_where_only_one_task_of_a_stream_is_shaped():
    def shaped():
        return PotentialShaping(Shifts(a="1 dead", b="2 cut"), lambda _: 8.0, 0.5, 1.0)

    env, paid = PyMARLView(TaskStream([shaped, partial(Shifts, a="2 cut", b="2 cut", c="2 cut")], 2), None, 9), []
    for _ in range(2):
        env.reset()
        paid += [(reward, info["raw_return"]) for reward, _, info in (env.step([0, 0, 0]) for _ in range(2))]
    assert paid == [(1.5 - 4, 1.5), (2 - 4, 3.5), (2, 2), (2, 4)]


@every_mix
@pytest.mark.parametrize("native", [False, True])
def test_a_stream_and_its_padded_logs_keep_each_ending(plans, native):
    stream = TaskStream([partial(shifts, plans), partial(Shifts, x="1 cut", y="1 cut", z="1 cut")], native=native)
    bare = record(shifts(plans), always(a=0, b=0), 2)
    played = record(stream, lambda observations, infos: dict.fromkeys(observations, 0), 2)
    for data in (played, stream.adapt(bare, 0)):
        for name in ("terminated", "truncated", "alive"):
            assert np.array_equal(getattr(data, name)[:, :2], getattr(bare, name)), name
        if not native:
            timed_out = MIXES[plans][1]
            assert data.truncated[:4, 2].tolist() == [False] * 3 + [timed_out]
            assert data.terminated[:4, 2].tolist() == [False] * 3 + [not timed_out]


def test_no_ending_is_carried_into_the_next_task():
    tasks = [partial(Shifts, a="1 cut", b="2 dead"), partial(Shifts, a="1 dead", b="2 cut", c="1 cut")]
    env, flags = UniformTeam(TaskStream(tasks, steps_per_task=2)), []
    for _ in tasks:
        env.reset()
        flags.append([list(env.step(dict.fromkeys(env.agents, 0))[3].values()) for _ in range(2)][-1])
    assert flags == [[True, False, False], [False, True, True]]


def test_the_views_of_a_batch_show_a_model_as_the_others_show_its_task(unfused):
    plans = "2 cut", "4 dead"
    model = WorldModel.fit(record(shifts(plans), episodes=40), tiny(updates=60), device="cpu")
    real, batch = ParallelVecEnv(shifts(plans), 1), WorldModelVecEnv(model, 1)
    team, teams = GymView(shifts(plans)), VectorGymView(VectorWorldModelEnv(model, 1))
    batch.seed(0), real.reset(), batch.reset(), team.reset(), teams.reset(seed=0)
    for _ in range(8):
        (*expected, wanted), (*found, infos) = (envs.step(np.zeros(2, int)) for envs in (real, batch))
        np.testing.assert_equal(found, expected)
        for key in ("TimeLimit.truncated", "terminal_observation"):
            np.testing.assert_equal([info.get(key) for info in infos], [info.get(key) for info in wanted])
    for _ in range(4):
        np.testing.assert_equal([part[0] for part in teams.step([[0, 0]])[:4]], team.step([0, 0])[:4])
