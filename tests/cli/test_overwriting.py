"""No command loses finished work, or passes it off as new."""

import json
import shlex
import shutil
from dataclasses import MISSING, fields
from itertools import count
from pathlib import Path

import pytest

from folders import contents
from marl_wm_agents import SOLAR, load_agent
from marl_wm_agents.agent import Agent
from marl_wm_agents.cli import main
from marl_wm_agents.cli.flags import command_from
from marl_wm_agents.cli.folders import latest_command
from marl_wm_agents.cli.parsing import COMMANDS, parse
from marl_wm_envs import DataError, Dataset, Run, make, record

TRAIN = "train data.h5 --method bc --bc.width 8 --bc.layers 0 --bc.batch-size 8 --out out"
FIT = "fit data.h5 --updates 1 --width 8 --members 2 --out out"


def run(line):
    return main(shlex.split(line))


def summary(name="summary.json"):
    return json.loads(Path("out", name).read_text())


def raising(error):
    def call(*_, **__):
        raise error

    return call


def stop_before_saving(line, monkeypatch, error=KeyboardInterrupt):
    """Training is over and checkpointed by then."""
    save = Agent.save
    with monkeypatch.context() as patched:
        patched.setattr(Agent, "save", lambda a, p: save(a, p) if "checkpoints" in p.parts else raising(error)())
        return run(line)


@pytest.fixture(autouse=True)
def _in_a_folder_with_logs(tmp_path, monkeypatch, unfused):
    monkeypatch.chdir(tmp_path)
    record(make("grid-cn/2"), None, 4, seed=0).save("data.h5")


def test_a_refused_overwrite_changes_nothing():
    record(make("cn/2"), None, 2, seed=0).save("other.h5")
    assert run(f"{TRAIN} --updates 2") == 0
    before = contents("out")
    assert run("train other.h5 --agent out/agent.safetensors --out out --overwrite") == 1
    assert contents("out") == before


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (OSError(28, "full"), 1), (MemoryError, 1)])
def test_an_overwrite_that_stops_late_leaves_the_old_run_and_can_go_on(error, status, monkeypatch, capsys):
    assert run(f"{TRAIN} --updates 2") == 0
    before, line = contents("out"), "train data.h5 --agent out/agent.safetensors --updates 1 --out out --overwrite"
    assert stop_before_saving(line, monkeypatch, error) == status
    assert before.items() <= contents("out").items()
    monkeypatch.setattr("marl_wm_agents.algorithms.bc.BC.update", raising(AssertionError("it has not resumed")))
    assert run(capsys.readouterr().err.partition("To go on: marl-wm ")[2] or line) == 0
    assert load_agent("out/agent.safetensors").updates_done == 3 and not Path("out/.train.new").exists()
    assert [row["update"] for row in Run("out").metrics] == [3]


@pytest.mark.parametrize(("error", "status"), [(DataError("a bad reading"), 1), (KeyboardInterrupt, 130)])
def test_a_recording_that_fails_keeps_its_episodes_beside_the_old_logs(error, status, monkeypatch):
    def fails_in_the_third(policy, seed):
        if next(resets) == 2:
            raise error

    assert run("record cn/2 --episodes 1 --out out") == 0
    before, resets = contents("out"), count()
    monkeypatch.setattr("marl_wm_envs.data.recording.reset_policy", fails_in_the_third)
    assert run("record cn/2 --episodes 5 --out out --overwrite") == status
    assert Dataset.load("out/unfinished-1.h5").n_episodes == 2 and before.items() < contents("out").items()


def test_a_kill_while_files_are_moved_is_made_good_by_the_next_command(monkeypatch):
    def moves_one(source, target):
        move(source, target)
        raise SystemExit

    assert run(f"{TRAIN} --updates 2") == 0
    move = shutil.move
    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(shutil, "move", moves_one)
        run(f"{TRAIN} --updates 3 --overwrite")
    assert run(f"{TRAIN} --updates 3") == 1
    assert summary()["updates"] == load_agent("out/agent.safetensors").updates_done == 3


def test_commands_that_share_a_folder_replace_only_their_own_files():
    assert run(FIT) == 0
    Path("out/notes.txt").write_text("mine")
    fitted, rows = contents("out"), Run("out").metrics
    solar = "--solar.updates 1 --solar.rollout-episodes 2 --solar.gate-episodes 2 --solar.features proximity"
    assert run(f"train data.h5 --method solar --model out/model.safetensors {solar} --out out --overwrite") == 0
    assert Path("out/shaping.png").exists()
    assert run(f"{TRAIN} --updates 2 --overwrite") == 0
    trained = contents("out")
    assert not any(SOLAR.algorithm in name or name == "shaping.png" for name in trained)
    assert Run("out").metrics[:-1] == rows and Run("out").metrics[-1]["stage"] == "BC"
    for episodes in (1, 2):
        assert run(f"evaluate out/agent.safetensors --episodes {episodes} --out out --overwrite") == 0
    now, shared = contents("out"), ("summary.json", "run.toml")
    assert summary()["episodes"] == 2 and all(now[name] == old for name, old in trained.items() if name not in shared)
    assert all((now[f"fit.{name}"], now[f"train.{name}"]) == (fitted[name], trained[name]) for name in shared)
    assert all(now[name] == old for name, old in fitted.items() if name.endswith(("safetensors", "txt")))


def test_an_unfinished_run_resumes_after_another_command_has_used_its_folder(monkeypatch):
    assert stop_before_saving(f"{TRAIN} --updates 2", monkeypatch) == 130
    assert run("evaluate out/checkpoints/agent.safetensors --episodes 1 --out out --overwrite") == 0
    assert run(f"{TRAIN} --updates 2") == 0
    assert summary()["updates"] == 2 and summary("evaluate.summary.json")["episodes"] == 1


def test_what_would_stop_the_replacing_is_refused_before_any_training(monkeypatch, capsys):
    monkeypatch.setattr(Agent, "train", raising(AssertionError("it trains")))
    Path("out/agent.safetensors").mkdir(parents=True)
    assert run(f"{TRAIN} --overwrite") == 1 and "is a folder" in capsys.readouterr().err
    Path("out/agent.safetensors").rmdir()
    Path("out/metrics.jsonl").write_text("theirs\n")
    assert run(f"{TRAIN} --overwrite") == 1 and "another program's" in capsys.readouterr().err


def test_an_unfinished_run_knows_its_inputs_by_their_content(monkeypatch, capsys):
    for seed in (0, 1):
        assert run(f"{TRAIN} --updates 1 --seed {seed} --out start-{seed}") == 0
    line = "train {} --agent {} --updates 1 --out out"
    shutil.copy("start-0/agent.safetensors", "agent")
    assert stop_before_saving(line.format("data.h5", "agent"), monkeypatch) == 130
    before = contents("out")
    shutil.copy("start-1/agent.safetensors", "agent")
    assert run(line.format("data.h5", "agent")) == 1
    assert "agent was" in capsys.readouterr().err and contents("out") == before
    load_agent("start-0/agent.safetensors").save("saved-again")
    assert run(line.format(shutil.move("data.h5", "moved.h5"), "saved-again")) == 0


def test_a_run_whose_inputs_are_unknown_is_refused_and_kept(monkeypatch, capsys):
    assert stop_before_saving(f"{TRAIN} --updates 2", monkeypatch) == 130
    Path("out/.train.json").unlink()
    before = contents("out")
    assert run(f"{TRAIN} --updates 2") == 1
    assert "earlier release" in capsys.readouterr().err and contents("out") == before


@pytest.mark.parametrize(
    "line",
    [
        "demo",
        "record cn/2 --agent a",
        "fit d --task t",
        "report m d --agent a",
        "train d --agent a",
        "evaluate a --model m",
        "stream lbf",
        "sweep",
    ],
)
def test_a_commands_flags_tell_which_it_was(line):
    Path("summary.json").touch()
    (command := parse(line.split())).write_flags(Path())
    assert isinstance(command, COMMANDS[latest_command(Path())])


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "tasks"])
def test_a_folder_knows_each_command_by_its_flags(name, tmp_path):
    required = {"data": "a.h5", "model": "m", "agent": "a", "task": "cn/2", "tasks": "cn/2"}
    kind = COMMANDS[name]
    lacking = [f.name for f in fields(kind) if f.default is MISSING and f.default_factory is MISSING]
    command_from(kind, {flag: required[flag] for flag in lacking}, "").write_flags(tmp_path)
    (tmp_path / "summary.json").touch()
    assert latest_command(tmp_path) == name
