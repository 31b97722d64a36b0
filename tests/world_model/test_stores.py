"""A battery beside a demand that no action can change."""

from functools import cache

import numpy as np
import pytest
import torch

from latent_logs import Holding, fit, logged
from marl_wm_envs import WorldModel
from marl_wm_envs.world_model.dynamics.latent.block import stops

CHARGE, BOUGHT, DEMAND = range(3)


@cache
def battery():
    """The demand has rare spikes, and charging loses a fifth."""
    rng = np.random.default_rng(0)
    flows, seen = rng.uniform(-0.5, 0.5, (100, 20)), np.zeros((100, 21, 3))
    seen[..., DEMAND] = rng.uniform(0.5, 0.6, (100, 21)) + 2 * (rng.random((100, 21)) < 0.1)
    seen[:, 0, CHARGE] = rng.random(100)
    for step, flow in enumerate(flows.T):
        seen[:, step + 1, CHARGE] = (seen[:, step, CHARGE] + flow).clip(0, 1)
        moved = seen[:, step + 1, CHARGE] - seen[:, step, CHARGE]
        seen[:, step + 1, BOUGHT] = seen[:, step + 1, DEMAND] + np.where(moved > 0, 1.25, 1) * moved
    data = logged(seen[:, :, None], flows[..., None, None], -seen[:, 1:, BOUGHT])
    return fit(data, exogenous=(DEMAND,), updates=200), data


def test_a_limit_is_where_values_rest_or_pile_up():
    rng = np.random.default_rng(0)
    free = rng.normal(size=2000)
    columns = np.stack([free, rng.random(2000), free.clip(0), free.clip(max=1) + 0.005 * rng.random(2000)], 1)
    assert stops(torch.from_numpy(columns)).tolist() == [[0, 0, 1, 0], [0, 0, 0, 1]]


def test_a_limit_that_wears_away_is_still_a_limit():
    capacity = np.linspace(1, 0.965, 2000)
    level = np.minimum(1.2 * np.random.default_rng(0).random(2000), capacity)
    assert stops(torch.from_numpy(level[:, None])).tolist() == [[0], [1]]


@pytest.mark.parametrize(("flow", "limit"), [(-0.5, 0), (0.5, 1)])
def test_an_empty_store_gives_nothing_and_a_full_one_takes_nothing(flow, limit):
    model, data = battery()
    late = model.rollout(None, Holding(data.spec, flow), 10, 100).observations[:, 4:, 0]
    assert late[..., CHARGE].mean() == pytest.approx(limit, abs=0.01)
    assert (late[..., BOUGHT] - late[..., DEMAND]).mean() == pytest.approx(0, abs=0.01)


def test_a_saved_model_replays_the_logged_demand_and_then_goes_on_by_itself(tmp_path):
    battery()[0].save(tmp_path / "model.safetensors")
    model, data = WorldModel.load(tmp_path / "model.safetensors", "cpu"), battery()[1]
    days = data.observations[:, 0, DEMAND].reshape(100, 21)
    played = model.rollout(None, None, 25, 200).observations[:, :, 0, DEMAND]
    is_logged = (abs(played[:, None, :21] - days).max(2) < 1e-3).any(1)
    assert 0.8 < is_logged.mean() < 1  # a tenth of the days is held out
    assert played[:, 22:].std() > 0.1 and days.min() - 1e-3 <= played.min() and played.max() <= days.max() + 1e-3
