"""World models learned from multi-agent logs, served as PettingZoo environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from marl_wm_envs.core.errors import (
    ActionError,
    ConfigError,
    DataError,
    FileFormatError,
    MarlWmError,
    ResetNeededError,
    SpaceError,
)
from marl_wm_envs.core.evaluation import evaluate
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.recording import record
from marl_wm_envs.tasks.registry import make, scripted_policy

if TYPE_CHECKING:
    from marl_wm_envs.world_model.config import WorldModelConfig
    from marl_wm_envs.world_model.env import WorldModelEnv
    from marl_wm_envs.world_model.model import WorldModel
    from marl_wm_envs.world_model.trust.report import report
    from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv

__all__ = [
    "ActionError",
    "ConfigError",
    "DataError",
    "Dataset",
    "FileFormatError",
    "Layout",
    "MarlWmError",
    "ResetNeededError",
    "Slot",
    "SpaceError",
    "TaskSpec",
    "VectorWorldModelEnv",
    "WorldModel",
    "WorldModelConfig",
    "WorldModelEnv",
    "evaluate",
    "make",
    "record",
    "report",
    "scripted_policy",
]

# Loaded on first use, so that stepping a task or reading data imports no torch.
_NEEDS_TORCH = {
    "VectorWorldModelEnv": "vector_env",
    "WorldModel": "model",
    "WorldModelConfig": "config",
    "WorldModelEnv": "env",
    "report": "trust.report",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.world_model.{_NEEDS_TORCH[name]}"), name)
