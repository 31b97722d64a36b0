"""The networks from which the bundled agents are made. Each is an ordinary torch module, for any team size."""

from marl_wm_agents.networks.actor import Actors, Encoding
from marl_wm_agents.networks.candidates import Options
from marl_wm_agents.networks.critic import Critic
from marl_wm_agents.networks.distribution import ActionDistribution, nearly_greedy
from marl_wm_agents.networks.layers import Head, Recurrence, soft_update, target_copy
from marl_wm_agents.networks.local_critics import LocalCritics, own_or_teams
from marl_wm_agents.networks.mixers import LinearMixer, MonotonicMixer, TeamEncoder, mixed
from marl_wm_agents.networks.returns import ReturnToGo
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_envs.nn.optimiser import Optimiser

__all__ = [
    "ActionDistribution",
    "Actors",
    "Critic",
    "Encoding",
    "Head",
    "LinearMixer",
    "LocalCritics",
    "MonotonicMixer",
    "Optimiser",
    "Options",
    "Recurrence",
    "ReturnToGo",
    "Scaling",
    "TeamEncoder",
    "mixed",
    "nearly_greedy",
    "own_or_teams",
    "soft_update",
    "target_copy",
]
