"""Other people's environments, each made as its own manual makes it."""

import pkgutil
from collections.abc import Callable
from functools import partial
from importlib import import_module

import gymnasium
import mpe2

from marl_wm_envs import Layout, Slot
from marl_wm_envs.core.adapters import AnyEnv

CLASSIC_CONTROL = "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"
PARTICLES = [module.name for module in pkgutil.iter_modules(mpe2.__path__) if module.name[-1].isdigit()]


def turn_by_turn(module: str) -> AnyEnv:
    """PettingZoo's default form, an AECEnv."""
    return import_module(module).env()


def vmas_navigation() -> AnyEnv:
    make_env = import_module("vmas").make_env
    return make_env("navigation", num_envs=1, max_steps=100, wrapper="gymnasium", terminated_truncated=True)


TASKS: dict[str, Callable[[], AnyEnv]] = {
    **{name: partial(turn_by_turn, f"mpe2.{name}") for name in PARTICLES},
    **{name: partial(turn_by_turn, f"pettingzoo.sisl.{name}") for name in ("multiwalker_v10", "pursuit_v6")},
    "rware-tiny-2ag-v2": partial(gymnasium.make, "rware:rware-tiny-2ag-v2"),
    "VMAS navigation": vmas_navigation,
    "Foraging-8x8-2p-2f-v3": partial(gymnasium.make, "lbforaging:Foraging-8x8-2p-2f-v3"),
    **{name: partial(gymnasium.make, name) for name in CLASSIC_CONTROL},
}


def tag_layout() -> Layout:
    kinds = {"adversary_0": "hunter", "adversary_1": "hunter", "adversary_2": "hunter", "agent_0": "prey"}

    def view(me: str) -> list[Slot]:
        rocks = [Slot(f"rock_{index}", "rock", "x y", relative=True) for index in range(2)]
        others = [Slot(name, kind, "x y", relative=True) for name, kind in kinds.items() if name != me]
        speed = [Slot("agent_0", "prey", "vx vy")] if me != "agent_0" else []
        return [Slot(me, kinds[me], "vx vy x y"), *rocks, *others, *speed]

    return Layout({agent: view(agent) for agent in kinds})
