"""The model under the real Stable-Baselines3."""

import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from fitted import barely_fitted, model
from marl_wm_envs import ActionError, ResetNeededError, SpaceError, evaluate
from marl_wm_envs.interop.sb3 import SB3Policy, WorldModelVecEnv
from toys import Corridor, Drift


def started(starts, **options):
    env = WorldModelVecEnv(model("corridor"), len(starts), **options)
    env.set_options({"start": starts})
    return env, env.reset()


def test_ppo_trained_only_in_the_model_wins_the_real_task():
    fitted = model("corridor")
    env = VecNormalize(VecMonitor(WorldModelVecEnv(fitted, 64, replace_illegal=True)))
    learner = PPO("MlpPolicy", env, n_steps=10, batch_size=320, learning_rate=3e-3, gamma=0.9, seed=0, device="cpu")
    assert evaluate(Corridor(), SB3Policy(learner, fitted.spec), 50).mean < 0.3
    assert evaluate(Corridor(), SB3Policy(learner.learn(15_000), fitted.spec), 50).mean > 0.95


def test_a_box_learner_runs_and_acts_inside_the_space():
    fitted = barely_fitted("drift")
    learner = SAC("MlpPolicy", WorldModelVecEnv(fitted, 4), buffer_size=500, seed=0, device="cpu").learn(200)
    actions = SB3Policy(learner, fitted.spec)(*Drift().reset(seed=0))
    assert all(Drift().action_space(agent).contains(action) for agent, action in actions.items())
    assert learner.replay_buffer.timeouts[9].all()


def test_each_agent_is_an_environment_and_an_ending_is_not_a_time_limit():
    env, observations = started([[3, 3], [0, 1]], horizon=2)
    assert observations.tolist() == [[3, 3], [3, 3], [0, 1], [1, 0]]
    observations, rewards, dones, infos = env.step(np.full(4, 2))
    assert rewards.tolist() == dones.tolist() == [1, 1, 0, 0]
    assert (infos[0]["terminal_observation"].tolist(), infos[0]["TimeLimit.truncated"]) == ([4, 4], False)
    assert observations[0].max() <= 2
    _, _, dones, infos = env.step(np.array([0, 0, 2, 0]))
    assert dones.tolist() == [0, 0, 1, 1]
    assert (infos[2]["terminal_observation"].tolist(), infos[2]["TimeLimit.truncated"]) == ([2, 2], True)


def test_masks_are_offered_and_an_illegal_action_is_refused_or_replaced():
    env, _ = started([[0, 4]])
    assert np.array(env.env_method("action_masks")).tolist() == [[1, 0, 1], [1, 1, 0]]
    with pytest.raises(ActionError, match="episode 0, step 0"):
        env.step(np.array([1, 0]))
    env, _ = started([[0, 2]] * 50, replace_illegal=True)
    assert {tuple(seen) for seen in env.step(np.ones(100, int))[0][::2]} == {(0, 1), (1, 1)}


def test_a_seed_fixes_the_episodes(tmp_path):
    barely_fitted("drift").save(tmp_path / "model.safetensors")
    env, starts = WorldModelVecEnv.from_checkpoint(tmp_path / "model.safetensors", 8), []
    for seed in (0, 1, 0):
        env.seed(seed)
        starts.append(env.reset())
    assert np.array_equal(starts[0], starts[2])
    assert not np.array_equal(starts[0], starts[1])


def test_misuse_is_named():
    with pytest.raises(SpaceError, match="action spaces differ"):
        WorldModelVecEnv(barely_fitted("mixed"))
    with pytest.raises(ResetNeededError):
        WorldModelVecEnv(barely_fitted("corridor"), 1).step(np.zeros(2))
    with pytest.raises(ActionError, match="shape"):
        started([[1, 1]])[0].step(np.zeros(3))
