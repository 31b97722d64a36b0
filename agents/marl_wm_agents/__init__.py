"""Multi-agent learners. Each acts as a policy and saves to one file. All but MAPPO learn from a Dataset."""

from importlib import import_module
from typing import Any

from marl_wm_agents.agent import Agent
from marl_wm_agents.algorithms.bc import BC, BCConfig
from marl_wm_agents.algorithms.cql import CQL, CQLConfig
from marl_wm_agents.algorithms.solar import SOLAR, SOLARConfig
from marl_wm_agents.config import AgentConfig
from marl_wm_agents.registry import load_agent
from marl_wm_agents.replay import Batch

__all__ = [
    "BC",
    "COMAD",
    "CQL",
    "EWC",
    "MAPPO",
    "OMIGA",
    "OWL",
    "SOLAR",
    "Agent",
    "AgentConfig",
    "BCConfig",
    "Batch",
    "COMADConfig",
    "CQLConfig",
    "FineTuning",
    "FromScratch",
    "MAPPOConfig",
    "MultiTask",
    "OMIGAConfig",
    "Rehearsal",
    "SOLARConfig",
    "StreamResult",
    "load_agent",
    "run_stream",
]

# Temporary: these are imported on first use until each has been moved onto Agent.
_LATER = {
    "mappo.agent": ("MAPPO",),
    "mappo.config": ("MAPPOConfig",),
    "continual.omiga": ("OMIGA",),
    "continual.comad": ("COMAD",),
    "continual.config": ("COMADConfig", "OMIGAConfig"),
    "continual.baselines": ("EWC", "OWL", "FineTuning", "FromScratch", "MultiTask", "Rehearsal"),
    "streaming.loop": ("run_stream",),
    "streaming.result": ("StreamResult",),
}


def __getattr__(name: str) -> Any:
    for module, names in _LATER.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(name)
