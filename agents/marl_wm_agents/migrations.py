"""Reads an agent's file of format 1 into today's header and state, so that the agent acts as it did."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.critic import agent_kinds
from marl_wm_agents.networks.inputs import sharing_groups
from marl_wm_envs.core.spec import TaskSpec

Header, Tensors, State = dict[str, Any], Mapping[str, Tensor], dict[str, Any]


def migrated(header: Header, tensors: Tensors) -> tuple[Header, State]:
    migration: Callable[[Header, Tensors], tuple[Header, State]] = _actor_critic
    header, state = migration(header, tensors)
    return header, {"config": header["config"], **state}


def _actor_critic(header: Header, tensors: Tensors) -> tuple[Header, State]:
    """BC, CQL and SOLAR. In format 1, agents were of one kind only if their bounds were equal."""
    spec, actors, critic = TaskSpec.from_dict(header["spec"]), _under("actors", tensors), _under("critic", tensors)
    codec, group = _under("codes", actors), np.zeros(spec.n_agents, np.int64)
    tables = _renamed(codec, centre="mean", spread="std") | {"limits": torch.tensor(spec.action_bounds)}
    tables = _prefixed("actions", tables)
    for index, members in enumerate(sharing_groups(spec)):
        group[members] = index
        tables |= _prefixed(f"actor_{index}", _under(f"groups.{index}.encoder.inputs", actors))
    tables |= {"groups.group": torch.tensor(group), "groups.share_scales": torch.tensor(True)}
    state: State = {"actors": _prefixed("groups", _under("groups", actors))}
    if critic:
        tables |= {"returns.mean": critic.pop("centre").double(), "returns.std": critic.pop("spread").double()}
        tables |= _prefixed("critic.entities", _under("encoder.inputs", critic))
        tables["critic.kinds"] = torch.tensor(agent_kinds(spec))
        state["critic"] = _renamed(critic, bent="nonlinear", straight="linear")
    if "history" in header:
        state["history"] = header["history"]
    return header, state | {"scaling": _prefixed("tables", tables)}


def _under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): part for name, part in tensors.items() if name.startswith(f"{prefix}.")}


def _prefixed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _renamed(tensors: Tensors, **names: str) -> dict[str, Tensor]:
    """With the first part of each name replaced."""
    parts = {name.partition("."): tensor for name, tensor in tensors.items()}
    return {names.get(first, first) + dot + rest: tensor for (first, dot, rest), tensor in parts.items()}
