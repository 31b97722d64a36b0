"""Which cells are faults of the logging, and which are rare parts of the task."""

from dataclasses import replace

import numpy as np
import pytest

from marl_wm_envs import Dataset
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.data.wild import tame_steps, wild_cells, without_wild_steps
from units import cart_arrays, carts


def with_cells(data, array, index, value):
    changed = getattr(data, array).copy()
    changed[index] = value
    states = data.spec.join(changed) if array == "observations" else data.states
    return replace(data, **{array: changed, "states": states})


def test_clean_logs_have_none_and_are_not_copied():
    data = carts()
    assert wild_cells(data) == [] and without_wild_steps(data) is data


@pytest.mark.parametrize(
    ("array", "index", "lost"),
    [("observations", (24, 1, 0), [22, 23]), ("observations", (0, 1, 0), [0]), ("rewards", (24, 1), [24])],
)
def test_a_wild_cell_is_named_and_costs_the_steps_that_touch_it(array, index, lost):
    data = with_cells(carts(), array, index, -999)
    ((found, agent, column, rows, values),) = wild_cells(data)
    assert (found, agent, column, rows.tolist(), values.tolist()) == (array, "agent_1", 0, [index[0]], [-999])
    assert np.flatnonzero(~tame_steps(data)).tolist() == lost


def test_episodes_are_cut_around_wild_steps_as_by_a_time_limit():
    data = with_cells(carts(), "observations", (24, 1, 0), -999)
    cut, kept = without_wild_steps(data), tame_steps(data)
    assert cut.lengths[:4].tolist() == [20, 2, 16, 20] and cut.blocks[1] == cut.blocks[2]
    assert cut.truncated[21].all() and not cut.team_ended.any()
    for later in (0, 1):
        assert np.array_equal(cut.states[cut.step_frames + later], data.states[data.step_frames[kept] + later])
    assert np.array_equal(cut.actions, data.actions[kept])


@pytest.mark.parametrize("seed", range(10))
def test_scattered_cells_are_found_also_where_whole_rows_fail(seed):
    data = carts()
    frames = np.random.default_rng(seed).choice(data.step_frames, 8, replace=False)
    found = wild_cells(with_cells(data, "observations", frames, -9999))
    assert [cells.rows.tolist() for cells in found] == [sorted(frames)] * 6


def test_a_rare_bonus_that_has_a_cause_is_kept():
    data = carts()
    furthest = np.argsort(data.observations[data.step_frames + 1, 0, 0] * (np.arange(data.n_transitions) % 20 == 9))[
        -5:
    ]
    assert wild_cells(with_cells(data, "rewards", furthest, 1000)) == []


def test_a_single_reward_at_an_ending_is_kept():
    data = with_cells(with_cells(carts(), "terminated", 19, True), "alive", 20, False)
    assert wild_cells(with_cells(with_cells(data, "truncated", 19, False), "rewards", 19, 1000)) == []


def test_a_lottery_that_is_won_often_is_kept():
    data = carts(episodes=600)
    assert wild_cells(with_cells(data, "rewards", np.random.default_rng(0).choice(12_000, 30), 1000)) == []


def test_a_sparse_reward_and_a_heavy_tail_are_kept():
    data = carts(episodes=600)
    assert wild_cells(with_cells(with_cells(data, "rewards", slice(None), 0), "rewards", 777, 1)) == []
    tail = np.random.default_rng(0).lognormal(0, 1.5, (12_000, 1))
    assert wild_cells(with_cells(data, "rewards", slice(None), tail)) == []


def test_a_rare_unit_step_beside_rounded_zeros_is_kept():
    data = carts()
    column = np.where(np.arange(len(data.states)) % 5, 0, np.cos(np.float32(np.pi / 2)))
    column[[50, 500]] = -1, 1
    assert wild_cells(with_cells(data, "observations", (slice(None), 0, 1), column)) == []


def test_a_wild_cell_beyond_a_frequent_code_is_found():
    data = with_cells(
        with_cells(carts(), "observations", (slice(0, None, 17), 0, 0), -999), "observations", (5, 0, 0), -1e9
    )
    assert [cells.values.tolist() for cells in wild_cells(data)] == [[-1e9]]


@pytest.mark.parametrize(
    ("array", "share"), [("observations", 0.01), ("rewards", 0.01), ("rewards", 0.1), ("actions", 0.1)]
)
@pytest.mark.parametrize("seed", [1, 2])
def test_a_code_for_missing_values_is_found_in_every_column(array, share, seed):
    data = Dataset.from_arrays(**cart_arrays(), action_space=unbounded(1))
    missing = np.random.default_rng(seed).random(getattr(data, array).shape) < share
    found = wild_cells(with_cells(data, array, missing, -9999))
    assert sum(len(cells.rows) for cells in found) == missing.sum()


@pytest.mark.parametrize(("array", "index", "value"), [("rewards", (), 100), ("observations", (0, 1), 99)])
def test_a_rare_bonus_or_category_that_recurs_is_kept(array, index, value):
    assert wild_cells(with_cells(carts(), array, (np.arange(8) * 211 + 7, *index), value)) == []


@pytest.mark.parametrize("count", [5, 40])
def test_a_penalty_for_meeting_is_kept_though_it_looks_like_a_code(count):
    data = carts()
    apart = np.ptp(data.observations[data.step_frames + 1, :, 0], axis=1)
    assert wild_cells(with_cells(data, "rewards", np.argsort(apart)[:count], -999)) == []


def test_a_wild_reward_is_told_from_a_real_penalty_on_the_same_side():
    data = with_cells(with_cells(carts(), "rewards", (np.arange(12) * 151, 0), -50), "rewards", (77, 0), -1e5)
    assert [cells.values.tolist() for cells in wild_cells(data)] == [[-1e5]]
