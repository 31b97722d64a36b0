"""Every command takes an agent and a kind of model as module:Class, with their flags."""

import json
from pathlib import Path

import pytest

from fitted import logs
from marl_wm_agents.cli import main

AGENT, DYNAMICS = "own_agent:RecurrentQMIX", "own_dynamics:GRUDynamics"

pytestmark = pytest.mark.usefixtures("unfused")


@pytest.fixture(autouse=True)
def _beside_the_examples(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "examples")


def run(line, out):
    assert main([*line.split(), "--out", str(out)]) == 0
    return json.loads((out / "summary.json").read_bytes())


def test_from_logs_to_a_score(tmp_path, capsys):
    logs("foraging", 30).save(data := tmp_path / "data.h5")
    model, agent = tmp_path / "model/model.safetensors", tmp_path / "agent/agent.safetensors"
    assert run(f"fit {data} --dynamics {DYNAMICS} --updates 2 --members 2", model.parent)["config"]["members"] == 2
    (config := tmp_path / "train.toml").write_text(f'method = "{AGENT}"\n[recurrentqmix]\nrollout-episodes = 4\n')
    flags = f"--config {config} --recurrentqmix.alpha 0.5 --updates 2 --model {model} --dynamics {DYNAMICS}"
    settings = run(f"train {data} {flags}", agent.parent)["config"]
    assert (settings["alpha"], settings["rollout_episodes"]) == (0.5, 4)
    both = f"--method {AGENT} --dynamics {DYNAMICS} --episodes 2"
    assert len(run(f"evaluate {agent} --model {model} {both}", tmp_path / "score")["returns"]) == 2
    assert main(["evaluate", str(agent), "--out", str(tmp_path / "refused")]) == 1
    assert "--method module:RecurrentQMIX" in capsys.readouterr().err


def test_along_a_stream(tmp_path):
    flags = "--episodes 3 --updates 2 --evaluations 1 --evaluation-episodes 2 --recurrentqmix.width 8"
    summary = run(f"stream grid-cn/2 grid-cn/3 --method {AGENT} {flags}", tmp_path)
    assert summary["config"]["width"] == 8 and len(summary["scores"]) == 2 and (tmp_path / "agent.safetensors").exists()


def test_it_shares_a_sweeps_table_with_solar(tmp_path):
    sizes = "--episodes 6 --evaluations 1 --evaluation-episodes 1 --final-episodes 2 --model.updates 2 --seeds 0"
    own = "--recurrentqmix.updates 2 --solar.updates 2 --solar.rollout-episodes 4 --solar.gate-episodes 2"
    rows = run(f"sweep --tasks grid-cn/2 --methods solar {AGENT} {sizes} {own} --workers 1", tmp_path)["rows"]
    assert [row["method"] for row in rows] == ["solar", AGENT] and AGENT in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize("command", ["train", "stream", "sweep"])
def test_help_shows_a_methods_flags_only_on_request(command, capsys):
    def shown(*flags):
        with pytest.raises(SystemExit):
            main([command, *flags, "--help"])
        return capsys.readouterr().out

    common, own = shown(), shown("--method", AGENT)
    assert "--evaluations" in common and "--cql." not in common + own and "--comad." not in common + own
    assert "--recurrentqmix.alpha" in own and "actions that the logs did not take" in " ".join(own.split())


def test_a_class_that_is_named_like_a_baseline_keeps_its_own_flags(tmp_path, monkeypatch):
    (tmp_path / "namesake.py").write_text("from own_agent import RecurrentQMIX\nclass IQL(RecurrentQMIX): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path.cwd())
    logs("foraging", 30).save(data := tmp_path / "data.h5")
    summary = run(f"train {data} --method namesake:IQL --iql.alpha 0.5 --updates 2", tmp_path / "agent")
    assert summary["config"]["alpha"] == 0.5 and "expectile" not in summary["config"]
