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


def model_env(checkpoint: PathLike, replace_illegal: bool = True, **options: Any) -> gymnasium.Env:
    env = WorldModelEnv.from_checkpoint(checkpoint, **options)
    return (SingleAgentView if env.task_spec.n_agents == 1 else GymView)(env, replace_illegal=replace_illegal)


def vector_model_env(
    checkpoint: PathLike,
    num_envs: int = 1,
    replace_illegal: bool = True,
    max_episode_steps: int | None = None,
    **options: Any,
) -> VectorEnv:
    options.setdefault("horizon", max_episode_steps)
    env = VectorWorldModelEnv.from_checkpoint(checkpoint, num_envs, **options)
    view = VectorSingleAgentView if env.task_spec.n_agents == 1 else VectorGymView
    return view(env, replace_illegal=replace_illegal)
