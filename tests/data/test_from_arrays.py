import numpy as np
import pytest
from gymnasium import spaces

from marl_wm_envs import ConfigError, DataError, Dataset, Layout, Slot, SpaceError, make, record
from toys import TOYS, Mixed


def logs(steps=5, **changes):
    """Two agents who both observe the row's number, and by default episodes of 2 and 3 steps."""
    return {
        "observations": np.tile(np.arange(steps, dtype=float)[:, None, None], (1, 2, 1)),
        "actions": np.tile([0, 2], (steps, 1)),
        "rewards": np.ones(steps),
        "episode_ids": [7, 7, 3, 3, 3] if steps == 5 else None,
    } | changes


def load(steps=5, **changes):
    return Dataset.from_arrays(**logs(steps, **changes))


def edited(array, at, value):
    array = np.array(array, float)
    array[at] = value
    return array


def same_arrays(a, b):
    return [name for name, array in a.arrays().items() if not np.array_equal(array, b.arrays()[name])] == []


def test_episodes_without_endings_are_truncated_and_lack_a_final_frame():
    data = load()
    assert data.observations[:, 0, 0].tolist() == [0, 1, 0, 2, 3, 4, 0]
    assert data.logged_frames.tolist() == [1, 1, 0, 1, 1, 1, 0]
    assert data.truncated[:, 0].tolist() == [0, 1, 0, 0, 1] and not data.team_ended.any()
    assert (data.returns.tolist(), data.spec.horizon, data.spec.agents) == ([2, 3], 3, ("agent_0", "agent_1"))
    assert data.spec.state_is_observations and data.spec.action_counts == (3, 3)


def test_flags_part_episodes_without_ids():
    data = load(episode_ids=None, terminated=[0, 1, 0, 0, 0], truncated=[0, 1, 0, 1, 0])
    assert data.lengths.tolist() == [2, 2, 1]
    assert data.team_ended.tolist() == [0, 1, 0, 0, 0] and data.truncated[:, 0].tolist() == [0, 0, 0, 1, 1]


def test_next_observations_give_the_final_frames():
    data = load(next_observations=logs()["observations"] + np.reshape([1, 0.5, 1, 1, 0.5], (5, 1, 1)))
    assert data.observations[:, 0, 0].tolist() == [0, 1, 1.5, 2, 3, 4, 4.5] and data.has_final.all()


def test_the_team_gets_the_mean_of_per_agent_rewards():
    data = load(rewards=np.tile([1, 4], (5, 1)))
    assert data.rewards[0].tolist() == [1, 4] and data.returns.tolist() == [5, 7.5]


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, *(lambda a, t=t: a.astype(t) for t in (np.float64, np.float32, np.float16, np.uint8, object))],
)
def test_any_type_of_number_simply_loads(convert):
    given = logs(terminated=[0, 1, 0, 0, 0], action_masks=np.ones((5, 2, 3)))
    data = Dataset.from_arrays(**{name: convert(np.array(value)) for name, value in given.items()})
    assert same_arrays(data, Dataset.from_arrays(**given))
    assert (data.observations.dtype, data.actions.dtype, data.rewards.dtype) == (np.float32, np.int64, np.float32)


def test_trailing_axes_of_one_and_text_ids_simply_load():
    given = logs()
    data = load(
        observations=given["observations"][..., 0],
        actions=given["actions"][..., None],
        rewards=np.ones((5, 2, 1)),
        episode_ids=["tuesday"] * 2 + ["monday"] * 3,
    )
    assert same_arrays(data, load())


def test_the_callers_arrays_are_neither_changed_nor_shared():
    given = logs(observations=np.ones((5, 2, 1), np.float32), truncated=np.zeros((5, 2), bool))
    data = Dataset.from_arrays(**given)
    assert given["observations"].all() and not given["truncated"].any()
    assert not any(np.shares_memory(ours, theirs) for ours in data.arrays().values() for theirs in given.values())


@pytest.mark.parametrize(
    ("changes", "space"),
    [
        ({"action_masks": np.ones((5, 2, 6))}, spaces.Discrete(6)),
        ({"action_space": spaces.Discrete(9)}, spaces.Discrete(9)),
        ({"action_space": spaces.Box(0, 2, (1,))}, spaces.Box(0, 2, (1,))),
        ({"actions": np.tile([-0.5, 0.25], (5, 1))}, spaces.Box(-0.5, 0.25, (1,))),
        ({"actions": np.tile([[0.0, 3], [1, 2]], (5, 1, 1))}, spaces.Box(np.float32([0, 2]), np.float32([1, 3]))),
        ({"actions": -np.ones((5, 2)), "action_space": spaces.Discrete(3, start=-1)}, spaces.Discrete(3, start=-1)),
    ],
)
def test_the_action_space_is_given_or_inferred(changes, space):
    assert list(load(**changes).spec.action_spaces.values()) == [space, space]


def test_agents_that_differ_come_as_dicts_and_only_the_discrete_have_masks():
    data = Dataset.from_arrays(
        observations={"lift": [1, 2], "pump": [[0.5, 0.25], [0.75, 1]]},
        actions={"pump": [[0.5], [-0.5]], "lift": [0, 1]},
        action_masks={"lift": [[1, 0, 0], [1, 1, 0]]},
        rewards=[0, 1],
        terminated=[0, 1],
    )
    assert data.spec.action_spaces == {"lift": spaces.Discrete(3), "pump": spaces.Box(-0.5, 0.5, (1,))}
    assert data.states[:2].tolist() == [[1, 0.5, 0.25], [2, 0.75, 1]]
    assert data.actions.tolist() == [[[0], [0.5]], [[1], [-0.5]]] and data.masks[1].tolist() == [[1, 1, 0], [0, 0, 0]]


def test_any_dict_names_the_agents():
    assert load(actions={"left": [0] * 5, "right": [1] * 5}).spec.agents == ("left", "right")


@pytest.mark.parametrize("filler", [np.nan, np.inf, -999])
@pytest.mark.parametrize("told_by", ["terminated", "alive"])
def test_the_filler_of_an_agent_that_has_left_is_dropped(filler, told_by):
    flags = {"terminated": [[0, 0], [0, 1], [0, 0], [0, 0]], "alive": [[1, 1], [1, 1], [1, 0], [1, 0]]}
    given = logs(4, episode_ids=[0] * 4, rewards=np.ones((4, 2)), **{told_by: flags[told_by]})
    given["observations"][3, 1] = filler
    given |= {name: edited(given[name], np.s_[2:, 1], filler) for name in ("actions", "rewards")}
    data = Dataset.from_arrays(**given)
    assert data.states[:4].tolist() == [[0, 0], [1, 1], [2, 2], [3, 0]]
    assert data.terminated.tolist() == flags["terminated"] and data.alive[:4].tolist() == flags["alive"]
    assert data.actions[:, 1].tolist() == [2, 2, 0, 0] and data.returns.tolist() == [4]


def test_the_frame_after_a_death_may_be_nan_in_both_of_its_copies():
    seen = edited(logs(4)["observations"], np.s_[2:, 1], np.nan)
    data = load(3, observations=seen[:-1], next_observations=seen[1:], terminated=[[0, 0], [0, 1], [1, 0]])
    assert data.states.tolist() == [[0, 0], [1, 1], [2, 0], [3, 0]]


@pytest.mark.parametrize("toy", TOYS)
def test_recorded_logs_come_back_from_their_plain_arrays(toy):
    data = record(toy(), episodes=12)
    spec, now = data.spec, data.step_frames

    def by_agent(array, widths):
        array = array.reshape(len(array), 2, -1)
        return {agent: array[:, i, : widths[i]] for i, agent in enumerate(spec.agents)}

    given = {name: getattr(data, name) for name in ("rewards", "terminated", "truncated")}
    for prefix, rows in (("", now), ("next_", now + 1)):
        given[f"{prefix}observations"] = by_agent(data.observations[rows], spec.observation_sizes)
        given[f"{prefix}action_masks"] = by_agent(data.masks[rows], spec.action_counts)
        given[f"{prefix}states"] = None if spec.state_is_observations else data.states[rows]
    again = Dataset.from_arrays(**given, actions=by_agent(data.actions, spec.action_sizes), task=spec)
    assert same_arrays(again, data) and again.spec == spec
    assert data.terminated.any() or toy is not Mixed


def test_a_task_without_states_keeps_its_observations_layout():
    spec = make("cn/2").task_spec
    data = load(observations=np.zeros((5, 2, 12)), task="cn/2")
    assert (data.spec.name, data.spec.horizon, data.spec.state_size, data.spec.layout.state) == ("cn/2", 25, 24, ())
    assert data.spec.layout.observations == spec.layout.observations and data.spec.action_counts == (5, 5)
    assert load(observations=np.zeros((5, 2, 12)), states=np.ones((5, 12)), task="cn/2").spec == spec


def test_a_declared_layout_is_kept():
    layout = Layout({agent: [Slot(agent, "robot", "x")] for agent in ("agent_0", "agent_1")}, position="x")
    assert load(layout=layout).spec.layout == layout


def test_a_cut_shift_loses_no_transition_and_joins_no_shifts():
    data = load(9, episode_ids=[0] * 5 + [1] * 4, horizon=2)
    episodes = np.split(data.observations[:, 0, 0], data.first_frames[1:])
    assert [frames.tolist() for frames in episodes] == [[0, 1, 2], [2, 3, 4], [4, 0], [5, 6, 7], [7, 8, 0]]
    assert data.has_final.tolist() == [1, 1, 0, 1, 0] and data.truncated.all(1).sum() == 5
    assert data.spec.horizon == 2 and not data.team_ended.any()


def test_a_long_shift_is_held_out_in_blocks_of_time():
    data = load(10_000)
    assert data.lengths.tolist() == [100] * 100
    train, held = data.split(0.1, seed=0)
    rows = held.observations[held.step_frames, 0, 0].reshape(2, 500)
    assert (np.diff(rows) == 1).all() and (rows[:, 0] % 500 == 0).all()
    assert sorted([*rows.ravel(), *train.observations[train.step_frames, 0, 0]]) == list(range(10_000))


@pytest.mark.parametrize(
    ("steps", "changes", "lengths"),
    [
        (200, {}, [20] * 10),
        (200, {"terminated": np.zeros(200)}, [20] * 10),
        (200, {"episode_ids": np.zeros(200)}, [200]),
        (200, {"truncated": np.arange(200) == 199}, [200]),
        (2000, {"episode_ids": np.arange(2000) // 1000}, [1000] * 2),
        (2000, {"episode_ids": np.arange(2000) // 1000, "horizon": 600}, [600, 400] * 2),
        (60, {"observations": np.zeros((60, 2, 12)), "task": "cn/2"}, [25, 25, 10]),
        (60, {"observations": np.zeros((60, 2, 12)), "task": "cn/2", "episode_ids": np.zeros(60)}, [60]),
        (60, {"observations": np.zeros((60, 2, 12)), "task": "cn/2", "terminated": np.arange(60) == 49}, [50, 10]),
        (2000, {"truncated": np.arange(2000) % 1000 == 999}, [1000] * 2),
    ],
)
def test_only_what_looks_like_a_shift_is_cut_unasked(steps, changes, lengths):
    assert load(steps, **changes).lengths.tolist() == lengths


def test_one_long_episode_stays_whole_and_is_held_out_in_blocks_of_time():
    data = load(4000, episode_ids=np.zeros(4000))
    train, held = data.split(0.1, seed=0)
    assert data.returns.tolist() == [4000] and (held.n_transitions, held.spec.horizon) == (400, 4000)
    rows = [part.observations[part.step_frames, 0, 0] for part in (train, held)]
    assert sorted(np.concatenate(rows)) == list(range(4000)) and (np.diff(rows[1].reshape(2, 200)) == 1).all()


def test_the_pieces_of_one_among_many_episodes_are_held_out_together():
    data = load(21 * 6, episode_ids=np.arange(21 * 6) // 6, horizon=2)
    assert data.blocks.tolist() == np.repeat(np.arange(21), 3).tolist()


def test_an_episode_past_the_limit_is_cut_only_when_asked():
    with pytest.raises(DataError, match=r"100,001 steps.*Pass a horizon"):
        load(100_001, episode_ids=np.zeros(100_001))


@pytest.mark.parametrize(
    ("values", "space"),
    [
        (np.arange(200) % 3 * 50.0, spaces.Box(0, 100, (1,))),
        (np.arange(200) % 3 * 50, spaces.Discrete(101)),
        (np.arange(200) % 101 * 1.0, spaces.Discrete(101)),
        (np.where(np.arange(200) == 7, 12, np.arange(200) % 2), spaces.Discrete(13)),
        (np.where(np.arange(200) == 7, 2.5, 0), spaces.Box(0, 2.5, (1,))),
    ],
    ids=["settings", "sparse indices", "dense floats", "a rare index", "a rare dose"],
)
def test_whole_numbers_are_indices_unless_they_are_sparse_floats(values, space):
    assert load(200, actions=np.tile(values[:, None], 2)).spec.action_spaces["agent_0"] == space


@pytest.mark.parametrize("wild", [999, -999])
def test_a_wild_index_does_not_stretch_an_inferred_space(wild):
    with pytest.raises(DataError, match=rf"action {wild} lies far .*\(row 77, agent_1, column 0\)"):
        load(200, actions=edited(np.arange(400).reshape(200, 2) % 3, (77, 1), wild))


def test_an_error_in_a_shift_counts_the_callers_rows():
    with pytest.raises(DataError, match="episode 0, step 777: the action 5 of agent_1 is out of range"):
        load(1000, actions=edited(np.zeros((1000, 2)), (777, 1), 5), action_space=spaces.Discrete(3))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    "name", ["observations", "actions", "rewards", "states", "action_masks", "next_observations", "next_states"]
)
def test_nan_is_named_with_its_place(name, value):
    given = logs(states=np.zeros((5, 3)), action_masks=np.ones((5, 2, 3)))
    given |= {f"next_{key}": given[key] for key in ("observations", "states", "action_masks")}
    with pytest.raises(DataError, match=f"^episode 1, step 1: {name} hold NaN"):
        Dataset.from_arrays(**given | {name: edited(given[name], 3, value)})


BAD = {
    "episode 1, step 1: observations are ragged": {"observations": [[[0], [0]]] * 3 + [[[0], [0, 0]], [[0], [0]]]},
    "episode 1, step 0: actions are ragged": {"actions": [[0, 0], [0, 0], [0], [0, 0], [0, 0]]},
    "episode_ids are ragged": {"episode_ids": [[0, 0], [1, 1, 1]]},
    "actions are ragged or not numbers": {"actions": [["up", "down"]] * 5},
    "episode 0, step 1: rewards hold NaN": {"rewards": [0, None, 0, 0, 0]},
    "episode 0, step 0: observations hold NaN or an infinite": {"observations": np.full((5, 2, 1), 1e39)},
    r"observations hold NaN .*\(row 3, agent_1, column 0\)": {
        "observations": np.ma.masked_equal(np.arange(10).reshape(5, 2, 1), 7)
    },
    "two parts of a complex number": {"observations": np.full((5, 2, 1), 1j)},
    "the actions are one-hot": {"actions": np.eye(3)[np.tile([0, 2], (5, 1))]},
    "actions have 4 rows, but observations have 5": {"actions": np.zeros((4, 2))},
    "episode_ids have 4 rows": {"episode_ids": [0] * 4},
    "actions are for 3 agents, but observations for 2": {"actions": np.zeros((5, 3))},
    r"actions have shape \(5,\), not \[steps, agents": {"actions": np.zeros(5)},
    "rewards must be": {"rewards": np.zeros((5, 2, 2))},
    "rewards are required": {"rewards": None},
    r"rewards are for the agents \['a'\]": {"actions": {"a": [0] * 5, "b": [0] * 5}, "rewards": {"a": [0] * 5}},
    "empty: observations": {"observations": [], "actions": [], "rewards": [], "episode_ids": None},
    "empty: episode_ids": {"observations": np.zeros((0, 2, 1)), "episode_ids": np.zeros(0)},
    "has no features": {"observations": np.zeros((5, 2, 0))},
    "episode id 0 comes back at row 2": {"episode_ids": [0, 1, 0, 1, 0]},
    "episode_ids hold NaN at row 1": {"episode_ids": [0, np.nan, 1, 1, 1]},
    "episode 1, step 0: terminated must be 0 or 1": {"terminated": [0, 0, 0.5, 0, 0]},
    "episode 1, step 1: every agent has ended, but the episode goes on": {"terminated": [0, 0, 0, 1, 1]},
    "episode 1, step 2: no agent is alive": {"alive": [1, 1, 1, 1, 0]},
    "next_states must match states": {"states": np.zeros((5, 1)), "next_observations": np.zeros((5, 2, 1))},
    "episode 1, step 2: the action 2 of agent_1 is illegal": {"action_masks": edited(np.ones((5, 2, 3)), (4, 1, 2), 0)},
    "episode 0, step 0: the action 2 of agent_1 is out of range": {"action_space": spaces.Discrete(2)},
    "0.5 of agent_0 is not a whole number": {"actions": np.full((5, 2), 0.5), "action_space": spaces.Discrete(2)},
    "whole numbers down to -1: pass action_space": {"actions": -np.ones((5, 2))},
    r"actions have \(1, 1\) columns, but their spaces have \(2, 2\)": {"action_space": spaces.Box(0, 2, (2,))},
    "have 4 columns, but it has 3 discrete": {"action_masks": np.ones((5, 2, 4)), "action_space": spaces.Discrete(3)},
    r"observations \[1, 1\].* but cn/2 has observations \[12, 12\]": {"task": "cn/2"},
    "observations are for 2 agents, but these are expected": {"task": "cn/3"},
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_arrays_are_named(cause):
    with pytest.raises(DataError, match=cause):
        load(**BAD[cause])


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"observations": np.zeros((5, 2, 16, 16, 3))}, SpaceError, "images"),
        ({"observations": np.zeros((5, 2, 16, 16), np.uint8)}, SpaceError, "images"),
        ({"states": np.zeros((5, 16, 16, 3), np.uint8)}, SpaceError, "the state .*images"),
        ({"actions": np.zeros((5, 2, 3), int)}, SpaceError, "an action is 3 integers"),
        ({"horizon": 0}, ConfigError, "horizon must be"),
        ({"task": 3}, ConfigError, "expected a task's name"),
    ],
)
def test_what_is_unsupported_is_named(changes, error, cause):
    with pytest.raises(error, match=cause):
        load(**changes)
