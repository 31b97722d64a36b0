"""The trust report."""

import json
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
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
from marl_wm_envs.world_model.trust.held_out import r_squared, ranking, squared_error_of_mean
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
    assert (last["steps"], last["model"]) == (10, pytest.approx(np.sqrt(10) * first["model"], rel=0.2))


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


def carts(episodes=60, steps=10, noise=0.0, features=1, **changes):
    """Two carts that an action moves by -1, 0 or 1. Each is paid its own new position."""
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=(episodes, steps, 2))
    moves = actions[..., None] - 1 + rng.normal(0, noise, (episodes, steps, 2, features))
    x = np.concatenate([rng.uniform(-3, 3, (episodes, 1, 2, features)), moves], 1).cumsum(1)
    before, after = (part.reshape(-1, 2, features).copy() for part in (x[:, :-1], x[:, 1:]))
    arrays = {"observations": before, "next_observations": after, "actions": actions.reshape(-1, 2)}
    return arrays | {"rewards": after[..., 0].copy(), "episode_ids": np.arange(episodes * steps) // steps} | changes


def fitted_to(arrays, updates=2):
    data = Dataset.from_arrays(**arrays)
    return WorldModel.fit(data, tiny(updates=updates), device="cpu"), data


def message(trust, code):
    return dict(trust.warnings)[code]


def test_a_models_own_noise_is_taken_off_its_error():
    rng = np.random.default_rng(0)
    assert squared_error_of_mean(rng.normal(0.5, 1, (2, 100_000))).mean() == pytest.approx(0.25, abs=0.02)
    # Half of this reward's variance is luck. One right sample of it would have an R² of 0.
    means = rng.normal(size=(50_000, 1))
    logged, *sampled = means + rng.normal(size=(3, *means.shape))
    assert r_squared(np.array(sampled), logged, np.ones(means.shape, bool), np.ones(1)) == pytest.approx(0.5, abs=0.02)


def test_no_agents_units_or_offset_decide_the_rewards_r_squared():
    logged, std = np.array([[0.0, 1e6], [2, 1e6 + 2000]]), np.array([1.0, 1000])
    second_right = np.array([[[1.0, 1e6], [1, 1e6 + 2000]]])
    assert r_squared(second_right, logged, np.ones((2, 2), bool), std) == 0.5


def test_luck_in_the_next_state_raises_no_warning_about_what_follows_from_it(unfused):
    # A fair die shows 0 to 3. A 0 ends the game, and a 1 forbids the second action.
    rng = np.random.default_rng(0)
    after = rng.integers(4, size=1500)
    before = np.where(np.roll(after, 1) == 0, 2, np.roll(after, 1))
    masks = {name: np.stack([face >= 0, face != 1], 1)[:, None] for name, face in (("", before), ("next_", after))}
    arrays = {f"{name}action_masks": mask for name, mask in masks.items()}
    arrays |= {"observations": before[:, None, None], "next_observations": after[:, None, None], "rewards": after}
    arrays |= {"actions": (rng.integers(2, size=1500) * (before != 1))[:, None], "terminated": after == 0}
    trust = report(*fitted_to(arrays, 60))
    endings, masks = trust.measures["endings"], trust.measures["masks"]
    assert endings["recall"] < 0.5 and endings["given_next_state"]["recall"] == 1 and masks["illegal_allowed"] > 0.4
    assert masks["illegal_allowed_by_luck"] == pytest.approx(2 / 3, abs=0.1)
    assert trust.measures["reward"]["r2"] == pytest.approx(0, abs=0.15)
    assert not codes(trust) & {"endings", "masks", "reward"}


def test_a_truncation_is_no_death_and_no_ending(unfused):
    arrays, age = carts(), np.arange(600) % 10
    arrays |= {"truncated": np.stack([age == 4, age == 9], 1), "alive": np.stack([age <= 4, age <= 9], 1)}
    arrays["rewards"] *= arrays["alive"]
    measures = report(*fitted_to(arrays)).measures
    assert [measures[name][side] for name in ("deaths", "endings") for side in ("logged", "predicted")] == [0] * 4


def test_constant_rewards_are_named(unfused):
    arrays = carts()
    fitted, data = fitted_to(arrays)
    assert "constant-rewards" not in codes(report(fitted, data))
    arrays["rewards"][:, 1] = 0.3
    assert "(agent_1 always gets 0.3)" in message(report(fitted, Dataset.from_arrays(**arrays)), "constant-rewards")


def test_wild_cells_are_named_and_left_out(unfused):
    fitted, _ = fitted_to(carts(noise=0.1))
    arrays = carts(100, 8, noise=0.1)
    clean = report(fitted, Dataset.from_arrays(**arrays))
    arrays["observations"][19, 1] = arrays["next_observations"][18, 1] = -999
    arrays["rewards"][42, 0] = 9999
    trust = report(fitted, Dataset.from_arrays(**arrays))
    assert "-999 in observations of agent_1, column 0, episode 2, step 3" in message(trust, "wild-cells")
    assert "9999 in rewards of agent_0, column 0, episode 5, step 2" in message(trust, "wild-cells")
    assert (clean.measures["data"]["held_out_steps"], trust.measures["data"]["held_out_steps"]) == (800, 797)
    for figure in (
        lambda m: m["features"][1]["model"],
        lambda m: m["reward"]["r2"],
        lambda m: m["data"]["best_return"],
    ):
        assert figure(trust.measures) == pytest.approx(figure(clean.measures), rel=0.05)


def test_a_feature_that_is_frozen_or_wrong_is_named_among_many_right_ones(unfused):
    def with_last(moving):
        arrays = carts(features=12)
        for name in ("observations", "next_observations"):
            arrays[name][:, 1, -1] *= moving
        return arrays

    fitted, data = fitted_to(with_last(1))
    assert not codes(report(fitted, data)) & {"dynamics", "features", "frozen-features"}
    backwards = report(fitted, Dataset.from_arrays(**with_last(-1)))
    assert "dynamics" not in codes(backwards) and "(agent_1's observations[11], 200%)" in message(backwards, "features")
    frozen = report(fitted_to(with_last(0))[0], data)
    assert message(frozen, "frozen-features").endswith("model: agent_1's observations[11].")


@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0), (0.25, 1.7e9)])
def test_no_measure_depends_on_units_or_offsets(unit, origin, unfused):
    def figures(arrays):
        found = report(*fitted_to(arrays), always(agent_0=2, agent_1=2), episodes=32).measures
        last, policy = found["error_by_horizon"][-1], found["policy"]
        shares = policy["share_beyond_logged"], policy["share_far_from_data"]
        return found["exact_observations"], last["model"], last["no_change"], *shares

    arrays = carts()
    moved = {name: origin + unit * arrays[name] for name in ("observations", "next_observations", "rewards")}
    usual = figures(arrays)
    assert usual[0] == 1 and min(usual[2:]) > 0.1
    assert figures(arrays | moved) == pytest.approx(usual, abs=0.04)


@pytest.mark.parametrize(
    "changes",
    [
        {"actions": np.arange(1200.0).reshape(600, 2, 1) / 7, "action_space": spaces.Box(-np.inf, np.inf, (1,))},
        {"episode_ids": np.arange(600)},
        {"episode_ids": np.arange(600), "next_observations": None},
        {"observations": np.ones((600, 2, 1)), "next_observations": None, "actions": np.zeros((600, 2), int)},
    ],
    ids=["unbounded actions", "one step", "no next frames", "all alike"],
)
def test_every_figure_is_finite_on_odd_logs(changes, unfused):
    fitted, data = fitted_to(carts(**changes))
    trust = report(fitted, data, lambda seen, infos: first_legal(WorldModelEnv(fitted), infos), episodes=2)
    assert json.loads(json.dumps(trust.to_dict(), allow_nan=False))["data"]["held_out_steps"] == 60
    assert trust.figure().axes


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


def test_any_change_of_a_constant_is_far_whatever_its_units():
    fitted = np.column_stack([np.arange(10.0), np.full(10, 1e-9)])
    assert share_far(np.array([[3, 1e-9], [3, 2e-9]]), fitted, fitted + np.array([0.25, 0])) == 0.5


def test_bad_arguments_are_named():
    with pytest.raises(DataError, match="but the model has"):
        report(barely_fitted("drift"), logs("coin", 30))
    with pytest.raises(ConfigError, match="takes a Dataset"):
        report(barely_fitted("drift"), "logs.h5")


def test_a_linear_fit_is_charged_in_full_for_jumps_that_nothing_foretells():
    rng = np.random.default_rng(0)
    spikes = (rng.random((8000, 1, 1)) < 0.003).astype(float)  # each is some 18 standard deviations high
    data = Dataset.from_arrays(
        observations=spikes, actions=rng.integers(2, size=(8000, 1)), rewards=rng.random(8000), horizon=50
    )
    [row] = report(WorldModel.fit(data, tiny(updates=2, held_out=0.4), device="cpu"), data).measures["features"]
    # It sees each spike fall and none rise, so it has half the squared error of predicting no change, or a bit more.
    assert 0.68 < row["linear"] / row["no_change"] < 0.85
