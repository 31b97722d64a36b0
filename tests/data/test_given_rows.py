"""What the caller gave is kept, or the error says what contradicts what."""

import numpy as np
import pytest

from marl_wm_envs import DataError, Dataset
from pucks import last_rows, pucks, transitions, without_next


def assert_kept(data, logs):
    for found, name in zip(transitions(data), ("observations", "next_observations"), strict=True):
        np.testing.assert_array_equal(found, logs[name].astype(np.float32))
    assert data.has_final.all() and np.allclose(data.team_rewards, logs["rewards"])


@pytest.mark.parametrize("options", [{}, {"horizon": 20}, {"horizon": 50}, {"terminated": np.zeros(800)}])
def test_an_episode_ends_where_the_next_observation_is_not_the_next_row(options):
    logs, _ = pucks()
    assert_kept(data := Dataset.from_arrays(**logs, **options), logs)
    assert data.lengths.tolist() == [20] * 40 and not data.team_ended.any()


@pytest.mark.parametrize(
    "rows", [np.arange(0, 800, 3), np.random.default_rng(0).permutation(800)], ids=["thinned", "shuffled"]
)
def test_transitions_out_of_their_order_are_kept(rows):
    logs, ids = pucks()
    logs = {name: array[rows] for name, array in (logs | {"terminated": last_rows(ids)}).items()}
    assert_kept(data := Dataset.from_arrays(**logs), logs)
    assert data.team_ended.tolist() == logs["terminated"].tolist()


@pytest.mark.parametrize("rounded", [np.float32, np.float16, lambda x: x + 1e-6, lambda x: np.round(x, 5)])
def test_rounding_is_no_contradiction(rounded):
    logs, ids = pucks()
    logs["next_observations"] = rounded(logs["next_observations"])
    assert Dataset.from_arrays(**logs, episode_ids=ids).n_episodes == Dataset.from_arrays(**logs).n_episodes == 40


def test_a_gap_of_seconds_in_a_clock_is_no_rounding():
    clock = 1.7e9 + np.array([0, 1, 2, 5, 6.0])[:, None, None]
    data = Dataset.from_arrays(
        observations=clock, next_observations=clock + 1, actions=np.zeros((5, 1)), rewards=[0] * 5
    )
    assert (data.observations.ravel() - 1.7e9).tolist() == [0, 1, 2, 3, 5, 6, 7]


@pytest.mark.parametrize(
    ("name", "cell", "place"),
    [
        ("observations", (47, 1, 1), "row 47, agent_1, column 1"),
        ("states", (47, 3), "row 47, column 3"),
        ("action_masks", (47, 0, 2), "row 47, agent_0, column 2"),
    ],
)
def test_what_follows_a_row_must_be_the_next_row_of_its_id(name, cell, place):
    logs, ids = pucks()
    for prefix in ("", "next_"):
        logs[f"{prefix}states"] = logs[f"{prefix}observations"].reshape(800, 4).copy()
        logs[f"{prefix}action_masks"] = np.ones((800, 2, 3))
    logs[f"next_{name}"][cell] = 0
    with pytest.raises(DataError, match=rf"episode 2, step 7: next_{name} hold 0.0, but the next row .*\({place}\)"):
        Dataset.from_arrays(**logs, episode_ids=ids)


@pytest.mark.parametrize(("shift", "said"), [(1, "row 20 .*one row late"), (-1, "row 18 .*one row early")])
def test_flags_beside_the_ends_that_next_observations_show_are_refused(shift, said):
    logs, ids = pucks()
    with pytest.raises(DataError, match=f"its flag is in {said}"):
        Dataset.from_arrays(**logs, terminated=np.roll(last_rows(ids), shift) & (ids + np.arange(800) > 0))


def test_next_observations_that_look_the_wrong_way_are_refused():
    logs, _ = pucks()
    now, after = logs["observations"], logs["next_observations"]
    with pytest.raises(DataError, match=r"repeat the observations of their own row \(row 1\)"):
        Dataset.from_arrays(**logs | {"observations": after})
    with pytest.raises(DataError, match=r"are the observations of the row before \(row 1\). Swap"):
        Dataset.from_arrays(**logs | {"observations": after, "next_observations": now})


def one_leaves(**changes):
    """One episode of six steps, in whose third agent_1 is flagged."""
    flags = np.zeros((6, 2))
    flags[2, 1] = 1
    seen = np.arange(1.0, 25).reshape(6, 2, 2)
    logs = {"observations": seen, "actions": np.ones((6, 2)), "rewards": np.ones((6, 2)), "terminated": flags}
    return logs | {"horizon": 6} | changes


@pytest.mark.parametrize("stays_on", [False, True])
@pytest.mark.parametrize("ids", [None, [0] * 6])
def test_what_a_flagged_agent_goes_on_seeing_is_not_dropped(ids, stays_on):
    logs = one_leaves(episode_ids=ids)
    logs["terminated"][3:, 1] = stays_on
    with pytest.raises(DataError, match=r"flagged in row 2, but its observations go on .*\(row 4, agent_1, column 0\)"):
        Dataset.from_arrays(**logs)


@pytest.mark.parametrize("stays_on", [False, True])
@pytest.mark.parametrize("filler", [0, np.nan, -1, [11, 12], [15, 16]], ids=str)
def test_filler_and_the_teams_reward_may_follow_a_flag(filler, stays_on):
    logs = one_leaves(actions=np.arange(12).reshape(6, 2) % 5)
    logs["observations"][4:, 1], logs["terminated"][3:, 1] = filler, stays_on
    data = Dataset.from_arrays(**logs)
    assert data.observations[:6, 1, 0].tolist() == [3, 7, 11, 15, 0, 0] and data.returns.tolist() == [6]
    assert data.terminated[:, 1].tolist() == [0, 0, 1, 0, 0, 0]


def test_a_flag_that_ends_each_episode_is_noticed_where_nothing_else_changes():
    with pytest.raises(DataError, match=r"comes on again \(row 5, agent_0\).*flags.any\(1\)"):
        Dataset.from_arrays(
            observations=np.zeros((9, 2, 1)),
            actions=np.ones((9, 2)),
            rewards=np.ones(9),
            terminated=[[0, 0], [0, 0], [1, 0]] * 3,
        )


@pytest.mark.parametrize("told", [{}, {"alive": [[1, 1]] * 3 + [[1, 0]] * 3}], ids=["flag", "alive"])
def test_an_absent_agents_own_reward_is_not_dropped(told):
    logs = one_leaves(**told)
    logs["observations"][3:, 1], logs["rewards"][5, 1] = 0, 10
    with pytest.raises(DataError, match=r"does not act has a reward of 10 \(row 5, agent_1\)"):
        Dataset.from_arrays(**logs)


def test_alive_must_agree_with_the_flags():
    with pytest.raises(DataError, match=r"flagged in row 2, but alive says that it acts again \(row 3, agent_1\)"):
        Dataset.from_arrays(**one_leaves(alive=np.ones((6, 2))))


def test_an_agents_given_final_observation_is_kept_in_place_of_filler():
    logs = one_leaves()
    logs["next_observations"] = logs["observations"] + 4
    logs["observations"][3:, 1] = logs["next_observations"][3:, 1] = 0
    data = Dataset.from_arrays(**logs)
    assert data.lengths.tolist() == [6] and data.states[3].tolist() == [13, 14, 15, 16]


@pytest.mark.parametrize("told", [{}, {"alive": [[1, 1]] * 3 + [[1, 0]] * 3}], ids=["flag", "alive"])
@pytest.mark.parametrize(("last_flag", "ended"), [("terminated", True), ("truncated", False), (None, False)])
def test_an_agents_own_truncation_stays_one(last_flag, ended, told):
    logs = one_leaves(**told)
    logs["observations"][3:, 1] = 0
    logs |= {"truncated": logs["terminated"], "terminated": np.zeros((6, 2))}
    if last_flag:
        logs[last_flag][5, 0] = 1
    data = Dataset.from_arrays(**logs)
    assert data.truncated[:, 1].tolist() == [0, 0, 1, 0, 0, 0] and not data.terminated[:, 1].any()
    assert data.alive[:, 1].tolist() == [1, 1, 1, 0, 0, 0, 0] and data.team_ended.tolist() == [0] * 5 + [ended]


def test_an_agent_with_both_flags_has_terminated():
    logs = one_leaves()
    logs["observations"][3:, 1] = 0
    data = Dataset.from_arrays(**logs, truncated=logs["terminated"])
    assert data.terminated[2].tolist() == [0, 1] and not data.truncated[:5].any()


def stacked(logs, episodes=40):
    return {name: array.reshape(episodes, -1, *array.shape[1:]) for name, array in logs.items()}


def one_agent(logs):
    return {name: array[:, 0] if array.ndim > 1 else array for name, array in logs.items()}


def test_episodes_by_steps_are_read_as_such():
    logs, ids = pucks()
    rows, given = Dataset.from_arrays(**logs, episode_ids=ids), stacked(logs)
    frames = np.concatenate([given["observations"], given["next_observations"][:, -1:]], axis=1)
    by_agent = {name: {f"agent_{i}": a[:, :, i] for i in (0, 1)} if a.ndim > 2 else a for name, a in given.items()}
    for form in (
        given,
        given | {"episode_ids": np.arange(40)},
        without_next(given) | {"observations": frames},
        by_agent,
    ):
        data = Dataset.from_arrays(**form)
        assert data.spec == rows.spec
        assert all(np.array_equal(array, data.arrays()[name]) for name, array in rows.arrays().items())


@pytest.mark.parametrize("shown_by", ["next_observations", "terminated", "episode_ids"])
def test_one_agents_episodes_by_steps_are_not_read_as_many_agents(shown_by):
    logs, ids = pucks()
    more = {"terminated": last_rows(ids), "episode_ids": ids, "next_observations": logs["next_observations"]}
    data = Dataset.from_arrays(**stacked(one_agent(without_next(logs) | {shown_by: more[shown_by]})))
    assert (data.spec.n_agents, data.lengths.tolist()) == (1, [20] * 40)
    assert np.allclose(data.observations[data.step_frames, 0], logs["observations"][:, 0])


def test_time_on_the_wrong_axis_is_refused_with_the_cure():
    logs = without_next(pucks()[0])
    with pytest.raises(DataError, match=r"would be 20 agents, but the second axis looks like time.*reshape"):
        Dataset.from_arrays(**stacked(one_agent(logs)))
    with pytest.raises(DataError, match=r"time runs along axis 0: pass array.swapaxes\(0, 1\)"):
        Dataset.from_arrays(**{name: array.swapaxes(0, 1) for name, array in stacked(logs).items()})


def test_short_episodes_are_not_read_as_a_few_agents():
    with pytest.raises(DataError, match="would be 5 agents, but the second axis looks like time"):
        Dataset.from_arrays(**stacked(one_agent(without_next(pucks((5,) * 40)[0]))))


@pytest.mark.parametrize("shown_by", ["next_observations", "terminated"])
def test_a_platoons_unrelated_rows_are_not_taken_for_episodes(shown_by):
    places = np.random.default_rng(0).uniform(0, 200, (200, 1, 1)) + 0.3 * np.arange(12)[:, None]
    shown = {shown_by: places + 1 if shown_by == "next_observations" else np.ones((200, 12))}
    data = Dataset.from_arrays(observations=places, actions=np.ones((200, 12)), rewards=np.ones((200, 12)), **shown)
    assert data.spec.n_agents == 12


def test_a_platoon_is_not_taken_for_time():
    places = np.arange(200.0)[:, None] + 0.3 * np.arange(12)
    data = Dataset.from_arrays(
        observations=places[..., None], actions=np.zeros((200, 12), int), rewards=np.ones((200, 12))
    )
    assert data.spec.n_agents == 12


@pytest.mark.parametrize("form", ["stacked", "one agent", "rows with ids", "rows"])
@pytest.mark.parametrize(("filler", "stays_on"), [(0, False), (0, True), (np.nan, False)])
def test_the_padding_after_an_episode_is_no_episode(filler, stays_on, form):
    logs, ids = pucks()
    lengths = np.random.default_rng(0).integers(5, 21, 40)
    left = lengths[ids] - 1 - np.arange(800) % 20
    logs = without_next(logs) | {"terminated": (left <= 0) if stays_on else (left == 0)}
    logs["observations"][left < 0] = logs["rewards"][left < 0] = filler
    forms = {
        "stacked": stacked(logs),
        "one agent": stacked(one_agent(logs)),
        "rows with ids": logs | {"episode_ids": ids},
    }
    data = Dataset.from_arrays(**forms.get(form, logs))
    assert data.lengths.tolist() == lengths.tolist() and data.team_ended.sum() == 40
    assert np.allclose(data.team_rewards, logs["rewards"][left >= 0])


def test_an_error_in_stacked_arrays_names_both_indices():
    logs = stacked(pucks()[0])
    logs["observations"][3, 7, 1, 0] = np.nan
    with pytest.raises(DataError, match=r"episode 3, step 7: .*\(row \[3, 7\], agent_1, column 0\)"):
        Dataset.from_arrays(**logs)
