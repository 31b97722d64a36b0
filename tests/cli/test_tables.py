"""The commands on a table."""

import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import tanks
from marl_wm_agents import load_agent
from marl_wm_agents.cli import main
from marl_wm_envs import WorldModel, make, record

FLAGS = " ".join(f"--table.{name} {column}" for name, column in tanks.COLUMNS.items())


def run(line):
    return main(shlex.split(line))


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_table(tmp_path, monkeypatch, unfused):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    tanks.run(None, 30).drop(columns="trial").to_csv("logs.csv", index=False)


def test_from_a_table_to_a_verdict_and_an_exported_policy():
    Path("pump_rules.py").write_text("def never(observations, infos):\n    return dict.fromkeys(observations, 'off')\n")
    assert run(f"fit logs.csv {FLAGS} --table.exogenous rain --updates 30 --out .") == 0
    assert run("report model.safetensors logs.csv --out report") == 0
    assert "east's level" in Path("report/report.txt").read_text(encoding="utf-8")
    assert run("train logs.csv --model model.safetensors --updates 2 --cql.rollout-episodes 4 --out agent") == 0
    assert load_agent("agent/agent.safetensors").spec.feature_names["west"] == ("level", "rain")
    assert run("export agent/agent.safetensors --out live") == 0
    policies = "cql=agent/agent.safetensors live/policy.onnx never=pump_rules:never random"
    assert run(f"compare model.safetensors logs.csv --policies {policies} --refits 2 --episodes 30 --out verdict") == 0
    found = json.loads(Path("verdict/comparison.json").read_text())["policies"]
    assert set(found) == {"cql", "live/policy.onnx", "never", "random"} and found["never"]["gain"] < 0


def test_a_wide_table():
    table = pd.read_csv("logs.csv").pivot(index=["run", "step"], columns="tank")
    table.set_axis([f"{name} of {tank}" for name, tank in table.columns], axis=1).to_csv("wide.csv")
    flags = "--table.action 'pump of {}' --table.reward 'reward of {}' --table.observations 'level of {}'"
    assert run(f"fit wide.csv --table.agents east west {flags} --table.episode run --updates 2 --out .") == 0
    names = WorldModel.load("model.safetensors").spec.feature_names
    assert names == {"east": ("level of east",), "west": ("level of west",)}


def test_a_sweep_on_a_table_of_a_built_in_task():
    logs = record(make("cn/2"), None, 4, seed=0)
    table = pd.DataFrame(logs.observations[logs.step_frames].reshape(2 * logs.n_transitions, -1))
    columns = {"who": list(logs.spec.agents) * logs.n_transitions, "a": logs.actions.ravel(), "r": logs.rewards.ravel()}
    table.assign(game=logs.step_episodes.repeat(2), **columns).to_csv("cn.csv", index=False)
    flags = "--table.agent who --table.episode game --table.action a --table.reward r --bc.updates 2 --evaluations 1"
    assert run(f"sweep --tasks cn/2 --data cn.csv {flags} --methods bc --seeds 0 --final-episodes 2 --out .") == 0
    assert "cn/2" in Path("table.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit logs.csv", "--table.action"),
        (f"fit logs.csv {FLAGS} --table.exogenous Rain", "Did you mean 'rain'"),
        ("fit data.h5 --table.action pump", "data.h5 is neither"),
        ("compare model.safetensors logs.csv", "--policies"),
    ],
)
def test_refusals(line, message, capsys):
    assert run(line) == 1 and message in capsys.readouterr().err
