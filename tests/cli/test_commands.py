"""The `marl-wm` command, on budgets too small to learn. benchmarks/ measures what it learns."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from folders import contents
from marl_wm_agents import BC, CQL, load_agent
from marl_wm_agents.cli import main
from marl_wm_agents.cli.messages import explain
from marl_wm_envs import Dataset, WorldModel, evaluate, make, record
from marl_wm_envs.core.policy import NoisyPolicy
from marl_wm_envs.streams.named import STREAMS
from marl_wm_envs.tasks.registry import EXAMPLES


def run(line):
    return main(shlex.split(line))


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with data.h5, model.safetensors and agent.safetensors."""
    out = tmp_path_factory.mktemp("made")
    for line in (
        "record cn/2 --episodes 6 --noise 0.5",
        f"fit {out}/data.h5 --updates 2 --width 8",
        f"train {out}/data.h5 --model {out}/model.safetensors --updates 2 --cql.rollout-episodes 4",
    ):
        assert run(f"{line} --out {out} --overwrite") == 0
    return out


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, unfused):
    monkeypatch.chdir(tmp_path)


def test_the_installed_command_lists_the_tasks():
    listed = subprocess.run([Path(sys.executable).with_name("marl-wm"), "tasks"], capture_output=True, text=True)
    assert all(name in listed.stdout for name in ("lbf/<size>x<size>-<n>p-<n>f[-coop]", "cn/5*", "smac/3m"))
    assert all(name in listed.stdout for name in (*EXAMPLES, *(f"stream {name}," for name, _ in STREAMS)))


def test_the_demo_leaves_files_that_give_its_summary(monkeypatch):
    monkeypatch.setattr("marl_wm_agents.cli.demo.EVALUATION_EPISODES", 10)
    assert run("demo --episodes 12 --updates 2") == 0
    found, data = summary("runs/demo"), Dataset.load("runs/demo/data.h5")
    model, agent = WorldModel.load("runs/demo/model.safetensors"), load_agent("runs/demo/agent.safetensors")
    assert found["data_return"] == data.returns.mean()
    assert found["imagined_return"] == model.rollout(None, agent, None, 10).returns.mean()
    assert 0 <= found["real_return"] < 0.5
    assert agent.algorithm == "SOLAR" and Path("runs/demo/shaping.png").exists()


def test_flags_reach_the_library(made):
    assert Dataset.load(made / "data.h5").n_episodes == 6
    assert WorldModel.load(made / "model.safetensors").config.width == 8
    agent = load_agent(made / "agent.safetensors")
    assert (type(agent), agent.updates_done, agent.config.rollout_episodes) == (CQL, 2, 4)
    assert run(f"train {made}/data.h5 --method bc --bc.updates 3") == 0
    assert repr(load_agent("runs/train/agent.safetensors")) == f"{BC.algorithm}(cn/2: 3 updates)"


def test_flags_change_a_preset_even_to_the_default_value(made):
    assert run(f"fit {made}/data.h5 --preset paper --updates 1 --layers 1 --batch-size 4 --heads 64") == 0
    config = WorldModel.load("runs/fit/model.safetensors").config
    assert (config.width, config.layers, config.heads) == (128, 1, 64)


def test_evaluate_plays_in_the_real_task_or_in_the_model(made):
    agent = made / "agent.safetensors"
    assert run(f"evaluate {agent} --episodes 3 --seed 4") == 0
    assert run(f"evaluate {agent} --episodes 3 --model {made}/model.safetensors") == 0
    assert summary("runs/evaluate")["real_return"] == evaluate(make("cn/2"), load_agent(agent), 3, 4).mean
    assert "real_return" not in summary("runs/evaluate-2")
    assert len(summary("runs/evaluate-2")["returns"]) == 3


def test_report_prints_and_saves(made, capsys):
    assert run(f"report {made}/model.safetensors {made}/data.h5 --agent {made}/agent.safetensors --episodes 2") == 0
    assert "Warning (few-held-out)" in capsys.readouterr().out
    assert sorted(path.suffix for path in Path("runs/report").glob("report.*")) == [".json", ".png", ".txt"]
    assert summary("runs/report")["policy"]["episodes"] == 2


def test_an_agent_can_be_recorded(made):
    assert run(f"record cn/2 --episodes 2 --agent {made}/agent.safetensors") == 0
    played = record(make("cn/2"), NoisyPolicy(load_agent(made / "agent.safetensors"), 0), 2, seed=0)
    assert Dataset.load("runs/record/data.h5").actions.tolist() == played.actions.tolist()


def test_a_quality_is_recorded_with_its_provenance():
    assert run("record grid-cn/3 --quality medium --episodes 5") == 0
    found, data = summary("runs/record"), Dataset.load("runs/record/data.h5")
    assert (found["quality"], found["simulator_version"], found["data_return"]) == ("medium", "1", data.returns.mean())
    assert found["behaviour"] == data.metadata["behaviour"] == "MAPPO guided by the scripted expert"


def test_mappo_trains_in_a_task_or_a_model_and_can_be_recorded(made):
    small = "train --method mappo --mappo.steps 16 --mappo.episodes 2 --mappo.rollout-steps 4"
    assert run(f"{small} --task cn/2") == run(f"{small} --model {made}/model.safetensors") == 0
    assert run("record cn/2 --episodes 1 --agent runs/train-2/agent.safetensors") == 0
    assert Dataset.load("runs/record/data.h5").metadata == {"behaviour": "MAPPO", "training_steps": 16, "noise": 0}


def test_pymarl_logs_go_from_file_to_report(real_logs):
    logs = real_logs / "pymarl/smac-3m-medium.h5"
    assert run(f"fit {logs} --task smac/3m --updates 1 --members 2 --width 8 --held-out 0.01") == 0
    assert run(f"report runs/fit/model.safetensors {logs}") == 0
    assert summary("runs/report")["data"]["held_out_episodes"] == 20


def test_nothing_is_overwritten_unasked(made, capsys):
    before = (made / "data.h5").read_bytes()
    assert run(f"record cn/3 --episodes 1 --out {made}") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (made / "data.h5").read_bytes() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("record cn3", "Did you mean 'cn/3'"),
        ("record cn/2 --noise 2", "noise"),
        ("record cn/2 --seed -1", "seed"),
        ("record cn/2 --device tpu", "unknown device"),
        ("record cn/2 --out {made}/data.h5", "is a file"),
        ("record cn/3 --agent {made}/agent.safetensors", "does not fit"),
        ("record cn/2 --quality poor --noise 0.1", "--quality takes neither"),
        ("record lbf/9x9-2p-1f --quality poor", "no bundled behaviours"),
        ("record smac/3m --noise 1", "git+https://github.com/oxwhirl/smac.git"),
        ("train --method mappo", "--task or --model"),
        ("train", "needs a dataset"),
        ("train {made}/data.h5 --mappo.clip 0.1", "--method mappo"),
        ("fit missing.h5", "missing.h5"),
        ("fit {made}/data.h5 --preset huge", "unknown preset"),
        ("fit {made}/data.h5 --heads 3", "multiple of heads"),
        ("fit {made}/model.safetensors", "model.safetensors"),
        ("report {made}/agent.safetensors {made}/data.h5", "but a marl-wm-envs agent"),
        ("train {made}/data.h5 --method bc --model {made}/model.safetensors", "--method bc"),
        ("train {made}/data.h5 --cql.alpha -1", "alpha"),
        ("evaluate {made}/agent.safetensors --task cn/3", "does not fit"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_folder(line, cause, made, capsys):
    assert run(line.format(made=made)) == 1
    assert cause in capsys.readouterr().err
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"record cn/2 --episodes {10**15}", "out of memory"),
        (f"train {{made}}/data.h5 --method bc --bc.batch-size {10**15}", "out of memory"),
        (f"train {{made}}/data.h5 --method bc --bc.width {2**60}", "out of memory"),
        (f"fit {{made}}/data.h5 --seed {2**64}", "--seed is too large"),
    ],
)
def test_what_cannot_fit_is_one_line(line, cause, made, capsys):
    assert run(line.format(made=made)) == 1
    assert (last := capsys.readouterr().err.splitlines()[-1]).startswith("marl-wm: ") and cause in last


def test_a_full_gpu_is_one_line_but_a_fault_in_code_keeps_its_traceback():
    full = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation")
    assert explain(full).startswith("out of memory (CUDA out of memory. Tried to allocate 2.00 GiB.)")
    assert explain(RuntimeError("shapes cannot be multiplied")) is None


@pytest.mark.parametrize("line", ["record cn/2 --episodes 20", "train out/data.h5 --method bc --updates 1"])
def test_a_full_disk_is_one_line_and_leaves_the_old_files(line, made, capsys):
    resource = pytest.importorskip("resource")
    before, limits = contents(shutil.copytree(made, "out")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        status = run(f"{line} --out out --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and before.items() <= contents("out").items()
    assert re.match("marl-wm: cannot write .*out.*: File too large", capsys.readouterr().err.splitlines()[-1])
