"""Training that is stopped goes on from its folder, and ends as if it had not been."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

from fitted import barely_fitted, logs, tiny
from folders import contents
from marl_wm_agents import BC, CQL, MAPPO, BCConfig, CQLConfig, MAPPOConfig, MultiTask, OMIGAConfig, load_agent
from marl_wm_envs import ConfigError, DivergenceError, FileFormatError, Run, WorldModel, scripted_policy
from marl_wm_envs.training import checkpoint
from marl_wm_envs.training.checkpointer import KIND
from marl_wm_envs.training.run import locked
from toys import Corridor, Mixed

SMALL = {"width": 8, "layers": 0, "batch_size": 8}
ROUNDS = MAPPOConfig(steps=60, episodes=2, rollout_steps=5, epochs=1, minibatches=2, width=8)


def fit(run, **changes):
    config = tiny(**{"members": 2, "width": 8, "batch_size": 8, "updates": 120} | changes)
    return WorldModel.fit(logs("mixed", 30), config, device="cpu", run=run)


def cql(run, **changes):
    config = CQLConfig(**SMALL, rollout_every=70, rollout_episodes=8, pessimism=1.0, **changes)
    return CQL(config, device="cpu").learn(logs("mixed", 30), 150, model=barely_fitted("mixed"), run=run)


def bc(run, updates=210, seed=0, episodes=30):
    return BC(BCConfig(**SMALL), seed=seed, device="cpu").learn(logs("corridor", episodes), updates, run=run)


def mappo(env, config=ROUNDS, **options):
    return lambda run: MAPPO(config, device="cpu").learn(env(), run=run, **options)


def content(learner):
    network = learner.dynamics if isinstance(learner, WorldModel) else learner._networks()
    return [tensor.numpy().tobytes() for tensor in network.state_dict().values()], getattr(learner, "metrics", None)


@pytest.fixture
def at_step(monkeypatch):
    """Calls `action(weights)` before the gradient step of that number, and gives the count of steps."""
    clip = torch.nn.utils.clip_grad_norm_

    def arm(number=None, action=None):
        taken = count()

        def watched(weights, *limit, **options):
            if next(taken) == number:
                action(weights)
            clip(weights, *limit, **options)

        monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", watched)
        return taken

    return arm


def interrupt(_):
    raise KeyboardInterrupt


def poison(weights):
    next(weight for weight in weights if weight.grad is not None).grad.fill_(torch.nan)


@pytest.mark.parametrize(
    ("learn", "stop", "kept"),
    [
        pytest.param(fit, 110, 100, id="first stage of a model"),
        pytest.param(fit, 130, 120, id="later stage of a model"),
        pytest.param(cql, 120, 100, id="CQL between rollouts"),
        pytest.param(bc, 5, 0, id="BC at once"),
        pytest.param(lambda run: bc(run, 20).learn(logs("corridor", 9), 120, run=run), 130, 120, id="second call"),
        pytest.param(mappo(Mixed), 5, 4, id="MAPPO within episodes"),
        pytest.param(mappo(Mixed, replace(ROUNDS, recurrent=True)), 5, 4, id="MAPPO with memory"),
        pytest.param(lambda run: cql(run, recurrent=True, sequences=4), 120, 100, id="CQL with memory"),
        pytest.param(mappo(lambda: "cn/2", teacher=scripted_policy("cn/2", 0.5)), 7, 6, id="MAPPO with a teacher"),
        pytest.param(mappo(lambda: barely_fitted("corridor")), 7, 6, id="MAPPO in a model"),
    ],
)
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(learn, stop, kept, at_step, tmp_path):
    barely_fitted("mixed"), barely_fitted("corridor")
    all_steps = at_step()
    unbroken = learn(whole := Run(tmp_path / "whole"))
    at_step(stop, interrupt)
    with pytest.raises(KeyboardInterrupt):
        learn(broken := Run(tmp_path / "broken", checkpoint_seconds=0))
    with (broken.folder / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "cut of')
    later_steps = at_step()
    assert content(learn(broken)) == content(unbroken)
    assert next(later_steps) == next(all_steps) - kept
    assert broken.metrics == whole.metrics != []


@pytest.mark.rendered
def test_a_folder_and_evaluations_change_nothing_and_hold_the_record(tmp_path):
    def evaluate(policy):
        torch.rand(3)
        return float(sum(weight.sum() for weight in policy.actors.state_dict().values() if weight.ndim == 3))

    agent = bc(run := Run(tmp_path, evaluate=evaluate, evaluations=1))
    assert content(agent) == content(bc(None)) == content(load_agent(tmp_path / "checkpoints/agent.safetensors"))
    assert [(row["update"], "evaluation" in row) for row in run.metrics] == [(0, 1), (100, 0), (200, 0), (210, 1)]
    assert run.metrics[-1] == {"stage": "BC", **agent.metrics[-1], "evaluation": evaluate(agent.policy())}
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert (manifest["stages"]["BC"]["seed"], manifest["stages"]["BC"]["config"]["width"]) == (0, 8)
    assert manifest["versions"][0]["numpy"] == np.__version__
    assert (tmp_path / "metrics.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_that_its_callback_stopped_stays_stopped(tmp_path):
    learn = mappo(Corridor, after_round=lambda agent: agent.steps_done == 20)
    assert learn(tmp_path).steps_done == learn(tmp_path).steps_done == 20
    with pytest.raises(ConfigError, match="after_round"):
        mappo(Corridor, after_round=lambda agent: agent.steps_done == 30)(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"seed": 1}, "seed was 0 and is now 1"), ({"updates": 3}, "updates was 2"), ({"episodes": 9}, "data was")],
)
def test_another_runs_folder_is_refused_and_left_whole(change, cause, tmp_path):
    bc(tmp_path, 2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(ConfigError, match=cause):
        bc(tmp_path, **{"updates": 2} | change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_other_rewards_or_another_model_make_another_run(tmp_path):
    data, model = logs("mixed", 30), barely_fitted("mixed")
    CQL(CQLConfig(**SMALL, rollout_episodes=2)).learn(data, 1, model=model, run=tmp_path)
    for other, source, cause in (
        (replace(data, rewards=data.rewards + 1), model, "data was"),
        (data, fit(None, updates=1), "model was"),
    ):
        with pytest.raises(ConfigError, match=cause):
            CQL(CQLConfig(**SMALL, rollout_episodes=2)).learn(other, 1, model=source, run=tmp_path)


def test_a_stand_in_for_a_model_counts_by_its_content(tmp_path, unfused):
    class Gloomy:
        def __init__(self, pessimism):
            self.model, self.spec, self.pessimism = barely_fitted("mixed"), data.spec, pessimism

        def branch(self, data, policy, **options):
            return self.model.branch(data, policy, **options | {"pessimism": self.pessimism})

    def learn(model):
        return CQL(CQLConfig(**SMALL, rollout_episodes=2)).learn(data, 1, model=model, run=tmp_path).metrics

    data = logs("mixed", 30)
    assert learn(Gloomy(1.0)) == learn(Gloomy(1.0))
    with pytest.raises(ConfigError, match="model was"):
        learn(Gloomy(2.0))


def test_an_agents_starting_weights_are_an_input(tmp_path):
    bc(None, 2).learn(logs("corridor", 9), 1, run=tmp_path)
    before, edited = contents(tmp_path), bc(None, 2)
    next(edited._networks().parameters()).data += 1
    for other, cause in ((bc(None, 2, episodes=9), "earlier_learning was"), (edited, "from other weights")):
        with pytest.raises(ConfigError, match=cause):
            other.learn(logs("corridor", 9), 1, run=tmp_path)
    assert contents(tmp_path) == before
    bc(None, 2).save(tmp_path / "start")
    assert load_agent(tmp_path / "start").learn(logs("corridor", 9), 1, run=tmp_path).updates_done == 3


def test_the_logs_that_a_learner_foresees_are_an_input(tmp_path, unfused):
    def learn(other):
        agent = MultiTask(OMIGAConfig(**SMALL)).foresee([logs("corridor", 9), logs("corridor", other)])
        agent.learn(logs("corridor", 9), 1, run=tmp_path)

    learn(30), learn(30)
    with pytest.raises(ConfigError, match="foreseen_data was"):
        learn(10)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda header, tensors: header.pop("revision"), "an earlier release"),
        (lambda header, tensors: tensors.update({name: t[None] for name, t in tensors.items()}), "would not fit"),
    ],
)
def test_a_checkpoint_that_cannot_be_resumed_is_refused_and_kept(edit, cause, tmp_path):
    bc(tmp_path, 2)
    with checkpoint.reading(path := tmp_path / "checkpoints/BC.resume.safetensors", KIND) as (header, tensors):
        edit(header, tensors)
    checkpoint.write(path, KIND, header, tensors)
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        bc(tmp_path, 2)
    assert contents(tmp_path) == before


def test_metrics_outlast_their_checkpoints(tmp_path):
    bc(run := Run(tmp_path), 2)
    rows = run.metrics
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ConfigError, match="seed was 0"):
        bc(run, 2, seed=1)
    assert run.metrics == rows and bc(run, 2).updates_done == 2


def test_another_functions_curve_does_not_pass_for_this_ones(tmp_path):
    def curves(value):
        bc(run := Run(tmp_path, evaluate=lambda policy: value), 2)
        return [(row.get("earlier_evaluation"), row.get("evaluation")) for row in run.metrics]

    assert curves(1) == curves(1) == [(None, 1), (None, 1)]
    assert curves(2) == curves(2) == [(1, None), (1, 2)]


@pytest.mark.parametrize("theirs", ['{"lr": 1}', "[]"])
def test_another_programs_manifest_is_refused(theirs, tmp_path):
    (tmp_path / "run.json").write_text(theirs)
    with pytest.raises(ConfigError, match="another program's"):
        bc(tmp_path, 2)


@pytest.mark.parametrize(
    ("learn", "stop", "good"),
    [(bc, 150, 100), (bc, 209, 200), (cql, 130, 100), (mappo(Mixed), 5, 20), (fit, 105, None)],
)
def test_a_nan_stops_the_run_and_the_last_good_checkpoint_stays(learn, stop, good, at_step, tmp_path):
    barely_fitted("mixed")
    at_step(stop, poison)
    with pytest.raises(DivergenceError, match="last good checkpoint"):
        learn(run := Run(tmp_path, checkpoint_seconds=0))
    if good:
        agent = load_agent(tmp_path / "checkpoints/agent.safetensors")
        assert next(iter(agent.metrics[-1].values())) == good
        assert all(weight.isfinite().all() for weight in agent._networks().parameters())
    at_step()
    assert content(learn(run)) == content(learn(None))


def test_a_nan_stops_a_run_that_has_no_folder(at_step):
    at_step(1, poison)
    with pytest.raises(DivergenceError, match="by update 3, actor_loss is nan"):
        bc(None, 3)


def test_a_damaged_checkpoint_is_named(tmp_path):
    bc(tmp_path, 2)
    path = tmp_path / "checkpoints/BC.resume.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FileFormatError, match=r"BC\.resume"):
        bc(tmp_path, 2)


def test_two_processes_cannot_share_a_folder(tmp_path):
    hold = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", hold, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(ConfigError, match="another process"):
            bc(tmp_path, 2)
        other.kill()
    with locked(tmp_path):
        assert bc(tmp_path, 2).updates_done == 2


@pytest.mark.parametrize("name", ["metrics.jsonl", "metrics.png", "checkpoints/agent.safetensors"])
def test_foreign_files_and_a_bad_evaluation_are_refused(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("theirs\n")
    with pytest.raises(ConfigError, match="another program's"):
        bc(tmp_path, 2)
    assert (tmp_path / name).read_text() == "theirs\n"
    with pytest.raises(ConfigError, match="finite number"):
        bc(Run(tmp_path / "new", evaluate=lambda policy: [1.0]), 2)


def test_tensorboard_shows_each_update_once_after_a_resume(at_step, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    at_step(205, interrupt)
    with pytest.raises(KeyboardInterrupt):
        bc(run := Run(tmp_path, tensorboard=True, checkpoint_seconds=1000))
    agent = bc(run)
    shown = events.EventAccumulator(str(tmp_path / "tensorboard/BC")).Reload().Scalars("actor_loss")
    assert [event.step for event in shown] == [100, 200, 210]
    assert [event.value for event in shown] == pytest.approx([row["actor_loss"] for row in agent.metrics])
