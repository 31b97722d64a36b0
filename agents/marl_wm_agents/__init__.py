"""Multi-agent learners. Each acts as a policy and saves to one file. All but MAPPO learn from a Dataset."""

from marl_wm_agents.algorithms.bc import BC
from marl_wm_agents.config import BCConfig, CQLConfig, MAPPOConfig, SOLARConfig
from marl_wm_agents.continual.baselines import EWC, OWL, FineTuning, FromScratch, MultiTask, Rehearsal
from marl_wm_agents.continual.comad import COMAD
from marl_wm_agents.continual.config import COMADConfig, OMIGAConfig
from marl_wm_agents.continual.omiga import OMIGA
from marl_wm_agents.algorithms.cql import CQL
from marl_wm_agents.registry import load_agent
from marl_wm_agents.mappo.agent import MAPPO
from marl_wm_agents.algorithms.solar import SOLAR
from marl_wm_agents.streaming.loop import run_stream
from marl_wm_agents.streaming.result import StreamResult

__all__ = [
    "BC",
    "COMAD",
    "CQL",
    "EWC",
    "MAPPO",
    "OMIGA",
    "OWL",
    "SOLAR",
    "BCConfig",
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
