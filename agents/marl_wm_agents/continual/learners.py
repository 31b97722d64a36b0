"""What a stream asks of a learner."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.data.dataset import Dataset

OPTIONS = ("after_update", "run", "progress", "model", "old_models")  # that `learn` gets if it names them


class Learner(Protocol):
    """docs/continual.md lists what else a learner may offer."""

    def learn(self, dataset: Dataset, updates: int, /) -> object:
        """Called once for each task, in order."""

    def policy(self, task: int, /) -> Policy:
        """For a task that it has learned, by its index."""


def check_learner(learner: object) -> None:
    if isinstance(learner, type):
        raise ConfigError(f"pass a learner such as {learner.__name__}(), not its class")
    if getattr(learner, "learns_online", False):
        raise ConfigError(f"a stream gives its learner logs, but {type(learner).__name__} learns by playing")
    if missing := [name for name in ("learn", "policy") if not callable(getattr(learner, name, None))]:
        raise ConfigError(
            f"a learner has learn(dataset, updates) and policy(task), but {type(learner).__name__} lacks {missing[0]}"
        )
    for name, arguments in (("learn", ("dataset", "updates")), ("policy", ("task",))):
        try:
            method = getattr(learner, name)
            inspect.signature(method).bind(*arguments, **offered(method, **dict.fromkeys(OPTIONS)))
        except TypeError as error:
            raise ConfigError(f"{type(learner).__name__}.{name} must take ({', '.join(arguments)}): {error}") from None


def offered(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those of `options` that `function` names."""
    named = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in named}


def learning_options(learner: Any, **options: Any) -> dict[str, Any]:
    """Those of `options` that its `learn` takes. An agent that only imitates takes no model."""
    unused = ("model", "old_models") if getattr(learner, "imitates", False) else ()
    return offered(learner.learn, **{name: value for name, value in options.items() if name not in unused})
