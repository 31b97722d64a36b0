"""Real learning, on tasks whose rules are known."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from fitted import always, logs, model, tiny
from marl_wm_envs import Dataset, WorldModel, WorldModelEnv, record, report
from toys import Coin, Corridor, Drift, walk_right


def one_step(fitted, state, samples=4000, **actions):
    return fitted.rollout(np.array(state, np.float32), always(**actions), horizon=1, samples=samples)


def test_a_deterministic_task_is_reproduced_step_for_step():
    real, imagined, rng = Corridor(), WorldModelEnv(model("corridor")), np.random.default_rng(0)
    wins = 0
    for seed in range(30):
        observations, infos = real.reset(seed=seed)
        imagined.reset(seed=seed, options={"start": real.state()})
        while real.agents:
            actions = walk_right(observations, infos)
            if rng.random() < 0.5:
                actions = {agent: rng.choice(np.flatnonzero(infos[agent]["action_mask"])) for agent in real.agents}
            observations, *outcome, infos = real.step(actions)
            imagined_observations, *imagined_outcome, imagined_infos = imagined.step(actions)
            np.testing.assert_equal((imagined_observations, imagined_outcome), (observations, outcome))
            np.testing.assert_equal(imagined_infos["a"]["action_mask"], infos["a"]["action_mask"])
            wins += outcome[0]["a"]
    assert 10 < wins < 30  # both kinds of ending were compared


def test_a_reward_comes_only_with_the_ending_that_earns_it():
    played = model("corridor").rollout(None, None, horizon=None, samples=4000)
    paid = played.rewards[..., 0] != 0
    assert paid.sum() > 100
    np.testing.assert_array_equal(paid, played.terminated[..., 0])
    np.testing.assert_array_equal(paid, (played.states[:, 1:] == Corridor.goal).all(-1))


@pytest.mark.parametrize("face", range(3))
def test_a_random_jump_is_sampled_with_its_chances_and_seen_alike_by_all(face):
    seen = one_step(model("coin"), [face, face], a=0, b=0).observations[:, 1, :, 0]
    np.testing.assert_array_equal(seen[:, 0], seen[:, 1])
    assert np.bincount((seen[:, 0] - face).astype(int) % 3) / len(seen) == pytest.approx(Coin.jumps, abs=0.06)


def test_continuous_noise_is_sampled_with_its_spread():
    start, push = np.array([0.3, -0.2, -0.5, 0.1]), np.array([0.5, -0.8], np.float32)
    played = one_step(model("drift"), start, a=push, b=-push)
    after = played.states[:, 1]
    assert after.mean(0) == pytest.approx(start + Drift.speed * np.concatenate([push, -push]), abs=0.02)
    assert after.std(0) == pytest.approx([Drift.noise] * 4, abs=0.012)
    assert abs(np.corrcoef(after.T) - np.eye(4)).max() < 0.2
    assert np.corrcoef(played.rewards[:, 0, 0], -np.square(after).sum(1))[0, 1] > 0.7  # it pays for the sampled state


def test_one_agent_dies_and_the_other_goes_on_with_its_own_reward():
    pushing = always(walker=2, pusher=np.array([0.4], np.float32))
    played = model("mixed").rollout([1, 0, 0], pushing, horizon=4, samples=200)
    assert played.terminated[:, :, 0].mean(0) == pytest.approx([0, 1, 0, 0], abs=0.02)
    assert played.alive[:, :, 1].all()
    assert played.rewards[:, :, 0].mean(0) == pytest.approx([1, -1, 0, 0], abs=0.05)
    assert played.rewards[:, :, 1].mean(0) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.02)


def test_history_reveals_a_hidden_state():
    without, with_history = (report(model("delayed", history=n), logs("delayed")).measures for n in (1, 2))
    assert with_history["exact_observations"] == 1
    assert without["exact_observations"] < 0.5


def test_events_that_happen_together_are_sampled_together():
    """At each step one of three lamps is lit at random, or none."""
    rng = np.random.default_rng(0)
    lit = rng.integers(4, size=4000)
    lamps = np.column_stack([lit == 0, lit == 1, lit == 2])[:, None]
    data = Dataset.from_arrays(observations=lamps, actions=np.zeros((4000, 1)), rewards=np.zeros(4000), horizon=20)
    after = WorldModel.fit(data, tiny(), device="cpu").rollout(None, None, 1, 4000).states[:, 1]
    assert after.mean(0) == pytest.approx([0.25] * 3, abs=0.05)
    assert (after.sum(1) > 1).mean() < 0.01  # independent lamps would give 16%


def test_constant_few_valued_and_continuous_features_are_told_apart():
    rng, steps = np.random.default_rng(0), 3000
    episodes = np.arange(steps) // 10
    columns = [np.full(steps, 7.5), rng.normal(size=300)[episodes], rng.choice([-0.3, 2.5], steps), rng.random(steps)]
    data = Dataset.from_arrays(
        observations=np.column_stack(columns)[:, None],
        actions=np.zeros((steps, 1)),
        rewards=np.zeros(steps),
        episode_ids=episodes,
    )
    states = WorldModel.fit(data, tiny(updates=20), device="cpu").rollout(None, None, 50, 20).states
    assert (states[..., 0] == 7.5).all()
    assert (states[..., 1] == states[:, :1, 1]).all()
    assert np.unique(states[..., 2]) == pytest.approx([-0.3, 2.5])
    assert len(np.unique(states[..., 3])) > 500


def test_a_linear_system_is_followed_far_beyond_the_logs_length():
    rng, points = np.random.default_rng(0), [np.zeros(2)]
    turn = 0.9 * np.array([[0.8, -0.6], [0.6, 0.8]])
    pushes = rng.uniform(-1, 1, (1000, 2))
    for push in pushes[:-1]:
        points.append(turn @ points[-1] + 0.1 * push)
    data = Dataset.from_arrays(
        observations=np.array(points)[:, None],
        actions=pushes[:, None],
        rewards=np.zeros(1000),
        horizon=10,
        action_space=spaces.Box(-1, 1, (2,)),
    )
    push = np.array([0.5, 0.2], np.float32)
    played = WorldModel.fit(data, tiny(updates=2), device="cpu").rollout(None, always(agent_0=push), 200, 1)
    assert played.states[0, -1] == pytest.approx(np.linalg.solve(np.eye(2) - turn, 0.1 * push), abs=1e-4)


def test_endings_are_learned_from_logs_without_final_observations():
    data = logs("corridor", 1500)
    data = replace(data, has_final=np.zeros(data.n_episodes, bool))
    fitted = WorldModel.fit(data, tiny(updates=1500), device="cpu")
    assert fitted.rollout(None, walk_right, None, 100).returns.mean() > 0.9
    assert fitted.rollout(None, always(a=0, b=0), None, 100).returns.mean() < 0.05
    assert "no-final-observations" in [warning.code for warning in report(fitted, data).warnings]


def test_a_time_limit_is_not_learned_as_an_ending():
    assert (model("drift").rollout(None, None, horizon=30, samples=50).lengths == 30).all()


def test_uncertainty_is_calibrated_and_rises_off_the_data():
    fitted, fresh = model("drift"), record(Drift(), None, 100, seed=1)
    assert (fitted.rollout(None, None, 1, 2000).uncertainty > 0.5).mean() < 0.04
    push = np.zeros(2, np.float32)
    near, far = (one_step(fitted, state, 1, a=push, b=push) for state in (fresh.states[0], [4, -4, -4, 4]))
    assert near.uncertainty.item() < 0.5 < far.uncertainty.item()
