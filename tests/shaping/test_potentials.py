from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from fitted import logs
from learning import AsLearner
from marl_wm_envs import (
    ConfigError,
    CooperativePotential,
    DataError,
    Dataset,
    Layout,
    LearnedPotential,
    PotentialShaping,
    Slot,
    TaskSpec,
    TaskStream,
    WeightSearch,
    make,
    record,
    shape_dataset,
)
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.uncertainty import probe_actions
from marl_wm_envs.shaping.potential import Experience
from toys import Corridor, Mixed, walk_right


def world(*things):
    slots = [Slot(name, kind, "x y here") for name, kind in (("a", "agent"), ("b", "agent"), *things)]
    size, layout = unbounded(3 * len(slots)), Layout({"a": slots, "b": slots}, slots, presence="here")
    return TaskSpec("ab", dict.fromkeys("ab", size), dict.fromkeys("ab", spaces.Discrete(2)), size, 5, layout)


@pytest.mark.parametrize(
    ("state", "features"),
    [
        # a is on p and 3 from q; b is 4 from p and 5 from q. Nearness is 1 / (1 + distance).
        ([0, 0, 1, 0, 4, 1, 0, 0, 1, 3, 0, 1], [(1 + 1 / 5) / 2 / 2, (1 + 1 / 4) / 2]),
        ([0, 0, 1, 0, 4, 1, 0, 0, 0, 3, 0, 1], [(1 + (1 / 4 + 1 / 6) / 2) / 2, (1 + 1 / 4) / 2]),
        ([0, 0, 0, 0, 4, 1, 0, 0, 1, 3, 0, 1], [1 / 5 / 2 / 2, (1 / 5 + 1 / 6) / 2]),
        ([0, 0, 1, 0, 4, 1, 0, 0, 0, 3, 0, 0], [1, 1]),
    ],
)
def test_the_features_by_hand(state, features):
    potential = CooperativePotential(world(("p", "food"), ("q", "food")), (1, 0.5, 1))
    np.testing.assert_allclose(potential.features(np.array([state])), [[*features, 0]], 1e-6)
    assert potential(np.array(state)) == pytest.approx(features[0] + features[1] / 2)


def test_with_no_targets_teammates_stand_in():
    assert CooperativePotential(world(), distance=5).features(np.array([[0, 0, 1, 3, 4, 1]])).tolist() == [
        [0.5, 0.5, 0]
    ]


@pytest.mark.parametrize("task", ["lbf/8x8-2p-2f-coop", "cn/3", "grid-cn/3"])
def test_the_features_are_bounded_and_novelty_rises_away_from_the_logs(task):
    data = record(make(task), None, 30)
    potential = CooperativePotential(data)
    near, far = potential.features(data.states), potential.features(data.states + 1e4)
    assert near.min() >= 0 and max(near.max(), far.max()) <= 1 and near.std(0).min() > 0.01
    assert 0.3 < near[:, 2].mean() < 0.6 and far[:, 2].min() > 0.99


def test_a_streams_padding_is_nobody():
    stream, bare = TaskStream(["grid-cn/2", "grid-cn/4"]), make("grid-cn/2")
    stream.reset(seed=0), bare.reset(seed=0)
    padded, own = (CooperativePotential(env.task_spec).features(env.state()[None])[0] for env in (stream, bare))
    assert padded[1] == pytest.approx((2 + 2 * own[1]) / 4)


def walks(states):
    """Logs of two walkers and two goals, in episodes of one step from each of `states` to the next."""
    slots = [Slot(name, kind, "x y") for name, kind in zip("abpq", ["walker"] * 2 + ["goal"] * 2, strict=True)]
    now, later = np.array(states[:-1], float), np.array(states[1:], float)
    return Dataset.from_arrays(
        observations=dict.fromkeys("ab", now),
        next_observations=dict.fromkeys("ab", later),
        states=now,
        next_states=later,
        actions=dict.fromkeys("ab", np.zeros(len(now), int)),
        rewards=np.zeros(len(now)),
        layout=Layout(dict.fromkeys("ab", slots), slots),
    )


def test_an_entity_at_the_origin_is_there():
    # a walks through the origin, where q stays. It is then 1 from p, and b is farther from both.
    data = walks([[x, 0, 9, 9, 1, 0, 0, 0] for x in (2, 1, 0, -1)])
    for source in (data, data.spec):
        assert CooperativePotential(source, distance=1).features([[0, 0, 9, 9, 1, 0, 0, 0]])[0, 1] == (1 / 2 + 1) / 2


def test_an_entity_that_jumps_to_zeros_and_stays_there_is_gone():
    data = walks([[1, 0, 9, 9, 2, 0, *goal] for goal in ([5, 5], [5, 5], [0, 0], [0, 0])])
    assert CooperativePotential(data, distance=1).features(data.states[-1:])[0, 1] == (1 / 2 + 1) / 2


def test_a_layout_of_observations_alone_is_read_from_them():
    views = {a: [Slot(a, "walker", "x"), Slot(b, "walker", "x")] for a, b in ("ab", "ba")}
    data = logs("corridor", 30).with_layout(Layout(views, position="x"))
    data = replace(data, spec=replace(data.spec, state_is_observations=False))
    potential = CooperativePotential(data, (1, 0, 0), distance=1)
    played = record(AsLearner(PotentialShaping(Corridor(), potential)), None, 30, seed=0)
    np.testing.assert_allclose(played.rewards, shape_dataset(data, potential).rewards, atol=1e-6)
    assert potential.features(np.array([[9, 9, 1, 4, 4, 1]]))[0, 0] == 0.25


def test_an_ending_is_neither_paid_nor_charged_on_average():
    data = record(make("grid-cn/2"), None, 30)
    shaped = shape_dataset(data, CooperativePotential(data), weight=1.0)
    bonuses = (shaped.team_rewards - data.team_rewards)[data.team_ended]
    assert abs(bonuses.mean()) < 1e-6 < bonuses.std()


def test_what_the_cooperative_potential_cannot_take_is_named():
    for source, weights, words in [
        (logs("corridor", 30), (1, 1, 1), "LearnedPotential"),
        (world(), (1, 1), "three numbers"),
        (world(), (1, 1, 2), "from 0 to 1"),
        ("cn/3", (1, 1, 1), "Dataset or a TaskSpec"),
    ]:
        with pytest.raises(ConfigError, match=words):
            CooperativePotential(source, weights)


@pytest.mark.parametrize("unit", [1, 1e4])
def test_a_learned_potential_is_the_value_of_the_logged_play(unit):
    data = record(Corridor(), walk_right, 60)
    potential = LearnedPotential.fit(replace(data, rewards=unit * data.rewards), gamma=0.5, updates=300)
    assert [potential(np.array([k, k])) / unit for k in range(4)] == pytest.approx([0.125, 0.25, 0.5, 1], abs=0.03)


def test_a_learned_potential_looks_past_a_time_limit():
    seen = np.repeat([0.0, 1.0], 100).reshape(200, 1, 1)
    arrays = {"observations": seen, "next_observations": seen, "actions": np.zeros((200, 1)), "rewards": seen[:, 0, 0]}
    potential = LearnedPotential.fit(Dataset.from_arrays(**arrays, episode_ids=np.arange(200) // 2), 0.5, updates=500)
    assert potential.values(np.array([[0], [1]])) == pytest.approx([0, 2], abs=0.05)


def test_a_learned_potential_looks_far_past_short_time_limits():
    seen, rewards = np.zeros((200, 1, 1)), np.tile([0.9, 1.1], 100)
    arrays = {"observations": seen, "next_observations": seen, "actions": np.zeros((200, 1)), "rewards": rewards}
    data = Dataset.from_arrays(**arrays, episode_ids=np.arange(200))
    assert LearnedPotential.fit(data, 0.99, updates=50)(np.zeros(1)) == pytest.approx(100, abs=0.5)


def test_live_episodes_lose_their_wild_steps_too():
    rng, final = np.random.default_rng(0), np.arange(500) % 5 == 4
    clean = Experience(rng.normal(size=(500, 2)), rng.normal(size=500) * ~final, final, final & False)
    dirty = clean._replace(vectors=clean.vectors.copy(), rewards=clean.rewards.copy())
    dirty.rewards[11], dirty.vectors[22, 0] = 1e9, -999
    kept = dirty.usable()
    np.testing.assert_array_equal(
        kept.rewards[~kept.final], np.delete(clean.rewards, [11, 21, 22])[~np.delete(final, [11, 21, 22])]
    )
    assert dirty.reward_scale(0.9) == pytest.approx(clean.reward_scale(0.9), rel=0.05)


def test_probe_actions_are_legal_and_varied():
    data = record(Mixed(), None, 5)
    probes = probe_actions(data.spec, data.masks)
    assert np.take_along_axis(data.masks[:, 0], probes[:, :, 0, 0].T.astype(int), 1).all()
    assert abs(probes[:, :, 1]).max() <= 1 and len(np.unique(probes[:, :, 0])) == len(np.unique(probes[:, :, 1])) == 3


def test_a_step_of_the_search_is_equation_40():
    search, tried = WeightSearch([0.5, 0.5], directions=3), []
    scores = [1.0, 0.0, 2.0, 5.0, 4.0, 3.0]
    assert search.step(lambda weights: tried.append(weights) or scores[len(tried) - 1])
    _, second, third = (np.array(tried[::2]) - tried[1::2]) / (2 * 0.05)
    np.testing.assert_allclose(search.weights, 0.5 + 0.02 * (-3 * second + third) / 2 / (2 * 0.05 * np.std(scores)))


def test_the_search_finds_good_weights_and_stays_within_its_bounds():
    search, tried, noise = WeightSearch(learning_rate=0.005), [], np.random.default_rng(0).normal(size=32)
    for _ in range(40):
        search.step(lambda weights: tried.append(weights) or noise - np.square(weights - [0.7, 0.3, -1]).sum())
    assert search.weights == pytest.approx([0.7, 0.3, 0], abs=0.15) and 0 == np.min(tried) < np.max(tried) <= 1


def test_the_search_seldom_follows_noise():
    rng, wary, rash = np.random.default_rng(0), WeightSearch([0.5] * 3), WeightSearch([0.5] * 3, alpha=1)
    moves = [[search.step(lambda _: rng.normal(size=32)) for search in (wary, rash)] for _ in range(200)]
    assert np.mean(moves, 0) == pytest.approx([0.05, 1], abs=0.04)
    assert not wary.step(lambda _: [1, 2]) and not wary.step(lambda _: 3)


def test_a_faulty_probe_is_named_and_moves_nothing():
    search, lengths = WeightSearch(), iter(range(2, 99))
    for probe, words in [(lambda _: np.nan, "finite"), (lambda _: np.ones(next(lengths)), "equal length")]:
        with pytest.raises(DataError, match=words):
            search.step(probe)
    assert search.state_dict() == {"weights": [0.1] * 3, "steps": 0}
