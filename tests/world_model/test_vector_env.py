"""The model as a batch of episodes."""

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from fitted import ENVS, barely_fitted, logs, model
from marl_wm_envs import ActionError, ConfigError, ResetNeededError, VectorWorldModelEnv
from marl_wm_envs.core.policy import RandomPolicy

RIGHT, STAY = [2, 2], [0, 0]


def play(envs, seed, steps):
    policy = RandomPolicy(envs.task_spec)
    policy.reset(seed)
    observations, info = envs.reset(seed=seed)
    for _ in range(steps):
        result = envs.step(policy.act_batch(observations, info["action_mask"]))
        observations, info = result[0], result[-1]
        yield result


@pytest.mark.parametrize("mode", ["next-step", "same-step"])
@pytest.mark.parametrize("name", ENVS)
def test_stays_inside_its_spaces_across_episodes(name, mode):
    envs, ended = VectorWorldModelEnv(barely_fitted(name), 6, autoreset_mode=mode), 0
    assert isinstance(envs, VectorEnv)
    for observations, rewards, terminated, truncated, info in play(envs, 0, 55):
        assert envs.observation_space.contains(observations)
        assert envs.state_space.contains(info["state"])
        assert (
            rewards.shape == terminated.shape == truncated.shape == info["alive"].shape == (6, envs.task_spec.n_agents)
        )
        assert not (terminated & truncated).any()
        assert (info["action_mask"].dtype, info["uncertainty"].shape) == (np.int8, (6,))
        ended += info["episode_over"].sum()
    assert ended >= 6


def test_next_step_mode_shows_the_final_frame_and_then_resets():
    envs = VectorWorldModelEnv(model("corridor"), 2)
    assert envs.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    envs.reset(seed=0, options={"start": [[3, 3], [1, 0]]})
    observations, rewards, terminated, _, info = envs.step([RIGHT, RIGHT])
    assert observations[:, 0].tolist() == [[4, 4], [2, 1]]
    assert rewards.tolist() == terminated.tolist() == [[1, 1], [0, 0]]
    assert info["episode_over"].tolist() == [True, False]

    observations, rewards, terminated, truncated, info = envs.step([[99, 99], RIGHT])
    assert observations[0].max() <= 2
    assert observations[1, 0].tolist() == [3, 2]
    assert not (rewards.any() or terminated.any() or truncated.any())
    assert info["alive"].all()


def test_same_step_mode_resets_at_once_and_keeps_the_final_frame():
    envs = VectorWorldModelEnv(model("corridor"), 2, autoreset_mode=AutoresetMode.SAME_STEP)
    envs.reset(seed=0, options={"start": [[3, 3], [1, 0]]})
    observations, rewards, _, _, info = envs.step([RIGHT, RIGHT])
    assert observations[0].max() <= 2
    assert rewards[:, 0].tolist() == [1, 0]
    assert info["_final_obs"].tolist() == [True, False]
    assert info["final_obs"][0].tolist() == [[4, 4], [4, 4]]
    assert info["final_info"]["state"][0].tolist() == [4, 4]
    np.testing.assert_array_equal(envs.state(), observations[:, 0])


@pytest.mark.parametrize(("mode", "cuts"), [("next-step", [2, 6]), ("same-step", [2, 5])])
def test_each_episode_gets_the_whole_time_limit(mode, cuts):
    envs = VectorWorldModelEnv(model("corridor"), 1, autoreset_mode=mode, horizon=3)
    envs.reset(seed=0)
    assert [index for index in range(8) if envs.step([STAY])[3].all()] == cuts


def test_a_dead_agent_is_flagged_once_and_then_inert():
    envs = VectorWorldModelEnv(model("mixed"), 1)
    envs.reset(seed=0, options={"start": [2, 0, 0]})
    assert envs.step([[[2], [0.5]]])[2].tolist() == [[True, False]]
    observations, rewards, terminated, _, info = envs.step([[[np.nan], [0.5]]])
    assert info["alive"].tolist() == [[False, True]]
    assert not (observations[0, 0].any() or rewards[0, 0] or terminated.any())


def test_thousands_of_episodes_differ_and_a_seed_fixes_them():
    envs = VectorWorldModelEnv(barely_fitted("drift"), 2100)
    first, other, again = (list(play(envs, seed, 2))[-1][0] for seed in (0, 1, 0))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert len(np.unique(first, axis=0)) > 1000


def test_tensors_match_arrays_and_belong_to_the_caller():
    results = []
    for tensors in (False, True):
        envs = VectorWorldModelEnv(barely_fitted("coin"), 4, tensors=tensors)
        _, info = envs.reset(seed=0)
        if tensors:
            info["alive"].zero_(), info["state"].fill_(9)
        results.append(envs.step(torch.ones(4, 2, dtype=torch.long)))
    for array, tensor in zip(results[0][:4], results[1][:4], strict=True):
        np.testing.assert_array_equal(array, tensor.numpy())


def test_the_users_functions_take_batches():
    envs = VectorWorldModelEnv(
        model("corridor"),
        2,
        reward_fn=lambda states, actions, after: after.sum(1),
        termination_fn=lambda states, actions, after: after[:, 0] == 1,
    )
    envs.reset(seed=0, options={"start": [[0, 2], [2, 3]]})
    _, rewards, terminated, _, _ = envs.step([RIGHT, RIGHT])
    assert (rewards.tolist(), terminated[:, 0].tolist()) == ([[4, 4], [7, 7]], [True, False])


def test_loads_renders_and_pickles(tmp_path):
    barely_fitted("navigation").save(tmp_path / "model.safetensors")
    envs = VectorWorldModelEnv.from_checkpoint(tmp_path / "model.safetensors", num_envs=3, render_mode="rgb_array")
    envs.reset(seed=0, options={"start": logs("navigation", 30).at(1, 4)})
    copy, actions = cloudpickle.loads(cloudpickle.dumps(envs)), envs.action_space.sample()
    np.testing.assert_array_equal(copy.step(actions)[0], envs.step(actions)[0])
    assert [picture.shape[-1] for picture in envs.render()] == [3, 3, 3]


@pytest.mark.parametrize(
    ("actions", "cause"),
    [
        ([STAY], "shape"),
        ([STAY, [0]], "one array"),
        ([STAY, [0, 3]], "episode 1, step 0"),
        ([STAY, [0, 1]], "episode 1, step 0"),
        ([[0.5, 0], STAY], "episode 0, step 0"),
        ([[np.nan, 0], STAY], "episode 0, step 0"),
    ],
)
def test_a_bad_action_is_named(actions, cause):
    envs = VectorWorldModelEnv(model("corridor"), 2)
    envs.reset(seed=0, options={"start": [0, 0]})
    with pytest.raises(ActionError, match=cause):
        envs.step(actions)


def test_misuse_is_named():
    with pytest.raises(ResetNeededError, match="before reset"):
        VectorWorldModelEnv(barely_fitted("corridor"), 1).step([STAY])
    for option in ({"num_envs": 0}, {"autoreset_mode": "never"}, {"render_mode": "human"}):
        with pytest.raises(ConfigError, match=next(iter(option))):
            VectorWorldModelEnv(barely_fitted("corridor"), **option)
