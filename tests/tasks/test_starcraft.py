"""The StarCraft adapter against a stand-in of the packages. test_real_smacv2.py drives a real one."""

import pickle
import random
import sys
from functools import partial

import numpy as np
import pytest

import starcraft_stand_in
from conformance import check_conformance, check_pickling, episode, same, shortened
from marl_wm_envs import ConfigError, MissingDependencyError, ResetNeededError, TaskStream, evaluate, make, record
from starcraft_stand_in import StarCraft2Env

V1, V2 = "smac/3m", "smacv2/protoss_5_vs_5"


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(StarCraft2Env, "launched", [])
    for module in ("smac.env", "smacv2.env"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    return lambda name: monkeypatch.setitem(sys.modules, f"{name.partition('/')[0]}.env", starcraft_stand_in)


def playing(preferred):
    """Takes the `preferred` action, or with None the last attack that is legal, or else stops."""

    def policy(observations, infos):
        attacks = {agent: np.flatnonzero(infos[agent]["action_mask"])[-1] for agent in observations}
        return {agent: preferred or (attack if attack > 5 else 1) for agent, attack in attacks.items()}

    return policy


@pytest.mark.parametrize("name", [V1, V2, f"{V1}-sparse"])
def test_it_conforms(name, install):
    install(name)
    check_conformance(shortened(name, 12), skip=[check_pickling])


@pytest.mark.parametrize("name", [V1, V2])
def test_a_win_returns_20_whichever_enemies_came_first(name, install):
    install(name)
    assert evaluate(make(name), playing(None), episodes=8).returns == pytest.approx(np.full(8, 20))


@pytest.mark.parametrize(("action", "value", "steps"), [(None, 1, 9), (3, -1, 12), (1, 0, 60)])
def test_sparse_rewards_are_unscaled_and_only_the_time_limit_truncates(action, value, steps, install):
    install(V1)
    env = make(V1, sparse=True)
    data = record(env, playing(action), episodes=1)
    assert (data.returns[0], data.lengths[0], env.facts["battle_won"]) == (value, steps, value == 1)
    assert data.truncated[-1].all() == (value == 0) != data.terminated[-1].all()


def test_a_dead_agent_leaves_and_the_game_gets_its_no_op(install):
    install(V1)
    data = record(make(V1), lambda seen, infos: {agent: 3 if agent == "agent_1" else 1 for agent in seen}, episodes=1)
    assert np.argwhere(data.terminated).tolist() == [[11, 1]] and data.truncated[-1].tolist() == [True, False, True]


@pytest.mark.parametrize("name", [V1, V2])
def test_early_resets_launch_one_game_and_close_ends_it(name, install):
    install(name)
    env = make(name)
    assert not StarCraft2Env.launched
    for _ in range(3):
        env.reset()
    env.close()
    assert [game.closed for game in StarCraft2Env.launched] == [True]


def test_a_crash_is_a_flagged_truncation(install):
    install(V1)
    env = make(V1)
    observations, infos = env.reset()
    StarCraft2Env.launched[0].crash_next = True
    _, rewards, terminated, truncated, infos = env.step(playing(1)(observations, infos))
    assert (rewards["agent_0"], terminated["agent_0"], truncated["agent_0"]) == (0, False, True)
    assert infos["agent_0"]["crashed"] == 1 and env.reset()[1]["agent_0"]["crashed"] == 0
    assert len(StarCraft2Env.launched) == 1


def test_seeds_draw_the_teams_and_leave_the_callers_random_state(install):
    install(V2)
    env, before = make(V2), random.getstate()
    teams = {record(env, episodes=1, seed=seed, max_steps=1).states[0].tobytes() for seed in (0, 1, 2, 0)}
    assert len(teams) == 3 and random.getstate() == before
    assert StarCraft2Env.launched[0].rest["obs_own_pos"]


def test_a_copy_starts_its_own_game(install):
    install(V2)
    env = make(V2)
    env.reset(seed=0)
    copy = pickle.loads(pickle.dumps(env))
    with pytest.raises(ResetNeededError):
        copy.step({"agent_0": 1})
    assert same(episode(copy, 1), episode(env, 1)) and len(StarCraft2Env.launched) == 2


def test_a_stream_keeps_one_game_open(install):
    install(V1)
    stream = TaskStream([V1, partial(make, V1, sparse=True)], steps_per_task=1)
    evaluate(stream, playing(None), episodes=2)
    assert [game.closed for game in StarCraft2Env.launched] == [True, False]


@pytest.mark.parametrize(("name", "count"), [("smac/marines", 8), ("smac/stalker-zealot", 8), ("smac/zerg", 10)])
def test_the_games_named_streams_are_padded_without_the_packages(name, count):
    stream = TaskStream.named(name)
    assert (len(stream.possible_agents), stream.score([15], 0)) == (count, 75)
    with pytest.raises(ConfigError, match="no bundled behaviours: train MAPPO"):
        stream.datasets("expert")


def test_what_is_missing_is_explained(install, monkeypatch):
    monkeypatch.setitem(sys.modules, "smac", None)
    with pytest.raises(MissingDependencyError, match=r"not on PyPI.*oxwhirl/smac\.git.*Dataset\.load"):
        make(V1)
    install(V1)
    with pytest.raises(ConfigError, match="smac is loaded"):
        make(V2)
    monkeypatch.setattr(StarCraft2Env, "installed", False)
    with pytest.raises(MissingDependencyError, match=r"StarCraft II did not start.*SC2PATH"):
        make(V1).reset()


def test_a_package_with_other_shapes_is_refused(install, monkeypatch):
    install(V1)
    monkeypatch.setitem(starcraft_stand_in.SHAPES, "3m", (3, 3, 31, 48, 60))
    with pytest.raises(ConfigError, match=r"\(3, 31\).*\(3, 30\)"):
        make(V1).reset()
