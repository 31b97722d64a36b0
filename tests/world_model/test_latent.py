"""The latent model on logs whose true law is known."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch
from gymnasium import spaces

from latent_logs import PUSH, Holding, fit, logged
from marl_wm_envs import ConfigError, Dataset, DivergenceError, WorldModel, WorldModelConfig, WorldModelEnv, report
from marl_wm_envs.world_model.dynamics.latent.kalman import Gaussian, StateSpace, smooth
from marl_wm_envs.world_model.dynamics.latent.readings import Readings
from marl_wm_envs.world_model.dynamics.latent.runs import Runs, Series
from marl_wm_envs.world_model.dynamics.latent.starts import start_moves


def carts(noise, episodes=150, steps=20):
    """A cart whose speed is hidden, and a post that never moves. Gives their places, the speeds, and the readings."""
    rng = np.random.default_rng(0)
    pushes, (places, speeds) = rng.uniform(-1, 1, (episodes, steps)), np.zeros((2, episodes, steps + 1))
    places[:, 0] = rng.normal(size=episodes)
    for t in range(steps):
        speeds[:, t + 1] = 0.9 * speeds[:, t] + 0.2 * pushes[:, t]
        places[:, t + 1] = places[:, t] + speeds[:, t + 1]
    true = np.stack([places, np.repeat(rng.normal(size=(episodes, 1)), steps + 1, 1)], 2)
    return true, speeds, pushes[..., None, None], (true + rng.normal(0, noise, true.shape))[:, :, None]


@cache
def cart_model(noise, dropped=0.0):
    true, speeds, pushes, seen = carts(noise)
    seen[np.random.default_rng(1).random(seen.shape) < dropped] = -999
    data = logged(seen, pushes, true[:, 1:, :1])
    return fit(data, updates=1500 if dropped else 800), data, true, speeds


def test_the_smoother_gives_values_worked_out_by_hand():
    """A random walk with unit noises and a unit prior, read as 3 and then 8."""
    one = torch.ones(1, 1).double()
    prior = Gaussian(None, mean=0 * one[0], covariance=one)
    matrix = torch.cat([one, 0 * one])
    model = StateSpace(
        None, transition=matrix, process_noise=one, readout=matrix, sensor_noise=one[0], start=prior, usual=prior
    )
    for has_gaps in (False, True):
        runs = Runs(*np.array([[0, 1], [0, -1], [0, 0], [0, 1], [0, 0]]), [[1, 1]], has_gaps)
        found = smooth(
            model, Series(runs, torch.tensor([[3.0], [8.0]]).double(), torch.ones(2, 1) > 0, one.expand(2, 1)[:, :0])
        )
        assert found.states[:, 0].tolist() == pytest.approx([2.8, 5.4])
        assert [float(part) for part in (found.before, found.after, found.across)] == pytest.approx([0.4, 0.6, 0.2])
        assert found.likelihood == pytest.approx(-(9 / 2 + 6.5**2 / 2.5 + np.log(5)) / 2)


def test_sensor_noise_is_measured_and_does_not_pile_up():
    model, data, _, _ = cart_model(0.05)
    assert model.dynamics.sensor_noise == pytest.approx([0.05, 0.05], rel=0.15)
    posts = model.rollout(data.at(0, 10), None, 40, 500).states[:, 1:, 1]
    assert 0.045 < posts[:, 0].std() < 0.065 and posts[:, -1].std() < 0.09  # as a random walk it would reach 0.45


@pytest.mark.parametrize(("noise", "dropped"), [(0.0, 0.0), (0.05, 0.0), (0.05, 0.2)])
def test_a_rollout_knows_the_hidden_speed_from_the_episodes_past(noise, dropped):
    model, data, true, speeds = cart_model(noise, dropped)
    for episode in np.argsort(speeds[:, 12])[[3, -4]]:
        played = model.rollout(data.at(int(episode), 12), Holding(model.spec, 0), 5, 200).states[:, -1, 0]
        coasted = speeds[episode, 12] * sum(0.9**k for k in range(1, 6))
        assert abs(coasted) > 1
        assert played[played != -999].mean() == pytest.approx(true[episode, 12, 0] + coasted, abs=0.01 + 3 * noise)


def test_transformers_take_over_from_a_latent_fit_that_diverges(monkeypatch):
    data = cart_model(0.05, 0.0)[1]
    monkeypatch.setattr(StateSpace, "predict", lambda self, mean, *_: (mean, -self.process_noise[None]))
    model = WorldModel.fit(data, WorldModelConfig(updates=3), device="cpu")
    assert model.dynamics.description.startswith("Ensemble") and "diverged" in model._choice["reasons"][0]
    with pytest.raises(DivergenceError, match="filter diverged"):
        WorldModel.fit(data, WorldModelConfig(updates=3), dynamics="latent", device="cpu")


def test_missing_readings_go_missing_as_often_in_the_model():
    states = cart_model(0.05, 0.2)[0].rollout(None, None, 10, 400).states[:, 1:]
    assert (states == -999).mean() == pytest.approx(0.2, abs=0.03) and abs(states[states != -999]).max() < 20


@pytest.mark.parametrize("drops_out", [False, True])
def test_zero_is_a_missing_reading_only_if_it_is_reached_by_jumps(drops_out):
    rng, speeds = np.random.default_rng(0), np.zeros((100, 21))
    for t in range(20):  # from rest, the first push changes the speed far more than any later one
        speeds[:, t + 1] = 0.5 * speeds[:, t] + rng.uniform(0.45, 0.55, 100)
    speeds[drops_out & (rng.random(speeds.shape) < 0.1)] = 0
    frames, rows = speeds.reshape(-1, 1), np.arange(speeds.size)
    readings = Readings.fit(frames, frames > -1, rows - (rows % 21 > 0), np.array([0]), {}, np.zeros((0, 1), int))
    assert readings(torch.zeros(1, 1).double(), torch.tensor([[True]]))[1].item() != drops_out


def test_a_linear_constraint_holds_within_the_noise():
    true, _, pushes, _ = carts(0)
    seen = np.concatenate([true, true[..., :1] - true[..., 1:]], 2)[:, :, None]
    data = logged(seen + np.random.default_rng(1).normal(0, 0.001, seen.shape), pushes, true[:, 1:, :1])
    states = WorldModel.fit(data, WorldModelConfig(updates=400, members=2)).rollout(None, None, 20, 200).states
    assert (states[..., 0] - states[..., 1] - states[..., 2])[:, 1:].std() == pytest.approx(0.001 * 3**0.5, rel=0.3)


def test_bands_hold_and_the_report_says_what_was_chosen():
    true, _, pushes, seen = carts(0.05, 300)
    data = logged(seen, pushes, true[:, 1:, :1])
    trust = report(WorldModel.fit(data, WorldModelConfig(updates=600, members=2)), data)
    choice = trust.measures["choice"]
    assert choice["model"].startswith("Latent, 3 states (1 hidden), 2 noisy") and "far better" in choice["reasons"][0]
    assert choice["candidates"][0]["error"] < choice["candidates"][1]["error"] and "Latent, 3 states" in str(trust)
    assert [row["steps"] for row in trust.measures["bands"]] == [1, 5, 20]
    assert all(0.8 < row["coverage"] < 0.99 for row in trust.measures["bands"])


def test_categories_get_transformers_with_the_history_that_they_need():
    """A lamp shows the order that was given two steps before."""
    orders = np.random.default_rng(0).integers(2, size=(200, 12, 1))
    for delay, history in ((1, 1), (2, 4)):
        lamps = np.pad(orders, ((0, 0), (delay, 0), (0, 0)))[:, :13, :, None]
        data = logged(lamps, orders, lamps[:, 1:, :, 0], spaces.Discrete(2))
        assert (
            WorldModel.fit(data, WorldModelConfig(updates=20, members=2)).dynamics.description
            == f"Ensemble, history {history}"
        )


def test_no_action_moves_an_exogenous_feature():
    """The logged controller heats when it is cold, and so seems to bring the weather about."""
    rng = np.random.default_rng(0)
    weather, room = rng.normal(size=(2, 100, 21))
    heat = np.zeros((100, 20))
    for t in range(20):
        weather[:, t + 1] = 0.9 * weather[:, t] + 0.3 * rng.normal(size=100)
        heat[:, t] = np.clip(-0.4 * weather[:, t + 1] + 0.3 * rng.normal(size=100), -1, 1)
        room[:, t + 1] = 0.7 * room[:, t] + 0.3 * weather[:, t] + heat[:, t]
    data = logged(np.stack([room, weather], 2)[:, :, None], heat[..., None, None], -abs(room[:, 1:, None]))
    model = WorldModel.fit(data, WorldModelConfig(updates=200, members=2, exogenous=[1]))
    cold, warm = (model.rollout(data.at(0, 5), Holding(model.spec, push), 8, 64).states for push in (-0.5, 0.5))
    assert np.array_equal(cold[..., 1], warm[..., 1]) and cold[0, :, 1] == pytest.approx(weather[0, 5:14], abs=1e-3)
    new = [model.rollout([0.0, 9.0], Holding(model.spec, push), 8, 64).states[..., 1] for push in (-0.5, 0.5)]
    assert np.array_equal(*new) and new[0][:, -1].std() > 0.3
    assert (warm - cold)[:, -1, 0].mean() == pytest.approx(sum(0.7**k for k in range(8)), rel=0.05)
    with pytest.raises(ConfigError, match="has only 2"):
        WorldModel.fit(data, WorldModelConfig(exogenous=[2]))
    with pytest.raises(ConfigError, match="only the latent model"):
        WorldModel.fit(data, WorldModelConfig(exogenous=[1]), dynamics="ensemble")


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (3, 0, 4, 2, 1)])
def test_the_nearest_agents_distance_is_found_in_any_order_of_columns(order):
    """Two agents see their own places, a goal's place and a distraction. The team pays the nearer one's distance."""
    rng = np.random.default_rng(0)
    moves = rng.uniform(-1, 1, (80, 15, 2, 2))
    places = np.cumsum(np.concatenate([rng.normal(size=(80, 1, 2, 2)), 0.2 * moves], 1), 1)
    others = np.broadcast_to(rng.normal(size=(80, 1, 1, 3)), (80, 16, 2, 3))

    def cost(seen):
        return np.linalg.norm(seen[..., :2] - seen[..., 2:4], axis=-1).min(-1)[:, 1:]

    seen = np.concatenate([places, others], 3)
    model = fit(
        logged(seen[..., order], moves, -cost(seen)[..., None].repeat(2, 2), spaces.Box(-1, 1, (2,))), updates=60
    )
    played = model.rollout(None, None, 10, 300)
    assert np.median(abs(played.rewards[..., 0] + cost(played.observations[..., np.argsort(order)]))) < 0.01


def test_contacts_are_learned_and_free_steps_stay_exact():
    """A wall at 1 pushes a puck back by twice its overlap."""
    rng = np.random.default_rng(0)
    pushes, places = rng.uniform(-1, 1, (300, 15)), np.zeros((300, 16))
    places[:, 0] = rng.uniform(-1, 1, 300)
    for t in range(15):
        places[:, t + 1] = places[:, t] + 0.3 * pushes[:, t] - 2 * np.maximum(places[:, t] - 1, 0)
    model = fit(logged(places[..., None, None], pushes[..., None, None], places[:, 1:, None]), updates=1000)
    free, bounced = (model.rollout([start], Holding(model.spec, 0.5), 1, 200).states[:, 1, 0] for start in (0.2, 1.2))
    assert abs(free - 0.35).max() < 1e-4 and np.median(bounced) == pytest.approx(0.95, abs=0.03)


def test_an_ending_comes_with_its_reward():
    rng, rows = np.random.default_rng(0), []
    for episode in range(300):
        place = rng.uniform(0, 0.8)
        for _ in range(12):
            push = rng.uniform(-1, 1)
            rows.append((episode, place, push, place := place + 0.2 * push))
            if place > 1:
                break
    ids, before, pushes, after = np.transpose(rows)
    arrays = {"observations": before, "actions": pushes, "next_observations": after}
    data = Dataset.from_arrays(
        **{name: array[:, None, None] for name, array in arrays.items()},
        rewards=5.0 * (after > 1),
        terminated=after > 1,
        episode_ids=ids,
        action_space=PUSH,
    )
    played = (model := fit(data)).rollout(None, Holding(model.spec, 0.6), None, 300)
    assert np.array_equal(played.rewards == 5, played.terminated) and played.returns.mean() > 4.9
    assert np.quantile(played.states[np.arange(300), played.lengths, 0], 0.1) > 0.97


def test_a_reward_for_a_hidden_speed_remembers_it():
    rng = np.random.default_rng(0)
    pushes, speeds = rng.uniform(-1, 1, (100, 30)), np.zeros((100, 31))
    for t in range(30):
        speeds[:, t + 1] = 0.9 * speeds[:, t] + 0.1 * pushes[:, t]
    seen = np.repeat(rng.normal(size=(100, 1, 1, 1)), 31, 1)
    model = fit(logged(seen, pushes[..., None, None], speeds[:, 1:, None]), updates=60)
    paid = model.rollout(None, Holding(model.spec, 0.3), 20, 50).rewards[..., 0].mean(0)
    assert paid == pytest.approx(0.3 * (1 - 0.9 ** np.arange(1, 21)), abs=0.01)


def test_wide_logs_are_split_into_blocks_that_each_agent_moves():
    rng = np.random.default_rng(0)
    pushes, seen, gains = rng.uniform(-1, 1, (60, 12, 8, 1)), rng.normal(size=(60, 13, 8, 30)), rng.normal(size=(8, 30))
    for t in range(12):
        seen[:, t + 1] = 0.8 * seen[:, t] + gains * pushes[:, t] + 0.1 * rng.normal(size=seen[:, t].shape)
    data = logged(seen, pushes, seen[:, 1:, :, 0])
    model = fit(data, updates=31)
    after = model.rollout(data.at(0, 3), Holding(model.spec, 0.5), 1, 200).observations[:, 1]
    assert len(model.dynamics.system.parts[0].blocks) == 8
    assert (after.mean(0) - 0.8 * seen[0, 3] - 0.5 * gains).std() < 0.05 and 0.08 < after.std(0).mean() < 0.14


def test_it_is_stored_whole(tmp_path):
    model, data, _, _ = cart_model(0.05, 0.2)
    model.save(tmp_path / "model")
    again = WorldModelEnv.from_checkpoint(tmp_path / "model").model
    for start in (None, data.at(2, 7), [0.5, 0.1]):
        first, second = (m.rollout(start, None, 6, 9) for m in (model, again))
        assert np.array_equal(first.states, second.states) and np.array_equal(first.rewards, second.rewards)


def test_few_starts_are_varied_unless_they_have_a_shape():
    torch.manual_seed(0)
    cloud, angles = torch.randn(60, 6) * torch.arange(6), 7 * torch.rand(200)
    varied = (cloud + start_moves(cloud)).flatten(0, 1)
    assert varied.std(0).tolist() == pytest.approx(cloud.std(0).tolist(), rel=0.05, abs=1e-6)
    assert torch.cdist(varied, cloud).amin(1).median() > 1
    assert start_moves(torch.stack([angles.cos(), angles.sin()], 1)) is None
    assert start_moves(cloud[:5].repeat(12, 1)) is None


@pytest.mark.parametrize("dynamics", ["latent", "ensemble"])
def test_a_gain_that_the_logs_cannot_support_is_not_paid(dynamics):
    """The logged controller never varies, and its reward is its push. Nothing shows what another push would earn."""
    places = np.random.default_rng(0).uniform(-1, 1, (100, 11, 1, 1))
    data = logged(places, places[:, :-1], places[:, :-1, :, 0])
    model = WorldModel.fit(data, WorldModelConfig(updates=60, members=2), dynamics=dynamics)
    usual, other = (model.rollout([place], Holding(model.spec, 0.8), 1, 50) for place in (0.8, 0.2))
    assert usual.rewards.mean() == pytest.approx(0.8, abs=0.05) and usual.uncertainty.max() < 0.7
    assert other.rewards.max() <= data.rewards.mean() + 0.02 and other.uncertainty.min() > 0.75


def test_uncertainty_grows_while_a_rollout_stays_outside_the_logs():
    true, _, pushes, seen = carts(0)
    model = fit(logged(seen, 0.3 * pushes, true[:, 1:, :1]), updates=31)
    inside, outside = (model.rollout([0, 0], Holding(model.spec, push), 8, 4).uncertainty[0] for push in (0.05, 0.35))
    assert inside.max() < 0.5 and outside[0] > 0.2 and (np.diff(outside) >= 0).all() and outside[-1] > outside[0] + 0.1


def test_a_change_of_units_leaves_it_as_it_was():
    true, _, pushes, seen = carts(0.05, 60)
    found = []
    for factor, offset in ((1.0, 0.0), (1e-4, 1e6)):  # which needs float64
        model = fit(logged(factor * seen + offset, pushes, factor * true[:, 1:, :1] + offset), updates=50)
        played = model.rollout([offset + factor, offset], Holding(model.spec, 0.5), 5, 400)
        found.append([(part[:, -1].mean(0) - offset) / factor for part in (played.states, played.rewards)])
    assert np.concatenate(found[1]) == pytest.approx(np.concatenate(found[0]), abs=0.05)


def test_a_fit_that_chooses_resumes_to_the_same_model(tmp_path, monkeypatch):
    true, _, pushes, seen = carts(0.05, 40)
    data, config = logged(seen, pushes, true[:, 1:, :1]), WorldModelConfig(updates=62, members=2)
    whole = WorldModel.fit(data, config).dynamics.state_dict()
    clip, taken = torch.nn.utils.clip_grad_norm_, itertools.count()

    def interrupted(*arguments):
        if next(taken) == 8:
            raise KeyboardInterrupt
        clip(*arguments)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", interrupted)
    with pytest.raises(KeyboardInterrupt):
        WorldModel.fit(data, config, run=tmp_path)
    resumed = WorldModel.fit(data, config, run=tmp_path).dynamics.state_dict()
    assert resumed.keys() == whole.keys() and all(torch.equal(resumed[name], whole[name]) for name in whole)


def test_torchs_defaults_change_nothing():
    true, _, pushes, seen = carts(0.05, 40)
    data = logged(seen, pushes, true[:, 1:, :1])
    usual = fit(data, updates=50).rollout(data.at(0, 3), None, 3, 4).states
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            found = fit(data, updates=50).rollout(data.at(0, 3), None, 3, 4).states
    finally:
        torch.set_default_dtype(torch.float32)
    assert found == pytest.approx(usual, abs=1e-3)


def test_curvature_is_not_taken_for_noise_or_a_hidden_state():
    """A pendulum whose angle and speed are both read exactly."""
    rng = np.random.default_rng(0)
    pushes, states = rng.uniform(-1, 1, (60, 30)), rng.uniform(-3, 3, (60, 31, 2))
    for t in range(30):
        states[:, t + 1, 1] = 0.95 * states[:, t, 1] - 0.5 * np.sin(states[:, t, 0]) + 0.1 * pushes[:, t]
        states[:, t + 1, 0] = states[:, t, 0] + 0.1 * states[:, t + 1, 1]
    model = fit(logged(states[:, :, None], pushes[..., None, None], -abs(states[:, 1:, :1])))
    assert model.dynamics.description == "Latent, 2 states (0 hidden), 0 noisy features"
    speeds = model.rollout([1.5, 0.0], Holding(model.spec, 0), 1, 100).states[:, 1, 1]
    assert speeds.mean() == pytest.approx(-0.5 * np.sin(1.5), abs=0.05)


def test_endings_keep_their_rate_when_final_readings_are_missing():
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.2, 600)
    ids, last = np.repeat(np.arange(600), lengths), np.cumsum(lengths) - 1
    walk, ended = rng.normal(0, 0.1, len(ids)).cumsum(), np.isin(np.arange(len(ids)), last)
    data = Dataset.from_arrays(
        observations=walk[:, None, None],
        actions=rng.uniform(-1, 1, (len(ids), 1, 1)),
        rewards=walk,
        terminated=ended,
        episode_ids=ids,
        action_space=PUSH,
    )
    assert fit(data, updates=800).rollout(None, None, 40, 1000).lengths.mean() == pytest.approx(5, abs=0.8)
