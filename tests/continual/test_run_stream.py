"""The loop along a stream, with learners that know nothing of this library."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fitted import barely_fitted, logs
from marl_wm_agents import BC, COMAD, BCConfig, COMADConfig, StreamResult, load_agent, run_stream
from marl_wm_agents.continual.scoring import Scorer
from marl_wm_agents.continual.sources import recorded
from marl_wm_envs import ConfigError, DataError, Dataset, FileFormatError, Layout, Run, Slot, TaskStream, make, record
from signals import SMALL, Signal, along


class Latest:
    """Plays the right rule of the last task that it saw, so it scores 100 there and -100 in a conflicting one."""

    def __init__(self):
        self.seen = []

    def learn(self, dataset, updates):
        self.seen.append(int(dataset.states[0, 1]))

    def policy(self, task):
        return lambda observations, infos: {a: int(o[0]) ^ self.seen[-1] for a, o in observations.items()}


class Slow(Latest):
    """Has the rule wrong until its last update."""

    def learn(self, dataset, updates, after_update):
        super().learn(dataset, updates)
        self.seen[-1] ^= 1
        for done in range(1, updates + 1):
            after_update(done)
        self.seen[-1] ^= 1


class Saving(Latest):
    fails_at, calls = None, 0

    def learn(self, dataset, updates):
        self.calls += 1
        super().learn(dataset, updates)
        if len(self.seen) == self.fails_at:
            raise KeyboardInterrupt

    def save(self, path):
        path.write_text(json.dumps(self.seen))

    def restore(self, path):
        self.seen = json.loads(path.read_text())


class Idle:
    def __init__(self, native=False):
        self.native, self.got = native, []

    def learn(self, dataset, updates):
        self.got.append((dataset.spec.n_agents, updates, random.random(), np.random.rand(), torch.rand(()).item()))

    def policy(self, task):
        return lambda observations, infos: dict.fromkeys(observations, 0)


def grid_logs():
    return [record(make(f"grid-cn/{n}"), None, 2, seed=0) for n in (2, 3)]


def test_the_three_measures_by_hand(tmp_path):
    slow = run_stream(Slow(), **along(0, 1), updates=4, evaluations=2, out=tmp_path)
    assert slow.scores == [[-100, None], [100, None], [100, -100], [-100, 100]]
    assert (slow.performance, slow.backward_transfer, slow.forward_transfer) == (0, -100, None)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["forward_transfer"] is None and StreamResult.load(tmp_path) == slow
    assert (tmp_path / "stream.png").read_bytes().startswith(b"\x89PNG")

    class Quick(Latest):
        def learn(self, dataset, updates, after_update):
            super().learn(dataset, updates)
            after_update(updates)

    assert run_stream(Quick(), **along(0, 1), updates=4, evaluations=2, baseline=tmp_path).forward_transfer == 100
    at_the_ends = run_stream(Latest(), **along(0, 1), updates=4, baseline=slow)
    assert (at_the_ends.evaluations, at_the_ends.forward_transfer) == (1, 0)
    with pytest.raises(ConfigError, match="updates was 4 and is now 5"):
        run_stream(learner := Latest(), **along(0, 1), updates=5, baseline=slow)
    assert not learner.seen


@pytest.mark.parametrize(("native", "agents"), [(False, [3, 3]), (True, [2, 3])])
def test_a_learner_gets_padded_logs_unless_it_is_native_and_the_seed_fixes_its_draws(native, agents):
    def got(seed):
        run_stream(learner := Idle(native), ["grid-cn/2", "grid-cn/3"], seed=seed, datasets=grid_logs(), episodes=1)
        return np.array(learner.got)

    before = random.getstate()
    first, again, other = got(0), got(0), got(1)
    assert first[:, :2].tolist() == [[count, 1000] for count in agents] and random.getstate() == before
    assert (first == again).all() and (first != other)[:, 2:].all() and (first[0] != first[1])[2:].all()


def test_the_unlabelled_scores_follow_the_seed_and_show_the_logs_layout_but_no_name():
    class Guessing(Latest):
        def identify(self, spec, state, observations):
            assert (spec.name, spec.layout) == ("unnamed", layout)
            return 0

        def policy(self, task):
            return lambda observations, infos: {agent: random.randrange(2) for agent in observations}

    layout, arguments = Layout({agent: [Slot(agent, "self", "coin")] for agent in "ab"}), along(0)
    arguments["datasets"], Guessing.native = [arguments["datasets"][0].with_layout(layout)], True
    first, again, other = (run_stream(Guessing(), seed=seed, **arguments).unlabelled_scores for seed in (0, 0, 1))
    assert first == again != other


def test_a_named_stream_is_recorded_once_and_the_callers_stream_stays_where_it_is(tmp_path):
    stream = TaskStream.named("grid-cn")
    stream.definition = replace(stream.definition, episodes=(2,) * 4)
    result = run_stream(Idle(), stream, "poor", episodes=1, out=tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/*.h5")}
    assert run_stream(Idle(), stream, "poor", episodes=1, out=tmp_path) == result and stream.training
    assert len(written) == 4 and all(path.stat().st_mtime_ns == time for path, time in written.items())
    run_stream(learner := Idle(native=True), stream, datasets=stream.datasets("poor"), episodes=1)
    assert [agents for agents, *_ in learner.got] == [5] * 4


def test_a_learner_with_save_and_restore_goes_on_from_its_last_task(tmp_path):
    (stopped := Saving()).fails_at = 3
    with pytest.raises(KeyboardInterrupt):
        run_stream(stopped, **along(0, 1, 0), out=tmp_path)
    assert run_stream(resumed := Saving(), **along(0, 1, 0), out=tmp_path) == run_stream(Saving(), **along(0, 1, 0))
    assert (resumed.calls, resumed.seen) == (1, [0, 1, 0])
    with pytest.raises(ConfigError, match="seed was 0 and is now 1"):
        run_stream(Saving(), seed=1, **along(0, 1, 0), out=tmp_path)


@pytest.mark.parametrize("stop_at", [2, 3, 5])
def test_comad_resumes_bit_for_bit_at_and_beyond_a_boundary(stop_at, tmp_path, monkeypatch):
    def run(folder):
        agent = COMAD(COMADConfig(**SMALL), device="cpu")
        return run_stream(
            agent, seed=4, **along(0, 1), evaluations=2, episodes=4, out=Run(folder, checkpoint_seconds=0)
        )

    def stopping(judge, policy, task):
        calls.append(task)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return score(judge, policy, task)

    monkeypatch.setenv("MARL_WM_FUSION", "0")
    monkeypatch.setattr("marl_wm_envs.training.run.draw_metrics", lambda *_: None)
    whole, calls, score = run(tmp_path / "whole"), [], Scorer.score
    monkeypatch.setattr(Scorer, "score", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken")
    assert run(tmp_path / "broken") == whole and calls.count(0) == 6
    ours, theirs = (load_agent(tmp_path / name / "agent.safetensors") for name in ("whole", "broken"))
    assert ours.seed == 4 and ours.metrics == theirs.metrics
    torch.testing.assert_close(ours._networks().state_dict(), theirs._networks().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda d: {"datasets": d[:1]}, ConfigError, "2 tasks, and needs as many datasets"),
        (lambda d: {"datasets": ["a.h5", "b.h5"]}, ConfigError, "Dataset.load"),
        (lambda d: {"datasets": [d[0], d[0]]}, DataError, "dataset 1 cannot join the stream"),
        (lambda d: {"datasets": [d[0], logs("drift", 30)]}, DataError, "dataset 1 cannot join the stream"),
        (lambda d: {"models": [barely_fitted("drift")] * 2}, DataError, "model 0"),
        (lambda d: {"reference_returns": [(0, 1), (1, 1)]}, ConfigError, "finite .low, high"),
        (lambda d: {"evaluations": 0}, ConfigError, "evaluations"),
        (lambda d: {"datasets": None, "quality": "good"}, ConfigError, "quality must be"),
        (lambda d: {"stream": "grid-nc"}, ConfigError, "Did you mean 'grid-cn'"),
        (lambda d: along(0, 1) | {"reference_returns": None}, ConfigError, "pass reference_returns"),
        (lambda d: along(0, 1) | {"datasets": None}, ConfigError, "pass datasets"),
    ],
)
def test_bad_input_is_refused_before_any_training(change, error, cause):
    arguments = {"stream": ["grid-cn/2", "grid-cn/3"], "datasets": grid_logs()}
    with pytest.raises(error, match=cause):
        run_stream(learner := Idle(), **arguments | change(arguments["datasets"]))
    assert not learner.got


def test_logs_of_one_shape_in_the_wrong_order_are_refused():
    names = ["lbf/bottom", "lbf/right"]
    with pytest.raises(DataError, match=r"dataset 0 .* is of lbf/right, but task 0 is lbf/bottom"):
        run_stream(Idle(), names, datasets=[record(make(name), None, 1) for name in reversed(names)])


def test_a_learner_that_breaks_the_protocol_is_told_how():
    class Silent(Latest):
        def learn(self, dataset, updates, after_update):
            super().learn(dataset, updates)

    class Short(Latest):
        def policy(self):
            pass

    used = BC(BCConfig(**SMALL)).learn(logs("drift", 30))
    causes = {Latest: "not its class", "comad": "lacks learn", Short(): "must take .task", Silent(): "must call it"}
    for learner, cause in (causes | {used: "has learned already"}).items():
        with pytest.raises(ConfigError, match=cause):
            run_stream(learner, **along(0))


def test_another_runs_summary_is_neither_replaced_nor_taken_for_a_baseline(tmp_path):
    Path(tmp_path / "summary.json").write_text('{"real_return": 1}')
    with pytest.raises(ConfigError, match="another run"):
        run_stream(Latest(), **along(0), out=tmp_path)
    with pytest.raises(FileFormatError, match="not the summary of a run along a stream"):
        run_stream(Latest(), **along(0), baseline=tmp_path)


class Constant(Saving):
    def __init__(self, action, weights=None):
        super().__init__()
        self.action, self.weights = action, torch.rand(3) if weights is None else weights

    def learn(self, dataset, updates):
        self.weights = self.weights + 1
        super().learn(dataset, updates)


def test_a_learners_settings_are_inputs_but_unseeded_weights_do_not_stop_it_from_resuming(tmp_path):
    (stopped := Constant(0)).fails_at = 2
    with pytest.raises(KeyboardInterrupt):
        run_stream(stopped, **along(0, 1), out=tmp_path)
    with pytest.raises(ConfigError, match=r"self\.action was 0 and is now 1"):
        run_stream(Constant(1), **along(0, 1), out=tmp_path)
    result = run_stream(resumed := Constant(0, torch.zeros(3)), **along(0, 1), out=tmp_path)
    assert resumed.calls == 1
    for same in (resumed, Constant(0, torch.zeros(3))):
        assert run_stream(same, **along(0, 1), out=tmp_path) == result
    with pytest.raises(ConfigError, match=r"self\.weights was"):
        run_stream(Constant(0, torch.ones(3)), **along(0, 1), out=tmp_path)


def test_the_tasks_are_inputs_whatever_their_names(tmp_path):
    class Stingy(Signal):
        def advance(self, actions):
            return dict.fromkeys(self.names, 0.0), self.names

    result = run_stream(Saving(), **along(0), out=tmp_path)
    assert run_stream(Saving(), **along(0) | {"stream": [lambda: Signal()]}, out=tmp_path) == result
    with pytest.raises(ConfigError, match=r"task\.0 was"):
        run_stream(Saving(), **along(0) | {"stream": [Stingy]}, out=tmp_path)


def test_a_baseline_on_other_logs_with_the_same_returns_is_refused():
    baseline, (data,) = run_stream(Latest(), **along(0)), along(0)["datasets"]
    with pytest.raises(ConfigError, match=r"logs\.0 was"):
        run_stream(Latest(), **along(0) | {"datasets": [replace(data, actions=1 - data.actions)]}, baseline=baseline)


def test_a_stream_leaves_another_agent_and_other_recordings_alone(tmp_path):
    (tmp_path / "agent.safetensors").write_text("mine")
    with pytest.raises(ConfigError, match=r"agent\.safetensors of another run"):
        run_stream(Latest(), **along(0), out=tmp_path)
    (wanted,), (path,) = recorded("grid-cn/2", "expert", 2, tmp_path, False), tmp_path.glob("*.h5")
    replace(wanted, spec=replace(wanted.spec, simulator_version="0")).save(path)
    assert recorded("grid-cn/2", "expert", 2, tmp_path, False)[0].spec == wanted.spec
    assert Dataset.load(path).spec.simulator_version == "0"
