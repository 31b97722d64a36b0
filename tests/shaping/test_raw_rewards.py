"""Whatever measures a policy sees the task's own rewards, and leaves the shaping as it was."""

import pickle
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
import supersuit
from gymnasium.vector import SyncVectorEnv
from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec

from fitted import always, logs
from learning import AsLearner
from marl_wm_envs import (
    DataError,
    Dataset,
    GymShaping,
    PlateauGate,
    PotentialShaping,
    SolarShaping,
    TaskStream,
    VectorShaping,
    evaluate,
    record,
    shape_dataset,
)
from marl_wm_envs.interop import GymView, UniformTeam
from toys import Corridor, Delayed

PRESS = always(a=1, b=1)  # earns 9 in Delayed


def lamps(state):
    return 5 + float(np.sum(state))


def shaped(env=None, **options):
    return PotentialShaping(env or Delayed(), lamps, weight=1.0, **options)


@pytest.mark.parametrize(
    "stack",
    [
        lambda: shaped(shaped()),
        lambda: UniformTeam(shaped()),
        lambda: shaped(UniformTeam(shaped())),
        lambda: aec_to_parallel(parallel_to_aec(shaped())),
        lambda: supersuit.frame_stack_v1(shaped(), 2),
        lambda: shaped(TaskStream([Delayed])),
        lambda: TaskStream([shaped]),
    ],
)
def test_evaluate_and_record_see_through_any_stack(stack):
    env = stack()
    assert evaluate(env, PRESS, 2).returns.tolist() == record(env, PRESS, 2).returns.tolist() == [9, 9]
    assert evaluate(AsLearner(env), PRESS, 1).mean > 9.5


def test_nothing_of_the_shaping_moves_even_after_an_exception():
    env = SolarShaping(stream := TaskStream([Delayed, Delayed], steps_per_task=45), throttle=None)
    evaluate(AsLearner(env), PRESS, 3)
    before = env._store.content(), stream.state_dict()
    evaluate(env, PRESS, 40), record(deepcopy(env), PRESS, 40)
    with pytest.raises(ZeroDivisionError):
        evaluate(env, lambda *_: 1 / 0)
    assert (env._store.content(), stream.state_dict()) == before and env.training and stream.training
    evaluate(AsLearner(env), PRESS, 1)
    assert env.gate.state_dict()["pending"] == [[9]] * 4 and stream.state_dict()["steps"] == 40


def test_a_copy_trains_on_while_another_is_evaluated():
    env = shaped(gate=PlateauGate(training_episodes=100))
    learner = deepcopy(env)
    learner.reset()

    def policy(observations, infos):
        learner.step({"a": 0, "b": 0}) if learner.agents else learner.reset()
        return PRESS(observations, infos)

    assert evaluate(env, policy, 3).mean == 9 and env.gate.state_dict()["pending"] == [[0], [0]]


@pytest.mark.parametrize("one_gate", [False, True])
def test_shaping_twice_feeds_each_raw_return_once(one_gate):
    gate = PlateauGate(threshold=0.0, training_episodes=9)
    gate.update([0], paired=False), gate.update([0], paired=False)
    env = shaped(shaped(gate=gate if one_gate else None, gamma=0.5), gate=gate, gamma=0.5)
    evaluate(AsLearner(env), PRESS, 2)
    env.reset()
    _, rewards, _, _, infos = env.step({"a": 0, "b": 0})
    assert (rewards["a"], infos["a"]["raw_reward"], infos["a"]["bonus"]) == (-5, 0, -5)
    assert gate.state_dict()["pending"] == [[9], [9]]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_shaping_twice_in_gymnasium(mode):
    def pole(**options):
        return GymShaping(gymnasium.make("CartPole-v1", max_episode_steps=2), lambda _: 4.0, gamma=0.5, **options)

    gate, single = PlateauGate(training_episodes=9), GymShaping(pole(weight=1.0), lambda _: 2.0, gamma=0.5, weight=1.0)
    single.reset(seed=0)
    _, reward, _, _, info = single.step(0)
    assert (reward, info["raw_reward"], info["bonus"]) == (-2, 1, -3)
    envs = VectorShaping(SyncVectorEnv([partial(pole, weight=1.0)] * 2, autoreset_mode=mode), sum, gate=gate)
    envs.reset(seed=0), envs.step([0, 0])
    _, rewards, _, _, info = envs.step([0, 0])
    assert [part.tolist() for part in (rewards, info["raw_reward"], info["bonus"])] == [[-1, -1], [1, 1], [-2, -2]]
    assert gate.state_dict()["pending"] == [[2], [2]]


def test_the_switch_reaches_shaping_within_gymnasiums_wrappers():
    single = GymShaping(GymView(shaped()), lamps)
    batch = VectorShaping(SyncVectorEnv([lambda: GymView(shaped())] * 2), lamps)
    for env, actions in ((single, [0, 0]), (batch, np.zeros((2, 2), int))):
        for env.training in (False, True):
            env.reset()
            _, rewards, _, _, info = env.step(actions)
            assert np.any(rewards) == np.any(info["bonus"]) == env.training


def test_shaped_logs_do_not_pass_for_raw_ones():
    data = logs("corridor", 30)
    for given in (shape_dataset(data, sum), Dataset.join([data, shape_dataset(data, sum)])):
        with pytest.raises(DataError, match="shaped rewards"):
            SolarShaping(Corridor(), data=given, throttle=None)


def test_a_late_copy_never_sets_the_gate_back_but_one_that_kept_up_may_go_back():
    env = shaped(TaskStream([Delayed] * 3), gate=(gate := PlateauGate(threshold=0.0)))
    lagging, pickled = deepcopy(env), pickle.dumps(env)
    lagging.reset()
    env.set_task(2), env.reset()
    gate.update([0]), gate.update([0])
    lagging.set_task(1)
    for late in (lagging, pickle.loads(pickled), shaped(TaskStream([Delayed] * 3), gate=gate)):
        assert not late.reset()[1]["a"]["gate"] and env.reset()[1]["a"]["gate"]
    env.set_task(0), env.reset()
    assert gate.checkpoints == 0 and gate.state_dict()["task"] == 0


def test_a_gate_follows_a_stream_that_moved_while_it_was_frozen():
    env = shaped(TaskStream([Delayed] * 2), gate=(gate := PlateauGate(training_episodes=9)))
    env.reset()
    gate.frozen = True
    env.set_task(1), env.reset()
    gate.frozen = False
    evaluate(AsLearner(env), PRESS, 1)
    assert gate.state_dict()["pending"] == [[9]]


def test_a_slow_fit_does_not_replace_a_later_one(monkeypatch):
    env = SolarShaping(Delayed(), throttle=None)
    other = deepcopy(env)

    def fit(self, spec, experience, updates):
        if self is env:
            evaluate(AsLearner(other), PRESS, 32)
        return {"scale": np.array([1.0 * experience.final.sum()])}

    monkeypatch.setattr(SolarShaping, "_fitted", fit)
    monkeypatch.setattr("marl_wm_envs.shaping.parallel.potential_of", lambda *_: 0.0)
    evaluate(AsLearner(env), PRESS, 32)
    env.reset()
    assert env.weight == 64
