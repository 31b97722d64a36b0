"""Reads an agent's file of format 1 into today's header and state, so that the agent acts as it did."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.critic import agent_kinds
from marl_wm_agents.networks.inputs import sharing_groups
from marl_wm_agents.networks.mlp import scaling_from_bounds
from marl_wm_agents.networks.running import RewardLimits
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.nn.geometry import with_unlimited_reach
from marl_wm_envs.tasks.network_policy import action_units
from marl_wm_envs.training.state import State

Header = dict[str, Any]
Tensors = Mapping[str, Tensor]


def migrated(header: Header, tensors: Tensors) -> tuple[Header, State]:
    migration = _mappo if "steps_done" in header else _omiga if "heads" in header else _actor_critic
    header, state = migration(header, with_unlimited_reach(tensors))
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
        state["history"] = [row | {"strength": 1.0} for row in header["history"]]
    config = header["config"] | {"paired_entities": 2**31}  # its actors paired the entities of any crowd
    return header | {"config": config}, state | {"scaling": _prefixed("tables", tables)}


def _mappo(header: Header, tensors: Tensors) -> tuple[Header, State]:
    """Format 1 kept only each column's mean and variance, and scaled a Box by its bounds however vast."""
    spec, found = TaskSpec.from_dict(header["spec"]), dict(tensors)
    for name in ("seen", "states", "returns"):
        count, mean, variance = (found[f"{name}.{key}"] for key in ("count", "mean", "variance"))
        varies, count = variance > 1e-10, count.expand_as(mean)
        reach, scale = 3 * variance.sqrt() * varies, torch.where(varies, variance.rsqrt(), 1)
        added = {"count": count, "scale": scale, "low": mean - reach, "high": mean + reach, "varied": count * varies}
        found |= _prefixed(name, added)
    found |= RewardLimits().state_dict(prefix="critic.reward_limits.")
    places = {"seen": "actors.scale", "actor": "actors.layers", "states": "critic.scale", "returns": "critic.returns"}
    found = _renamed(found, **places, identities="actors.identities", log_std="actors.log_std")
    critic = {f"layers.{name}" if name[0].isdigit() else name: part for name, part in _under("critic", found).items()}
    scaling = scaling_from_bounds(spec, action_units(spec)).state_dict()
    state = {"scaling": scaling, "actors": _under("actors", found), "critic": critic}
    return header | {"updates_done": header["steps_done"]}, state


def _omiga(header: Header, tensors: Tensors) -> tuple[Header, State]:
    """OMIGA and all that is built on it. In format 1, a kind of entity had one scale in all tasks."""
    networks = {
        name.replace("anchors.centre.", "anchors.mean.").replace("critics.situation.", "critics.state_layer."): tensor
        for name, tensor in _under("all", tensors).items()
    }
    state: State = {name: header[name] for name in ("heads", "_specs", "confidences", "_ranges") if name in header}
    state |= {"_scales": [header["_scales"]] * len(header["heads"]), "_kinds_follow_bounds": True}
    if "confidences" in header:  # COMAD had only this mode
        header = header | {"config": header["config"] | {"mode": "paper"}}
        state |= {"reusabilities": [], "_logged_steps": []}
    return header, state | {"scaling": {}, "networks": networks}


def _under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): part for name, part in tensors.items() if name.startswith(f"{prefix}.")}


def _prefixed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _renamed(tensors: Tensors, **names: str) -> dict[str, Tensor]:
    """With the first part of each name replaced."""
    parts = {name.partition("."): tensor for name, tensor in tensors.items()}
    return {names.get(first, first) + dot + rest: tensor for (first, dot, rest), tensor in parts.items()}
