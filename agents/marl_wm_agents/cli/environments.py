"""The real task that a command plays: a built-in one by its name, or a user's as module:function."""

from collections.abc import Callable
from functools import partial

from pettingzoo import ParallelEnv

from marl_wm_envs import TaskSpec, make
from marl_wm_envs.core.adapters import AnyEnv, as_parallel
from marl_wm_envs.core.describing import describe
from marl_wm_envs.core.registry import Registry


def is_own(task: object) -> bool:
    return isinstance(task, str) and ":" in task


def maker_of(task: str) -> Callable[[], AnyEnv]:
    return Registry("environment", {}).find(task) if is_own(task) else partial(make, task)


def open_task(task: str) -> ParallelEnv:
    return as_parallel(maker_of(task)())


def spec_of(env: ParallelEnv) -> TaskSpec:
    if isinstance(spec := getattr(env, "task_spec", None), TaskSpec):
        return spec
    env.reset(seed=0)  # it may have no state before
    return describe(env)[0]
