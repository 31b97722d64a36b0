"""Views of environments for other libraries. Stable-Baselines3's are in `interop.sb3`, which needs that extra."""

from marl_wm_envs.interop.from_pymarl import FromPyMARL
from marl_wm_envs.interop.gym import GymView
from marl_wm_envs.interop.gym_vector import VectorGymView
from marl_wm_envs.interop.pymarl_view import EPyMARLView, PyMARLView
from marl_wm_envs.interop.single_agent import SingleAgentView, VectorSingleAgentView
from marl_wm_envs.interop.uniform import UniformTeam

__all__ = [
    "EPyMARLView",
    "FromPyMARL",
    "GymView",
    "PyMARLView",
    "SingleAgentView",
    "UniformTeam",
    "VectorGymView",
    "VectorSingleAgentView",
]
