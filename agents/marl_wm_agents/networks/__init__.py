"""The networks from which the bundled agents are made. Each is an ordinary torch module, for any team size."""

from marl_wm_agents.networks.actor import Actors
from marl_wm_agents.networks.critic import Critic
from marl_wm_agents.networks.distribution import ActionDistribution
from marl_wm_agents.networks.layers import MonotonicMixer, Recurrence, soft_update, target_copy
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_envs.nn.optimiser import Optimiser

__all__ = [
    "ActionDistribution",
    "Actors",
    "Critic",
    "MonotonicMixer",
    "Optimiser",
    "Recurrence",
    "Scaling",
    "soft_update",
    "target_copy",
]
