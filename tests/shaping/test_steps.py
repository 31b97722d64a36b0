import pickle
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from fitted import barely_fitted
from marl_wm_envs import (
    ConfigError,
    CooperativePotential,
    DataError,
    FileFormatError,
    SolarShaping,
    StepsPotential,
    TaskSpec,
    behaviour_policy,
    make,
    record,
    scripted_policy,
)
from marl_wm_envs.shaping.potential import Experience
from marl_wm_envs.shaping.selection import select
from marl_wm_envs.shaping.steps import arrivals, successes

FORAGING, LINE = "lbf/6x6-2p-1f-coop", spaces.Box(0, 5, (1,))
WALK = TaskSpec(["walker"], {"walker": LINE}, {"walker": spaces.Discrete(2)}, LINE, 10)


def experience(episodes):
    """Each episode is its states, its rewards, and whether the task ended it."""
    vectors = np.concatenate([states for states, _, _ in episodes]).astype(float)[:, None]
    rewards = np.concatenate([[*paid, 0.0] for _, paid, _ in episodes])
    final = np.concatenate([[False] * len(paid) + [True] for _, paid, _ in episodes])
    ended = np.concatenate([[False] * len(paid) + [ends] for _, paid, ends in episodes])
    return Experience(vectors, rewards, final, ended, True)


@pytest.mark.parametrize(
    ("usual", "last", "expected"),
    [
        (0, [1, 0.5, 0, -1], [True, True, False, False]),  # wins and losses
        (0, [10, 0.3], [True, False]),  # a battle lost while dealing damage
        (-1, [-1, -1], [True, True]),  # each step costs, and the goal ends that
        (-1, [-1, -5], [True, False]),  # a cliff
        (1, [1, 1.2], [False, False]),  # paid for staying up
        (0, [0, 0], [False, False]),
    ],
)
def test_which_endings_are_successes(usual, last, expected):
    logs = experience([(range(6), [usual] * 4 + [paid], True) for paid in last])
    assert successes(logs)[logs.final].tolist() == expected
    assert not successes(logs._replace(ended=0 * logs.ended > 0)).any()


@pytest.mark.parametrize(("other", "goals"), [([0, 1, 0, 0, 0, 0, 0], [2]), ([0, 1, 0, 1, 1, 0, 0], [0, 2, 5, 7, 8])])
def test_an_ending_is_no_success_where_playing_on_earns_more(other, goals):
    """The last of two rewards may clear a board. If others earn three, it was a fall at a paid moment."""
    logs = experience([(range(4), [1, 0, 1], True), (range(8), other, False), (range(8), [0] * 7, False)])
    assert np.flatnonzero(arrivals(logs)).tolist() == goals
    assert successes(logs).any() == (len(goals) == 1)


def test_it_joins_parts_of_episodes_and_keeps_away_from_failure():
    """No episode goes from 3 to the goal at 0. Half of the steps from 3 lead to 4, and from there to a loss."""
    logs = experience([([3, 2, 1], [0, 0], False), ([1, 0], [1], True), ([3, 4, 5], [0, 0], True)])
    values = StepsPotential._fit_experience(WALK, logs, 0.99, 1000, 0, False).values(np.arange(1.0, 5)[:, None])
    # With a horizon of 10, the discounted steps are 1, 1.9 and, for failure, 10. From 3 they are 2.71 or 10,
    # whose expectile is 0.9 * 2.71 + 0.1 * 10.
    np.testing.assert_allclose(values[0] - values, [0, 0.9, 2.44, 9], atol=0.3)


@pytest.mark.parametrize(
    ("rewards", "ends", "goals"),
    [
        ([0, 1, 0, 0, 1], True, [4]),  # a success, and not the reward on the way to it
        ([0, 1, 0, 0, 1], False, [1, 4]),
        ([0, 1, 1, 1, 1], False, [1, 2, 3, 4]),  # an expert's logs
        ([-9, -5, -2, -3, -4], False, [2]),
        ([0.01, -0.01] * 200 + [1], False, [400]),  # noise is no goal, though it is in the best 2%
        ([1, 1, 1, 1, 1], True, []),  # paid for staying up
        ([0] * 9 + [-1], False, []),  # only a loss to avoid
    ],
)
def test_which_steps_reach_the_goal(rewards, ends, goals):
    assert np.flatnonzero(arrivals(experience([(range(len(rewards) + 1), rewards, ends)]))).tolist() == goals


def test_logs_without_a_goal_are_refused_and_the_wrapper_falls_back_on_nearness():
    data = record(make(FORAGING), lambda seen, _: dict.fromkeys(seen, 0), 3, seed=0)
    with pytest.raises(DataError, match="no goal"):
        StepsPotential.fit(data)
    assert isinstance(SolarShaping(make(FORAGING), data=data, throttle=None).potential, CooperativePotential)


def test_without_an_ending_it_counts_the_steps_to_good_pay():
    logs = experience([([3, 2, 1, 0, 1, 0], [0, 0, 1, 0, 1], False)])
    values = StepsPotential._fit_experience(WALK, logs, 0.99, 1000, 0, False).values(np.arange(4.0)[:, None])
    np.testing.assert_allclose(values[1] - values, [0.9, 0, 0.9, 1.71], atol=0.2)


def test_long_episodes_do_not_blur_the_few_steps_between_rewards():
    """Every fourth of 1,000 steps pays, so the horizon is the shortest, 10, and the steps are 1, 1.9, 2.71 and 3.44."""
    logs = experience([([3, 2, 1, 0] * 250 + [3], [0, 0, 0, 1] * 250, False)])
    values = StepsPotential._fit_experience(WALK, logs, 0.99, 1000, 0, False).values(np.arange(4.0)[:, None])
    np.testing.assert_allclose(values[0] - values, [0, 0.9, 1.71, 2.44], atol=0.1)


def test_without_a_layout_it_finds_the_food_and_the_distances_to_it():
    """The state is the food's row, column and level, and then each player's."""
    data = record(make(FORAGING), behaviour_policy(FORAGING, "poor"), 300, seed=0)
    potential = StepsPotential.fit(replace(data, spec=replace(data.spec, layout=None)))
    assert sorted(potential.arrays["ends"][:2].tolist()) == [[[0, 1], [3, 4]], [[0, 1], [6, 7]]]
    assert potential.arrays["stocks"].tolist() == [0, 1, 2]
    assert agreement_with_the_expert(potential) > 0.7


def test_raw_columns_keep_their_weight_where_no_distance_tells_more():
    rng, paid = np.random.default_rng(0), np.arange(2000) % 20 == 0
    logs = Experience(rng.normal(size=(2000, 4)), 1.0 * paid, *[np.arange(2000) == 1999] * 2, True)
    fixed, moving = logs.vectors.copy(), logs.vectors.copy()
    fixed[paid, 0], moving[paid, :2] = 2, moving[paid, 2:]
    assert [select(logs._replace(vectors=vectors), paid)[1] for vectors in (fixed, moving)] == [False, True]


def test_three_successes_are_not_learned_by_heart():
    data = record(make("grid-cn/5"), behaviour_policy("grid-cn/5", "poor"), 100, seed=101)
    assert data.returns.sum() == 3
    assert agreement_with_the_expert(StepsPotential.fit(data, updates=2000), "grid-cn/5") > 0.35


def agreement_with_the_expert(potential, task=FORAGING):
    expert = Experience.of(record(make(task), scripted_policy(task), 50, seed=1), False)
    steps_left = expert._replace(rewards=1.0 * ~expert.final).values(1.0)[~expert.final]
    return np.corrcoef(potential.values(expert.vectors[~expert.final]), -steps_left)[0, 1]


def test_poor_logs_show_the_experts_way_and_the_bonuses_cancel(capsys):
    data = record(make(FORAGING), behaviour_policy(FORAGING, "poor"), 300, seed=0)
    env = pickle.loads(pickle.dumps(SolarShaping(make(FORAGING), 0.9, data=data, throttle=None, gate=None)))
    assert "potential" in capsys.readouterr().err
    assert agreement_with_the_expert(env.potential) > 0.7

    env.reset(seed=0)
    first, bonuses = env.potential(env.state()), []
    for action in (1, 2, 3, 4):
        bonuses.append(env.step(dict.fromkeys(env.agents, action))[4]["agent_0"]["bonus"])
    expected = env.weight * (0.9**4 * env.potential(env.state()) - first)
    assert any(bonuses)
    assert np.polyval(bonuses[::-1], 0.9) == pytest.approx(expected)


@pytest.fixture
def brief_steps(monkeypatch):
    monkeypatch.setattr("marl_wm_envs.shaping.solar.UPDATES", 600)
    monkeypatch.setattr("marl_wm_envs.shaping.solar.PLAYED_EPISODES", 60)


def test_a_policy_shows_the_way_where_the_logs_have_no_success(brief_steps):
    idle = record(make(FORAGING), lambda seen, _: dict.fromkeys(seen, 0), 5, seed=0)
    env = SolarShaping(make(FORAGING), data=idle, policy=scripted_policy(FORAGING), throttle=None, progress=False)
    fresh = record(make(FORAGING), scripted_policy(FORAGING), 30, seed=1)
    first, last = (env.potential.values(fresh.states[fresh.first_frames + ages]) for ages in (0, fresh.lengths - 1))
    assert (last - first).mean() == pytest.approx(fresh.lengths.mean() - 1, rel=0.4)
    assert env.gate.checkpoints == 0


def test_with_a_model_the_policy_takes_no_real_step(brief_steps):
    env = make("cn/2")
    env.step = None
    shaped = SolarShaping(env, model=barely_fitted("navigation"), policy=scripted_policy("cn/2"))
    assert isinstance(shaped.potential, StepsPotential)


def test_a_saved_potential_shapes_as_the_logs_did(brief_steps, tmp_path):
    data, path = record(make(FORAGING), scripted_policy(FORAGING, 0.3), 20, seed=0), tmp_path / "steps.safetensors"
    options = {"throttle": None, "gate": None, "strength": 0.5}
    (fitted := SolarShaping(make(FORAGING), data=data, progress=False, **options)).potential.save(path)
    loaded, bonuses = SolarShaping(make(FORAGING), potential=path, **options), []
    for env in (fitted, loaded):
        env.reset(seed=0)
        bonuses.append([env.step(dict.fromkeys(env.agents, move))[4]["agent_0"]["bonus"] for move in (1, 2, 3)])
    assert bonuses[0] == bonuses[1] and any(bonuses[0])

    with pytest.raises(DataError):
        SolarShaping(make("cn/2"), potential=path, **options).reset()
    with pytest.raises(ConfigError, match="takes no data"):
        SolarShaping(make(FORAGING), data=data, potential=path, **options)
    with pytest.raises(ConfigError, match="use PotentialShaping"):
        SolarShaping(make(FORAGING), potential=sum, **options)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FileFormatError, match="damaged"):
        StepsPotential.load(path)
