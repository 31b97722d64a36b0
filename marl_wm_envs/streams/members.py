"""What a stream knows of one of its tasks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_envs.core.adapters import AnyEnv, made_parallel
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.evaluation import ask
from marl_wm_envs.core.policy import RandomPolicy
from marl_wm_envs.core.precision import shown_spec
from marl_wm_envs.core.spaces import MASK_KEY
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec
from marl_wm_envs.core.uncertainty import is_imagined
from marl_wm_envs.core.unshaped import unshaped
from marl_wm_envs.tasks.base import TeamTask
from marl_wm_envs.tasks.registry import find, make, task_spec
from marl_wm_envs.tasks.starcraft import FACTS, StarCraft

Task = str | Callable[[], AnyEnv]


@dataclass(frozen=True)
class Member:
    build: Callable[[], ParallelEnv]
    spec: TaskSpec
    has_state: bool
    blank_info: dict[str, Any]
    """Zeros for each numeric key of its infos."""
    imagined: bool = False
    double_precision: bool = False
    """Whether it needs float64 when it is padded. Its `spec` says only whether it declares that."""


def member_of(task: Task, render_mode: str | None) -> Member:
    """Builds the task once. One that is not built in also takes one step, which shows its infos."""
    if not (isinstance(task, str) or callable(task)):
        raise ConfigError(f"a stream takes names, or functions that make an environment, not a {type(task).__name__}")
    build = partial(make, task, render_mode=render_mode) if isinstance(task, str) else partial(made_parallel, task)
    if isinstance(task, str) and find(task)[0].env is StarCraft:  # whose logs join a stream without the game
        return Member(build, task_spec(task), True, dict.fromkeys(FACTS, 0.0))
    env = build()
    try:
        if isinstance(env, TeamTask):
            return Member(build, env.task_spec, True, dict.fromkeys(env.facts, 0.0))
        observations, infos = unshaped(env.reset, seed=0)
        spec, has_state, knows_horizon = describe(env)
        double_precision = shown_spec(env, spec, observations, has_state).double_precision
        masks = (holder for agent, seen in observations.items() for holder in (seen, infos.get(agent)))
        if any(spec.action_codes) and any(isinstance(holder, dict) and MASK_KEY in holder for holder in masks):
            spec = replace(spec, masked_parts=True)
        policy = RandomPolicy(spec)
        policy.reset(0)
        shown = [*map(dict, infos.values()), *unshaped(env.step, ask(policy, env, observations, infos))[-1].values()]
    finally:
        env.close()
    blank = {key: _zeros_like(value) for info in shown for key, value in info.items() if _is_numeric(value)}
    blank.pop(MASK_KEY, None)
    spec = spec if knows_horizon else replace(spec, horizon=MAX_EPISODE_STEPS)
    return Member(build, spec, has_state, blank, is_imagined(env), double_precision)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf"


def _zeros_like(value: Any) -> Any:
    return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)(0)
