"""What MAPPO must keep of the streams and the shaping within its environments, so that a run resumes exactly."""

import json
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from pettingzoo import ParallelEnv

from marl_wm_envs.core.env import layers
from marl_wm_envs.shaping.gate_store import GateStore
from marl_wm_envs.shaping.parallel import PotentialShaping
from marl_wm_envs.training.state import State


def shapers_of(env: ParallelEnv) -> list[PotentialShaping]:
    return [layer for layer in layers(env) if isinstance(layer, PotentialShaping)]


def stores_of(envs: Iterable[ParallelEnv]) -> list[GateStore]:
    """Each gate once, with the episodes and the potential that SolarShaping keeps beside it."""
    found = [shaper._shared for env in envs for shaper in shapers_of(env)]
    return list({store.path or id(store): store for store in found if store is not None}.values())


def shaping_state(envs: list[ParallelEnv]) -> State:
    """Most running episodes began with the same potential, so each distinct beginning is kept once."""
    beginnings = [json.dumps([shaper._episode_state() for shaper in shapers_of(env)]) for env in envs]
    distinct, contents = list(dict.fromkeys(beginnings)), [store.content() for store in stores_of(envs)]
    values = b"".join(value for content in contents for _, value in content)
    return {
        "beginnings": distinct,
        "beginning_of": list(map(distinct.index, beginnings)),
        "store_keys": [[(key, len(value)) for key, value in content] for content in contents],
        "store_values": torch.from_numpy(np.frombuffer(values, np.uint8).copy()),
    }


def resume_shaped_episode(env: ParallelEnv, state: State, index: int) -> None:
    """Right after the reset that replays the episode of the environment with that index."""
    beginnings: list[dict[str, Any]] = json.loads(state["beginnings"][state["beginning_of"][index]])
    for shaper, beginning in zip(shapers_of(env), beginnings, strict=False):
        shaper._resume_episode(beginning)


def resume_stores(envs: list[ParallelEnv], state: State) -> None:
    """After all replays, which undoes whatever those have told a gate."""
    values, start = state["store_values"].numpy().tobytes(), 0
    for store, keys in zip(stores_of(envs), state["store_keys"], strict=False):
        starts = list(accumulate((size for _, size in keys), initial=start))
        store.restore([(key, values[first : first + size]) for (key, size), first in zip(keys, starts, strict=False)])
        start = starts[-1]
