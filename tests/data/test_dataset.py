from dataclasses import replace

import numpy as np
import pytest

from marl_wm_envs import ConfigError, DataError, record
from toys import Corridor, Drift, Mixed, walk_right

DATA = record(Mixed(), episodes=20)


def test_rows_are_found_by_episode():
    data = record(Corridor(), walk_right, episodes=30)
    data = data.select([data.lengths.tolist().index(n) for n in (3, 2)])
    assert (data.first_steps.tolist(), data.first_frames.tolist()) == ([0, 3], [0, 4])
    assert (data.step_episodes.tolist(), data.step_frames.tolist()) == ([0, 0, 0, 1, 1], [0, 1, 2, 4, 5])
    assert data.states[[3, 6]].tolist() == [[4, 4], [4, 4]]
    assert repr(data) == "Dataset(corridor: 2 episodes, 5 transitions, mean return 1.000)"


@pytest.mark.parametrize("which", [[7, 2, 2], [-1], np.arange(20) % 3 == 0, range(4)], ids=str)
def test_selected_episodes_keep_their_content(which):
    chosen = DATA.select(which)
    assert chosen.returns.tolist() == DATA.returns[which].tolist()
    assert chosen.fingerprints().tolist() == DATA.fingerprints()[which].tolist()


@pytest.mark.parametrize("which", [[20], [0.5], [True, False]], ids=str)
def test_a_wrong_selection_is_refused(which):
    with pytest.raises(ConfigError, match="cannot select these from 20 episodes"):
        DATA.select(which)


@pytest.mark.parametrize("which", [[], np.zeros(20, bool)], ids=["no index", "all false"])
def test_selecting_nothing_is_an_empty_dataset(which):
    with pytest.raises(DataError, match="the dataset is empty"):
        DATA.select(which)


@pytest.mark.parametrize(("share", "count"), [(0.25, 5), (0.001, 1), (0.999, 19)])
def test_a_split_parts_whole_episodes_and_leaves_neither_side_empty(share, count):
    train, held = DATA.split(share, seed=1)
    assert held.n_episodes == count
    assert sorted([*train.fingerprints(), *held.fingerprints()]) == sorted(set(DATA.fingerprints()))


def test_a_seed_fixes_the_split():
    first, again, other = (DATA.split(0.25, seed)[1].fingerprints().tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_one_episode_cannot_be_split():
    with pytest.raises(DataError, match="one episode cannot be split"):
        DATA.select([0]).split()


def test_a_logged_step_must_exist():
    assert DATA.at(19, 7) == (DATA, 19, 7)
    for place, cause in [((20, 0), "no episode 20"), ((0, 8), "no step 8 in episode 0"), ((-1, 0), "at least 0")]:
        with pytest.raises(ConfigError, match=cause):
            DATA.at(*place)


def test_replaced_arrays_are_checked_again():
    data = record(Drift(), episodes=2)
    with pytest.raises(DataError, match=r"rewards has shape \(19, 2\), but drift needs \(20, 2\)"):
        replace(data, rewards=data.rewards[1:])
    states = data.states.copy()
    states[11 + 4, 0] = np.inf
    with pytest.raises(DataError, match="episode 1, step 4: states hold NaN or an infinite value"):
        replace(data, states=states)
