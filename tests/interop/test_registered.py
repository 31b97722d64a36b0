import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector.utils import iterate

from fitted import barely_fitted, tiny
from marl_wm_envs import ActionError, ConfigError, SolarShaping, WorldModel, record
from marl_wm_envs.interop import SingleAgentView
from panels import ACTIONS, MaskedPanel, OnePanel
from toys import Corridor

ID = "marl_wm/WorldModel-v0"
SOURCES = {
    "pole": partial(gymnasium.make, "CartPole-v1"),
    "pendulum": partial(gymnasium.make, "Pendulum-v1", max_episode_steps=10),
    "index": partial(OnePanel, ACTIONS["tuple"]),
    "scores": partial(OnePanel, ACTIONS["dict"]),
}


def checkpoint_of(env, folder):
    WorldModel.fit(record(env, episodes=20), tiny(updates=3), device="cpu").save(folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.mark.parametrize("name", SOURCES)
def test_a_model_of_one_agent_has_its_spaces(name, tmp_path):
    real = SOURCES[name]()
    env = gymnasium.make(ID, checkpoint=(checkpoint := checkpoint_of(real, tmp_path)))
    assert (env.observation_space, env.action_space) == (real.observation_space, real.action_space)
    check_env(env.unwrapped)
    assert SolarShaping(env).throttle is not None  # it sees the model beneath

    for mode in ("next-step", "same-step"):
        batch = gymnasium.make_vec(ID, 3, checkpoint=checkpoint, horizon=1, autoreset_mode=mode, device="cpu")
        assert (batch.single_observation_space, batch.single_action_space) == (
            real.observation_space,
            real.action_space,
        )
        batch.reset(seed=0)
        observations, rewards, terminated, truncated, _ = batch.step(batch.action_space.sample())
        assert all(seen in real.observation_space for seen in iterate(batch.observation_space, observations))
        assert rewards.shape == (3,) and (terminated | truncated).all()
    with pytest.raises(ActionError, match="do not fit"):
        batch.step([0] * 4)


def test_masked_actions_are_replaced_unless_they_are_to_be_refused(tmp_path):
    real = OnePanel(ACTIONS["multi-discrete"], MaskedPanel)
    options = {"checkpoint": checkpoint_of(real, tmp_path), "device": "cpu", "max_episode_steps": 1}
    for replaces in (True, False):
        batch = gymnasium.make_vec(ID, 16, replace_illegal=replaces, **options)
        (lamps, _), info = batch.reset(seed=0)
        assert lamps.any() and info["action_mask"].tolist() == [[1 - lamp, 1, 1, 1, 1] for lamp in lamps]
        single = gymnasium.make(ID, replace_illegal=replaces, **options)
        next(seed for seed in range(20) if single.reset(seed=seed)[0][0])
        with pytest.raises(ActionError, match="out of range"):
            single.step([9, 0])
        for env, action in ((batch, np.tile([1, 0], (16, 1))), (single, [1, 0])):
            with nullcontext() if replaces else pytest.raises(ActionError, match="illegal"):
                assert np.logical_or(*env.step(action)[2:4]).all()


def test_a_team_is_one_learner_and_the_id_needs_no_import(tmp_path):
    barely_fitted("corridor").save(checkpoint := tmp_path / "model.safetensors")
    batch = gymnasium.make_vec(ID, 2, checkpoint=checkpoint, device="cpu")
    assert batch.reset()[0].shape == (2, 4)
    script = (
        f"import gymnasium; print(gymnasium.make('marl_wm_envs:{ID}', checkpoint={str(checkpoint)!r}).action_space)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"MultiDiscrete([3 3])\n"
    with pytest.raises(ConfigError, match="a team has GymView"):
        SingleAgentView(Corridor())
