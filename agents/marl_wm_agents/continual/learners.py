"""What a stream asks of a learner, and how one is found by its name."""

import inspect
import os
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, Protocol

from marl_wm_agents.algorithms.bc import BC
from marl_wm_agents.algorithms.cql import CQL
from marl_wm_agents.continual.strategies import EWC, OWL, FineTuning, FromScratch, MultiTask, Rehearsal
from marl_wm_agents.algorithms.comad import COMAD
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.data.dataset import Dataset

METHODS: dict[str, Any] = {
    "comad": COMAD,
    "scratch": FromScratch,
    "finetune": FineTuning,
    "multitask": MultiTask,
    "rehearsal": Rehearsal,
    "ewc": EWC,
    "owl": OWL,
    "cql": CQL,
    "bc": BC,
}
ALIASES = {
    **dict.fromkeys(("fromscratch", "fs"), "scratch"),
    **dict.fromkeys(("finetuning", "ft", "omiga"), "finetune"),
    "mt": "multitask",
}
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


def method_name(text: str) -> str:
    """A bundled method's own name, however it is spelled, or else `text`."""
    plain = text.lower().replace("-", "").replace("_", "")
    return ALIASES.get(plain, plain if plain in METHODS else text)


def find_method(text: str) -> Any:
    """The class of a bundled method, or of `module:Class`. The working folder is searched last."""
    if (name := method_name(text)) in METHODS:
        return METHODS[name]
    if ":" not in text:
        raise ConfigError(f"unknown method {text!r}: choose from {', '.join(METHODS)}, or give module:Class")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = resolve_name(text)
    except (ValueError, ImportError, AttributeError, SyntaxError) as error:
        raise ConfigError(f"cannot import the method {text!r}, which should read module:Class: {error}") from error
    if not callable(found):
        raise ConfigError(f"the method {text!r} is a {type(found).__name__}, not a class")
    return found
