"""What is checked before an agent learns."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np

from marl_wm_agents.config import AgentConfig, NetworkConfig, RolloutConfig
from marl_wm_agents.replay import steps_with_outcome
from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.registry import check_plain_fields
from marl_wm_envs.core.spec import TaskSpec, check_shapes
from marl_wm_envs.data.dataset import Dataset


def check_constructor(kind: type) -> None:
    """Loading and the commands call it as Agent's own is called."""
    signature = inspect.signature(kind)
    with suppress(TypeError):
        given = signature.bind(None, seed=0, device=None).arguments
        if "config" in given or "config" not in signature.parameters:
            return
    raise ConfigError(f"{kind.__name__}.__init__ must take (config, *, seed, device): keep its settings in the config")


def check_config(kind: Any, config: object) -> None:
    """`config` is None, or one from which the Agent class `kind` can be made, saved and loaded."""
    name, expected = kind.algorithm, kind.config_type
    if not kind.learns_online and not issubclass(expected, NetworkConfig if kind.imitates else RolloutConfig):
        raise ConfigError(f"the config_type of {name} must be a frozen dataclass that extends AgentConfig")
    if config is not None and not isinstance(config, expected):
        raise ConfigError(f"{name} takes a {expected.__name__}, not a {type(config).__name__}")
    if config is not None and expected is AgentConfig and type(config) is not AgentConfig:
        raise ConfigError(f"{name} would drop the settings of a {type(config).__name__}: make that its config_type")
    check_plain_fields(expected, config)


def name_is_taken(agent: Any, name: str) -> ConfigError:
    return ConfigError(f"{agent.algorithm} sets self.{name}, a name that Agent uses itself: choose another")


def check_same_task(ours: TaskSpec, our_name: str, theirs: TaskSpec, their_name: str) -> None:
    """Refuse two specs unless the arrays and actions of one mean the same to the other."""
    if ours.describe_shapes() != theirs.describe_shapes():
        difference = f"{ours.describe_shapes()}, against {theirs.describe_shapes()}"
    elif ours.agents != theirs.agents:
        difference = f"the agents {list(ours.agents)}, against {list(theirs.agents)}"
    elif not np.array_equal(ours.action_bounds, theirs.action_bounds):
        difference = f"the action spaces {dict(ours.action_spaces)}, against {dict(theirs.action_spaces)}"
    else:
        return check_shapes(ours, our_name, theirs, their_name)
    raise DataError(f"{our_name} ({ours.name}) does not fit {their_name} ({theirs.name}): it has {difference}")


def check_can_play(ours: TaskSpec, our_name: str, theirs: TaskSpec, their_name: str) -> None:
    """Playing needs no state, so logs that had none may come from a task that has one."""
    check_same_task(ours, our_name, theirs.without_state() if ours.state_is_observations else theirs, their_name)


def check_model(spec: TaskSpec, model: Any, *needs: str) -> None:
    """`model` is None, or has the methods that the caller `needs` and is of the task."""
    if model is not None:
        if not all(hasattr(model, name) for name in needs):
            raise ConfigError(f"model must be a WorldModel, not a {type(model).__name__}: see WorldModel.load")
        check_same_task(spec, "the dataset", model.spec, "the model")


def check_discrete(spec: TaskSpec, method: str) -> None:
    if boxes := [agent for agent, count in zip(spec.agents, spec.action_counts, strict=True) if not count]:
        raise DataError(f"{method} needs discrete actions, but those of {boxes[0]} are continuous: try BCQ or IQL")


def check_outcomes(dataset: Dataset) -> None:
    if not steps_with_outcome(dataset).any():
        raise DataError("no step has a known outcome: log the final observations, or mark endings as terminated")
