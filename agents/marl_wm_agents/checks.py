"""What is checked before an agent learns."""

from typing import Any

import numpy as np

from marl_wm_agents.replay import steps_with_outcome
from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset


def check_same_task(ours: TaskSpec, our_name: str, theirs: TaskSpec, their_name: str) -> None:
    """Refuse two specs unless the arrays and actions of one mean the same to the other."""
    if ours.describe_shapes() != theirs.describe_shapes():
        difference = f"{ours.describe_shapes()}, against {theirs.describe_shapes()}"
    elif ours.agents != theirs.agents:
        difference = f"the agents {list(ours.agents)}, against {list(theirs.agents)}"
    elif not np.array_equal(ours.action_bounds, theirs.action_bounds):
        difference = f"the action spaces {dict(ours.action_spaces)}, against {dict(theirs.action_spaces)}"
    else:
        return
    raise DataError(f"{our_name} ({ours.name}) does not fit {their_name} ({theirs.name}): it has {difference}")


def check_model(spec: TaskSpec, model: Any, *needs: str) -> None:
    """`model` is None, or has the methods that the caller `needs` and is of the task."""
    if model is not None:
        if not all(hasattr(model, name) for name in needs):
            raise ConfigError(f"model must be a WorldModel, not a {type(model).__name__}: see WorldModel.load")
        check_same_task(spec, "the dataset", model.spec, "the model")


def check_outcomes(dataset: Dataset) -> None:
    if not steps_with_outcome(dataset).any():
        raise DataError("no step has a known outcome: log the final observations, or mark endings as terminated")
