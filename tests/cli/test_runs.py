"""Config files, and commands that are stopped."""

import json
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
import tomli_w

from marl_wm_agents import load_agent
from marl_wm_agents.cli import main
from marl_wm_agents.cli.parsing import parse
from marl_wm_envs import make, record
from processes import COMMAND, lines_in, wait_for

TRAIN = "train data.h5 --method bc --bc.width 8 --bc.layers 0 --bc.batch-size 8 --checkpoint-seconds 0"
CONFIG = 'data = "données.h5"\nupdates = 5e2\n\n[cql]\nalpha = 1  # strong\nbatch-size = 16\n'


def run(line):
    return main(shlex.split(line))


@pytest.fixture(autouse=True)
def _in_a_folder_with_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(make("grid-cn/2"), None, 4, seed=0).save("data.h5")


@pytest.mark.parametrize(
    "content", [CONFIG.encode(), CONFIG.replace("\n", "\r\n").encode("utf-8-sig"), CONFIG.replace("-", "_").encode()]
)
def test_a_config_file_gives_flags_and_the_command_line_wins(content):
    Path("my config.toml").write_bytes(content)
    command = parse(["train", "--config=my config.toml", "--cql.batch-size", "4"])
    assert (command.data, command.updates) == (Path("données.h5"), 500)
    assert (command.cql.alpha, command.cql.batch_size, command.cql.width) == (1.0, 4, 32)


def test_a_file_wins_over_its_preset():
    Path("fit.toml").write_text('data = "data.h5"\npreset = "paper"\nlayers = 1\nheads = 2')
    model = parse(["fit", "--config", "fit.toml", "--heads", "8"]).model
    assert (model.width, model.layers, model.heads) == (128, 1, 8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"sead = 1", "'sead' is not a setting. Did you mean 'seed'?"),
        (b"[cql]\nalfa = 1", "'cql.alfa' is not a setting. Did you mean 'alpha'?"),
        (b"alpha = 1", "Did you mean 'cql.alpha'?"),
        (b"config = 'other.toml'", "'config' is not a setting"),
        (b"cql = 3", "'cql' must be a table"),
        (b"seed = true", "'seed' must be a whole number, not True"),
        (b"seed = 1.5", "'seed' must be a whole number"),
        (b"[cql]\nalpha = '0.1'", "'cql.alpha' must be a number"),
        (b"method = 'dqn'", "choose from bc, cql, solar, mappo"),
        (b"[cql]\nbatch-size = 1\nbatch_size = 2", "given twice"),
        (b'data = "runs\\new.h5"', "single quotes"),
        (b"seed = 1\nmethod = bc", "line 2"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        pytest.param(b"#" * 2**21, "1 MiB", id="large"),
    ],
)
def test_a_fault_in_a_config_file_is_named(content, cause, capsys):
    Path("bad.toml").write_bytes(content)
    assert run("train data.h5 --config bad.toml") == 1
    assert cause in (message := capsys.readouterr().err) and "bad.toml" in message
    assert not Path("runs").exists()


def test_a_run_from_before_a_flag_existed_resumes():
    assert run(f"{TRAIN} --updates 3 --out old") == 0
    flags = tomllib.loads(Path("old/run.toml").read_text())
    Path("old/run.toml").write_text(tomli_w.dumps({key: value for key, value in flags.items() if key != "comad"}))
    Path("old/summary.json").unlink()
    assert run(f"{TRAIN} --updates 3 --out old") == 0


@pytest.mark.rendered
def test_a_runs_own_flags_repeat_it_from_anywhere(monkeypatch):
    assert run(f"{TRAIN} --updates 3 --seed 5 --evaluations 1 --evaluation-episodes 2 --out first") == 0
    names = {"run.toml", "run.json", "metrics.jsonl", "metrics.png", "checkpoints", "agent.safetensors", "summary.json"}
    assert {path.name for path in Path("first").glob("[!.]*")} == names
    assert tomllib.loads(Path("first/run.toml").read_text())["seed"] == 5
    assert "torch" in json.loads(Path("first/summary.json").read_text())["versions"]
    monkeypatch.chdir("first")
    assert run("train --config run.toml --out again") == 0
    assert Path("again/metrics.jsonl").read_text() == Path("metrics.jsonl").read_text()
    assert lines_in(Path("metrics.jsonl")) == 2


def test_bad_input_with_overwrite_loses_nothing_and_good_input_starts_afresh():
    assert run(f"{TRAIN} --updates 3 --out done") == 0
    Path("done/checkpoints/mine.pt").write_text("kept")
    before = {path: path.read_bytes() for path in Path("done").rglob("*.*")}
    assert run("train missing.h5 --out done --overwrite") == 1
    assert {path: path.read_bytes() for path in Path("done").rglob("*.*")} == before
    assert run(f"{TRAIN} --updates 2 --out done --overwrite") == 0
    assert load_agent("done/agent.safetensors").updates_done == 2 and Path("done/checkpoints/mine.pt").exists()


def test_after_a_kill_and_ctrl_c_a_command_ends_as_an_unbroken_one(capsys):
    line = f"{TRAIN} --updates 700"
    for lines, stop, status in ((2, signal.SIGKILL, -9), (4, signal.SIGINT, 130)):
        # A shell that starts the tests in the background has them ignore Ctrl-C.
        with subprocess.Popen(
            [COMMAND, *shlex.split(line), "--out", "broken run"],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            wait_for(lambda lines=lines: lines_in(Path("broken run/metrics.jsonl")) >= lines)
            process.send_signal(stop)
            message = process.communicate()[1].decode()
        assert process.returncode == status
    assert "Traceback" not in message

    assert run(f"{line} --seed 1 --out 'broken run'") == 1
    assert "seed was 0 and is now 1" in capsys.readouterr().err
    assert run(message.partition("To go on: marl-wm ")[2]) == run(f"{line} --out whole") == 0
    assert Path("broken run/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()
    resumed, whole = (load_agent(f"{folder}/agent.safetensors")._networks() for folder in ("broken run", "whole"))
    assert all(a.equal(b) for a, b in zip(resumed.parameters(), whole.parameters(), strict=True))
