"""Multi-agent learners. Each acts as a policy and saves to one file. All but MAPPO learn from a Dataset."""

from marl_wm_agents.bc import BC
from marl_wm_agents.config import BCConfig, CQLConfig, MAPPOConfig, SOLARConfig
from marl_wm_agents.cql import CQL
from marl_wm_agents.loading import load_agent
from marl_wm_agents.mappo.agent import MAPPO
from marl_wm_agents.solar.agent import SOLAR

__all__ = ["BC", "CQL", "MAPPO", "SOLAR", "BCConfig", "CQLConfig", "MAPPOConfig", "SOLARConfig", "load_agent"]
