"""What is read off the logs before any network is fitted."""

import numpy as np
import pytest

from marl_wm_envs import Dataset, WorldModel, WorldModelConfig
from marl_wm_envs.world_model.dynamics.ensemble.constraints import LinearConstraint, exact_constraints, usual_constraint
from marl_wm_envs.world_model.dynamics.ensemble.relevance import find_causes


def columns(count, rows=2000):
    return np.random.default_rng(0).normal(size=(count, rows)).astype(np.float32)


def test_exact_laws_are_found_with_round_weights():
    x, y, noise = columns(3)
    rows = np.column_stack([x, y, y - x, 0.1 * x + 3, np.full_like(x, 2), x * y, x + 1e-3 * noise])
    assert exact_constraints(rows, rows.shape[1]) == {
        2: LinearConstraint({0: -1, 1: 1}),
        3: LinearConstraint({0: 0.1}, 3),
        4: LinearConstraint({}, 2),
    }


def test_one_exception_breaks_an_exact_constraint():
    rows = np.tile(columns(1, 100_000).T, 2)
    rows[5, 1] += 0.01
    assert exact_constraints(rows, 2) == {}


def test_too_few_rows_prove_no_constraint():
    assert exact_constraints(columns(6, 4).T, 6) == {}


def test_a_usual_constraint_survives_collisions():
    speed, push, other, shock = columns(4)
    values = 0.75 * speed + 0.5 * push + shock * (other > 1)
    assert usual_constraint(np.column_stack([speed, push, other]), values, range(3), 1e-4) == LinearConstraint(
        {0: 0.75, 1: 0.5}
    )


def test_noise_has_no_usual_constraint():
    speed, noise = columns(2)
    assert usual_constraint(speed[:, None], speed + 0.01 * noise, [0], 1e-4) is None


@pytest.fixture
def table():
    return np.random.default_rng(0).integers(3, size=(3000, 4)).astype(np.float32)


GROUPS = {name: [column] for column, name in enumerate("abcd")}


def test_causes_are_the_fewest_groups_that_fix_the_outcome(table):
    assert find_causes(table, GROUPS, table[:, :1] * table[:, 2:3]) == (["a", "c"], True)


def test_a_rare_exception_makes_the_outcome_uncertain(table):
    outcomes = table[:, :1].copy()
    outcomes[0] = (outcomes[0] + 1) % 3
    assert find_causes(table, GROUPS, outcomes) == (["a"], False)


def test_a_random_outcome_has_no_causes(table):
    assert find_causes(table[:, 1:], {"rest": [0, 1, 2]}, table[:, :1]) is None


def test_rows_that_never_repeat_prove_nothing():
    rows = np.random.default_rng(0).integers(10, size=(500, 9)).astype(np.float32)
    assert find_causes(rows[:, 1:], {"rest": range(8)}, rows[:, :1]) is None


def test_a_feature_with_no_constraint_stays_between_the_walls_of_its_logs():
    rng = np.random.default_rng(0)
    data = Dataset.from_arrays(
        observations=rng.random((6000, 1, 1), np.float32),
        actions=rng.integers(2, size=(6000, 1)),
        rewards=rng.random(6000),
        episode_ids=np.arange(6000) // 30,
    )
    untrained = WorldModel.fit(data, WorldModelConfig(updates=1, width=8), device="cpu")
    states = untrained.rollout(None, None, 30, 16).states
    assert -0.05 < states.min() < 0 and 1 < states.max() < 1.05
