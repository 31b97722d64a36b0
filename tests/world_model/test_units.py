"""What a model learns depends on no column's units or origin, and on no wild cell."""

from functools import cache

import numpy as np
import pytest
from gymnasium import spaces

from fitted import always, tiny
from marl_wm_envs import Dataset, Layout, Slot, VectorWorldModelEnv, WorldModel, WorldModelEnv
from units import cart_arrays

pytestmark = pytest.mark.usefixtures("unfused")
UNCHANGED = {"observations": (np.ones((2, 3)), 0), "actions": (np.ones((2, 1)), 0), "rewards": (np.ones(2), 0)}


def in_units(units):
    arrays = cart_arrays()
    for name, array in arrays.items():
        factor, offset = units.get(name.removeprefix("next_"), (1, 0))
        arrays[name] = factor * array + offset
    return arrays


def futures(arrays, units=UNCHANGED, updates=10, layout=None):
    """Observations, rewards and uncertainties of a seeded rollout, in the first units."""
    data = Dataset.from_arrays(**arrays, layout=layout)
    model = WorldModel.fit(data, tiny(updates=updates), device="cpu")
    factor, offset = units["actions"]
    pushes = factor * np.array([[0.7], [-0.2]]) + offset
    found = model.rollout(data.at(3, 2), always(agent_0=pushes[0], agent_1=pushes[1]), 3, 64)
    return [
        *((getattr(found, name) - units[name][1]) / units[name][0] for name in ("observations", "rewards")),
        found.uncertainty,
    ]


@cache
def plain(updates=10):
    return futures(cart_arrays(), updates=updates)


@pytest.mark.parametrize("seed", range(6))
def test_an_affine_change_of_every_column_leaves_the_model_as_it_was(seed):
    rng, units = np.random.default_rng(seed), {}
    for name, (ones, _) in UNCHANGED.items():
        factor = 10 ** rng.uniform(-6, 6, ones.shape)
        units[name] = factor, factor * rng.normal(size=ones.shape) * 10.0 ** [0, 1, 7][seed % 3]
    for found, expected in zip(futures(in_units(units), units), plain(), strict=True):
        assert np.isclose(found, expected, atol=0.01).mean() > 0.98  # a draw near a tie may fall the other way


def test_a_layout_of_positions_takes_any_common_origin_and_unit():
    layout = Layout({agent: [Slot(agent, "cart", "x gear clock")] for agent in ("agent_0", "agent_1")}, position="x")
    units = UNCHANGED | {"observations": (np.array([100, 1, 1]), np.array([5.4e8, 0, 0]))}
    moved, expected = futures(in_units(units), units, layout=layout), futures(cart_arrays(), layout=layout)
    assert np.isclose(moved[0], expected[0], atol=0.01).mean() > 0.98


def test_a_layout_does_not_blind_the_model_to_an_agent_in_other_units():
    layout = Layout({agent: [Slot(agent, "cart", "level gear clock")] for agent in ("agent_0", "agent_1")})
    units = UNCHANGED | {"observations": (np.array([[1, 1, 1], [1000, 1, 1]]), 0)}
    assert np.isclose(futures(in_units(units), units, layout=layout)[0], plain()[0], atol=0.01).mean() > 0.9


def errors(observations, rewards, _):
    """Of the first step's mean, against the task's rules."""
    position, gear = observations[0, 0, :, :2].T
    expected = 0.9 * position + 0.1 * (1 + gear) * [0.7, -0.2]
    found = observations[:, 1, :, 0]
    return np.sqrt(np.square([found - expected, rewards[:, 0] + abs(found)]).mean((1, 2)))


@pytest.mark.parametrize("fault", ["a few cells", "a frequent code"])
def test_wild_cells_leave_the_model_as_good(fault):
    arrays, rng = cart_arrays(), np.random.default_rng(1)
    rows = rng.choice(np.flatnonzero(np.arange(2000) % 20 > 3), 4 if fault == "a few cells" else 60, replace=False)
    arrays["observations"][rows, 0, 0] = arrays["next_observations"][rows - 1, 0, 0] = -999
    arrays["action_space"] = spaces.Box(-np.inf, np.inf, (1,))
    arrays["rewards"][rng.integers(2000, size=2), 1], arrays["actions"][rng.integers(2000), 1] = 1e6, -1e4
    observations, rewards, _ = futures(arrays, updates=150)
    read = (observations[:, 1] > -900).all((1, 2))
    assert read.all() if fault == "a few cells" else read.mean() > 0.8
    assert (errors(observations[read], rewards[read], None) < 0.05).all()


@pytest.fixture(scope="module")
def clocked():
    """Episodes that are spread over three years, and a clock in seconds since 1970."""
    arrays = cart_arrays(40)
    starts = 1.7e9 + np.random.default_rng(0).integers(10**8, size=(40, 1)) + np.arange(20)
    arrays["observations"][..., 2], arrays["next_observations"][..., 2] = (
        starts.reshape(-1, 1),
        starts.reshape(-1, 1) + 1,
    )
    return WorldModel.fit(Dataset.from_arrays(**arrays), tiny(updates=2), device="cpu")


def test_a_timestamp_ticks_in_every_environment_and_after_loading(clocked, tmp_path):
    clocked.save(tmp_path / "model")
    env, envs = WorldModelEnv.from_checkpoint(tmp_path / "model"), VectorWorldModelEnv(clocked, 4)
    before, after = env.reset(seed=0)[0]["agent_1"], env.step(dict.fromkeys(env.agents, np.zeros(1)))[0]["agent_1"]
    assert before[2] > 1.7e9 and after[2] - before[2] == 1 and after in env.observation_space("agent_1")
    before, after = envs.reset(seed=0)[0], envs.step(np.zeros((4, 2, 1)))[0]
    assert ((after - before)[..., 2] == 1).all() and after in envs.observation_space
    assert (np.diff(clocked.rollout(None, None, 5, 4).to_dataset().states[:6, 2]) == 1).all()


@pytest.mark.parametrize("exact", [True, False], ids=["laws give the state", "members give the state"])
def test_uncertainty_rises_with_the_distance_from_the_logs(exact):
    rng = np.random.default_rng(0)
    now, actions = rng.uniform(-1, 1, (2, 500, 1, 1))
    after = (now + actions) / 2 if exact else np.sin(3 * now + actions)
    data = Dataset.from_arrays(
        observations=now, next_observations=after, actions=actions, rewards=np.ones(500), episode_ids=np.arange(500)
    )
    model, places = WorldModel.fit(data, tiny(updates=100), device="cpu"), np.array([[0], [1.3], [3], [30]])
    rest = np.ones((4, 1, 0), bool), np.ones((4, 1), bool)
    for found in (
        model.uncertainty(places, places[:, None], *rest),
        model.uncertainty(0 * places, 0 * places[:, None], *rest, places[:, None]),
    ):
        assert (np.diff(found) > 0).all() and found[0] < 0.5 < found[2] and found[3] > 0.95
