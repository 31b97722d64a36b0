"""How tasks that differ share one set of agents and spaces."""

import numpy as np
import pytest
from gymnasium import spaces

from marl_wm_envs import ActionError, DataError, TaskStream, evaluate, make, record, scripted_policy
from marl_wm_envs.core.entities import observed_entities
from marl_wm_envs.streams.padding import paddings
from marl_wm_envs.tasks.registry import task_spec
from toys import Corridor, Drift, Mixed


def test_entities_are_padded_block_by_block():
    stream, small, large = TaskStream(["grid-cn/2", "grid-cn/3"]), make("grid-cn/2"), make("grid-cn/3")
    own, ally, first, second = small.reset(seed=0)[0]["agent_1"].reshape(4, 2).tolist()
    assert stream.reset(seed=0)[0]["agent_1"].tolist() == [*own, *ally, 0, 0, *first, *second, 0, 0]
    assert stream.state().tolist() == [*ally, *own, 0, 0, *first, *second, 0, 0]
    stream.set_task(1)
    assert np.array_equal(stream.reset(seed=0)[0]["agent_2"], large.reset(seed=0)[0]["agent_2"])


@pytest.mark.parametrize("names", [("cn/2", "cn/4"), ("smac/3m", "smac/5m_vs_6m"), ("lbf/bottom", "lbf/8x8-3p-3f")])
def test_the_stream_of_one_family_has_the_layout_of_its_largest_task(names):
    small, large = paddings([task_spec(name) for name in names], "stream")
    assert large.stream.layout == large.task.layout
    for index, agent in enumerate(small.task.agents):
        wide = {entity.name: entity.columns for entity in observed_entities(large.stream, agent)}
        for entity in observed_entities(small.task, agent):
            placed = {feature: small.observation_columns[index][column] for feature, column in entity.columns.items()}
            assert placed == wide[entity.name]


def test_features_that_one_task_lacks_get_columns_of_their_own():
    marines, protoss = paddings([task_spec("smac/8m"), task_spec("smac/2s3z")], "stream")
    assert marines.stream.observation_sizes[0] == 80 + 10 * 3  # a shield and two type bits for each unit of 2s3z
    assert len(set(protoss.observation_columns[0])) == 80


def test_a_dummy_is_inert_and_leaves_the_teams_return_alone():
    stream = TaskStream(["cn/2", "cn/4"])
    stream.reset(seed=0)
    observations, rewards, _, _, infos = stream.step({"agent_0": 1, "agent_1": 2, "agent_2": 4})
    assert not observations["agent_3"].any() and len(set(rewards.values())) == 1 and len(stream.agents) == 4
    assert [info["dummy"] for info in infos.values()] == [False, False, True, True]
    assert infos["agent_2"]["action_mask"].tolist() == [1, 0, 0, 0, 0]

    def push(observations, infos):
        return dict.fromkeys(observations, 2)

    assert evaluate(stream, push, 2).returns == pytest.approx(evaluate(make("cn/2"), push, 2).returns)


def test_actions_that_a_task_lacks_are_masked_and_refused():
    stream = TaskStream(["cn/2", "lbf/bottom"])
    assert stream.reset(seed=0)[1]["agent_0"]["action_mask"].tolist() == [1, 1, 1, 1, 1, 0]
    with pytest.raises(ActionError, match="episode 0, step 0: the action 5 of agent_0 is illegal"):
        stream.step({"agent_0": 5, "agent_1": 0})


def test_in_a_mixed_stream_a_discrete_agent_takes_its_best_legal_action():
    stream = TaskStream([Corridor, Drift])
    assert stream.action_space("a") == spaces.Box(-1, 1, (3,), np.float32)
    stream.reset(seed=0)
    for _ in range(3):
        stream.step({"a": [0.2, 0.9, 0.1], "b": [-1, -0.5, 0]})
    assert stream.state()[[0, 1]].tolist() == [0, 4]

    stream.set_task(1)
    bare, push = Drift(), np.array([0.5, -1, 0.3], np.float32)
    assert stream.reset(seed=1)[1]["a"]["box_mask"].tolist() == [1, 1, 0]
    bare.reset(seed=1)
    assert stream.step(dict.fromkeys("ab", push))[1] == bare.step(dict.fromkeys("ab", push[:2]))[1]


@pytest.mark.parametrize(
    ("tasks", "index"),
    [(["grid-cn/2", "cn/4"], 0), (["smax/3m", "cn/5", Drift], 0), (["cn/3", Mixed], 1), ([Drift, Corridor, "cn/3"], 1)],
)
def test_adapted_logs_are_what_the_stream_shows(tasks, index):
    task, stream = tasks[index], TaskStream(tasks)
    adapted = stream.adapt(record(make(task) if isinstance(task, str) else task(), episodes=6), index)
    rows = iter(adapted.actions)

    def replay(observations, infos):
        return {
            agent: action
            for agent, action in zip(adapted.spec.agents, next(rows), strict=True)
            if agent in observations
        }

    stream.set_task(index)
    for name, array in record(stream, replay, episodes=6).arrays().items():
        shown = adapted.alive if name == "masks" else ...  # the two fill a dead agent's mask differently
        np.testing.assert_allclose(getattr(adapted, name)[shown], array[shown], atol=1e-6, err_msg=name)


def test_adapted_logs_name_their_dummies_and_a_wrong_index_is_caught():
    stream, logs = TaskStream(["lbf/right", "lbf/bottom", "cn/3"]), record(make("lbf/bottom"), episodes=1)
    assert stream.adapt(logs, 1).metadata == {"behaviour": "random", "dummies": ["agent_2"]}
    with pytest.raises(DataError, match="is of lbf/bottom, but task 0 is lbf/right"):
        stream.adapt(logs, 0)


def test_logs_of_another_task_are_refused_with_both_shapes():
    with pytest.raises(DataError, match=r"\[12, 12\].*cn/3 has observations \[18, 18, 18\]"):
        TaskStream(["cn/3"]).adapt(record(make("cn/2"), scripted_policy("cn/2"), episodes=1), 0)
