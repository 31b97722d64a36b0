"""Files of every released format open, and do what they did. tools/make_fixtures.py stores a new version's."""

import json
from pathlib import Path

import pytest

from marl_wm_agents import load_agent
from marl_wm_envs import Dataset, WorldModelEnv, evaluate
from marl_wm_envs.data import storage
from marl_wm_envs.shaping import gate
from marl_wm_envs.training import checkpoint
from stored import behaviour

HERE = Path(__file__).parent
FILES = sorted(path for path in HERE.glob("format-*/*") if path.name != "expected.json")
AGENTS = [path for path in FILES if path.suffix == ".safetensors" and not path.stem.endswith(("model", "potential"))]


def named(path):
    return f"{path.parent.name}/{path.name}"


def test_every_format_version_is_stored():
    newest = max(storage.VERSION, checkpoint.VERSION, gate.VERSION)
    assert {path.parent.name for path in AGENTS} == {f"format-{version}" for version in range(1, newest + 1)}


@pytest.mark.parametrize("path", FILES, ids=named)
def test_a_stored_file_does_what_it_did(path):
    expected = json.loads(path.with_name("expected.json").read_bytes())[path.name]
    assert len(set(expected)) > 1 and behaviour(path) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("path", AGENTS, ids=named)
def test_a_stored_agent_learns_on_and_plays_in_the_stored_model(path, unfused):
    agent, env = load_agent(path, "cpu"), WorldModelEnv.from_checkpoint(path.with_name("model.safetensors"), horizon=3)
    before, data = len(agent.metrics), Dataset.load(path.with_name("data.h5"))
    agent.learn(
        env.model if path.stem == "mappo" else data, 1, **({"model": env.model} if path.stem == "solar" else {})
    )
    assert len(agent.metrics) > before and evaluate(env, agent, 1).lengths[0] > 0


@pytest.mark.parametrize("path", [path for path in AGENTS if path.stem == "solar"], ids=named)
def test_a_stored_solar_agent_draws_its_history(path, tmp_path):
    (agent := load_agent(path, "cpu")).draw(tmp_path / "shaping.png")
    assert agent.history[0]["strength"] == 1 and (tmp_path / "shaping.png").stat().st_size
