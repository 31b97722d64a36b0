"""Configs as flags. They are checked after parsing, so that a preset counts and a fault reads like any other."""

from dataclasses import dataclass

from marl_wm_agents import BCConfig, COMADConfig, CQLConfig, MAPPOConfig, OMIGAConfig, SOLARConfig
from marl_wm_envs import WorldModelConfig


class Unchecked:
    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Unchecked, WorldModelConfig):
    """The model's size, and how long it is fitted."""


@dataclass(frozen=True, kw_only=True)
class CQLFlags(Unchecked, CQLConfig):
    """Settings of conservative Q-learning."""


@dataclass(frozen=True, kw_only=True)
class SOLARFlags(Unchecked, SOLARConfig):
    """Settings of SOLAR."""


@dataclass(frozen=True, kw_only=True)
class BCFlags(Unchecked, BCConfig):
    """Settings of behaviour cloning."""


@dataclass(frozen=True, kw_only=True)
class MAPPOFlags(Unchecked, MAPPOConfig):
    """Settings of multi-agent PPO."""


@dataclass(frozen=True, kw_only=True)
class OMIGAFlags(Unchecked, OMIGAConfig):
    """Settings of OMIGA, and of the baselines that are built on it."""


@dataclass(frozen=True, kw_only=True)
class COMADFlags(Unchecked, COMADConfig):
    """Settings of COMAD."""
