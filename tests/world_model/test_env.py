"""The model as a ParallelEnv."""

from functools import partial

import numpy as np
import pytest

from conformance import check_conformance, legal_actions, reset, step
from fitted import ENVS, barely_fitted, latent, logs, model
from marl_wm_envs import ActionError, ConfigError, WorldModelEnv, evaluate, record, report
from toys import walk_right

STILL = {"a": np.zeros(2, np.float32), "b": np.zeros(2, np.float32)}


@pytest.mark.parametrize("name", ENVS)
def test_conforms(name):
    budget = {"updates": 100} if name in ("foraging", "delayed", "ledge") else {}  # other tests here fit the rest
    fitted = barely_fitted(name) if name == "navigation" else model(name, **budget)
    check_conformance(partial(WorldModelEnv, fitted))


@pytest.mark.parametrize("name", ENVS)
def test_the_latent_model_conforms(name):
    check_conformance(partial(WorldModelEnv, latent(name)))
    assert np.isfinite(report(latent(name), logs(name, 30)).measures["reward"]["mean_error"])


@pytest.mark.parametrize("name", ENVS)
def test_has_the_spaces_of_its_source(name):
    real, imagined = ENVS[name](), WorldModelEnv(barely_fitted(name))
    assert imagined.possible_agents == real.possible_agents
    for agent in real.possible_agents:
        assert imagined.observation_space(agent) == real.observation_space(agent)
        assert imagined.action_space(agent) == real.action_space(agent)


@pytest.mark.parametrize("fitted", [barely_fitted, latent])
@pytest.mark.parametrize("name", ENVS)
def test_stays_inside_its_spaces_long_past_the_time_limit(name, fitted):
    env = WorldModelEnv(fitted(name), horizon=300, termination_fn=lambda *_: False)
    moment, rng, steps = reset(env, 0), np.random.default_rng(0), 0
    while env.agents:
        moment, steps = step(env, legal_actions(env, moment, rng)), steps + 1
        assert all(env.observation_space(agent).contains(seen) for agent, seen in moment.observations.items())
        assert env.state_space.contains(moment.state)
        assert np.isfinite([*moment.state, *moment.rewards.values()]).all()
    assert steps == 300


def test_resets_to_logged_starts():
    env, data = WorldModelEnv(barely_fitted("drift")), logs("drift", 30)
    starts = {reset(env, seed).state.tobytes() for seed in range(40)}
    assert len(starts) > 10
    assert starts <= {state.tobytes() for state in data.states[data.first_frames]}


def test_a_given_state_is_shown_as_the_task_would_show_it():
    moment = reset(WorldModelEnv(model("corridor")), 0, {"start": [4, 0]})
    assert {agent: seen.tolist() for agent, seen in moment.observations.items()} == {"a": [4, 0], "b": [0, 4]}
    assert [info["action_mask"].tolist() for info in moment.infos.values()] == [[1, 1, 0], [1, 0, 1]]

    real = ENVS["navigation"]()
    observations, _ = real.reset(seed=123)
    moment = reset(WorldModelEnv(barely_fitted("navigation")), 0, {"start": real.state()})
    np.testing.assert_allclose(moment.observations["agent_1"], observations["agent_1"], atol=1e-5)


def test_a_logged_step_keeps_its_clock_and_its_past():
    data, env = logs("delayed"), WorldModelEnv(model("delayed", history=2))
    for episode in range(8):
        env.reset(seed=0, options={"start": data.at(episode, 9)})
        observations, _, _, truncated, _ = env.step({"a": 0, "b": 0})
        assert [seen.item() for seen in observations.values()] == data.actions[10 * episode + 8].tolist()
        assert truncated == {"a": True, "b": True}


def test_pessimism_lowers_the_reward_and_changes_nothing_else():
    moments = []
    for pessimism in (None, 0, 2):
        env = WorldModelEnv(model("drift"), pessimism=pessimism)
        env.reset(seed=0)
        moments.append(step(env, STILL))
    plain, lowest, penalised = (moment.rewards["a"] for moment in moments)
    assert plain > lowest
    expected = 2 * moments[0].infos["a"]["uncertainty"] * logs("drift").team_rewards.std()
    assert lowest - penalised == pytest.approx(expected, rel=0.1)
    np.testing.assert_array_equal(moments[0].state, moments[2].state)


def test_an_uncertain_step_truncates():
    env = WorldModelEnv(model("drift"), max_uncertainty=0.5)
    for start, cut in (([0.1, 0.2, 0.3, -0.2], False), ([4, -4, -4, 4], True)):
        env.reset(seed=0, options={"start": start})
        moment = step(env, STILL)
        assert (moment.truncated["a"], moment.terminated["a"], not env.agents) == (cut, False, cut)


def test_the_users_reward_sees_the_step():
    def reward(state, actions, next_state):
        return [10 * state[0] + next_state[0], actions[1]]

    env = WorldModelEnv(model("corridor"), reward_fn=reward)
    env.reset(seed=0, options={"start": [2, 3]})
    assert env.step({"a": 2, "b": 1})[1] == {"a": 23, "b": 1}


def test_the_users_ending_replaces_the_learned_one():
    early = WorldModelEnv(model("corridor"), termination_fn=lambda state, actions, after: after.min() >= 3)
    never = WorldModelEnv(model("corridor"), termination_fn=lambda *_: False)
    learned = evaluate(WorldModelEnv(model("corridor")), walk_right, 10).lengths
    assert evaluate(early, walk_right, 10).lengths.tolist() == (learned - 1).tolist()
    assert evaluate(never, walk_right, 10).lengths.tolist() == [10] * 10


@pytest.mark.parametrize(("answer", "cause"), [([1, 2, 3], "each of the 2 agents"), (np.nan, "NaN"), ("a", "numbers")])
def test_a_bad_answer_of_the_users_function_is_named(answer, cause):
    env = WorldModelEnv(barely_fitted("drift"), reward_fn=lambda *_: answer)
    env.reset(seed=0)
    with pytest.raises(ConfigError, match=f"reward_fn.*{cause}"):
        env.step(STILL)


@pytest.mark.parametrize("option", [{"pessimism": -1}, {"max_uncertainty": 2}, {"horizon": 0}, {"reward_fn": 1}])
def test_a_bad_option_is_named_at_once(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        WorldModelEnv(barely_fitted("drift"), **option)


def test_a_path_is_not_a_model():
    with pytest.raises(ConfigError, match="from_checkpoint"):
        WorldModelEnv("model.safetensors")


def test_an_illegal_action_is_named_and_the_episode_goes_on():
    env = WorldModelEnv(model("corridor"))
    env.reset(seed=0, options={"start": [1, 1]})
    env.step({"a": 1, "b": 0})
    with pytest.raises(ActionError, match="episode 0, step 1"):
        env.step({"a": 1, "b": 0})
    assert step(env, {"a": 2, "b": 2}).state.tolist() == [1, 2]


def test_the_picture_follows_the_state():
    env, pictures = WorldModelEnv(barely_fitted("navigation"), render_mode="rgb_array"), []
    for speed, x in ((0, 0.5), (1, 0.5), (0, -0.5)):
        env.reset(seed=0, options={"start": [speed, 0, x, 0, 0, 0, 0, 0.5, 0.7, 0.7, -0.7, -0.7]})
        pictures.append(env.render())
    assert np.array_equal(pictures[0], pictures[1])  # the Layout says that speed is no position
    assert not np.array_equal(pictures[0], pictures[2])


def test_can_itself_be_recorded():
    data = record(WorldModelEnv(model("mixed")), None, 20, seed=0)
    assert data.spec == logs("mixed").spec
    assert data.terminated[:, 0].any()
