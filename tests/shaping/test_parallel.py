import subprocess
import sys
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4

from conformance import check_conformance, episode, same, shortened
from fitted import always, barely_fitted, logs
from learning import AsLearner
from marl_wm_envs import (
    ConfigError,
    CooperativePotential,
    CutoffThrottle,
    DataError,
    ExponentialThrottle,
    PlateauGate,
    PotentialShaping,
    TaskStream,
    WorldModelEnv,
    evaluate,
    make,
)
from toys import Corridor, Mixed, walk_right

STAY = {"a": 0, "b": 0}


def total(state):
    return float(np.sum(state))


def open_gate(**options):
    gate = PlateauGate(threshold=0.0, **options)
    gate.update([0, 0], paired=False), gate.update([0, 0], paired=False)
    return gate


def imagined(render_mode=None):
    return WorldModelEnv(barely_fitted("navigation"), horizon=4, render_mode=render_mode)


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (shortened("lbf/5x5-2p-1f", 6), {}),
        (shortened("cn/2", 4), {"gate": PlateauGate(), "mode": "paper"}),
        (imagined, {"throttle": ExponentialThrottle()}),
        (imagined, {"throttle": CutoffThrottle(), "mode": "paper"}),
        (lambda render_mode: TaskStream([partial(imagined, render_mode), "cn/3"], render_mode=render_mode), {}),
    ],
)
def test_conformance(inner, options):
    check_conformance(lambda render_mode=None: PotentialShaping(inner(render_mode=render_mode), total, **options))


def test_rewards_and_infos_by_hand():
    env = PotentialShaping(Corridor(), total, gamma=0.5, weight=2.0)
    env.reset(seed=0)
    env.unwrapped.cells[:] = 3
    env.step(STAY)
    assert env.step({"a": 2, "b": 0})[1] == {"a": 7 - 12, "b": 7 - 12}
    _, rewards, _, _, infos = env.step({"a": 0, "b": 2})
    assert rewards["a"] == 1 - 14
    assert [infos["a"][key] for key in ("raw_reward", "bonus", "gate", "throttle")] == [1, -14, 1, 1]


@pytest.mark.parametrize("mode", ["invariant", "paper"])
def test_a_closed_gate_and_evaluation_leave_the_very_same_rewards(mode):
    class Odd(Corridor):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, paid, *rest

    paid = {"a": -0.0, "b": np.float32(0.1)}
    closed, evaluating = (PotentialShaping(Odd(), total, gate=g, mode=mode) for g in (PlateauGate(), None))
    evaluating.training = False
    for env in (closed, evaluating):
        env.reset(seed=0)
        _, rewards, _, _, infos = env.step(STAY)
        assert rewards["a"] is paid["a"] and rewards["b"] is paid["b"] and not infos["a"]["gate"]


def test_without_a_state_the_observations_are_joined_with_zeros_for_the_dead():
    seen = []
    env = PotentialShaping(Mixed(), lambda state: seen.append(state) or 0.0)
    env.reset(seed=0)
    while env.agents:
        observations = env.step({"walker": 2, "pusher": np.zeros(1)})[0]
    assert seen[-1].tolist() == [0, 0, observations["pusher"][0]] and seen[0][1] == seen[0][2] != 0
    assert all(state in env.state_space for state in seen)


def test_a_plain_potential_needs_no_spaces_that_we_support():
    class Camera(Corridor):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (8, 8, 3), np.uint8)

    assert evaluate(AsLearner(PotentialShaping(Camera(), total)), walk_right, 3).mean != 1


def test_an_environment_that_we_have_never_seen():
    bare, env = (
        simple_speaker_listener_v4.parallel_env(),
        PotentialShaping(simple_speaker_listener_v4.parallel_env(), total),
    )
    bare.reset(seed=0), env.reset(seed=0)
    before, actions = total(bare.state()), dict.fromkeys(bare.agents, 1)
    raw, shaped = bare.step(actions)[1], env.step(actions)[1]
    assert shaped == pytest.approx({a: r + 0.1 * (0.99 * total(bare.state()) - before) for a, r in raw.items()})


def test_the_wrapper_feeds_raw_returns_of_whole_training_episodes_only():
    env = PotentialShaping(Corridor(), total, gate=(gate := PlateauGate(training_episodes=3)))
    evaluate(AsLearner(env), walk_right, 14)
    env.reset(), env.step(STAY)
    env.training = False
    assert evaluate(AsLearner(env), walk_right, 9).mean == 1
    state = gate.state_dict()
    assert gate.is_open and state["returns"] == [[1, 1, 1]] * 4 and state["pending"] == [[1], [1]]
    env.training = True
    assert evaluate(AsLearner(env), walk_right, 1).mean != 1 and gate.state_dict()["returns"][-1] == [1, 1, 1]


def test_a_new_task_restarts_the_gate_once_for_all_copies_but_a_visit_does_not():
    env = PotentialShaping(TaskStream(["cn/2", "cn/3"]), total, gate=(gate := open_gate(training_episodes=2)))
    behind, still = deepcopy(env), always(agent_0=0, agent_1=0, agent_2=0)

    def is_open(env):
        return env.reset()[1]["agent_0"]["gate"]

    assert is_open(env) and is_open(behind)
    env.training = False
    env.set_task(1)
    assert not is_open(env) and gate.is_open
    env.training = True
    assert is_open(env) and env.task_index == 0
    env.set_task(1)
    assert not is_open(env) and gate.checkpoints == 0
    evaluate(AsLearner(env), still, 2), evaluate(AsLearner(env), still, 2), evaluate(AsLearner(behind), still, 4)
    assert gate.checkpoints == 2 and is_open(env) and not is_open(behind)
    behind.set_task(1)
    assert is_open(behind)


def test_the_throttle_reads_a_wrapped_model_also_in_a_stream_and_a_model_that_watches():
    model, throttle = barely_fitted("navigation"), ExponentialThrottle(3.0)
    stream = TaskStream([imagined, "cn/3"])
    for env in (imagined(), stream, make("cn/2")):
        shaped = PotentialShaping(env, total, throttle=throttle, model=None if hasattr(env, "imagined") else model)
        first = episode(shaped, 0)[0]
        bare = episode(imagined() if env is stream else env, 0)[0]
        arrays = bare.state[None], np.array([list(bare.observations.values())]), np.ones((1, 2, 5)), np.ones((1, 2))
        assert 0.05 < first.infos["agent_0"]["throttle"] == pytest.approx(throttle(model.uncertainty(*arrays)[0]), 1e-4)
    stream.set_task(1)
    assert PotentialShaping(stream, total, throttle=throttle).reset()[1]["agent_0"]["throttle"] == 1


def test_paper_mode_throttles_by_the_steps_own_uncertainty():
    for moment in episode(PotentialShaping(imagined(), total, throttle=ExponentialThrottle(), mode="paper"), 0)[1:]:
        assert moment.infos["agent_0"]["throttle"] == np.exp(-moment.infos["agent_0"]["uncertainty"]) < 1


def test_shaping_leaves_an_imagined_episode_as_it_was():
    shaped = episode(PotentialShaping(imagined(), total, throttle=ExponentialThrottle()), 0)
    assert same([moment.state for moment in shaped], [moment.state for moment in episode(imagined(), 0)])


def test_faults_are_named():
    other = CooperativePotential(logs("navigation", 30))
    for env, potential, options, error, words in [
        (Corridor(), lambda state: np.nan, {"gate": PlateauGate()}, DataError, "potential is NaN"),
        (Corridor(), lambda state: state, {}, ConfigError, "one number"),
        (Corridor(), lambda state: None, {}, ConfigError, "one number"),
        (Corridor(), 3, {}, ConfigError, "function of the state"),
        (Corridor(), other, {}, DataError, "reads a state of 12"),
        (Corridor(), total, {"throttle": ExponentialThrottle()}, ConfigError, "source of uncertainty"),
        (Corridor(), total, {"throttle": CutoffThrottle(), "mode": "paper"}, ConfigError, "source of uncertainty"),
        (Corridor(), total, {"throttle": CutoffThrottle}, ConfigError, r"ExponentialThrottle\(\)"),
        (Corridor(), total, {"throttle": np.exp, "model": barely_fitted("navigation")}, DataError, "the model has"),
        (imagined(), total, {"throttle": lambda u: np.nan}, DataError, "throttle is nan"),
        (Corridor(), total, {"mode": "fast"}, ConfigError, "mode"),
        (Corridor(), total, {"gamma": 1.5}, ConfigError, "gamma"),
        (gymnasium.make_vec("CartPole-v1"), total, {}, ConfigError, "VectorShaping"),
    ]:
        with pytest.raises(error, match=words):
            evaluate(AsLearner(PotentialShaping(env, potential, **options)), always(**STAY, agent_0=0, agent_1=0), 1)


def test_shaping_imports_no_torch():
    program = """
import sys
from marl_wm_envs import PlateauGate, PotentialShaping, SolarShaping, make
gated = PotentialShaping(make("cn/2"), sum, gate=PlateauGate(training_episodes=2))
for env in [gated] * 9 + [SolarShaping(make("cn/2"), throttle=None)] * 34:
    env.reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 0))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
