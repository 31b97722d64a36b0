"""The uniform team, the Gymnasium view, and PyMARL's interface in both directions."""

import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO

from conformance import check_conformance, check_copies, check_rendering, shortened
from fitted import barely_fitted, logs
from marl_wm_envs import (
    ActionError,
    ConfigError,
    DataError,
    ResetNeededError,
    SpaceError,
    TaskStream,
    VectorWorldModelEnv,
    WorldModelEnv,
    evaluate,
    make,
    record,
)
from marl_wm_envs.interop import EPyMARLView, FromPyMARL, GymView, PyMARLView, UniformTeam
from stacks import GAMMA, STACKS, imagined, shaped, stacked
from toys import Drift, Ledge, Mixed

EVERY_KIND = STACKS | {
    "foraging": partial(make, "lbf/5x5-2p-1f"),
    "navigation": partial(make, "cn/2", render_mode="rgb_array"),
    "grid": partial(make, "grid-cn/2"),
    "robot": partial(make, "mamujoco/ant-4x2"),
    "padded stream": partial(TaskStream, ["cn/2", "lbf/bottom", "cn/3"], 5),
    "both kinds of action": lambda: WorldModelEnv(barely_fitted("mixed")),
}
LEFT_AND_STAY = [1, 0]


@pytest.mark.parametrize("name", ["grid-cn/2", "cn/2"])
def test_a_uniform_team_keeps_every_promise(name):
    check_conformance(lambda render_mode=None: UniformTeam(shortened(name, 8)(render_mode)))


@pytest.mark.parametrize("name", EVERY_KIND)
def test_copies_of_our_environments_differ(name, unfused):
    check_copies(EVERY_KIND[name])


def test_a_uniform_team_keeps_its_dead_with_their_keys():
    env = UniformTeam(shaped())
    keys = set(env.reset(seed=0)[1]["agent_0"])
    for _ in range(3):
        observations, rewards, terminated, _, infos = env.step({"agent_0": 1, "agent_1": 0})
    assert env.agents == env.possible_agents and not any(terminated.values())
    assert (observations["agent_0"].tolist(), rewards["agent_0"], set(infos["agent_0"])) == ([0], 0, keys)
    assert (infos["agent_0"]["action_mask"].tolist(), infos["agent_0"]["bonus"]) == ([1, 0, 0], 0)
    assert [info["alive"] for info in infos.values()] == [False, True]
    for _ in range(3):
        _, _, terminated, truncated, _ = env.step({"agent_1": 0})
    assert (list(terminated.values()), list(truncated.values()), env.agents) == ([True, False], [False, True], [])


def test_a_uniform_team_repeats_no_info_of_the_living():
    (toy := Drift()).info = lambda agent: {"scored": 1} if toy.steps == 1 else {}
    (env := UniformTeam(toy)).reset()
    assert ["scored" in env.step(dict.fromkeys("ab", (0, 0)))[4]["a"] for _ in range(2)] == [True, False]


def test_copies_of_a_batch_and_of_a_seeded_view_differ():
    for env in (VectorWorldModelEnv(barely_fitted("drift"), 2), PyMARLView(make("cn/2"), seed=0)):
        assert not np.array_equal(deepcopy(env).reset()[0], deepcopy(env).reset()[0])


def test_a_uniform_team_pads_unlike_agents():
    from mpe2 import simple_speaker_listener_v4

    env = UniformTeam(simple_speaker_listener_v4.parallel_env())
    observations, infos = env.reset(seed=0)
    assert observations["speaker_0"].shape == (11,) and not observations["speaker_0"][3:].any()
    assert infos["speaker_0"]["action_mask"].tolist() == [1, 1, 1, 0, 0]
    with pytest.raises(ActionError, match="speaker_0"):
        env.step({"speaker_0": 4, "listener_0": 0})
    with pytest.raises(SpaceError, match="action spaces differ"):
        UniformTeam(Mixed())


@pytest.mark.parametrize("observe", ["observations", "state"])
@pytest.mark.parametrize("name", EVERY_KIND)
def test_the_gymnasium_view_passes_check_env(name, observe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_env(GymView(EVERY_KIND[name](), observe))
    harmless = ("infinity", "not having a spec", "symmetric and normalized", "values are equal")
    assert [str(w.message) for w in caught if not any(words in str(w.message) for words in harmless)] == []


def test_the_gymnasium_view_gives_the_teams_step():
    env, bare = GymView(Mixed()), Mixed()
    assert env.action_space == spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
    env.reset(seed=3), bare.reset(seed=3)
    push = np.array([0.5], np.float32)
    while bare.agents:
        observation, reward, terminated, truncated, info = env.step((2, push))
        seen, rewards, *_ = bare.step({"walker": 2, "pusher": push})
        assert reward == np.mean(list(rewards.values())) and observation[2] == seen["pusher"][0]
        assert info["alive"].tolist() == [agent in bare.agents for agent in bare.possible_agents]
    assert (terminated, truncated, observation[:2].tolist()) == (False, True, [0, 0])
    with pytest.raises(ResetNeededError):
        env.step((0, push))
    env.reset()
    with pytest.raises(ActionError, match="does not fit"):
        env.step((0,))


def test_one_learner_masters_the_team_through_the_gymnasium_view():
    learner = PPO("MlpPolicy", GymView(Ledge()), 0.01, 256, 128, 4, GAMMA, seed=0, device="cpu").learn(2500)

    def policy(observations, infos):
        joint = learner.predict(np.ravel([observations.get(a, [0]) for a in Ledge.names]), deterministic=True)[0]
        return {a: joint[i] * infos[a]["action_mask"][joint[i]] for i, a in enumerate(Ledge.names) if a in infos}

    assert evaluate(Ledge(), policy).mean > 0.85 * Ledge.best_return


def play_out(env, actions):
    env.reset()
    steps = [env.step(actions)]
    while not steps[-1][1]:
        steps.append(env.step(actions))
    return steps


def test_the_pymarl_view_shows_masks_deaths_and_the_time_limit():
    env = PyMARLView(imagined(), seed=0)
    assert env.get_env_info() == {"state_shape": 2, "obs_shape": 1, "n_actions": 3, "n_agents": 2, "episode_limit": 6}
    env.reset(options={"start": [1, 2]})
    reward, over, info = env.step(torch.tensor([[1], [2]]))
    assert (reward, over, info["episode_limit"]) == (0.5, False, False)
    assert (env.get_state().tolist(), np.ravel(env.get_obs()).tolist()) == ([0, 3], [0, 3])
    assert env.get_avail_actions() == [[1, 0, 0], [1, 1, 0]]
    with pytest.raises(ActionError, match="agent_1 is illegal"):
        env.step([0, 2])
    *_, (reward, over, info) = (env.step([0, 0]) for _ in range(5))
    assert (reward, over, info["episode_limit"], info["raw_return"]) == (1, True, True, 5.5)
    assert not play_out(env, [1, 1])[-1][2]["episode_limit"]


def test_the_epymarl_view_gives_five_values_and_can_pay_each_agent():
    env = EPyMARLView(imagined(), episode_limit=1, common_reward=False)
    assert env.reset(options={"start": [1, 2]})[1] == {"uncertainty": 0}
    observations, rewards, terminated, truncated, _ = env.step([0, 2])
    assert (np.ravel(observations).tolist(), rewards, terminated, truncated) == ([1, 3], [0, 1], False, True)


def test_test_episodes_are_raw_and_unheard():
    env = PyMARLView(stacked(None, data=logs("ledge"), central_critic=True), seed=0)
    for _ in range(10):
        steps = play_out(env, LEFT_AND_STAY)
    assert any(reward for reward, _, _ in steps) and steps[-1][2]["raw_return"] == 0
    env.training, heard = False, env.env.gate.state_dict()
    assert not any(reward for reward, _, _ in play_out(env, LEFT_AND_STAY))
    assert env.env.gate.state_dict() == heard


def test_a_limit_that_the_shaping_cannot_see_is_named():
    with pytest.warns(UserWarning, match="put the time limit inside"):
        play_out(PyMARLView(shaped(), episode_limit=5), [0, 0])


@pytest.mark.parametrize("central_critic", [False, True])
def test_one_reward_gets_one_potential(central_critic):
    env = PyMARLView(shaped(central_critic=central_critic), 0, episode_limit=6)
    first = 0.1 * env.reset()[1].sum()
    env.seed(0)
    bonuses = [reward for reward, _, _ in play_out(env, LEFT_AND_STAY)]
    assert np.polyval(bonuses[::-1], GAMMA) == pytest.approx(GAMMA**6 * 0.1 * env.get_state().sum() - first)


@pytest.mark.parametrize("view", [PyMARLView, EPyMARLView])
@pytest.mark.parametrize("name", ["lbf/5x5-2p-1f", "grid-cn/2", "mamujoco/ant-4x2"])
def test_there_and_back_again_records_the_same_logs(view, name):
    direct, relayed = record(shortened(name, 9)(), None, 20), record(FromPyMARL(view(shortened(name, 9)())), None, 20)
    for part in ("observations", "states", "masks", "actions", "rewards", "terminated", "truncated"):
        assert np.array_equal(getattr(direct, part), getattr(relayed, part)), part


def test_an_adapted_environment_keeps_every_promise():
    def make_env():
        (env := FromPyMARL(PyMARLView(shortened("grid-cn/2", 8)()))).metadata["render_modes"] = ["rgb_array"]
        return env

    check_conformance(make_env, skip=[check_rendering])


def test_misuse_is_named():
    with pytest.raises(ConfigError, match="pass episode_limit"):
        PyMARLView(Drift())
    with pytest.raises(SpaceError, match="all discrete or all Boxes"):
        PyMARLView(Mixed(), episode_limit=8)
    with pytest.raises(ResetNeededError):
        PyMARLView(make("cn/2")).get_obs()
    with pytest.raises(ConfigError, match="MultiAgentEnv"):
        FromPyMARL(Drift())
    with pytest.raises(ConfigError, match="observe"):
        GymView(Drift(), "pixels")
    env = GymView(TaskStream(["cn/2", "cn/3"], native=True))
    env.env.set_task(1)
    with pytest.raises(DataError, match="native=True"):
        env.reset()
