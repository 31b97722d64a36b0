"""Copies stay on one side of a split, and what repeats by chance stands on both."""

from dataclasses import replace

import numpy as np
import pytest

from marl_wm_envs import Dataset
from marl_wm_envs.data.repeats import copy_groups, occurrences
from marl_wm_envs.data.splitting import split_episodes
from repeating import cut, games, played, shift

DISTINCT = cut(shift(), np.arange(2000), 20)
RNG = np.random.default_rng


def shared(data, seed=0):
    training, held_out = data.split(0.1, seed)
    return np.isin(held_out.fingerprints(), training.fingerprints())


@pytest.mark.parametrize("seed", range(3))
def test_logs_without_copies_get_a_plain_random_split(seed):
    training, held = split_episodes(DISTINCT, 0.1, seed)
    assert set(np.flatnonzero(held)) == set(RNG(seed).choice(100, 10, replace=False)) and (training == ~held).all()


@pytest.mark.parametrize(
    "episodes",
    [
        [*range(100)] * 2,
        RNG(0).permutation([*range(50)] * 10),
        [*range(100), *range(40)],
        [*range(100), *[7] * 8],
        RNG(0).integers(100, size=100),
    ],
    ids=["joined twice", "ten times, shuffled", "in part", "one, often", "resampled"],
)
def test_copies_stay_on_one_side(episodes):
    for seed in range(8):
        found = shared(played(DISTINCT, episodes), seed)
        assert not found.any() and len(found) == pytest.approx(len(episodes) / 10, rel=0.31)


@pytest.mark.parametrize(("faces", "length", "stride"), [(None, 20, 10), (None, 10, 1), (None, 20, 19), (3, 40, 20)])
def test_overlapping_windows_share_no_step(faces, length, stride):
    rows = (np.arange(0, 2000 - length, stride)[:, None] + np.arange(length)).ravel()
    data = cut(shift(faces=faces), rows, length)
    training, held = split_episodes(data, 0.1, 0)
    assert not np.intersect1d(rows[training[data.step_episodes]], rows[held[data.step_episodes]]).size
    assert held.mean() == pytest.approx(0.1, abs=0.02) and training.mean() > 0.8
    assert [part.n_episodes for part in data.split(0.1, 0)] == [training.sum(), held.sum()]


def test_a_game_with_its_roles_swapped_is_a_copy():
    data = games(300)
    data = data.select(data.lengths > 5)
    swapped = replace(data, **{name: getattr(data, name)[:, ::-1] for name in ("observations", "states", "actions")})
    first, second = split_episodes(Dataset.join([data, swapped]), 0.3, 0)[1].reshape(2, -1)
    assert first.any() and (first == second).all()


def test_short_games_keep_their_share_on_each_side():
    data = games(4000)
    held_out = data.split(0.1, 0)[1]
    assert held_out.n_episodes == pytest.approx(400, abs=3) and shared(data)[held_out.lengths == 1].all()
    assert (held_out.lengths == 1).mean() == pytest.approx(0.4, abs=0.06)


def test_rare_games_that_were_logged_twice_stay_together_among_common_ones():
    data = games(2000)
    rare = np.flatnonzero((occurrences(copy_groups(data)[0]) == 1) & (data.lengths > 5))
    held = split_episodes(played(data, [*range(2000), *rare]), 0.3, 0)[1]
    assert held[rare].any() and (held[rare] == held[2000:]).all()


def test_games_that_were_joined_twice_are_split_as_they_were():
    data = games()
    held = split_episodes(Dataset.join([data, data]), 0.1, 0)[1].reshape(2, -1)
    assert (held[0] == held[1]).all() and (data.lengths[held[0]] == 1).mean() == pytest.approx(0.4, abs=0.1)


@pytest.mark.parametrize("episodes", [RNG(0).integers(5, size=400), np.arange(400) % 5], ids=["at random", "in turn"])
def test_the_same_play_from_few_starts_stands_on_both_sides(episodes):
    training, held_out = played(DISTINCT, episodes).split(0.1, 0)
    assert held_out.n_episodes == 40 and len({*training.fingerprints()}) == len({*held_out.fingerprints()}) == 5


@pytest.mark.parametrize("count", [2, 3, 10])
def test_identical_episodes_can_be_split(count):
    assert [side.n_episodes for side in played(DISTINCT, [0] * count).split()] == [count - 1, 1]
