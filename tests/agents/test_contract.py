"""What every agent promises."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl_wm_agents import BC, CQL, BCConfig, CQLConfig, load_agent
from marl_wm_envs import ConfigError, DataError, Dataset, DivergenceError, FileFormatError, MarlWmError, make, record
from marl_wm_envs.core.policy import RandomPolicy
from marl_wm_envs.training import checkpoint
from toys import Corridor, Drift, Mixed

ENVS = {"masks": Corridor, "box": Drift, "mixed": Mixed, "layout": lambda: make("cn/2")}
SMALL = {"width": 16, "batch_size": 16, "updates": 4}

every_task = pytest.mark.parametrize("task", ENVS)
pytestmark = pytest.mark.parametrize("kind", [BC, CQL])


@cache
def logs(task):
    spec = record(ENVS[task](), lambda observations, _: first_actions(task, observations), 1, seed=0).spec
    return record(ENVS[task](), RandomPolicy(spec), 12, seed=0)


def first_actions(task, agents):
    zeros = {agent: ENVS[task]().action_space(agent) for agent in agents}
    return {agent: np.zeros(space.shape, space.dtype)[()] for agent, space in zeros.items()}


def new(kind, seed=0):
    return kind(kind.config_type(**SMALL), seed=seed, device="cpu")


def play(policy, data, seed=0):
    policy.reset(seed)
    return policy.act_batch(data.observations, data.masks)


def weights(agent):
    return torch.cat([parameter.flatten() for parameter in agent._networks().parameters()])


@every_task
def test_plays_within_the_spaces_and_masks(kind, task):
    agent, env = new(kind).learn(logs(task)), ENVS[task]()
    assert record(env, agent, 4, seed=1).n_episodes == 4  # recording refuses an illegal or out-of-range action
    actions = agent(*env.reset(seed=0))
    assert list(actions) == env.agents
    assert all(env.action_space(name).contains(action) for name, action in actions.items())


@every_task
def test_a_loaded_agent_acts_and_learns_like_the_saved_one(kind, task, tmp_path):
    data = logs(task)
    agent = new(kind, seed=3).learn(data)
    agent.save(tmp_path / "agent.safetensors")
    loaded = load_agent(tmp_path / "agent.safetensors", device="cpu")
    assert (type(loaded), loaded.config, loaded.spec, loaded.metrics) == (kind, agent.config, data.spec, agent.metrics)
    np.testing.assert_array_equal(play(loaded, data), play(agent, data))
    assert torch.equal(weights(loaded.learn(data, 2)), weights(agent.learn(data, 2)))


def test_the_seed_alone_decides_the_agent(kind):
    data = logs("mixed")
    first = weights(new(kind).learn(data))
    torch.manual_seed(7)
    before, numpy_before = torch.get_rng_state(), pickle.dumps(np.random.get_state())
    with torch.no_grad():
        again = new(kind).learn(data)
    play(again, data)
    assert torch.equal(torch.get_rng_state(), before)
    assert pickle.dumps(np.random.get_state()) == numpy_before
    assert torch.equal(first, weights(again))
    assert not torch.equal(first, weights(new(kind, seed=1).learn(data)))


@pytest.mark.parametrize("task", ["masks", "box"])
def test_samples_unless_greedy(kind, task):
    data = logs(task)
    agent = new(kind).learn(data)
    greedy = agent.policy(greedy=True)
    assert not np.array_equal(play(agent, data, 0), play(agent, data, 1))
    np.testing.assert_array_equal(play(agent.policy(), data), play(agent, data))
    np.testing.assert_array_equal(play(greedy, data, 0), play(greedy, data, 1))


def test_a_policy_outlives_further_learning_and_pickling(kind):
    data = logs("box")
    agent = new(kind).learn(data)
    policy, before = agent.policy(task=0), play(agent, data)
    assert not np.array_equal(play(agent.learn(data, 3), data), before)
    np.testing.assert_array_equal(play(pickle.loads(pickle.dumps(policy)), data), before)
    assert [row["update"] for row in agent.metrics] == [4, 7]


def test_obeys_a_mask_that_the_logs_never_had(kind):
    data = logs("masks")
    masks = np.broadcast_to([[False, True, False], [False, False, True]], data.masks.shape)
    assert (new(kind).learn(data).act_batch(data.observations, masks) == [1, 2]).all()


def test_an_agent_sees_only_its_own_observation(kind):
    data = logs("box")
    policy, changed = new(kind).learn(data).policy(greedy=True), data.observations.copy()
    changed[:, 1] += 1
    before, after = (policy.act_batch(observations, data.masks) for observations in (data.observations, changed))
    np.testing.assert_array_equal(before[:, 0], after[:, 0])
    assert (before[:, 1] != after[:, 1]).any()


def test_an_empty_batch_gets_no_actions(kind):
    data = logs("mixed")
    assert new(kind).learn(data).act_batch(data.observations[:0], data.masks[:0]).shape == (0, 2, 1)


def test_acting_follows_further_learning(kind):
    data = logs("box")
    before = play(agent := new(kind).learn(data), data)
    after = play(agent.learn(data, 30), data)
    assert not np.array_equal(before, after) and np.array_equal(after, play(agent.policy(), data))


def test_answers_for_the_live_agents_only(kind):
    assert list(new(kind).learn(logs("mixed"))({"pusher": np.zeros(1, np.float32)}, {})) == ["pusher"]


def test_odd_action_spaces(kind):
    rng = np.random.default_rng(0)
    action_spaces = {
        "shifted": spaces.Discrete(30, start=-4),
        "free": spaces.Box(-np.inf, np.inf, (2,)),
        "stuck": spaces.Box(5, 6, (1,)),
    }
    data = Dataset.from_arrays(
        observations={name: rng.normal(size=(60, size)) for size, name in enumerate(action_spaces, 1)},
        actions={
            "shifted": rng.integers(-4, 26, 60),
            "free": rng.normal(500, 1, (60, 2)),
            "stuck": np.full((60, 1), 5),
        },
        rewards=rng.normal(size=60),
        horizon=10,
        action_space=action_spaces,
    )
    agent = new(kind).learn(data)
    shifted, free, stuck = play(agent, data).swapaxes(0, 1)
    assert np.isfinite(list(agent.metrics[-1].values())).all()
    assert -4 <= shifted[:, 0].min() < 0 < shifted[:, 0].max() <= 25
    assert abs(free - 500).max() < 10
    assert stuck[:, 0] == pytest.approx(5, abs=1e-3)


def test_ignores_final_frames_that_were_not_logged(kind):
    data = logs("box")
    learned = []
    for filler in (0, 50):
        observations, states, last = data.observations.copy(), data.states.copy(), data.first_frames + data.lengths
        observations[last], states[last] = filler, filler
        cut = replace(data, observations=observations, states=states, has_final=np.zeros(data.n_episodes, bool))
        learned.append(weights(new(kind).learn(cut)))
    assert torch.equal(*learned)


def test_needs_to_learn_first(kind, tmp_path):
    agent, data = new(kind), logs("box")
    for use in (agent.policy, lambda: agent({}, {}), lambda: play(agent, data), lambda: agent.save(tmp_path / "a")):
        with pytest.raises(ConfigError, match="has not learned yet"):
            use()


def test_a_call_that_fails_leaves_no_half_built_or_ruined_agent(kind, tmp_path):
    data, agent = logs("box"), new(kind)
    new(kind, seed=1).learn(data, run=tmp_path)
    with pytest.raises(MarlWmError):
        agent.learn(data, run=tmp_path)
    with pytest.raises(ConfigError, match="has not learned yet"):
        play(agent, data)

    def ruin(done):
        next(agent.actors.parameters()).data.fill_(torch.nan)

    before = play(agent.learn(data), data)
    with pytest.raises(DivergenceError):
        agent.learn(data, 1, after_update=ruin)
    assert agent.updates_done == 4 and np.array_equal(play(agent, data), before)


def test_an_interruption_keeps_the_updates_so_far(kind):
    def interrupt(done):
        play(agent, data)
        if done == 2:
            raise KeyboardInterrupt

    data, agent = logs("box"), new(kind)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(data, after_update=interrupt)
    assert agent.updates_done == 2 and np.array_equal(play(agent, data), play(agent.policy(), data))


def test_refuses_bad_arguments(kind):
    with pytest.raises(ConfigError, match=f"takes a {kind.__name__}Config"):
        kind(BCConfig() if kind is CQL else CQLConfig())
    with pytest.raises(ConfigError, match="seed"):
        kind(seed=-1)
    with pytest.raises(ConfigError, match="multiple of heads"):
        kind.config_type(width=10, heads=3)
    with pytest.raises(ConfigError, match="takes a Dataset"):
        new(kind).learn("logs.h5")
    with pytest.raises(ConfigError, match="updates"):
        new(kind).learn(logs("box"), 0)


def test_refuses_another_task(kind):
    data = logs("box")
    agent = new(kind).learn(data)
    with pytest.raises(DataError, match="does not fit this agent"):
        agent.learn(logs("masks"))
    wider = dict.fromkeys(data.spec.agents, spaces.Box(-2, 2, (2,)))
    with pytest.raises(DataError, match="action spaces"):
        agent.learn(replace(data, spec=replace(data.spec, action_spaces=wider)))
    with pytest.raises(DataError, match="do not fit this agent"):
        play(agent, logs("layout"))
    with pytest.raises(DataError, match="does not know the agents"):
        agent(*make("cn/2").reset(seed=0))
    with pytest.raises(DataError, match="observation of b holds NaN"):
        agent({"a": np.zeros(2), "b": np.full(2, np.nan)}, {})


def test_refuses_a_bad_file(kind, tmp_path):
    path = tmp_path / "agent.safetensors"
    new(kind).learn(logs("box")).save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FileFormatError, match="cut off"):
        load_agent(path)
    checkpoint.write(path, "marl-wm-envs world model", {}, {})
    with pytest.raises(FileFormatError, match="but a marl-wm-envs world model"):
        load_agent(path)
    checkpoint.write(path, "marl-wm-envs agent", {"algorithm": "Future"}, {})
    with pytest.raises(FileFormatError, match="method Future"):
        load_agent(path)
