"""Offline multi-agent learners. Each learns from a Dataset, acts as a policy, and saves to one file."""

from marl_wm_agents.bc import BC
from marl_wm_agents.config import BCConfig, CQLConfig
from marl_wm_agents.cql import CQL
from marl_wm_agents.loading import load_agent

__all__ = ["BC", "CQL", "BCConfig", "CQLConfig", "load_agent"]
