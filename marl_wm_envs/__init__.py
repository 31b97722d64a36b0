"""World models learned from multi-agent logs, served as PettingZoo environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

from marl_wm_envs.core.adapters import as_parallel
from marl_wm_envs.core.errors import (
    ActionError,
    ConfigError,
    DataError,
    DivergenceError,
    FileFormatError,
    MarlWmError,
    MissingDependencyError,
    OutOfMemoryError,
    ResetNeededError,
    SimulatorVersionWarning,
    SpaceError,
    StateWarning,
)
from marl_wm_envs.core.evaluation import evaluate
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.onnx_policy import OnnxPolicy
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.recording import record
from marl_wm_envs.shaping.batches import shape_dataset, transition_bonuses
from marl_wm_envs.shaping.cooperative import CooperativePotential
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.shaping.gym import GymShaping, VectorShaping
from marl_wm_envs.shaping.learned import LearnedPotential
from marl_wm_envs.shaping.parallel import PotentialShaping
from marl_wm_envs.shaping.search import WeightSearch
from marl_wm_envs.shaping.solar import SolarShaping
from marl_wm_envs.shaping.steps import StepsPotential
from marl_wm_envs.shaping.throttles import CutoffThrottle, ExponentialThrottle
from marl_wm_envs.streams.metrics import average_performance, backward_transfer, forward_transfer
from marl_wm_envs.streams.stream import TaskStream
from marl_wm_envs.tasks.behaviours import behaviour_policy
from marl_wm_envs.tasks.registry import make, register_with_pettingzoo, scripted_policy
from marl_wm_envs.training.run import Run

if TYPE_CHECKING:
    from marl_wm_envs.training.loop import Loop
    from marl_wm_envs.training.trainer import Trainer
    from marl_wm_envs.world_model.comparison.compare import compare
    from marl_wm_envs.world_model.dynamics.base import Dynamics, GivenOutcomes, Prediction
    from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
    from marl_wm_envs.world_model.dynamics.config import DynamicsConfig
    from marl_wm_envs.world_model.dynamics.registry import register_dynamics
    from marl_wm_envs.world_model.dynamics.sequences import Sequences
    from marl_wm_envs.world_model.env import WorldModelEnv
    from marl_wm_envs.world_model.frames import ModelState
    from marl_wm_envs.world_model.model import WorldModel
    from marl_wm_envs.world_model.trust.report import report
    from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv

__all__ = [
    "ActionError",
    "BatchPolicy",
    "ConfigError",
    "CooperativePotential",
    "CutoffThrottle",
    "DataError",
    "Dataset",
    "DivergenceError",
    "Dynamics",
    "DynamicsConfig",
    "ExponentialThrottle",
    "FileFormatError",
    "GivenOutcomes",
    "GymShaping",
    "Layout",
    "LearnedPotential",
    "Loop",
    "MarlWmError",
    "MissingDependencyError",
    "ModelState",
    "OnnxPolicy",
    "OutOfMemoryError",
    "PlateauGate",
    "PotentialShaping",
    "Prediction",
    "ResetNeededError",
    "Run",
    "Sequences",
    "SimulatorVersionWarning",
    "Slot",
    "SolarShaping",
    "SpaceError",
    "StateWarning",
    "StepsPotential",
    "TaskSpec",
    "TaskStream",
    "Trainer",
    "VectorShaping",
    "VectorWorldModelEnv",
    "WeightSearch",
    "WorldModel",
    "WorldModelConfig",
    "WorldModelEnv",
    "as_parallel",
    "average_performance",
    "backward_transfer",
    "behaviour_policy",
    "compare",
    "evaluate",
    "forward_transfer",
    "make",
    "record",
    "register_dynamics",
    "report",
    "scripted_policy",
    "shape_dataset",
    "transition_bonuses",
]

register_with_pettingzoo()
gymnasium.register(
    "marl_wm/WorldModel-v0",
    "marl_wm_envs.interop.registered:model_env",
    vector_entry_point="marl_wm_envs.interop.registered:vector_model_env",
)

# Loaded on first use, so that stepping a task or reading data imports no torch.
_NEEDS_TORCH = {
    "Dynamics": "world_model.dynamics.base",
    "DynamicsConfig": "world_model.dynamics.config",
    "GivenOutcomes": "world_model.dynamics.base",
    "Loop": "training.loop",
    "ModelState": "world_model.frames",
    "Prediction": "world_model.dynamics.base",
    "Sequences": "world_model.dynamics.sequences",
    "Trainer": "training.trainer",
    "VectorWorldModelEnv": "world_model.vector_env",
    "WorldModel": "world_model.model",
    "WorldModelConfig": "world_model.dynamics.bundled_config",
    "WorldModelEnv": "world_model.env",
    "compare": "world_model.comparison.compare",
    "register_dynamics": "world_model.dynamics.registry",
    "report": "world_model.trust.report",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEEDS_TORCH[name]}"), name)
