"""Gymnasium's own vector wrappers around a batch of imagined teams."""

import numpy as np
import pytest
from gymnasium.wrappers import vector

from fitted import ENVS, barely_fitted, model
from marl_wm_envs import ActionError, ConfigError, ResetNeededError, VectorShaping, VectorWorldModelEnv, make
from marl_wm_envs.interop import GymView, VectorGymView

pytestmark = pytest.mark.usefixtures("unfused")
both_modes = pytest.mark.parametrize("mode", ["next-step", "same-step"])
# On the ledge, for three steps: the first falls at once and the second earns 1 on each; both fall, one by one; and the
# first falls on the last step, while the second earns 1 on each.
STARTS = {"start": [[1, 3], [1, 2], [3, 3]]}
ACTIONS = [[1, 0], [1, 1], [1, 0]]
REWARDS = [[0.5, 0, 0.5], [1, 0, 0.5], [1, 0, 0.5]]  # [steps, envs]


def ledge(mode="next-step", **options):
    return VectorWorldModelEnv(model("ledge"), 3, autoreset_mode=mode, horizon=3, **options)


def play(env):
    env.reset(seed=0, options=STARTS)
    return [env.step(np.array([ACTIONS[0], ACTIONS[1] if step < 2 else [0, 0], ACTIONS[2]])) for step in range(3)]


@both_modes
@pytest.mark.parametrize("tensors", [False, True])
def test_episode_statistics_are_the_teams(mode, tensors):
    env = vector.RecordEpisodeStatistics(VectorGymView(ledge(mode, tensors=tensors)))
    observations, rewards, terminated, truncated, infos = zip(*play(env), strict=True)
    assert np.array(rewards).tolist() == REWARDS and observations[0].tolist() == [[0, 3], [0, 1], [2, 3]]
    assert np.argwhere(terminated).tolist() == [[1, 1]] and np.argwhere(truncated).tolist() == [[2, 0], [2, 2]]
    assert (list(env.return_queue), list(env.length_queue)) == ([0, 2.5, 1.5], [2, 3, 3])
    finals = infos[2]["final_obs"] if mode == "same-step" else observations[2]
    assert finals[[0, 2]].tolist() == [[0, 3], [0, 3]]


@both_modes
def test_later_episodes_are_counted_whole(mode):
    env = vector.RecordEpisodeStatistics(VectorGymView(ledge(mode, reward_fn=lambda state, *_: np.ones(len(state)))))
    env.reset(seed=0), env.action_space.seed(0)
    for _ in range(20):
        observations = env.step(env.action_space.sample())[0]
        assert env.observation_space.contains(observations)
    assert list(env.return_queue) == list(env.length_queue) and len(env.length_queue) >= 15
    assert max(env.length_queue) == 3


@both_modes
def test_rewards_are_normalised_by_the_teams_returns(mode):
    steps = play(vector.NormalizeReward(VectorGymView(ledge(mode)), gamma=0.5))
    returns = np.array([[0.5, 0, 0.5], [1.25, 0, 0.75]])
    for step in range(2):
        assert steps[step][1] == pytest.approx(REWARDS[step] / returns[: step + 1].std(), rel=1e-3)


def test_observations_are_normalised_and_infos_are_listed():
    env = vector.NormalizeObservation(VectorGymView(ledge(), "state"))
    starts = np.array(STARTS["start"])
    assert env.reset(options=STARTS)[0] == pytest.approx((starts - starts.mean(0)) / starts.std(0), abs=5e-3)
    info = play(vector.DictInfoToList(VectorGymView(ledge("same-step"))))[0][4][0]
    assert (info["alive"].tolist(), info["action_mask"].tolist()) == ([False, True], [1, 0, 0, 1, 1, 0])


@both_modes
def test_the_teams_bonuses_cancel_out_and_stop_in_evaluation(mode):
    env = VectorGymView(VectorShaping(ledge(mode), lambda state: 8.0, gamma=0.5, weight=1.0))
    steps = play(env)
    bonuses = [[-4, -4, -4], [-4, -8, -4], [-4, -4 * (mode == "same-step"), -4]]
    assert [(step[1] - step[4]["raw_reward"]).tolist() for step in steps] == bonuses
    assert [step[4]["bonus"].tolist() for step in steps] == bonuses
    assert [step[4]["raw_reward"].tolist() for step in steps] == REWARDS
    env.training = False
    assert [step[1].tolist() for step in play(env)] == REWARDS


@pytest.mark.parametrize("name", ["drift", "mixed"])
def test_it_has_the_spaces_of_the_single_view(name):
    env, single = VectorGymView(VectorWorldModelEnv(barely_fitted(name), 2)), GymView(ENVS[name]())
    assert (env.single_observation_space, env.single_action_space) == (single.observation_space, single.action_space)
    env.reset(seed=0)
    assert all(env.observation_space.contains(env.step(env.action_space.sample())[0]) for _ in range(12))


def test_each_agent_gets_its_part_of_a_clipped_action():
    batch = VectorWorldModelEnv(barely_fitted("drift"), 1, reward_fn=lambda _, actions, __: actions[:, 1] @ [1, 10])
    (env := vector.ClipAction(VectorGymView(batch))).reset(seed=0)
    assert env.step(np.float32([[0, 0, 0.5, 7]]))[1].tolist() == [10.5]


def test_misuse_is_named():
    with pytest.raises(ConfigError, match="has GymView"):
        VectorGymView(make("cn/2"))
    with pytest.raises(ConfigError, match="has VectorGymView"):
        GymView(ledge())
    env = VectorGymView(ledge(), replace_illegal=False)
    with pytest.raises(ResetNeededError):
        env.step(ACTIONS)
    env.reset(options=STARTS)
    with pytest.raises(ActionError, match=r"\(2, 3\), not \(3, 2\)"):
        env.step(np.transpose(ACTIONS))
    with pytest.raises(ActionError, match="agent_1 is illegal"):
        env.step([[0, 2]] * 3)


@both_modes
def test_shaping_around_the_view_pays_the_team(mode):
    env = VectorShaping(VectorGymView(ledge(mode)), lambda _: 2.0, gamma=0.5, weight=1.0)
    _, rewards, _, _, infos = zip(*play(env), strict=True)
    assert [info["raw_reward"].tolist() for info in infos] == REWARDS
    assert (np.array(rewards) - REWARDS)[:2].tolist() == [[-1, -1, -1], [-1, -2, -1]]
