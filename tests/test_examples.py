"""The scripts in examples/, on small budgets."""

import json
import re
import runpy
from pathlib import Path

import pytest

from fitted import barely_fitted, logs
from marl_wm_agents import run_stream
from marl_wm_envs import TaskStream, WorldModel, evaluate

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed(capsys, monkeypatch):
    """Runs an example with short evaluations, and gives the decimal numbers of each line that it printed."""

    def evaluate_briefly(env, policy, episodes=100, seed=0):
        return evaluate(env, policy, min(episodes, 10), seed)

    monkeypatch.setattr("marl_wm_envs.evaluate", evaluate_briefly)

    def run(name, **arguments):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**arguments)
        lines = capsys.readouterr().out.splitlines()
        return [[float(number) for number in re.findall(r"-?\d+\.\d+", line)] for line in lines]

    return run


@pytest.fixture
def demo_run(tmp_path):
    logs("foraging", 30).save(tmp_path / "data.h5")
    barely_fitted("foraging").save(tmp_path / "model.safetensors")
    return tmp_path


def test_plain_arrays_finds_a_better_controller(printed):
    logged, imagined = printed("plain_arrays", steps=5000, updates=150)[-1]
    assert logged / 2 < imagined < 0


def test_logs_to_policy(printed, unfused):
    returns = printed("logs_to_policy", task="cn/2", episodes=6, updates=2)[-1]
    assert len(returns) == 3 and max(returns) < 0


def test_what_if(printed, demo_run):
    rows = printed("what_if", run=demo_run)
    assert len(rows) == 7 and all(0 <= uncertainty <= 1 for _, uncertainty in rows)


def test_sb3_ppo(printed, demo_run):
    _, real = printed("sb3_ppo", run=demo_run, agent_steps=1)[-1]
    assert 0 <= real < 0.9


def test_solar_from_logs(printed, demo_run, unfused, monkeypatch):
    fitted = barely_fitted("foraging")
    monkeypatch.setattr(WorldModel, "fit", lambda *_, **__: fitted)  # agents/test_solar.py has it fit its own
    returns = printed(
        "solar_from_logs", task="lbf/5x5-2p-1f", logs=demo_run / "data.h5", updates=2, out=demo_run / "out"
    )
    assert len(returns[-1]) == 3 and (demo_run / "out" / "shaping.png").exists()


def test_comad_stream(printed, tmp_path, monkeypatch):
    monkeypatch.setattr("marl_wm_envs.streams.stream.DEFAULT_EPISODES", 5)
    performance, forgetting = printed("comad_stream", stream="grid-cn/2", updates=1, out=tmp_path)[-1]
    assert 0 < performance <= 100 and forgetting == 0 and (tmp_path / "stream.png").exists()


def test_own_method_learns_and_keeps_conflicting_tasks():
    stream = TaskStream(["lbf/bottom-hidden", "lbf/right-hidden"])
    learner = runpy.run_path(str(EXAMPLES / "own_method.py"))["ChainOfClones"]()
    assert run_stream(learner, stream, datasets=stream.datasets("expert", episodes=100), updates=500).performance > 90


@pytest.mark.parametrize("name", ["sb3_stream", "torchrl_ppo"])
def test_trainers_in_a_model(name, printed, unfused):
    stored = Path(__file__).parent / "compatibility" / "format-1" / "model.safetensors"
    (real,) = printed(name, checkpoint=stored, steps=16, episodes=5)[-1]
    assert 0 <= real <= 1


def test_sb3_shaping(printed):
    (real,) = printed("sb3_shaping", agent_steps=1)[-1]
    assert 0 <= real < 0.9


def test_table_to_verdict(printed, tmp_path):
    """By hand: a thermostat holds a room near its setting, so each degree towards 21 gains about 24 a day."""
    printed("table_to_verdict", out=tmp_path, days=30, updates=100, episodes=20)
    found = json.loads((tmp_path / "comparison.json").read_text())["policies"]
    cold, mild, warm = (found[f"heat below {below} °C"] for below in (17, 19, 21))
    assert cold["gain"] < 0 < mild["gain"] == pytest.approx(20, abs=8) and warm["low"] < 45 < warm["high"]
