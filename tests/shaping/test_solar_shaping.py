from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from mpe2 import simple_reference_v3

from conformance import check_conformance, shortened
from fitted import barely_fitted, logs
from learning import AsLearner
from marl_wm_envs import (
    ConfigError,
    CooperativePotential,
    DataError,
    Layout,
    LearnedPotential,
    Slot,
    SolarShaping,
    StepsPotential,
    TaskStream,
    WorldModelEnv,
    make,
    record,
)
from toys import Corridor, Mixed


class Paying(Corridor):
    def __init__(self, unit):
        super().__init__()
        self.unit = unit

    def advance(self, actions):
        rewards, ended = super().advance(actions)
        return {agent: self.unit * reward for agent, reward in rewards.items()}, ended


WALKERS = [Slot("a", "walker", "x"), Slot("b", "walker", "x")]
LAYOUT = Layout({"a": WALKERS, "b": WALKERS[::-1]}, WALKERS, position="x")


def bonuses(env, episodes):
    shaped, raw = (record(AsLearner(played), None, episodes, seed=0) for played in (env, deepcopy(env.env)))
    return shaped.rewards - raw.rewards


@pytest.mark.parametrize("data", [None, logs("foraging", 30)])
def test_conformance(data, brief_potentials):
    inner = shortened("lbf/5x5-2p-1f", 6)

    def make_env(render_mode=None):
        """A seed fixes an episode given the gate, which this one holds still."""
        env = SolarShaping(inner(render_mode), data=data, throttle=None)
        env.gate.load_state_dict(env.gate.state_dict() | {"is_open": True, "frozen": True})
        return env

    check_conformance(make_env)


@pytest.mark.filterwarnings("error")
def test_it_throttles_only_where_it_has_a_model():
    assert SolarShaping(Corridor()).throttle is None
    model = barely_fitted("corridor")
    for env in (SolarShaping(WorldModelEnv(model)), SolarShaping(Corridor(), model=model)):
        assert env.reset(seed=0)[1]["a"]["throttle"] < 1


@pytest.mark.parametrize("make_env", [Mixed, lambda: simple_reference_v3.parallel_env(max_cycles=4)])
def test_it_shapes_an_unknown_environment_once_returns_stagnate(make_env):
    env = SolarShaping(make_env(), throttle=None)
    shaped, raw = (record(AsLearner(played), None, 200, seed=0) for played in (env, make_env()))
    changed = np.add.reduceat(abs(shaped.rewards - raw.rewards).sum(1), raw.first_steps) > 0
    assert not changed[:128].any() and changed[128:].any() and isinstance(env.potential, LearnedPotential)


def test_it_learns_from_the_episodes_of_all_its_copies(brief_potentials):
    env = SolarShaping(Corridor(), gamma=0.8, throttle=None)
    for seed, copy in enumerate([deepcopy(env) for _ in range(16)]):
        record(AsLearner(copy), None, 16, seed)
    env.reset()
    assert env.potential(np.array([4, 3])) > 0.1 + env.potential(np.array([1, 0]))


@pytest.mark.parametrize("given", [{}, {"layout": LAYOUT}, {"data": True}, {"data": True, "layout": LAYOUT}])
def test_the_bonus_follows_the_rewards_scale(given, brief_potentials):
    found, data = [], logs("corridor")
    for unit in (1, 1024):
        own = given | ({"data": replace(data, rewards=unit * data.rewards)} if "data" in given else {})
        found.append(bonuses(env := SolarShaping(Paying(unit), throttle=None, **own), 170) / unit)
    without_logs = CooperativePotential if "layout" in given else LearnedPotential
    assert (
        type(env.potential) is (StepsPotential if "data" in given else without_logs) and 0.05 < abs(found[0]).max() < 2
    )
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("native", [False, True])
def test_each_task_of_a_stream_gets_its_own_potential(native):
    env = SolarShaping(TaskStream(["grid-cn/2", "cn/3"], native=native), throttle=None)
    record(AsLearner(env), None, 33)
    sparse = env.weight
    env.set_task(1)
    assert not env.reset()[1]["agent_0"]["gate"] and env.potential(env.state()) == 0
    record(AsLearner(env), None, 33)
    assert env.weight > 10 * sparse > 0


def test_faults_are_named():
    for options, error, words in [
        ({"data": logs("corridor", 30)}, DataError, "the data has"),
        ({"data": "logs.h5"}, ConfigError, "Dataset.load"),
        ({"layout": LAYOUT}, ConfigError, "Layout describes the agents"),
        ({"weight": 1}, ConfigError, "takes no weight"),
        ({"model": "model.safetensors"}, ConfigError, "WorldModel.load"),
    ]:
        with pytest.raises(error, match=words):
            SolarShaping(make("cn/2"), throttle=None, **options).reset()
