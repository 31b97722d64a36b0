"""From a task's name to its environment, its spec and its scripted policy."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from marl_wm_envs.core.env import SpecEnv
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.policy import BatchPolicy, NoisyPolicy
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.tasks.foraging import Foraging, ForagingExpert, foraging_spec
from marl_wm_envs.tasks.navigation import Navigation, NavigationExpert, navigation_spec
from marl_wm_envs.tasks.smac_maps import MAPS, smac_spec


@dataclass(frozen=True)
class Family:
    """`arguments` turns the groups of `pattern` into the arguments of `spec`, `env` and `expert`."""

    form: str
    pattern: str
    examples: tuple[str, ...]
    arguments: Callable[..., tuple[Any, ...]]
    spec: Callable[..., TaskSpec]
    env: Callable[..., SpecEnv] | None = None
    expert: Callable[..., BatchPolicy] | None = None


FAMILIES = (
    Family(
        "lbf/<size>x<size>-<n>p-<n>f[-coop]",
        r"lbf/(\d+)x\1-(\d+)p-(\d+)f(-coop)?",
        ("lbf/6x6-2p-1f-coop", "lbf/8x8-2p-2f-coop", "lbf/10x10-3p-3f"),
        lambda size, players, foods, coop: (int(size), int(players), int(foods), bool(coop)),
        foraging_spec,
        Foraging,
        ForagingExpert,
    ),
    Family(
        "cn/<agents>",
        r"cn/(\d+)",
        tuple(f"cn/{n}" for n in range(2, 6)),
        lambda n_agents: (int(n_agents),),
        navigation_spec,
        Navigation,
        NavigationExpert,
    ),
    Family("smac/<map>", f"smac/({'|'.join(MAPS)})", tuple(f"smac/{m}" for m in MAPS), lambda m: (m,), smac_spec),
)


def _find(name: str) -> tuple[Family, tuple[Any, ...]]:
    if not isinstance(name, str):
        raise ConfigError(f"expected a task's name, such as 'cn/3', not {type(name).__name__}")
    for family in FAMILIES:
        if match := re.fullmatch(family.pattern, name):
            return family, family.arguments(*match.groups())
    nearest = get_close_matches(name, [example for family in FAMILIES for example in family.examples], 1, 0.4)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ConfigError(f"unknown task {name!r}.{hint} Names have the forms {', '.join(f.form for f in FAMILIES)}")


def task_spec(name: str) -> TaskSpec:
    family, arguments = _find(name)
    return family.spec(*arguments)


def make(name: str, *, render_mode: str | None = None) -> SpecEnv:
    """The named task as a PettingZoo ParallelEnv, with its TaskSpec in `task_spec`.

    >>> make("cn/3").possible_agents
    ['agent_0', 'agent_1', 'agent_2']
    """
    family, arguments = _find(name)
    if family.env is None:
        raise ConfigError(f"{name} has no simulator here; its logs load with Dataset.load(path, task={name!r})")
    return family.env(*arguments, render_mode=render_mode)


def scripted_policy(name: str, noise: float = 0.0) -> BatchPolicy:
    """The named task's scripted expert, each agent of which acts at random with probability `noise`."""
    family, arguments = _find(name)
    if family.expert is None:
        raise ConfigError(f"{name} has no scripted policy")
    return NoisyPolicy(family.expert(*arguments), noise)
