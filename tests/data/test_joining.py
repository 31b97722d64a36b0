"""Joining, subsampling and summarising."""

from dataclasses import replace

import numpy as np
import pytest

from marl_wm_envs import ConfigError, DataError, Dataset, SimulatorVersionWarning, make, record, scripted_policy
from marl_wm_envs.data import reading


def logs(rewards, ids, actions=0.5):
    steps = len(rewards)
    spread = np.linspace(-1, 1, steps)[:, None, None] * np.full((1, 2, 1), actions)
    return Dataset.from_arrays(observations=np.zeros((steps, 2, 1)), actions=spread, rewards=rewards, episode_ids=ids)


def test_joined_logs_keep_their_episodes_apart_and_widen_inferred_bounds():
    data = Dataset.join([logs([1, 2, 4], [0, 0, 1]), logs([8, 16, 32], [0, 0, 0], actions=2.5)])
    assert (data.returns.tolist(), data.blocks.tolist(), data.spec.horizon) == ([3, 4, 56], [0, 1, 2], 3)
    assert data.spec.action_spaces["agent_1"].high.tolist() == [2.5]


def test_a_join_says_where_its_parts_came_from():
    left, right = (record(make(name), scripted_policy(name, 0.5), 2) for name in ("lbf/bottom", "lbf/right"))
    with pytest.warns(SimulatorVersionWarning, match="different versions of lbforaging"):
        data = Dataset.join([left, replace(right, spec=replace(right.spec, simulator_version="1.0"))])
    assert (data.spec.name, data.spec.simulator, data.spec.simulator_version) == (
        "lbf/bottom + lbf/right",
        "lbforaging",
        None,
    )
    assert data.metadata == {"parts": [{"behaviour": "scripted", "noise": 0.5}] * 2}
    assert np.array_equal(data.select([2, 3]).observations, right.observations)


def test_logs_that_differ_are_refused_with_both_shapes():
    with pytest.raises(DataError, match=r"dataset 1 \(cn/3\).*\[18, 18, 18\].*dataset 0 \(cn/2\).*\[12, 12\]"):
        Dataset.join([record(make(f"cn/{n}"), episodes=1) for n in (2, 3)])
    with pytest.raises(ConfigError, match="one or more"):
        Dataset.join([])


def test_a_subsample_is_whole_episodes_in_order_and_follows_its_seed():
    data = logs(np.arange(40), np.arange(40) // 4)
    first, again, other = (data.subsample(3, seed=seed).returns.tolist() for seed in (0, 0, 1))
    assert first == again == sorted(first) != other and set(first) < set(data.returns)
    assert [data.subsample(transitions=steps).n_episodes for steps in (1, 8, 9, 40)] == [1, 2, 3, 10]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({}, "either"), ({"episodes": 3}, "3 episodes from a dataset that has 2"), ({"transitions": 0.5}, "whole number")],
)
def test_a_wrong_subsample_is_explained(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        logs([1, 2, 4], [0, 0, 1]).subsample(**arguments)


def test_a_summary_worked_out_by_hand():
    summary = logs([1, 2, 7], [0, 0, 1]).summary()
    expected = {"episodes": 2, "transitions": 3, "mean_return": 5, "return_std": 2, "min_return": 3, "mean_length": 1.5}
    assert summary.items() >= (expected | {"share_ended": 0, "share_with_final_observation": 0}).items()


def test_a_fault_is_located_whichever_block_it_lies_in(monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1)
    data = logs([1, 2, 7], [0, 0, 1])
    with pytest.raises(DataError, match="episode 1, step 0: states hold NaN"):
        replace(data, states=np.where(np.arange(5)[:, None] == 3, np.nan, data.states))


def test_naming_the_task_does_not_relabel_the_simulators_version(tmp_path):
    data = record(make("cn/2"), episodes=1)
    replace(data, spec=replace(data.spec, simulator_version="0.9")).save(tmp_path / "old.h5")
    assert Dataset.load(tmp_path / "old.h5", "cn/2").spec.simulator_version == "0.9"
