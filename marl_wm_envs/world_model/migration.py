"""Brings a stored model of format 1 up to the present format. The model then does what it did."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from marl_wm_envs.core.registry import import_path
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.nn.geometry import with_unlimited_reach
from marl_wm_envs.world_model.dynamics.ensemble.head import WIDE
from marl_wm_envs.world_model.dynamics.ensemble.model import Ensemble
from marl_wm_envs.world_model.frames import FrameFormat
from marl_wm_envs.world_model.preconditions import Preconditions
from marl_wm_envs.world_model.support import Support
from marl_wm_envs.world_model.trips import Trips

RENAMED = {
    "dynamics": "transition",
    "centre": "mean",
    "spread": "std",
    "law": "constraint",
    "step_laws": "step_constraints",
    "frame_laws": "frame_constraints",
    "tell": "embed",
    "usual_outcome_doubt": "usual_outcome_disagreement",
    "reward_spread": "reward_std",
}


def migrated(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Format 1 marked zeros, followed every constraint, scaled no wide head, and kept no range of its logs."""
    found = {
        re.sub(r"\w+", lambda word: RENAMED.get(word[0], word[0]), name): tensor
        for name, tensor in with_unlimited_reach(tensors).items()
    }
    format = FrameFormat(TaskSpec.from_dict(header["spec"]))
    added = Support.unknown(format).state_dict(prefix="provenance.support.")
    added |= Preconditions.none().state_dict(prefix="provenance.preconditions.")
    added |= Trips.none(format).state_dict(prefix="provenance.trips.")
    added["provenance.mean_rewards"] = found["provenance.reward_std"].new_zeros(format.spec.n_agents)
    added["provenance.ending_rate"] = torch.zeros_like(found["provenance.reward_std"])
    for name, means in found.items():
        if name.endswith(".head.targets.mean"):
            prefix = name.removesuffix("mean")
            added[f"{prefix}marked"] = torch.zeros_like(means)
            added[f"{prefix}constraint_limits"] = means.new_tensor([-torch.inf, torch.inf]).repeat(len(means), 1)
    for name in ("transition", "outcome"):
        if len(found.get(f"{name}.head.targets.column", ())) > WIDE:
            added[f"{name}.head.blocks.scale"] = torch.tensor(1.0)
    return header | {"class": import_path(Ensemble), "agents_leave": True, "dynamics": header["outcome"]}, found | added
