import pickle

import numpy as np
import pytest
from gymnasium_robotics import mamujoco_v1

from marl_wm_envs import ConfigError, make, record, scripted_policy
from marl_wm_envs.core.entities import observed_entities, state_entities

ANT = "mamujoco/ant-4x2"


def random_steps(env, steps=15):
    return record(env, episodes=1, max_steps=steps)


@pytest.mark.parametrize(
    ("name", "stock"), [(f"{ANT}-contacts", ("Ant", "4x2")), ("mamujoco/hopper-3x1", ("Hopper", "3x1"))]
)
def test_an_episode_is_mamujocos(name, stock):
    env, raw, rng = make(name), mamujoco_v1.parallel_env(*stock), np.random.default_rng(0)
    env.reset(seed=3), raw.reset(seed=3)
    while env.agents:
        actions = {agent: rng.uniform(-1, 1, env.action_space(agent).shape).astype("f") for agent in env.agents}
        (ours, rewards, ended, *_), (theirs, raw_rewards, raw_ended, *_) = env.step(actions), raw.step(actions)
        assert rewards == pytest.approx(raw_rewards) and ended == raw_ended
        assert all(np.array_equal(ours[agent], theirs[agent].astype("f")) for agent in ours)


def test_contact_forces_are_left_out_unless_asked_for():
    plain, full = make(ANT).task_spec, make(ANT, contacts=True).task_spec
    assert (plain.observation_sizes[0], plain.state_size, plain.horizon) == (18, 27, 1000)
    assert (full.observation_sizes[0], full.state_size) == (42, 105)


@pytest.mark.parametrize("name", [ANT, "mamujoco/halfcheetah-2x3", "mamujoco/humanoid-9_8"])
def test_the_layout_names_the_same_value_alike_in_the_state_and_in_each_observation(name):
    data = random_steps(make(name), 3)
    world = {entity.name: entity.columns for entity in state_entities(data.spec)}
    for index, agent in enumerate(data.spec.agents):
        for entity in observed_entities(data.spec, agent):
            for feature, column in entity.columns.items():
                in_state = data.states[:, world[entity.name][feature.rstrip("'")]]
                assert np.array_equal(data.observations[:, index, column], in_state)


def test_an_agents_actions_move_its_own_joints():
    env = make(ANT)
    env.reset(seed=0)
    env.step({agent: np.array([agent == "agent_2", 0], "f") for agent in env.agents})
    speeds = [env.state()[entity.columns["speed_0"]] for entity in state_entities(env.task_spec)[:4]]
    assert np.argmax(speeds) == 2 and speeds[2] > 3


def test_the_heading_changes_the_reward_and_nothing_else():
    east, north, west, south = (random_steps(make(ANT, heading=angle)) for angle in (0, 90, 180, 270))
    assert np.array_equal(east.states, south.states)
    np.testing.assert_allclose(east.rewards + west.rewards, north.rewards + south.rewards, atol=1e-5)
    speed = (north.team_rewards - south.team_rewards) / 2
    assert np.corrcoef(speed, (east.states[1:, 14] + east.states[:-1, 14]) / 2)[0, 1] > 0.9


@pytest.mark.parametrize("change", [{"mass": 2}, {"friction": 0.5}, {"gravity": 1.5}])
def test_changed_dynamics_show_and_survive_pickling(change):
    env = make(ANT, **change)
    copy, changed = pickle.loads(pickle.dumps(env)), random_steps(env)
    assert np.array_equal(random_steps(copy).states, changed.states)
    assert abs(changed.states[-1] - random_steps(make(ANT)).states[-1]).max() > 0.1


def test_pushers_columns_are_in_one_order_in_every_copy():
    envs = [make("mamujoco/pusher-3p") for _ in range(12)]
    assert len({env.reset(seed=0)[0]["agent_0"].tobytes() for env in envs}) == 1


def test_unseeded_robots_start_differently():
    assert not np.array_equal(*(make(ANT).reset()[0]["agent_0"] for _ in range(2)))


@pytest.mark.parametrize("heading", [0, 90, 180, 270])
def test_the_gait_walks_in_the_rewarded_direction(heading):
    name = f"{ANT}-heading{heading}"
    velocity = record(make(name), scripted_policy(name), episodes=2, max_steps=100).states[:, 13:15].mean(0)
    assert velocity @ [np.cos(np.radians(heading)), np.sin(np.radians(heading))] > 1


def test_other_robots_have_no_script():
    with pytest.raises(ConfigError, match="no scripted policy"):
        scripted_policy("mamujoco/hopper-3x1")


def test_mujoco_leaves_no_log_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make("mamujoco/halfcheetah-2x3")
    assert not list(tmp_path.iterdir())
