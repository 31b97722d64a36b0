from functools import cache, partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from conformance import check_conformance
from fitted import tiny
from marl_wm_agents import BC, CQL, MAPPO, MAPPOConfig, export_onnx, load_agent
from marl_wm_envs import (
    ActionError,
    DataError,
    Dataset,
    OnnxPolicy,
    SolarShaping,
    SpaceError,
    TaskStream,
    WorldModel,
    WorldModelEnv,
    compare,
    evaluate,
    record,
    report,
)
from marl_wm_envs.core.action_codes import ActionCode
from marl_wm_envs.core.policy import RandomPolicy
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.interop import GymView, UniformTeam
from marl_wm_envs.nn.actions import ActionEncoder
from panels import ACTIONS, MaskedPanel, Panel
from toys import Corridor

every_kind = pytest.mark.parametrize("name", ACTIONS)


@cache
def logs(name, kind=Panel):
    return record(kind(ACTIONS[name]), episodes=200)


@cache
def model(name, kind=Panel):
    return WorldModel.fit(logs(name, kind), tiny(updates=300), device="cpu")


def test_few_combinations_are_one_index():
    code = ActionCode(ACTIONS["multi-discrete"])
    assert code.space == spaces.Discrete(6)
    assert code.encode(np.array([[1.0, -1], [2, 0], [3, 0]])).tolist() == [[0], [3], [5]]
    assert code.decode(np.array([4])).tolist() == [3, -1]


def test_other_actions_are_scores_beside_amounts():
    code = ActionCode(ACTIONS["dict"])
    assert code.space == spaces.Box(0, 1, (4,), np.float32)
    assert code.encode(np.array([3, 0.25])).tolist() == [0, 1, 0, 0.25]
    assert code.decode(np.array([0.2, 0.1, 0.9, 0.5])).tolist() == [4, 0.5]


def test_a_network_sees_scores_as_the_choice_that_they_make():
    scores = torch.tensor([[[0.2, 0.1, 0.9, 0.5], [0.4, 0.4, 0.0, 0.7]]])
    encoded = ActionEncoder(logs("dict").spec)(scores, torch.ones(1, 2, dtype=torch.bool))
    assert encoded[0].tolist() == [[0, 0, 1, 0.5], [1, 0, 0, pytest.approx(0.7)]]


def test_masks_of_parts_become_a_mask_of_combinations_and_back():
    code, by_part = ActionCode(ACTIONS["multi-discrete"]), ([1, 0, 1], [0, 1])
    joint = code.encode_masks(code.joined_mask(by_part))
    assert joint.tolist() == [0, 1, 0, 0, 0, 1] and code.decode_mask(joint).tolist() == [1, 0, 1, 0, 1]
    for mask in np.random.default_rng(0).random((50, 6)) < 0.6:
        if mask.any():  # whatever a model predicts, no action that the parts' masks allow is refused
            allowed = code.encode_masks(code.decode_mask(mask))
            assert allowed.any() and not (allowed & ~mask).any()


def test_masks_of_parts_have_the_form_that_gymnasium_samples_with():
    space = spaces.Dict({"bits": spaces.MultiBinary(3), "dials": spaces.MultiDiscrete([[2], [3]])})
    mask = {"bits": np.int8([0, 1, 2]), "dials": ((np.int8([0, 1]),), (np.int8([1, 0, 1]),))}
    joined = ActionCode(space).joined_mask(mask)
    assert joined.tolist() == [1, 0, 0, 1, 1, 1, 0, 1, 1, 0, 1]
    drawn = {tuple(flatten(space, space.sample(ActionCode(space).split_mask(joined)))) for _ in range(200)}
    assert drawn == {(0, 1, bit, 1, dial) for bit in (0, 1) for dial in (0, 2)}


@every_kind
def test_the_model_has_the_spaces_of_its_source_and_their_rewards(name, tmp_path):
    logs(name).save(tmp_path / "data.h5")
    model(name).save(tmp_path / "model.safetensors")
    make_env, real = partial(WorldModelEnv.from_checkpoint, tmp_path / "model.safetensors"), Panel(ACTIONS[name])
    check_conformance(make_env)
    env = make_env()
    assert env.action_space("a") == ACTIONS[name] == Dataset.load(tmp_path / "data.h5").spec.action_spaces["a"]
    assert env.observation_space("a") == real.observation_space("a")
    assert "action_mask" not in env.reset(seed=0)[1]["a"]
    errors, policy = [], RandomPolicy(env.task_spec)
    for seed in range(30):
        (observations, infos), _ = env.reset(seed=seed), (real.reset(), policy.reset(seed))
        real.lamps, actions = np.array([observations[agent][0] for agent in "ab"]), policy(observations, infos)
        errors.append(env.step(actions)[1]["a"] - real.step(actions)[1]["a"])
    assert np.abs(errors).mean() < 0.1


@every_kind
def test_agents_learn_them_from_logs_and_in_a_model(name, tmp_path):
    CQL(seed=0, device="cpu").learn(logs(name), 300, model=model(name)).save(tmp_path / "agent.safetensors")
    online = MAPPO(MAPPOConfig(learning_rate=3e-3), seed=0, device="cpu").learn(model(name), 20_000)
    for agent in (load_agent(tmp_path / "agent.safetensors"), online):
        assert evaluate(Panel(ACTIONS[name]), agent).mean > 2.8  # of 4, where random play has 2


@every_kind
def test_they_pass_through_shaping_streams_views_and_reports(name):
    make_env, policy = partial(Panel, ACTIONS[name]), RandomPolicy(logs(name).spec)
    expected = evaluate(make_env(), policy).returns
    shaped = SolarShaping(make_env(), model=model(name), gate=None, mode="paper")
    assert MAPPO(device="cpu").learn(shaped, 64).spec.action_spaces["a"] == ACTIONS[name]
    assert (evaluate(TaskStream([make_env], native=True), policy).returns == expected).all()
    for view in (TaskStream([make_env, Corridor]), UniformTeam(make_env())):
        assert record(view, episodes=100).returns.mean() == pytest.approx(2, abs=0.2)
    (view := GymView(make_env())).reset()
    assert 0 <= view.step(view.action_space.sample())[1] <= 1
    assert report(model(name), logs(name), policy).measures["policy"]["imagined_return"] == pytest.approx(2, abs=0.2)


def test_a_comparison_and_an_export_take_them(tmp_path):
    data, env = logs("dict"), Panel(ACTIONS["dict"])

    def best(observations, infos):
        return {a: {"gear": 2 + 2 * lamp, "pedal": [lamp]} for a, (lamp, _) in observations.items()}

    assert compare(model("dict"), data, {"best": best}, episodes=20).to_dict()["policies"]["best"]["gain"] > 1
    export_onnx(agent := BC(device="cpu").learn(data, 5).policy(greedy=True), tmp_path / "policy.onnx")
    assert evaluate(env, OnnxPolicy(tmp_path / "policy.onnx")).mean == pytest.approx(evaluate(env, agent).mean, 1e-3)


def test_masks_reach_the_model_and_its_agents():
    data, env = logs("multi-discrete", MaskedPanel), WorldModelEnv(model("multi-discrete", MaskedPanel))
    assert data.spec.masked_parts and not logs("multi-discrete").spec.masked_parts
    check_conformance(partial(WorldModelEnv, env.model))
    observations, infos = env.reset(options={"start": data.at(int(data.states[data.first_frames, 0].argmax()))})
    assert observations["a"][0] == 1 and [part.tolist() for part in infos["a"]["action_mask"]] == [[0, 1, 1], [1, 1]]
    with pytest.raises(ActionError, match=r"\[1 0\] of a is illegal under the mask \[0 1 1 1 1\]"):
        env.step({"a": [1, 0], "b": [3, 0]})
    assert evaluate(MaskedPanel(ACTIONS["multi-discrete"]), CQL(device="cpu").learn(data, 2)).lengths.min() == 4


def test_a_mask_that_scores_cannot_keep_is_refused_but_can_be_shaped():
    with pytest.raises(SpaceError, match=r"masked.*256 combinations"):
        record(MaskedPanel(ACTIONS["many"]))
    (env := SolarShaping(MaskedPanel(ACTIONS["many"]))).reset(seed=0)
    assert env.step(dict.fromkeys("ab", np.array([3, 3, 3])))[1] == {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(
    ("action", "cause"),
    [([4, 0], "out of range"), ([1.5, 0], "whole number"), (3, "does not fit"), ([1, np.nan], "NaN")],
)
def test_a_bad_action_is_named_as_it_was_given(action, cause):
    with pytest.raises(ActionError, match=f"episode 0, step 0: .* of a .*{cause}"):
        record(Panel(ACTIONS["multi-discrete"]), lambda *_: {"a": action, "b": [1, 0]})


@every_kind
def test_plain_arrays_give_the_parts_or_what_a_dataset_holds(name):
    data, space = logs(name).select(range(20)), ACTIONS[name]
    given = {"observations": data.observations[data.step_frames], "rewards": data.rewards}
    given |= {"episode_ids": data.step_episodes, "action_space": space}
    values = data.spec.action_codes[0].decode(data.actions.reshape(80, 2, -1))
    for actions in (values, data.actions):
        assert np.array_equal(Dataset.from_arrays(**given, actions=actions).actions, data.actions)
    values[5, 1, 0] = 99
    with pytest.raises(DataError, match=r"episode 1, step 1: .* does not fit .*agent_1, column 0"):
        Dataset.from_arrays(**given, actions=values)


@every_kind
def test_actions_are_named_by_their_parts(name):
    spec, action = logs(name).spec, ACTIONS[name].sample()
    named = spec.decode_actions({"a": action})
    assert list(named["a"].values()) == flatten(ACTIONS[name], action, float).tolist()
    for given in (named, {"a": action}):
        assert np.array_equal(flatten(ACTIONS[name], spec.encode_actions(given)["a"]), flatten(ACTIONS[name], action))
