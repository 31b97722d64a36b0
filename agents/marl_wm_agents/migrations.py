"""Gives an agent's file of format 1 the tables that later formats have, so that it acts as it did."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from marl_wm_agents.actors import sharing_groups
from marl_wm_agents.critic import agent_kinds
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.nn.geometry import with_unlimited_reach


def migrated(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """In format 1, agents were of one kind only if their bounds were equal, and a kind had one scale in all tasks."""
    header, tensors = dict(header), with_unlimited_reach(tensors)
    if isinstance(scales := header.get("_scales"), dict):
        header |= {"_scales": [scales] * len(header["heads"]), "_kinds_follow_bounds": True}
    if "actors.codes.box" in tensors and "actors.codes.limits" not in tensors:
        spec = TaskSpec.from_dict(header["spec"])
        tensors["actors.codes.limits"] = torch.tensor(spec.action_bounds)
        tensors |= {f"actors.groups.{k}.agents": torch.tensor(group) for k, group in enumerate(sharing_groups(spec))}
        if "critic.centre" in tensors:
            tensors["critic.kinds"] = agent_kinds(spec)
    return header, tensors
