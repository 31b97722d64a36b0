"""What `gymnasium.make` and `gymnasium.make_vec` build from a checkpoint."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from marl_wm_envs.core.files import PathLike
from marl_wm_envs.interop.gym import GymView
from marl_wm_envs.interop.gym_vector import VectorGymView
from marl_wm_envs.interop.single_agent import SingleAgentView, VectorSingleAgentView
from marl_wm_envs.world_model.env import WorldModelEnv
from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv


def model_env(checkpoint: PathLike, **options: Any) -> gymnasium.Env:
    env = WorldModelEnv.from_checkpoint(checkpoint, **options)
    return SingleAgentView(env) if env.task_spec.n_agents == 1 else GymView(env)


def vector_model_env(checkpoint: PathLike, num_envs: int = 1, **options: Any) -> VectorEnv:
    env = VectorWorldModelEnv.from_checkpoint(checkpoint, num_envs, **options)
    return VectorSingleAgentView(env) if env.task_spec.n_agents == 1 else VectorGymView(env)
