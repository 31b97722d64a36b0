"""`marl-wm sweep`, on this machine's processes and on a Ray cluster of two nodes."""

import csv
import io
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import tanks
from folders import contents
from marl_wm_agents import load_agent
from marl_wm_agents.cli import main
from marl_wm_agents.cli.commands import Evaluate
from marl_wm_agents.cli.sweep import tables, trials
from marl_wm_agents.cli.sweep.launchers import local_slots
from marl_wm_agents.cli.sweep.statistics import (
    bootstrap_interval,
    improvement_interval,
    interquartile_mean,
    mean,
    probability_of_improvement,
)
from marl_wm_agents.cli.sweep.trials import carry_out
from marl_wm_envs import Run, evaluate, make, record
from processes import COMMAND, trainer_in, wait_for
from toys import Corridor, Drift, walk_right

SMALL = (
    "--episodes 6 --evaluations 2 --evaluation-episodes 2 --final-episodes 5 --checkpoint-seconds 0 --device cpu "
    "--bc.width 8 --bc.layers 0 --bc.batch-size 8 --model.updates 2 --model.width 8 "
    "--solar.updates 2 --solar.rollout-episodes 4 --solar.features proximity "
    "--cql.updates 2 --cql.rollout-episodes 4 --mappo.steps 8 --mappo.episodes 2 --mappo.rollout-steps 4"
)
LONG = f"sweep --tasks grid-cn/2 --methods bc {SMALL} --bc.updates 500"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds workers through /proc")

EDITED = """
class Mine:
    def learn(self, dataset, updates):
        self.action = {}

    def policy(self, task):
        return lambda observations, infos: dict.fromkeys(observations, 0)
"""
# Put before every Python process of the cluster. It notes each address beyond loopback, and lets nothing go there.
GUARD = """
import os, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as file:
        print(host, file=file)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"{host} lies beyond loopback")

sys.addaudithook(guard)
"""
# Lives until its input is closed.
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80_000_000, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def run(line):
    return main(shlex.split(line))


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, unfused):
    monkeypatch.chdir(tmp_path)


def test_statistics_by_hand():
    assert interquartile_mean(np.array([9, 1, 2, 3, 4, 5, 6, -50.0])) == 3.5
    # A mean of two draws from 0 and 1 is 0 a quarter of the time, and 1 as often.
    assert bootstrap_interval(mean, [np.array([0.0, 1.0])]).tolist() == [0, 1]
    # Tasks are resampled apart, so their difference is no noise.
    assert bootstrap_interval(mean, [np.zeros(3), np.full(3, 10.0)]).tolist() == [5, 5]
    assert bootstrap_interval(mean, [np.zeros(3), np.ones(1)]) is None


def test_the_probability_of_improvement_by_hand():
    ours, theirs = [np.array([1.0, 3]), np.array([5.0, 6])], [np.array([1.0, 2]), np.array([0.0, 1])]
    assert probability_of_improvement(ours, theirs) == (0.625 + 1) / 2
    assert improvement_interval(ours[1:], theirs[1:]).tolist() == [1, 1]
    assert improvement_interval([np.array([0.0, 9])], [np.ones(2)]).tolist() == [0, 1]


def test_names_stay_text_in_every_table():
    row = {"task": "=a|b_1 <i>\n50%", "method": "my:Own", "measure": "return", "runs": 1, "stale": []}
    rows = [row | {"mean": -1.5, "mean_interval": [-2, -1]}]
    assert r"| =a\|b_1 \<i\> 50% | my:Own | return  | 1    | -1.5 (-2 to -1) |" in tables.markdown(rows, "bc")
    assert r"=a\textbar{}b\_1 \textless{}i\textgreater{} 50\% & my:Own &" in tables.latex(rows, "bc")
    (read,) = csv.DictReader(io.StringIO(tables.comma_separated(rows, "bc")))
    assert (read["task"], read["mean"], read["mean_low"], read["improvement"]) == (f"'{row['task']}", "-1.5", "-2", "")


def test_an_interval_is_as_wide_as_the_standard_error_says():
    scores = np.random.default_rng(0).normal(size=(2, 200)) * [[1], [5]]
    low, high = bootstrap_interval(mean, [scores])
    np.testing.assert_allclose(high - low, 2 * 1.96 * scores.std(1) / 200**0.5, rtol=0.05)


def test_runs_are_dealt_to_gpus_by_their_share(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert local_slots(torch.device("cuda"), 9, 0.4) == ["4", "6", "4", "6"]
    assert local_slots(torch.device("cuda"), 3, 0.1) == ["4", "6", "4"]
    assert local_slots(torch.device("cuda:1"), 9, 1 / 3) == ["6"] * 3
    assert local_slots(torch.device("cpu"), 2, 0.5) == [None, None]


def run_in_this_process(line):
    """A worker takes longer to start than these runs do."""

    def one_by_one(trials, *_):
        yield from ((trial, carry_out(trial.order(0))) for trial in trials)

    with patch("marl_wm_agents.cli.sweep.launchers.run_locally", one_by_one):
        return run(line)


def test_a_sweep_tabulates_final_agents_skips_finished_runs_and_can_grow(capsys):
    line = f"sweep --tasks grid-cn/2 cn/2 --seeds 0 1 {SMALL} --bc.updates 2 --out out"
    assert run_in_this_process(f"{line} --methods bc") == 0
    navigation, grid, overall = summary()["rows"]
    agents = [load_agent(f"out/cn-2/seed-{seed}/bc/agent.safetensors") for seed in (0, 1)]
    returns = [evaluate(make("cn/2"), agent, 5, 1_000_000 + agent.seed).mean for agent in agents]
    assert navigation["returns"] == returns and navigation["mean_interval"] == sorted(returns)
    assert overall["mean"] == pytest.approx(50 * grid["mean"] + 50 * (np.mean(returns) + 20.84) / 15.36, abs=0.1)
    assert f"{np.mean(returns):.4g}" in Path("out/table.md").read_text() and Path("out/curves.png").exists()

    written = {path: path.stat().st_mtime_ns for path in Path("out").glob("*/*/*/*")}
    assert run(f"{line} --tasks cn/2 --seeds 0 --methods bc cql-model mappo-model") == 0  # both want the model at once
    assert "3 runs, of which 1 are finished" in capsys.readouterr().out
    assert run_in_this_process(f"{line} --tasks cn/2 --seeds 0 --methods bc cql-model solar") == 0
    assert all(path.stat().st_mtime_ns == time for path, time in written.items() if path.name != ".lock")
    assert [(row["method"], row["mean_interval"]) for row in summary()["rows"]][1] == ("cql-model", None)
    assert sum(path.read_text().count("Wrote model") for path in Path("out").rglob("log.txt")) == 1
    assert load_agent("out/cn-2/seed-0/solar/agent.safetensors").config.features == ("proximity",)

    assert run(f"{line} --methods bc --quality poor") == 1
    assert "quality was 'medium' and is now 'poor'" in capsys.readouterr().err
    assert run_in_this_process(f"{line} --tasks cn/2 --seeds 0 --methods bc --quality poor --overwrite") == 0
    assert summary("out/cn-2/seed-0/data")["quality"] == "poor"
    assert Path("out/cn-2/seed-0/cql-model/final/summary.json").exists()  # kept, but never pooled with the new
    assert run(f"{line} --tasks cn/2 --seeds 0 --methods bc cql-model --quality poor") == 1
    assert "model holds another run: data was" in capsys.readouterr().err


ON_OWN_LOGS = f"sweep --tasks grid-cn/2 --methods bc {SMALL} --bc.updates 2 --out out"


def save_logs(path, episodes):
    record(make("grid-cn/2"), None, episodes, seed=0).save(path)


def test_own_logs_environments_and_method_share_a_table_with_ours(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("joining.py").write_text("from marl_wm_agents import IQL\nclass Mine(IQL): pass\n")
    record(Corridor(), walk_right, 6, seed=0).save("corridor.h5")
    record(Drift(), None, 6, seed=0).save("drift.h5")
    line = f"sweep --tasks toys:Corridor toys:Drift --data corridor.h5 drift.h5 --seeds 0 1 {SMALL} --out out"
    line += " --bc.updates 2 --iql.updates 2 --methods joining:Mine bc mappo --against BC"
    assert run_in_this_process(f"{line} --reference-returns 0 1 -10 0") == 0
    rows = {(row["task"], row["method"]): row for row in summary()["rows"]}
    agent = load_agent("out/toys-Drift/seed-1/bc/agent.safetensors")
    assert rows["toys:Drift", "bc"]["returns"][1] == evaluate(Drift(), agent, 5, 1_000_001).mean
    ours, theirs = (
        [np.array(rows[f"toys:{t}", m]["returns"]) for t in ("Corridor", "Drift")] for m in ("joining:Mine", "bc")
    )
    overall = rows["all tasks", "joining:Mine"]
    assert overall["improvement"] == probability_of_improvement(ours, theirs)
    assert overall["mean"] == pytest.approx((100 * ours[0].mean() + 10 * (ours[1].mean() + 10)) / 2)
    assert "improvement" not in rows["all tasks", "bc"] and Path("out/curves.png").exists()
    assert (
        len(Path("out/table.csv").read_text().splitlines()) == 10
        and "toys:Drift & mappo" in Path("out/table.tex").read_text()
    )

    assert run(line) == 0  # with no scores, tasks still pool by their order
    assert "mean" not in summary()["rows"][-3] and summary()["rows"][-3]["improvement"] == overall["improvement"]


def test_a_table_is_played_in_an_environment_of_ones_own():
    data = record(Drift(), None, 6, seed=0)
    cells = np.dstack([data.observations[data.step_frames], data.actions, data.rewards]).reshape(-1, 5)
    with open("logs.csv", "w", newline="") as file:
        rows = ([index // 20, "ab"[index % 2], *row] for index, row in enumerate(cells))
        csv.writer(file).writerows([["run", "who", "x", "y", "dx", "dy", "paid"], *rows])
    columns = "--table.episode run --table.agent who --table.action dx dy --table.reward paid"
    assert run_in_this_process(f"{ON_OWN_LOGS} --tasks toys:Drift --data logs.csv {columns} --seeds 0") == 0
    agent = load_agent("out/toys-Drift/seed-0/bc/agent.safetensors")
    assert summary()["rows"][0]["returns"] == [evaluate(Drift(), agent, 5, 1_000_000).mean]


def test_with_no_environment_compare_scores_and_the_table_says_so(capsys):
    tanks.run(None, 12).drop(columns="trial").to_csv("tanks.csv", index=False)
    columns = " ".join(f"--table.{name} {column}" for name, column in tanks.COLUMNS.items())
    line = f"sweep --data tanks.csv {columns} --methods bc cql-model --seeds 0 {SMALL} --bc.updates 2 --out out"
    assert run_in_this_process(line) == 0
    compared = json.loads(Path("out/tanks/seed-0/cql-model/final/comparison.json").read_text())["policies"]["agent"]
    row = summary()["rows"][1]
    assert (row["measure"], row["mean"], row["verdicts"]) == ("estimated gain", compared["gain"], [compared["verdict"]])
    assert all("No real task was played" in Path(f"out/table.{kind}").read_text() for kind in ("md", "tex"))
    assert len(list(Path("out/refits/tanks/seed-0").glob("*.safetensors"))) == 5  # both methods share them
    assert run(line) == 0 and "of which 2 are finished" in capsys.readouterr().out


def test_runs_of_other_code_are_marked_until_they_are_repeated(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("marl_wm_envs.training.run.stamp", lambda: {"commit": "abc123", "source": "other"})
        assert run_in_this_process(f"{ON_OWN_LOGS} --seeds 0") == 0
    assert run(f"{ON_OWN_LOGS} --seeds 0") == 0
    assert "bc (stale)" in (text := Path("out/table.md").read_text()) and "commit abc123" in text
    assert run_in_this_process(f"{ON_OWN_LOGS} --seeds 0 --overwrite") == 0
    assert "stale" not in Path("out/table.md").read_text()


def test_a_sweep_knows_its_logs_by_their_content(capsys):
    save_logs("first.h5", 4)
    assert run_in_this_process(f"{ON_OWN_LOGS} --seeds 0 --data first.h5") == 0
    Path("first.h5").rename("moved.h5")
    assert run_in_this_process(f"{ON_OWN_LOGS} --seeds 0 --data moved.h5") == 0
    assert "1 runs, of which 1 are finished" in capsys.readouterr().out
    save_logs("moved.h5", 5)
    before = contents("out")
    assert run_in_this_process(f"{ON_OWN_LOGS} --seeds 0 1 --data moved.h5") == 1
    assert "data was" in capsys.readouterr().err and contents("out") == before


def test_logs_that_are_replaced_during_a_sweep_are_not_pooled(monkeypatch):
    def replacing(order):
        save_logs("logs.h5", next(sizes))
        return trials.carry_out(order)

    sizes = iter((4, 5))
    save_logs("logs.h5", 4)
    monkeypatch.setitem(globals(), "carry_out", replacing)
    assert run_in_this_process(f"{ON_OWN_LOGS} --seeds 0 1 --data logs.h5") == 1
    assert summary()["rows"][0]["seeds"] == [1] and "data was" in summary()["failed"][0]["cause"]


def test_a_sweep_replaces_the_earlier_one_only_when_all_runs_have_finished(monkeypatch, capsys):
    def fails_for_seed_1(job, out):
        if job.seed % 2:
            raise MemoryError
        return compute(job, out)

    line, compute = f"{ON_OWN_LOGS} --seeds 0 1", Evaluate.compute
    assert run_in_this_process(line) == 0
    before = contents("out")
    with monkeypatch.context() as patched:
        patched.setattr(Evaluate, "compute", fails_for_seed_1)
        assert run_in_this_process(f"{line} --quality poor --overwrite") == 1
    assert before.items() <= contents("out").items() and "FAILED: out of memory" in capsys.readouterr().out
    assert run_in_this_process(f"{line} --quality poor --overwrite") == 0
    assert "of which 1 are finished" in capsys.readouterr().out and contents("out").keys() == before.keys()
    assert summary("out/grid-cn-2/seed-1/data")["quality"] == "poor"
    assert run("train --config out/grid-cn-2/seed-1/bc/run.toml --out again") == 0
    assert Run("again").metrics == Run("out/grid-cn-2/seed-1/bc").metrics
    assert run(f"{line} --quality poor") == 0 and "of which 2 are finished" in capsys.readouterr().out


def test_a_run_that_failed_starts_afresh_once_mended_and_an_edited_method_is_another(monkeypatch, capsys):
    def sweep(action):
        Path("edited.py").write_text(EDITED.format(action))
        sys.modules.pop("edited", None)
        return run_in_this_process(line)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    line = "sweep --streams grid-cn/2 --methods edited:Mine --seeds 0 --episodes 2 --evaluation-episodes 1 --out out"
    assert (sweep("1 / 0"), sweep("0"), sweep("0  # stay"), sweep("1")) == (1, 0, 0, 1)
    assert "method.code was" in capsys.readouterr().err


def test_a_failed_run_is_reported_and_the_others_finish(capsys):
    record(make("grid-cn/2"), None, 4, seed=0).save("logs.h5")
    line = f"sweep --tasks grid-cn/2 grid-cn/3 --data logs.h5 logs.h5 --methods bc --seeds 0 {SMALL} --bc.updates 2"
    assert run(f"{line} --out out") == 1
    assert "1 of 2 runs failed" in capsys.readouterr().err
    (failed,), (row,) = summary()["failed"], summary()["rows"]
    assert (failed["task"], row["task"]) == ("grid-cn/3", "grid-cn/2") and "grid-cn/3" in failed["cause"]
    assert Path(failed["log"]).read_text().count("Traceback") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks cn3", "Did you mean 'cn/3'"),
        ("--tasks lbf/9x9-2p-1f", "no bundled behaviours"),
        ("--seeds 1 1", "--seeds has one twice"),
        ("--seeds", "from 1 to 10,000"),
        ("--cql.alpha -1", "alpha"),
        ("--model.heads 3", "multiple of heads"),
        ("--gpu-share 2", "gpu_share"),
        ("--data a.h5 b.h5", "one file for each"),
        ("--tasks toys:Drift", "pass its logs as --data"),
        ("--tasks toys:Nowhere", "cannot import the environment"),
        ("--tasks builtins:dict", "expected a PettingZoo ParallelEnv"),
        ("--tasks --data a.h5 --methods mappo", "mappo plays the real task"),
        ("--methods marie-model", "would not be MARIE"),
        ("--against iql", "--against must be one of the methods"),
        ("--reference-returns 1 0", "lower return first"),
        ("--ray local", "HOST:PORT"),
    ],
)
def test_bad_flags_stop_a_sweep_before_any_run(flags, cause, capsys):
    assert run(f"sweep --tasks cn/2 {flags} --out out") == 1
    assert cause in capsys.readouterr().err and not Path("out").exists()


def sweep_with_a_kill(flags, environment=None):
    """Kills seed 0's worker while it trains. Gives the sweep's exit status."""
    with subprocess.Popen([COMMAND, *shlex.split(f"{LONG} {flags} --out out")], env=environment) as sweep:
        try:
            os.kill(trainer_in(Path("out/grid-cn-2/seed-0/bc").resolve()), signal.SIGKILL)
            return wait_for(lambda: sweep.poll() is not None) and sweep.returncode
        finally:
            sweep.kill()


def check_as_unbroken():
    assert run("train --config out/grid-cn-2/seed-0/bc/run.toml --out whole") == 0
    assert Run("out/grid-cn-2/seed-0/bc").metrics == Run("whole").metrics


@on_linux
def test_a_lost_run_is_retried_as_often_as_allowed():
    assert sweep_with_a_kill("--seeds 0") == 0
    check_as_unbroken()
    Path("out").rename("first")
    assert sweep_with_a_kill("--seeds 0 --retries 0") == 1
    assert "lost" in summary()["failed"][0]["cause"]


@pytest.fixture
def cluster(tmp_path):
    """The head's address, and the environment of its processes."""
    pytest.importorskip("ray")
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # with one, the head does not look for a cloud
    guarded = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    guarded |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    quiet = guarded | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet["RAY_USAGE_STATS_REPORT_URL"] = ""  # or it reports that its reports are off
    quiet["RAY_worker_niceness"] = "0"  # or its workers starve on a busy machine
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short,  # a socket's path has a length limit
        subprocess.Popen(
            [sys.executable, "-c", TWO_NODES],
            env=quiet | {"RAY_TMPDIR": short},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as nodes,
    ):
        yield (
            next(line for line in nodes.stdout if line.startswith("127.0.0.1:")).strip(),
            guarded | {"RAY_TMPDIR": short},
        )


@on_linux
def test_a_ray_cluster_finishes_a_sweep_although_a_worker_is_killed(cluster):
    address, environment = cluster
    assert sweep_with_a_kill(f"--seeds 0 1 --ray {address}", environment) == 0
    assert summary()["rows"][0]["seeds"] == [0, 1]
    check_as_unbroken()
    assert "127.0.0.1" in (hosts := set(Path("hosts").read_text().split())) and hosts <= {
        "127.0.0.1",
        "::1",
        "localhost",
    }


def test_a_cluster_that_is_not_there_is_refused_at_once(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert run(f"sweep --tasks cn/2 --ray 127.0.0.1:{closed.getsockname()[1]}") == 1
    assert "no Ray cluster answers" in capsys.readouterr().err
