import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from marl_wm_agents.algorithms import cql
from marl_wm_agents.networks.candidates import draw
from marl_wm_agents.networks.distribution import gaussian_log_density
from marl_wm_agents.networks.values import value_bounds, value_moments
from marl_wm_agents.replay import Replay


def test_bellman_target_averages_the_samples_and_stops_at_an_ending():
    next_values = torch.tensor([[2.0, 4.0], [50.0, 70.0]])
    targets = cql.bellman_target(torch.tensor([1.0, -1.0]), torch.tensor([True, False]), next_values, 0.5)
    assert targets.tolist() == [2.5, -1.0]


def test_targets_bound_each_next_value_and_stop_at_an_ending():
    replay = SimpleNamespace(gamma=0.5, value_bounds=torch.tensor([0.0, 3.0]))
    batch = SimpleNamespace(rewards=torch.tensor([1.0, -1.0]), continues=torch.tensor([True, False]))
    assert Replay.targets(replay, batch, torch.tensor([[2.0, 4.0], [50.0, 70.0]])).tolist() == [[2, 2.5], [-1, -1]]


def test_conservative_penalty_by_hand():
    # log((2 + 1 + 9) / 3) - log 2
    penalty = cql.conservative_penalty(torch.tensor([1.0, 9.0]).log(), torch.tensor(2.0).log())
    assert penalty.item() == pytest.approx(math.log(2))


def test_conservative_penalty_is_bounded_below():
    penalty = cql.conservative_penalty(torch.full((3,), -1000.0), torch.tensor(0.0))
    assert penalty.item() == pytest.approx(-math.log(4))


def test_improved_policy_by_hand():
    values = torch.tensor([[[0.0, 2.0, 99.0], [7.0, 1.0, 99.0], [5.0, 6.0, 7.0], [1.0, 2.0, 3.0]]])
    eligible = torch.tensor([[[1, 1, 0], [1, 1, 0], [1, 0, 0], [0, 0, 0]]], dtype=torch.bool)
    near, far = 1 / (1 + math.exp(2)), 1 / (1 + math.exp(6))
    expected = torch.tensor([[[near, 1 - near, 0], [1 - far, far, 0], [1, 0, 0], [0, 0, 0]]])
    assert cql.value_stds(values, eligible).tolist() == [[1, 3, 0, 0]]
    torch.testing.assert_close(cql.improved_policy(values, eligible, torch.ones(1)), expected)
    torch.testing.assert_close(cql.improved_policy(1000 * values - 3, eligible, torch.tensor([1e3])), expected)


def test_improved_policy_is_uniform_where_nothing_matters():
    policy = cql.improved_policy(torch.ones(1, 1, 4), torch.ones(1, 1, 4, dtype=torch.bool), torch.zeros(1))
    assert policy.flatten().tolist() == [0.25] * 4


def test_gaussian_log_density_by_hand():
    density = gaussian_log_density(torch.tensor(5.0), torch.tensor(1.0), torch.tensor(2.0).log())
    assert density.exp().item() == pytest.approx(math.exp(-2) / (2 * math.sqrt(2 * math.pi)))


@pytest.mark.parametrize(
    ("rewards", "ended", "bounds"),
    [([0, 1], [False, True], (0, 1)), ([-2, -1], [False, False], (-8, -4)), ([1, -3], [False, True], (-3, 4))],
)
def test_value_bounds_count_a_final_reward_once(rewards, ended, bounds):
    assert value_bounds(np.array(rewards, float), np.array(ended), 0.75) == bounds


def test_value_moments_by_hand():
    # Each step is worth 0.8 * 0.75 = 0.6 of the one before.
    ended = np.array([False, False, False, True])
    assert value_moments(np.array([1.0, 3, 1, 3]), ended, 0.8) == pytest.approx((2 / 0.4, 1 / 0.8))
    assert value_moments(np.full(4, -2.0), ended, 0.8) == pytest.approx((-2 / 0.4, 2 / 0.8))
    assert value_moments(np.zeros(4), ended, 0.8) == pytest.approx((0, 1 / 0.8))


def test_a_steady_reward_has_the_scale_of_its_size_only_where_episodes_end():
    rewards, ended = np.array([999.0, 1001, 999, 1001]), np.array([False, False, False, True])
    assert value_moments(rewards, ended, 0.8)[1] == pytest.approx((1000 - 8) / 0.8)
    assert value_moments(rewards, ended & False, 0.8)[1] == pytest.approx(1 / 0.6)


def test_draws_follow_the_chances():
    torch.manual_seed(0)
    counts = draw(torch.tensor([0.0, 0.25, 0.0, 0.75, 0.0]), 10_000).sum(0)
    assert counts.sum() == 10_000 and not counts[[0, 2, 4]].any()
    assert counts[1].item() == pytest.approx(2500, abs=150)


def test_box_anchor_by_hand():
    mean, log_std, logged, weight = torch.tensor([1.0, math.log(2), -2.0, 0.5])
    assert cql.box_anchor(mean, log_std, logged, weight).item() == pytest.approx(4.5 + 4 - 0.05 * math.log(2))


def test_the_anchor_grows_with_the_odds_that_observations_explain_actions():
    seen, noise = np.random.default_rng(0).normal(size=(2, 20_000, 2))
    weights = [cql.anchor_weight(seen, actions) for actions in (noise, 7 * (seen + noise) + 1, seen)]
    assert weights == pytest.approx([0.05, 0.05 + 4, 0.05 + 36], rel=0.05)
    logged = np.where(np.arange(20_000)[:, None] % 20, seen * [1e-6, 1e6] + [0, 1.7e15], -999)
    assert cql.anchor_weight(logged, seen + noise) == pytest.approx(weights[1], rel=0.05)
