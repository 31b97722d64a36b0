"""A reset is never learned as a step, and no step is taken for a reset."""

import numpy as np
import pytest

from marl_wm_envs import DataError, Dataset, make, record, scripted_policy
from pucks import last_rows, pucks, without_next
from toys import TOYS

EVEN, UNEVEN = (20,) * 40, tuple(np.random.default_rng(1).integers(15, 40, 40))
UNITS = pytest.mark.parametrize(
    "units", [lambda x: x, lambda x: 5e6 + x * [[1e3, 1], [-0.01, 7]]], ids=["plain", "odd"]
)
LENGTHS = pytest.mark.parametrize("lengths", [EVEN, UNEVEN], ids=["even", "uneven"])


def in_units(logs, units):
    return {name: units(array) if name.endswith("observations") else array for name, array in logs.items()}


@UNITS
@LENGTHS
@pytest.mark.parametrize("flagged", [0, 0.5, 0.97])
def test_unflagged_resets_end_their_episodes(flagged, lengths, units):
    logs, ids = pucks(lengths)
    data = Dataset.from_arrays(
        **in_units(without_next(logs), units), truncated=last_rows(ids) & (ids >= 40 - 40 * flagged)
    )
    assert data.lengths.tolist() == list(lengths) and not data.has_final.any() and data.truncated.sum() == 80
    assert np.allclose(data.observations[data.step_frames], units(logs["observations"]), rtol=1e-7, atol=1e-6)


def test_resets_are_found_among_wild_cells_and_beside_a_clock():
    logs, _ = pucks()
    seen = np.concatenate([logs["observations"], np.tile(np.arange(800.0)[:, None, None], (1, 2, 1))], axis=2)
    seen[[105, 333], :, :2] = -999
    data = Dataset.from_arrays(**without_next(logs) | {"observations": seen})
    assert data.lengths.tolist() == list(EVEN) and data.metadata == {"unflagged_ends": 39}


def test_resets_inside_an_id_are_refused_unless_next_observations_vouch_for_them():
    logs, ids = pucks()
    with pytest.raises(DataError, match=r"episode 0, step 19: .* as in a reset.*\(row 19, agent_\d, column \d\)"):
        Dataset.from_arrays(**without_next(logs), episode_ids=ids // 2)
    logs["next_observations"][19::40] = logs["observations"][20::40]
    assert Dataset.from_arrays(**logs, episode_ids=ids // 2).lengths.tolist() == [40] * 20


@UNITS
@LENGTHS
@pytest.mark.parametrize(("shift", "said"), [(1, "one row late"), (-1, "one row early"), (2, "2 rows late")])
@pytest.mark.parametrize("mark", ["terminated", "truncated", "episode_ids"])
def test_ends_that_miss_their_resets_are_refused(mark, shift, said, lengths, units):
    logs, ids = pucks(lengths)
    rows = np.clip(np.arange(len(ids)) - shift, 0, len(ids) - 1)
    marks = ids[rows] if mark == "episode_ids" else last_rows(ids[rows])
    with pytest.raises(DataError, match=rf"\(row {lengths[0] - 1}, agent_\d, column \d\).*{said}"):
        Dataset.from_arrays(**in_units(without_next(logs), units), **{mark: marks})


@UNITS
@LENGTHS
@pytest.mark.parametrize("source", ["the next start", "another start"])
def test_final_frames_that_a_reset_overwrote_are_unknown(source, lengths, units):
    logs, ids = pucks(lengths)
    starts = (logs if source == "the next start" else pucks(lengths, seed=1)[0])["observations"]
    logs["next_observations"][last_rows(ids)] = np.roll(starts, -1, axis=0)[last_rows(ids)]
    data = Dataset.from_arrays(**in_units(logs, units), episode_ids=ids)
    assert data.lengths.tolist() == list(lengths) and not data.has_final.any()
    assert not data.observations[~data.logged_frames].any() and data.metadata == {"overwritten_finals": 40}


@pytest.mark.parametrize("filler", ["zeros", "the frame before"])
def test_a_placeholder_after_a_time_limit_is_no_final_frame(filler):
    logs, ids = pucks()
    last = last_rows(ids)
    logs["next_observations"][last] = 0 if filler == "zeros" else logs["observations"][last]
    data = Dataset.from_arrays(**logs, episode_ids=ids, terminated=last & (ids % 2 == 0))
    assert data.has_final.tolist() == [True, False] * 20


def test_rolled_observations_do_not_vouch_for_resets():
    logs, ids = pucks()
    with pytest.raises(DataError, match=r"as in a reset.*\(row 19,"):
        Dataset.from_arrays(**logs | {"next_observations": np.roll(logs["observations"], -1, 0)}, episode_ids=0 * ids)


@pytest.mark.parametrize("form", [dict, without_next])
def test_flags_that_mean_not_done_are_refused(form):
    logs, ids = pucks()
    logs["next_observations"] = np.roll(logs["observations"], -1, 0)
    with pytest.raises(DataError, match=r"\(row 19, .*'not done', invert them"):
        Dataset.from_arrays(**form(logs), terminated=~last_rows(ids))


def test_true_final_frames_at_flags_vouch_for_a_kick_off():
    logs, ids = pucks()
    logs["next_observations"][19::40] = logs["observations"][20::40]
    data = Dataset.from_arrays(**logs, truncated=last_rows(ids // 2))
    assert data.lengths.tolist() == [40] * 20 and data.has_final.all()


@pytest.mark.parametrize("task", ["deliveries", "a first kick", "day and night"])
def test_large_steps_of_the_task_are_no_resets(task):
    rng, time = np.random.default_rng(0), np.arange(48)[:, None]
    starts, noise = rng.uniform(-1, 1, (30, 1, 4)), rng.normal(0, 0.02, (30, 48, 4))
    seen = {
        "deliveries": starts + np.cumsum(noise - 0.1 + (time % 7 == 0) * rng.uniform(0.3, 1.2, noise.shape), axis=1),
        "a first kick": starts + np.cumsum(noise, axis=1) + (time > 0) * rng.normal(size=starts.shape),
        "day and night": noise + (time // 12 % 2) * rng.uniform(3, 6, (30, 4, 4)).repeat(12, axis=1),
    }[task].reshape(-1, 2, 2)
    ids = np.arange(len(seen)) // 48
    data = Dataset.from_arrays(observations=seen, actions=np.zeros((len(seen), 2)), rewards=ids, episode_ids=ids)
    assert data.lengths.tolist() == [48] * 30


def test_only_the_kind_of_ending_that_was_overwritten_loses_its_final_frames():
    logs, ids = pucks()
    ended = last_rows(ids) & (ids % 2 == 0)
    logs["next_observations"][ended] = np.roll(logs["observations"], -1, axis=0)[ended]
    assert Dataset.from_arrays(**logs, episode_ids=ids, terminated=ended).has_final.tolist() == [False, True] * 20


def test_a_task_does_not_end_in_its_next_start_even_if_nothing_else_shows_a_reset():
    seen, ends = np.random.default_rng(0).normal(size=(100, 2, 2)), np.arange(100) % 10 == 9
    logs = {"observations": seen, "next_observations": np.roll(seen, -1, 0), "actions": np.zeros((100, 2))}
    assert not Dataset.from_arrays(**logs, rewards=np.zeros(100), terminated=ends).has_final.any()


def right_logs(steps, seed):
    """[steps, agents, features] that one unbroken run could show."""
    rng, time = np.random.default_rng(seed), np.arange(steps)[:, None]

    def walk(width=2):
        return np.cumsum(rng.normal(size=(steps, width)), axis=0)

    def redrawn(changes):
        return rng.uniform(-30, 30, (steps + 1, 2))[np.cumsum(changes)]

    def spoiled(value, length):
        values = 20 + np.hstack([walk(), walk()])
        values[(rng.integers(steps, size=1 + steps // 150)[:, None] + np.arange(length)) % steps] = value
        return values

    hour, places, target = time % 24, np.hstack([walk(), walk()]), redrawn(rng.random(steps) < 0.04)
    own_targets = np.hstack([redrawn(rng.random(steps) < 0.04) for _ in range(2)])
    chased, gap = np.zeros((steps, 2)), np.zeros(2)
    for row in range(steps):
        chased[row] = gap = rng.uniform(-9, 9, 2) if abs(gap).max() < 1 else gap - np.sign(gap) * rng.random(2)
    meters = np.cumsum(rng.random((steps // 24 + 1, 24, 2)), axis=1).reshape(-1, 2)[:steps]
    found = {
        "noise": rng.normal(size=(steps, 4)),
        "heavy tails": np.cumsum(rng.standard_t(2, (steps, 1)) * rng.normal(size=(steps, 4)), axis=0),
        "angles": (10 * walk()) % 360,
        "spinning": np.cumsum(15 + 5 * rng.normal(size=(steps, 2)), axis=0) % 360,
        "one angle twice": (10 * walk(1) + 5 * time) % 360 * [1, -1],
        "counters": np.hstack([time % 10, time % 20]),
        "daily meters": np.hstack([walk(), meters]),
        "time of day": np.hstack([hour, hour, 9 * (hour < 8) + 0.3 * rng.normal(size=(steps, 2))]),
        "daily prices": np.hstack([walk(), redrawn(hour[:, 0] == 0)]),
        "a shared target": np.hstack([places, np.tile(target, 2) - places]),
        "a shared target alone": np.tile(target, 2) - 5 * np.sin(places / 5),
        "own targets alone": own_targets - 5 * np.sin(places / 5),
        "a chased target": chased,
        "wild rows": spoiled(-999, 1),
        "dropouts": spoiled(0, 1),
        "outages": spoiled(0, 6),
        "coins": rng.integers(2, size=(steps, 2)),
        "a tiny ring": np.cumsum(rng.integers(-1, 2, (steps, 2)), axis=0) % 4,
    }
    return {name: values.reshape(steps, 2, -1) for name, values in found.items()}


@pytest.mark.parametrize(("steps", "length"), [(12, 4), (96, 24), (1200, 24), (1200, 400)])
def test_a_run_that_goes_on_is_left_as_it_is(steps, length, seed=0):
    for name, seen in right_logs(steps + 1, seed).items():
        logs = {"observations": seen[:-1], "actions": np.zeros((steps, 2)), "rewards": np.zeros(steps)}
        ids = np.arange(steps) // length
        for marks in (
            {"horizon": length},
            {"episode_ids": ids},
            {"truncated": last_rows(ids), "next_observations": seen[1:]},
        ):
            data = Dataset.from_arrays(**logs, **marks)
            assert data.lengths.tolist() == [length] * (steps // length) and not data.metadata, (name, list(marks))


def played(source):
    if not isinstance(source, str):
        return record(source(), episodes=40)
    return record(make(source), scripted_policy(source, noise=0.5), episodes=20)


def rows_of(data):
    spec = data.spec

    def by_agent(array, widths):
        return {
            agent: array.reshape(len(array), spec.n_agents, -1)[:, i, : widths[i]]
            for i, agent in enumerate(spec.agents)
        }

    logs = {name: getattr(data, name) for name in ("rewards", "terminated", "truncated")}
    for prefix, rows in (("", data.step_frames), ("next_", data.step_frames + 1)):
        logs[f"{prefix}observations"] = by_agent(data.observations[rows], spec.observation_sizes)
    return logs | {"actions": by_agent(data.actions, spec.action_sizes), "action_space": spec.action_spaces}


@pytest.mark.parametrize("source", [*TOYS, "cn/2", "grid-cn/3", "lbf/8x8-2p-2f-coop", "lbf/bottom"])
def test_recorded_play_holds_no_reset(source):
    data = played(source)
    for logs in (rows_of(data), without_next(rows_of(data))):
        again = Dataset.from_arrays(**logs)
        assert again.lengths.tolist() == data.lengths.tolist() and not again.metadata


@pytest.mark.parametrize("name", ["smac-3m-medium", "grid-cn-2-medium"])
def test_the_ends_of_real_logs_are_found_without_their_flags(real_logs, name):
    data = Dataset.load(real_logs / "pymarl" / f"{name}.h5")
    assert data.has_final.all() and not data.metadata
    data = data.select(range(200))
    now = data.step_frames
    found = Dataset.from_arrays(
        observations=data.observations[now], states=data.states[now], actions=data.actions, rewards=data.team_rewards
    )
    assert np.isin(data.first_steps, found.first_steps).mean() > 0.95 and found.n_episodes < 220


def test_real_heaters_are_one_run(real_logs):
    table = np.loadtxt(real_logs / "tables" / "heaters.txt", delimiter=",", skiprows=1)
    data = Dataset.from_arrays(
        observations=table[:, 3:].reshape(-1, 2, 2).swapaxes(1, 2),
        actions=table[:, 1:3],
        rewards=np.zeros(len(table)),
        episode_ids=np.zeros(len(table)),
    )
    assert data.lengths.tolist() == [len(table)]
