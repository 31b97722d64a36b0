"""Brings the tensors of a stored model up to the present format. The model then does what it did."""

from collections.abc import Mapping

import torch
from torch import Tensor

from marl_wm_envs.nn.geometry import with_unlimited_reach
from marl_wm_envs.world_model.logged_range import LoggedRange
from marl_wm_envs.world_model.step_columns import StepColumns


def migrated(tensors: Mapping[str, Tensor], columns: StepColumns) -> dict[str, Tensor]:
    if "logged.column" in tensors:
        return dict(tensors)
    # Format 1 marked zeros, followed every law, and did not keep the range of its logs.
    added = LoggedRange.unknown(columns).state_dict(prefix="logged.")
    for name, centres in tensors.items():
        if name.endswith(".head.targets.centre"):
            prefix = name.removesuffix("centre")
            added[f"{prefix}marked"] = torch.zeros_like(centres)
            added[f"{prefix}law_limits"] = centres.new_tensor([-torch.inf, torch.inf]).repeat(len(centres), 1)
    return with_unlimited_reach(tensors) | added
