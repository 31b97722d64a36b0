"""MAPPO in a run's folder: it resumes shaping and streams exactly, and never takes over another environment's run."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from fitted import barely_fitted
from marl_wm_agents import MAPPO, MAPPOConfig
from marl_wm_envs import (
    ConfigError,
    PlateauGate,
    PotentialShaping,
    Run,
    SolarShaping,
    TaskStream,
    VectorWorldModelEnv,
    WorldModelEnv,
)
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.policy import BatchPolicy
from toys import Coin, Corridor, Delayed

pytestmark = pytest.mark.usefixtures("unfused")


def learn(env, run, rounds=1, stop=None, **options):
    def after_round(agent):
        if len(agent.metrics) == stop:
            raise KeyboardInterrupt

    config = MAPPOConfig(steps=21 * rounds, episodes=3, rollout_steps=7, epochs=1, minibatches=1, width=8)
    return MAPPO(config, device="cpu").learn(env, run=run, after_round=after_round, **options)


def quick_gate():
    return PlateauGate(threshold=100.0, training_episodes=2)


def solar(env):
    return SolarShaping(env, throttle=None, gate=quick_gate())


def sharing_factory():
    gate = quick_gate()
    return lambda: PotentialShaping(Coin(), sum, weight=1.0, gate=gate)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: solar(Corridor()),
        lambda: lambda: solar(Coin()),
        sharing_factory,
        lambda: solar(TaskStream([Corridor, Coin], steps_per_task=25)),
        lambda: TaskStream([Corridor, lambda: PotentialShaping(Coin(), sum, gate=quick_gate())], steps_per_task=5),
    ],
    ids=["copies", "a gate each", "a factory with one gate", "around a stream", "within a stream"],
)
def test_shaping_and_streams_resume_bit_for_bit(make_env, tmp_path, brief_potentials, monkeypatch):
    monkeypatch.setattr("marl_wm_envs.shaping.solar.FIRST_FIT", 2)
    whole = learn(make_env(), None, 10).metrics
    for stop in (4, 8):
        with pytest.raises(KeyboardInterrupt):
            learn(make_env(), Run(tmp_path, checkpoint_seconds=0), 10, stop)
    assert learn(make_env(), tmp_path, 10).metrics == whole


def test_the_gate_that_a_run_has_moved_resumes_it_and_another_does_not(tmp_path):
    def env(gate):
        return PotentialShaping(Coin(), sum, weight=1.0, gate=gate)

    whole, gate, opened = quick_gate(), quick_gate(), quick_gate()
    metrics = learn(env(whole), None, 6).metrics
    with pytest.raises(KeyboardInterrupt):
        learn(env(gate), Run(tmp_path, checkpoint_seconds=0), 6, 3)
    gate.save(tmp_path / "gate.json")
    for moved in (gate, PlateauGate.load(tmp_path / "gate.json")):
        assert learn(env(moved), tmp_path, 6).metrics == metrics and moved.state_dict() == whole.state_dict()
    opened.update([0], paired=False), opened.update([0], paired=False)
    with pytest.raises(ConfigError, match="gates_at_the_start"):
        learn(env(opened), tmp_path, 6)


class Prized(Delayed):
    """Has a setting that random play does not show."""

    def __init__(self, prize):
        super().__init__()
        self.prize = prize


class Noisy(Delayed):
    """No seed fixes what it pays, or with `rarely` one step in 200 of it."""

    def __init__(self, rarely=False):
        super().__init__()
        self.rarely = rarely

    def advance(self, actions):
        noise = np.random.default_rng().random()
        return dict.fromkeys(self.names, noise < 0.005 if self.rarely else noise), super().advance(actions)[1]


class Stubborn(BatchPolicy):
    def __init__(self, action):
        (env := Delayed()).reset()
        super().__init__(describe(env)[0])
        self.action, self.calls = action, 0

    def act_batch(self, observations, masks):
        self.calls += 1
        return np.full(observations.shape[:2], self.action)


def edited(env, **attributes):
    vars(env).update(attributes)
    return env


def imagined(**options):
    return VectorWorldModelEnv(barely_fitted("corridor"), 2, autoreset_mode="same-step", **options)


@pytest.mark.parametrize(
    ("make_env", "ours", "other", "cause"),
    [
        (lambda jumps: edited(Coin(), jumps=jumps), (0.6, 0.3, 0.1), (0.1, 0.3, 0.6), "observations_of_random_play"),
        (lambda horizon: edited(Noisy(), horizon=horizon), 10, 9, "_of_random_play"),
        (Prized, 1.0, 2.0, "prize was 1.0 and is now 2.0"),
        (lambda prize: partial(Prized, prize), 1.0, 2.0, "prize"),
        (lambda weight: PotentialShaping(Coin(), sum, weight=weight), 1.0, 2.0, "weight"),
        (lambda table: PotentialShaping(Coin(), lambda s: table[int(s[0])]), [0, 1, 2], [0, 1, 3], "potentials_of"),
        (lambda window: SolarShaping(Coin(), throttle=None, gate=PlateauGate(window)), 3, 4, "gate.window"),
        (lambda prize: TaskStream([Coin, partial(Prized, prize)], 50), 1.0, 2.0, "task_1.*prize"),
        (lambda steps: TaskStream([Coin, Delayed], steps), 50, 60, "stream"),
        (lambda pessimism: imagined(pessimism=pessimism), None, 1.0, "pessimism"),
        (lambda pay: imagined(reward_fn=lambda states, *_: pay * states[:, 0]), 1.0, 2.0, "reward_fn.pay"),
        (lambda most: WorldModelEnv(barely_fitted("corridor"), max_uncertainty=most, horizon=2), None, 1, "max_unc"),
    ],
)
def test_another_environments_folder_is_refused(make_env, ours, other, cause, tmp_path):
    assert learn(make_env(ours), tmp_path).metrics == learn(make_env(ours), tmp_path).metrics
    with pytest.raises(ConfigError, match=f"another run: .*{cause}"):
        learn(make_env(other), tmp_path)


def test_another_teacher_makes_another_run(tmp_path):
    teacher = Stubborn(0)
    assert learn(Delayed(), tmp_path, teacher=teacher).metrics == learn(Delayed(), tmp_path, teacher=teacher).metrics
    for other in (Stubborn(1), None):
        with pytest.raises(ConfigError, match="teacher"):
            learn(Delayed(), tmp_path, teacher=other)


@pytest.mark.parametrize("rarely", [False, True])
def test_an_environment_that_no_seed_fixes_is_known_again(rarely, tmp_path):
    first = learn(Noisy(rarely), tmp_path).metrics
    assert all(learn(Noisy(rarely), tmp_path).metrics == first for _ in range(4))


def test_another_process_knows_the_environment_again(tmp_path):
    learn(sharing_factory(), tmp_path)
    program = f"import test_mappo_runs as t; t.learn(t.sharing_factory(), {str(tmp_path)!r}, stop=1)"
    paths = [str(folder) for folder in Path(__file__).parents[:2]]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path += {paths}; {program}"], check=True)
