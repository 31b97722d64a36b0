"""Actions as network inputs."""

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.spec import TaskSpec


class ActionEncoder(nn.Module):
    """A discrete action becomes one-hot, a Box stays as it is, and an absent agent's action is zeros.

    Among the scores of a composite action, each part's become one-hot too, as they are in the logs.
    """

    discrete: Tensor
    starts: Tensor
    used: Tensor
    whole: Tensor
    rivals: Tensor

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__()
        self.sizes = [count or size for count, size in zip(spec.action_counts, spec.action_sizes, strict=True)]
        self.width, self.dtype = max(self.sizes), torch.float64 if spec.double_precision else torch.float32
        whole = np.zeros((spec.n_agents, self.width), bool)  # a table's choices that stand in a Box beside amounts
        for agent, columns in enumerate(spec.table.actions if spec.table else ()):
            whole[agent, : len(columns)] = [bool(c.levels) and not spec.action_counts[agent] for c in columns][
                : self.width
            ]
        self.rounds = bool(whole.any())
        scored = {agent: code for agent, code in enumerate(spec.action_codes) if code and not code.is_index}
        rivals = np.zeros((spec.n_agents, self.width, max((max(c.counts) for c in scored.values()), default=0)), int)
        rivals -= 1  # [agents, width, options]: the entries of each entry's part, or none
        for agent, code in scored.items():
            for place, count in zip(code.places, code.counts, strict=True):
                if count:
                    rivals[agent, place] = np.arange(place.start, place.start + rivals.shape[2]).clip(
                        max=place.stop - 1
                    )
        tables = {
            "rivals": rivals,
            "whole": whole,
            "discrete": np.array(spec.action_counts)[:, None] > 0,
            "starts": spec.action_bounds[0, :, :1],
            "used": np.arange(self.width) < np.array(self.sizes)[:, None],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)

    def forward(self, actions: Tensor, alive: Tensor) -> Tensor:
        """`actions` [..., agents] or [..., agents, size] and `alive` [..., agents] to [..., agents, width]."""
        actions = (actions[..., None] if actions.ndim == alive.ndim else actions).to(self.dtype)
        one_hot = actions[..., :1] - self.starts == torch.arange(self.width, device=actions.device)
        boxes = nn.functional.pad(actions, (0, self.width - actions.shape[-1]))
        boxes = torch.where(self.whole, boxes.round(), boxes) if self.rounds else boxes
        boxes = self._chosen(boxes) if self.rivals.shape[2] else boxes
        return torch.where(alive[..., None] & self.used, torch.where(self.discrete, one_hot, boxes), 0)

    def _chosen(self, scores: Tensor) -> Tensor:
        """[..., agents, width], with each discrete part's first highest score as 1 and its others as 0."""
        agents, width = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        first = self.rivals[..., 0]
        best = scores[..., agents[:, None, None], self.rivals].argmax(-1) + first
        return torch.where(first >= 0, best == width, scores)
