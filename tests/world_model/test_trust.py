"""The trust report."""

import json
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread

from fitted import ENVS, always, barely_fitted, logs, model, tiny
from marl_wm_agents import CQL, CQLConfig
from marl_wm_envs import (
    ConfigError,
    DataError,
    Dataset,
    WorldModel,
    WorldModelEnv,
    evaluate,
    make,
    record,
    report,
    scripted_policy,
)
from marl_wm_envs.world_model.trust.held_out import ranking
from marl_wm_envs.world_model.trust.policy_check import share_far
from toys import Corridor, Drift, walk_right

ABOUT_THE_POLICY = {"beyond-logged", "far-from-data", "uncertain-steps", "unsupported-gain"}


def codes(trust):
    return {warning.code for warning in trust.warnings}


def test_a_right_model_and_an_honest_policy_get_a_clean_report():
    trust = report(model("corridor"), logs("corridor"), walk_right)
    measures = trust.measures
    assert codes(trust) == {"few-starts"}  # there are nine
    assert (measures["data"]["episodes"], measures["data"]["held_out_episodes"]) == (400, 40)
    assert measures["exact_observations"] == measures["masks"]["accuracy"] == measures["reward"]["r2"] == 1
    assert (measures["endings"]["precision"], measures["endings"]["recall"]) == (1, 1)
    assert measures["policy"]["imagined_return"] == 1
    assert all(row["model"] < 0.02 * row["no_change"] for row in measures["error_by_horizon"])
    assert measures["example_episode"]["imagined_states"] == measures["example_episode"]["logged_states"]


def test_errors_match_what_the_noise_allows():
    data = logs("drift")
    first, *_, last = report(model("drift"), data).measures["error_by_horizon"]
    spread, uniform_push = data.states.std(), Drift.speed / np.sqrt(3)
    assert first["model"] == pytest.approx(Drift.noise / spread, rel=0.1)
    assert first["no_change"] == pytest.approx(np.hypot(Drift.noise, uniform_push) / spread, rel=0.1)
    assert (last["steps"], last["model"]) == (10, pytest.approx(np.sqrt(19) * first["model"], rel=0.2))


@pytest.mark.parametrize("seed", range(2))
def test_a_policy_that_exploits_a_weak_model_is_flagged(seed):
    data = record(make("cn/2"), scripted_policy("cn/2", 0.55), 150, seed=seed)
    weak = WorldModel.fit(data, tiny(updates=15), seed=seed, device="cpu")
    config = CQLConfig(width=16, updates=200, alpha=0, imagined_share=1, rollout_every=50, rollout_episodes=200)
    agent = CQL(config, seed=seed, device="cpu").learn(data, model=weak)
    trust = report(weak, data, agent, episodes=50)
    assert trust.measures["policy"]["imagined_return"] > evaluate(make(data.spec.name), agent, 30).mean + 5
    assert codes(trust) & ABOUT_THE_POLICY


def test_returns_beyond_the_logs_are_flagged():
    staying = always(walker=0, pusher=np.ones(1, np.float32))
    assert "beyond-logged" in codes(report(model("mixed"), logs("mixed"), staying))


def test_time_far_from_the_data_is_flagged():
    fleeing, resting = (always(a=np.full(2, push, "f"), b=np.full(2, push, "f")) for push in (1, 0))
    assert "far-from-data" in codes(report(model("drift"), logs("drift"), fleeing))
    assert not codes(report(model("drift"), logs("drift"), resting)) & ABOUT_THE_POLICY


def test_a_model_that_learned_nothing_is_flagged():
    assert {"dynamics", "reward", "few-held-out"} <= codes(report(barely_fitted("drift"), logs("drift", 30)))
    assert {"endings", "masks"} & codes(report(barely_fitted("corridor"), logs("corridor")))


def test_only_episodes_that_the_model_never_saw_count():
    fitted, (training, _) = barely_fitted("drift"), logs("drift", 30).split(0.1, seed=0)
    assert "not-held-out" in codes(report(fitted, training))
    assert report(fitted, record(Drift(), None, 7, seed=5)).measures["data"]["held_out_episodes"] == 7


def test_legal_actions_that_were_never_logged_are_listed():
    data = record(Corridor(), walk_right, 30, seed=0)
    trust = report(WorldModel.fit(data, tiny(updates=2), device="cpu"), data)
    assert trust.measures["data"]["unlogged_actions"] == {"a": [1], "b": [1]}
    assert "unlogged-actions" in codes(trust)


@pytest.mark.parametrize("name", ENVS)
def test_saves_a_table_json_and_a_figure(name, tmp_path):
    fitted, data = barely_fitted(name), logs(name, 30)
    trust = report(fitted, data, lambda seen, infos: first_legal(WorldModelEnv(fitted), infos), episodes=2)
    trust.save(tmp_path / "new")
    assert json.loads((tmp_path / "new/report.json").read_text()) == trust.to_dict()
    assert "Policy: imagined return" in (tmp_path / "new/report.txt").read_text(encoding="utf-8")
    assert imread(tmp_path / "new/report.png").std() > 0


def first_legal(env, infos):
    return {
        agent: info["action_mask"].argmax() if "action_mask" in info and info["action_mask"].size else zero(env, agent)
        for agent, info in infos.items()
    }


def zero(env, agent):
    return np.zeros(env.action_space(agent).shape, np.float32)


def test_a_tasks_name_stays_text(tmp_path):
    name, data = r"[bold]a[/red] $\frac$", logs("coin", 30)
    data = replace(data, spec=replace(data.spec, name=name))
    trust = report(WorldModel.fit(data, tiny(updates=2), device="cpu"), data)
    trust.save(tmp_path)
    assert name in str(trust)


def test_works_on_the_smallest_logs(tmp_path):
    zeros = np.zeros((2, 1))
    data = Dataset.from_arrays(observations=[[[0]], [[1]]], actions=zeros, rewards=zeros, episode_ids=[0, 1])
    trust = report(WorldModel.fit(data, tiny(updates=2), device="cpu"), data, always(agent_0=0), episodes=1)
    trust.save(tmp_path)
    assert trust.measures["exact_observations"] is None
    assert "few-held-out" in codes(trust)


def test_ranking_ties_the_steps_that_are_right_up_to_rounding():
    uncertainty = np.concatenate([np.zeros(90), np.arange(1, 11) / 20])
    errors = np.concatenate([np.linspace(1e-8, 1e-7, 90), np.arange(10, 0, -1)])
    found = ranking(uncertainty, errors)
    assert (found["share_wrong"], found["spearman_where_wrong"]) == pytest.approx((0.1, -1))
    assert found["spearman"] == pytest.approx((22_500 - 82.5) / (22_500 + 82.5))
    assert found["spearman_with_rounding"] < 0.55
    assert [row["steps"] for row in found["bins"]] == [90] + [1] * 10


def test_share_far_is_measured_against_held_out_distances():
    fitted = np.arange(10.0)[:, None]
    assert share_far(np.array([[0.1], [4.2], [5.4], [30]]), fitted, fitted + 0.25) == 0.5


def test_bad_arguments_are_named():
    with pytest.raises(DataError, match="but the model has"):
        report(barely_fitted("drift"), logs("coin", 30))
    with pytest.raises(ConfigError, match="takes a Dataset"):
        report(barely_fitted("drift"), "logs.h5")
