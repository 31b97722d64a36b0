"""Multi-agent learners. Each acts as a policy and saves to one file. All but MAPPO learn from a Dataset."""

from marl_wm_agents.agent import Agent
from marl_wm_agents.algorithms.bc import BC, BCConfig
from marl_wm_agents.algorithms.comad import COMAD, COMADConfig
from marl_wm_agents.algorithms.cql import CQL, CQLConfig
from marl_wm_agents.algorithms.mappo import MAPPO, MAPPOConfig
from marl_wm_agents.algorithms.omiga import OMIGA, OMIGAConfig
from marl_wm_agents.algorithms.solar import SOLAR, SOLARConfig
from marl_wm_agents.config import AgentConfig
from marl_wm_agents.continual.loop import run_stream
from marl_wm_agents.continual.result import StreamResult
from marl_wm_agents.continual.strategies import EWC, OWL, FineTuning, FromScratch, MultiTask, Rehearsal
from marl_wm_agents.export import export_onnx
from marl_wm_agents.registry import load_agent, register_method
from marl_wm_agents.replay import Batch, Frames, Replay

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
    "Frames",
    "FromScratch",
    "MAPPOConfig",
    "MultiTask",
    "OMIGAConfig",
    "Rehearsal",
    "Replay",
    "SOLARConfig",
    "StreamResult",
    "export_onnx",
    "load_agent",
    "register_method",
    "run_stream",
]
