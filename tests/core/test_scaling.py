"""The one description of a column."""

import numpy as np
import pytest

from marl_wm_envs.core.scaling import (
    fences,
    few_values,
    in_same_units,
    needs_double,
    scale_of,
    sentinel,
    tolerance,
)

RNG = np.random.default_rng(0)
COLUMNS = {
    "uniform": RNG.uniform(15, 25, 3000),
    "normal": RNG.normal(size=3000),
    "classes": RNG.integers(4, size=3000).astype(float),
    "flag": (RNG.random(3000) < 0.5).astype(float),
    "sparse": (RNG.random(3000) < 0.01).astype(float),
    "often zero": RNG.random(3000) * (RNG.random(3000) < 0.3),
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e9, 0), (1, 5.4e6), (-3, 1.7e9), (0.01, -273.15)])
def test_an_affine_change_moves_the_description_with_it(name, factor, offset):
    column = COLUMNS[name]
    plain, changed = scale_of(column), scale_of(factor * column + offset)
    assert (changed.mean - offset) / factor == pytest.approx(plain.mean, abs=1e-6)
    assert changed.std / abs(factor) == pytest.approx(plain.std, rel=1e-6)
    for describe in (few_values, sentinel):
        expected, found = describe(column), describe(factor * column + offset)
        assert (found is None) == (expected is None)
        if expected is not None and name != "flag":  # either of a flag's values may be the commoner
            assert np.sort((np.ravel(found) - offset) / factor) == pytest.approx(np.ravel(expected), abs=1e-6)


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("wild", [[-999], [1e9, -1e4, 3e5], [-999] * 20])
def test_wild_cells_do_not_move_the_scale(name, wild):
    assert np.array(scale_of(np.append(COLUMNS[name], wild))) == pytest.approx(np.array(scale_of(COLUMNS[name])))


def test_a_frequent_code_is_a_sentinel_and_no_part_of_the_scale():
    column = np.append(COLUMNS["often zero"], [-999] * 1000)
    assert sentinel(column) == -999 and scale_of(column).std == pytest.approx(COLUMNS["often zero"].std())


def test_a_constant_has_no_spread_and_nothing_is_far_from_it():
    assert scale_of(np.full(1000, 0.1)).std == 0 and fences(np.full(1000, 0.1)) == (-np.inf, np.inf)


def test_a_rare_flag_in_long_logs_keeps_its_scale():
    column = np.zeros(400_000)
    column[[7, 70]] = 1
    assert scale_of(column).high == 1 and few_values(column).tolist() == [0, 1]


def test_a_continuous_feature_stays_continuous_however_long_the_logs():
    assert few_values(RNG.uniform(0, 360, 3_000_000).astype(np.float32)) is None


def test_neighbours_far_from_zero_stay_apart():
    assert few_values(np.float32([5_400_000, 5_400_001, 5_400_002] * 50)).tolist() == [5_400_000, 5_400_001, 5_400_002]


def test_values_that_differ_by_rounding_are_one():
    near = np.nextafter(np.float32(0.3), np.float32(1))
    assert few_values(np.float32([0.3] * 90 + [near] * 9 + [0.7])).tolist() == pytest.approx([0.3, 0.7])


def test_a_clocks_tick_is_no_rounding_however_long_it_runs():
    clock = np.linspace(0, 3e7, 1000).round()
    assert tolerance(clock) == pytest.approx(300) and tolerance(clock, np.ones(999)) == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("column", "needed"),
    [
        (293.15 + COLUMNS["normal"], False),
        (np.full(50, 0.1), False),
        (5_400_000 + np.arange(50.0), False),
        (np.append(COLUMNS["normal"], 1e30), False),
        (5_400_000 + COLUMNS["normal"], True),
        (1_700_000_000_000 + 1000 * np.arange(50), True),
        (np.repeat(RNG.integers(10**9, size=20), 50) + np.arange(1000), True),
    ],
)
def test_double_precision_is_needed_only_where_float32_blurs(column, needed):
    assert needs_double(column) == needed


@pytest.mark.parametrize(("factor", "offset", "same"), [(1, 0, True), (3, 10, True), (100, 0, False), (1, 273, False)])
def test_other_units_are_noticed(factor, offset, same):
    column = COLUMNS["uniform"]
    assert in_same_units([column, factor * column + offset]) == same
    assert in_same_units([column, column, factor * column + offset]) == same
    assert in_same_units([column, *[factor * column + offset] * 3]) == same


def test_jumps_to_and_from_a_code_are_no_part_of_the_scale():
    readings = np.where(RNG.random(3000) < 0.05, -999, COLUMNS["normal"])
    assert scale_of(np.diff(readings)).std == pytest.approx(2**0.5, rel=0.05)


@pytest.mark.parametrize("readings", [150, 204, 225, 400, 2002, 4001])  # around the shares at which a core is trimmed
@pytest.mark.parametrize("low", [0, -1])
def test_a_column_that_mostly_rests_keeps_the_scale_of_its_readings(readings, low):
    column = np.append(np.random.default_rng(0).uniform(low, 1, readings), np.zeros(10_000 - readings))
    assert scale_of(column).std == pytest.approx(column.std())
    assert scale_of(np.append(column, -999)).std == pytest.approx(column.std())


@pytest.mark.parametrize("missing", [0.6, 0.97])
def test_a_code_that_fills_most_of_a_column_is_no_part_of_the_scale(missing):
    rng = np.random.default_rng(0)
    column = np.where(rng.random(10_000) < missing, -999, rng.normal(20, 1, 10_000))
    assert scale_of(column).std == pytest.approx(column[column > 0].std())
