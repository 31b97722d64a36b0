"""Shaping of actions that a TaskSpec does not support, of timestamps, and of agents that are truncated early."""

import numpy as np
import pytest
from gymnasium import spaces

from fitted import always, barely_fitted, logs
from learning import AsLearner
from marl_wm_envs import LearnedPotential, PotentialShaping, SolarShaping, evaluate, record, shape_dataset
from marl_wm_envs.shaping.running import RunningEpisodes
from odd_toys import Clock, Leaving
from toys import Corridor

ODD_ACTIONS = [
    spaces.MultiDiscrete([3, 2]),
    spaces.MultiBinary(2),
    spaces.Box(0, 4, (2,), np.int32),
    spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)]),
    spaces.Dict(move=spaces.Discrete(2)),
]


class Steered(Corridor):
    """Moves at random, whatever its actions."""

    def __init__(self, space):
        super().__init__()
        self.action_spaces = dict.fromkeys(self.names, space)

    def advance(self, actions):
        return super().advance(dict(zip(self.names, self.rng.choice([1, 2, 2], 2), strict=True)))

    def info(self, agent):
        return {"action_mask": (np.ones(3, np.int8), np.ones(2, np.int8))}


def sampling(env):
    return lambda observations, infos: {agent: env.action_space(agent).sample() for agent in observations}


@pytest.mark.parametrize("space", ODD_ACTIONS, ids=lambda space: type(space).__name__)
def test_solar_shaping_learns_with_any_actions(space, brief_potentials):
    env = SolarShaping(Steered(space), throttle=None, gate=None)
    assert evaluate(AsLearner(env), sampling(env), 33).returns[-1] not in (0, 1)
    assert isinstance(env.potential, LearnedPotential)


@pytest.mark.parametrize("mode", ["invariant", "paper"])
def test_logs_and_a_model_may_hold_the_actions_in_another_form(mode, brief_potentials, unfused):
    model, data = barely_fitted("corridor"), logs("corridor")
    env = SolarShaping(Steered(ODD_ACTIONS[0]), model=model, data=data, gate=None, mode=mode)
    info = env.step(sampling(env)(*env.reset(seed=0)))[4]["a"]
    assert info["bonus"] != 0 and 0 < info["throttle"] < 1


@pytest.mark.parametrize("declared", [np.float32, np.float64])
def test_a_potential_sees_timestamps_whole(declared):
    env = PotentialShaping(Clock(dtype=declared), lambda state: state[0] - 1.7e9, gamma=1.0, weight=1.0)
    env.reset(seed=0)
    assert env.step({"a": 0, "b": 0})[4]["a"]["bonus"] == 1 and env.state() in env.state_space


def test_solar_shaping_learns_from_timestamps_as_from_seconds(brief_potentials):
    found = []
    for origin in (0.0, 1.7e9):
        env = SolarShaping(Clock(origin), throttle=None, gate=None)
        found.append(record(AsLearner(env), always(a=1, b=1), 33).rewards[-6:, 0])
    assert found[0].std() > 0.01
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.parametrize(("bootstraps", "last"), [(True, 0.5 * 8 - 8), (False, -8)])
@pytest.mark.parametrize("b_dies_at", [2, 4])
def test_an_agent_that_is_truncated_early_keeps_its_potential(bootstraps, last, b_dies_at):
    options = {"gamma": 0.5, "weight": 1.0, "learner_bootstraps": bootstraps}
    raw = record(Leaving(b_dies_at), episodes=1)
    played = record(AsLearner(PotentialShaping(Leaving(b_dies_at), lambda _: 8.0, **options)), episodes=1)
    for data in (played, shape_dataset(raw, lambda _: 8.0, **options)):
        bonuses = data.rewards - raw.rewards
        assert bonuses[:2, 0].tolist() == [-4, last] and bonuses[-1, 1] == -8

    batch = RunningEpisodes(lambda _: 8.0, **options)
    batch.env, going = None, np.ones(1, bool)
    batch._prepare(1, raw.spec, None, None, None)
    views = [
        (raw.observations[[frame]], {"state": raw.states[[frame]], "alive": raw.alive[[frame]]}) for frame in (1, 2)
    ]
    views[1][1]["alive"][0, 0] = False
    batch._begin(going, views[0])
    notes = batch._advance(going, views[1], None, raw.rewards[[1]], np.array([raw.terminated[[1]], raw.truncated[[1]]]))
    assert notes[1][0, 0] == last
