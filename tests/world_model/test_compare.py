"""From a table to a verdict, on tanks whose true returns are known."""

import json
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from torch import nn

import tanks
from marl_wm_envs import (
    ActionError,
    ConfigError,
    DataError,
    Dataset,
    Dynamics,
    DynamicsConfig,
    Prediction,
    WorldModel,
    WorldModelConfig,
    compare,
    report,
)
from marl_wm_envs.world_model.comparison.evidence import Evidence
from marl_wm_envs.world_model.comparison.fitted_q import Opinion
from marl_wm_envs.world_model.comparison.judgement import Baseline, judged
from marl_wm_envs.world_model.comparison.refits import Refitter
from marl_wm_envs.world_model.comparison.reruns import Reruns, chains

LIMITS = {"early": 0.2, "as logged": 1.0, "late": 1.8}
QUICK = {"refits": 2, "episodes": 150}


@cache
def compared():
    model, data = tanks.fitted()
    return compare(model, data, {name: tanks.above(limit, data.spec) for name, limit in LIMITS.items()}, **QUICK)


def test_gains_verdicts_and_the_ranking_are_the_true_ones():
    result = compared()
    truth = {name: tanks.true_return(lambda x, at=at: x > at) - tanks.true_return(None) for name, at in LIMITS.items()}
    assert result.ranking == sorted(truth, key=truth.get, reverse=True)
    assert (result["early"].verdict, result["late"].verdict) == ("better", "worse")
    span = truth["early"] - truth["late"]
    for name, found in result.items():
        assert abs(found.gain - truth[name]) < 0.08 * span and found.low < found.gain < found.high
        assert found.high - found.low < span / 3 and abs(found.second_opinion - truth[name]) < 0.25 * span
    assert result["early"].distance > result["as logged"].distance and 0 < result["early"].hidden_cause < 1
    assert not result.warnings


def test_the_page_keeps_names_as_text(tmp_path):
    name = "<script>$\\x{$[red]"
    result = replace(compared(), results={name: compared()["early"]}, task=name)
    result.save(tmp_path)
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert "<script>" not in page and "&lt;script&gt;" in page and name in str(result)
    assert json.loads((tmp_path / "comparison.json").read_text())["policies"][name]["verdict"] == "better"


def test_no_action_moves_the_rain_and_reruns_replay_it():
    model, data = tanks.fitted()
    rules = [tanks.above(limit, data.spec) for limit in (-9, 9)]
    always, never = (model.rollout(None, rule, 10, 8).observations for rule in rules)
    np.testing.assert_allclose(always[..., 1], never[..., 1], atol=1e-5)
    assert (always[:, -1, :, 0] < never[:, -1, :, 0] - 1).all()
    played = Reruns(model, data, 1, 0).play(rules[0])[0].observations[:, :-1, :, 1]
    np.testing.assert_array_equal(played.reshape(-1, 2), data.observations[data.step_frames, :, 1])


def test_randomised_rows_undo_a_hidden_cause():
    """The operator pumps when a surge comes, so in the other rows pumping seems to raise the level."""
    model, data = tanks.fitted(leaks=True, randomised="trial", episodes=300)
    limits = {"early": 0.0, "never": 99}
    result = compare(model, data, {name: tanks.above(at, data.spec) for name, at in limits.items()}, **QUICK)
    assert "hidden-cause" in dict(result.warnings) and result["never"].hidden_cause is None
    truth = tanks.true_return(lambda level: level > 0, leaks=True) - tanks.true_return(None, leaks=True)
    assert result["early"].gain == pytest.approx(truth, abs=2) and result["never"].verdict == "worse"
    assert "hidden-cause" not in dict(report(*tanks.fitted(randomised="trial")).warnings)


def test_days_that_go_on_are_played_in_one_go():
    """A store that is drawn on stays empty. Played day by day, it would be full again each morning."""
    rng, level, rows = np.random.default_rng(0), 5.0, []
    for step in range(1500):
        drawn = float(np.clip(0.3 * (level - 5) + rng.normal(0, 1), -2, 2))
        rows.append({"step": step, "level": level, "drawn": drawn, "paid": level})
        level -= 0.1 * drawn
    data = Dataset.from_table(pd.DataFrame(rows), time="step", action="drawn", reward="paid", horizon=5)
    assert chains(data).tolist() == (np.arange(300) // 50).tolist() and np.ptp(chains(tanks.logs(20))) == 19
    reruns = Reruns(model := WorldModel.fit(data, WorldModelConfig(updates=100), dynamics="latent"), data, 1, 0)
    returns = reruns.returns(reruns.play(lambda observations, infos: {"agent_0": np.float32([0.02])}))
    assert returns[49] - returns[0] == pytest.approx(-5 * 245 * 0.002, abs=0.8)

    class Counting:
        def reset(self, seed):
            self.steps = 0

        def __call__(self, observations, infos):
            self.steps += 1
            return {"agent_0": np.float32([0.1 * self.steps])}

    played = Reruns(model, data.select(np.arange(3)), 1, 0).play(Counting())
    np.testing.assert_allclose([rollout.actions.ravel() for rollout in played], [np.arange(1, 6) / 10] * 3, atol=1e-6)


def test_the_clock_runs_on_for_agents_that_work_in_shifts():
    rng, hours = np.random.default_rng(0), np.arange(24 * 12)
    table = pd.concat(
        pd.DataFrame({"who": who, "time": pd.Timestamp(0) + pd.to_timedelta(own, "h"), "a": rng.random(len(own))})
        for who, own in (("early", hours[hours % 24 < 16]), ("late", hours[hours % 24 >= 8]))
    ).assign(x=lambda t: rng.random(len(t)), r=lambda t: t["a"])
    data = Dataset.from_table(table, agent="who", time="time", action="a", reward="r", terminated=False)
    played = WorldModel.fit(data, WorldModelConfig(updates=20)).rollout(None, None, 20, 30)
    shown = np.arctan2(played.observations[..., 1], played.observations[..., 2]) * 12 / np.pi
    assert abs((shown - np.arange(21)[:, None] + 12) % 24 - 12)[played.alive].max() < 0.1


def evidence(gains, second=None, model_error=0.0, unsupported=0.0):
    opinion = None if second is None else Opinion(second, np.zeros(4), np.full(4, model_error / 4), 1.0)
    return Evidence(np.repeat(np.array(gains, float)[:, None], 4, 1), opinion, 0.0, unsupported, 0.0, 1.0)


def judge(found):
    return judged(found, Baseline(np.zeros((3, 4)), 0.0, 0.0, 0.0, 0.0), np.zeros(4), 10, False)


def test_refits_that_disagree_widen_the_interval():
    assert judge(evidence([2, 2, 2])).verdict == "better" and judge(evidence([-2, -2, -2])).verdict == "worse"
    doubtful = judge(evidence([2, 0, 4]))
    assert doubtful.gain == 2 and doubtful.verdict == "cannot tell"


@pytest.mark.parametrize(
    "doubt", [{"second": -1, "model_error": 1.5}, {"second": 2, "model_error": 3}, {"unsupported": 0.5}]
)
def test_a_doubt_withholds_the_verdict_and_says_why(doubt):
    result = judge(evidence([2, 2, 2], **doubt))
    assert result.verdict == "cannot tell" and result.low == pytest.approx(-1) and result.notes


def test_a_gain_beyond_the_logs_is_neither_promised_nor_ruled_out():
    result = judge(evidence([0, 0, 0])._replace(faded=8.0))
    assert (result.low, result.gain, result.high, result.verdict) == (0, 4, 8, "cannot tell")


def test_the_interval_covers_a_rival_and_names_one_that_differs_much():
    width = 2 - judge(evidence([2, 2, 2])).low
    near, far = (judge(evidence([2, 2, 2])._replace(rival=rival)) for rival in (2.1, -1.0))
    assert (near.low, near.high, near.notes) == (pytest.approx(2 - width), pytest.approx(2.1 + width), ())
    assert (far.low, far.gain, far.high) == pytest.approx((-1 - width, 2, 2 + width))
    assert far.verdict == "cannot tell" and "a gain of -1." in far.notes[0]
    narrow = evidence([2, 1.4, 2.6])
    undone = judge(narrow._replace(rival=1.4))  # near, but it costs the verdict
    assert judge(narrow).verdict == "better" and undone.verdict == "cannot tell" and undone.notes


class Straight(Dynamics):
    """Pays in proportion to the action, as every refit of it does."""

    def build(self):
        self.line = nn.Linear(1, 1)

    def loss(self, batch):
        return (self.line(batch.actions)[..., 0] - batch.rewards).square().mean()

    def initial(self, frame):
        return frame[:, :0]

    def step(self, state, actions, generator):
        return Prediction(state.frame, self.line(actions)[..., 0], state.alive, state.memory, 0 * state.frame[:, 0])


def test_an_error_that_all_refits_share_is_found_by_the_rival():
    """A dose a pays a - 2a², which is -2/3 on average in the logs. A straight line promises a gain for a high one."""
    rng = np.random.default_rng(0)
    doses = rng.uniform(-1, 1, (300, 10, 1, 1))
    paid = (doses - 2 * doses**2)[..., 0]
    data = Dataset.from_arrays(observations=rng.normal(size=doses.shape), actions=doses, rewards=paid)
    model = WorldModel.fit(data, DynamicsConfig(updates=300, learning_rate=0.03), dynamics=Straight)
    found = compare(model, data, {"high": lambda *_: {"agent_0": np.float32([0.95])}}, **QUICK)["high"]
    truth = 10 * (0.95 - 2 * 0.95**2 + 2 / 3)
    assert found.gain > 5 and found.low < truth < 0
    (said,) = re.findall(r"another kind .* gain of (\S+)\.", " ".join(found.notes))
    assert float(said) == pytest.approx(truth, abs=1)


def test_a_rival_that_forecasts_worse_has_no_say():
    refitter = Refitter(*tanks.fitted(), 0, False, None)
    assert refitter.rival(refitter.halves(2)) is None


def test_a_model_that_flatters_the_logged_controller_is_corrected():
    baseline = Baseline.of(np.zeros(4), evidence([3, 3, 3]), np.ones((3, 4)), np.ones((3, 4)))
    result = judged(evidence([3, 3, 3]), baseline, np.zeros(4), 10, False)
    assert baseline.bias == 3 and result.gain == 0 and result.verdict == "cannot tell"


def test_bad_input_is_refused_before_the_refits(monkeypatch):
    model, data = tanks.fitted()
    monkeypatch.setattr(WorldModel, "fit", None)
    with pytest.raises(ActionError, match=r"'odd'.*'half'"):
        compare(model, data, {"odd": lambda observations, infos: dict.fromkeys(observations, "half")})
    with pytest.raises(ConfigError, match="by name"):
        compare(model, data, [None])
    with pytest.raises(DataError, match="at least 4 episodes"):
        compare(model, data.select([0, 1]), {"random": None})
