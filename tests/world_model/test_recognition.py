"""A report knows the steps that a model was fitted on, in whatever form they come back."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from fitted import tiny
from marl_wm_envs import Dataset, WorldModel, report
from marl_wm_envs.world_model import fitted_logs
from marl_wm_envs.world_model.fitted_logs import FittedLogs
from marl_wm_envs.world_model.trust.recognition import recognise
from repeating import cut, games, played, shift

ROWS = np.arange(2000)
SHUFFLED = np.random.default_rng(0).permutation(ROWS.reshape(100, 20)).ravel()


@cache
def remembered(faces=None):
    """With the rows that were fitted on."""
    training, held_out = cut(shift(faces=faces), ROWS, 20).split()
    return FittedLogs.of(training, held_out), training.team_rewards


def fitted(data, logs, typical=None):
    return recognise(data, logs, typical, 0.1).fitted


def new_episodes(data, logs):
    return data.select(np.unique(data.step_episodes[~fitted(data, logs)]))


@pytest.mark.parametrize("faces", [None, 3], ids=["continuous", "few states"])
@pytest.mark.parametrize(
    ("rows", "length"),
    [(ROWS, 20), (ROWS[1:], 20), (ROWS, 33), (ROWS, 1), (ROWS[507:1213], 7), (SHUFFLED, 20), (SHUFFLED[:500], 20)],
    ids=["same", "shifted", "cut anew", "single steps", "a stretch", "reordered", "some episodes"],
)
def test_fitted_steps_are_found_one_by_one(faces, rows, length):
    logs, truth = remembered(faces)
    given, newer = cut(shift(faces=faces), rows, length), cut(shift(seed=1, faces=faces), ROWS[:600], 20)
    assert (fitted(given, logs) == np.isin(rows, truth)).all()
    assert fitted(Dataset.join([newer, given]), logs).tolist() == [False] * 600 + np.isin(rows, truth).tolist()


@pytest.mark.parametrize("rows", [ROWS[::2], np.random.default_rng(0).permutation(ROWS)[:50]])
def test_rows_that_were_thinned_out_or_shuffled_are_found(rows):
    logs, truth = remembered()
    assert (fitted(cut(shift(), rows, 1), logs) == np.isin(rows, truth)).all()


@pytest.mark.parametrize("rounded", [lambda x: x.astype(np.float16), lambda x: x.round(2)], ids=["half", "decimals"])
def test_rounding_hides_nothing(rounded):
    (logs, truth), arrays = remembered(), shift()
    given = cut(arrays | {"observations": rounded(arrays["observations"])}, ROWS[3:], 25)
    assert (fitted(given, logs) == np.isin(ROWS[3:], truth)).all()


def few_starts(count, seed):
    return played(cut(shift(), ROWS[:30], 5), np.random.default_rng(seed).integers(6, size=count))


@pytest.mark.parametrize("play", [games, few_starts])
def test_episodes_that_repeat_by_nature_are_all_kept(play):
    data = play(600, 0)
    training, held_out = data.split()
    logs, reordered = FittedLogs.of(training, held_out), data.select(np.random.default_rng(1).permutation(600))
    for given in (data, reordered, held_out):
        assert Counter(new_episodes(given, logs).fingerprints()) == Counter(held_out.fingerprints())
    assert fitted(training, logs).all() and fitted(training.subsample(300), logs).all()
    for count in (10, 600, 2000):
        assert not fitted(play(count, count), logs).any()


def test_large_logs_cost_under_two_bytes_a_step(monkeypatch):
    monkeypatch.setattr(fitted_logs, "FILTER_BITS", 1024)
    data = cut(shift(20_000), np.arange(20_000), 200)
    training, held_out = data.split()
    logs = FittedLogs.read(tensors := FittedLogs.of(training, held_out).tensors())
    assert sum(tensor.nbytes for tensor in tensors.values()) < 2 * 20_000
    assert fitted(
        cut(shift(20_000), np.random.default_rng(0).permutation(training.team_rewards.astype(int)), 1), logs
    ).all()
    assert not fitted(cut(shift(20_000, seed=1), np.arange(20_000), 200), logs).any()


def test_a_file_that_remembers_only_episodes_claims_no_more_than_it_knows():
    data, (_, truth) = cut(shift(), ROWS, 20), remembered()
    logs = FittedLogs.read(FittedLogs(data.split()[0].fingerprints(), None).tensors())
    same, shifted, newer = (
        recognise(given, logs, data.states[data.step_frames[::8]], 0.1)
        for given in (data, cut(shift(), ROWS[1:], 20), cut(shift(seed=1), ROWS, 20))
    )
    assert same.verified and (same.fitted == np.isin(ROWS, truth)).all()
    assert shifted.fitted.all()
    assert not newer.verified and not newer.fitted.any()


def test_a_stored_model_reports_on_the_held_out_steps_of_logs_that_were_cut_anew(tmp_path, unfused):
    WorldModel.fit(cut(shift(), ROWS, 20), tiny(updates=2), device="cpu").save(tmp_path / "model")
    trust = report(WorldModel.load(tmp_path / "model", "cpu"), cut(shift(), ROWS, 50))
    assert trust.measures["data"]["held_out_steps"] == 200
    assert set(trust.measures["example_episode"]["logged_rewards"]).isdisjoint(remembered()[1])
