"""Actions as the networks see them: one-hot if discrete, and in standard scores of the logs if a Box."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.actions import ActionEncoder
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.streams.padding import is_padded


def _unscaled(data: Episodes) -> Tensor:
    """[steps, agents, width]"""
    return ActionEncoder(data.spec)(torch.tensor(data.actions), torch.tensor(data.alive[data.step_frames]))


class ActionCodes(Tables):
    """All are [agents, width], the width being that of the widest code."""

    box: Tensor  # which entries belong to a Box
    centre: Tensor
    spread: Tensor
    low: Tensor  # a Box's bounds as codes, and zero elsewhere
    high: Tensor

    @classmethod
    def fit(cls, data: Episodes) -> Self:
        spec, actions, acted = data.spec, _unscaled(data).numpy(), data.alive[data.step_frames]
        box, bounds = np.zeros(actions.shape[1:], bool), np.zeros((2, *actions.shape[1:]))
        centre, spread = np.zeros(box.shape), np.ones(box.shape)
        spaces = [spec.action_spaces[agent] for agent in spec.agents]
        for agent, size in enumerate(spec.action_sizes):
            if spec.action_counts[agent]:
                continue
            box[agent, :size], bounds[:, agent, :size] = True, spec.action_bounds[:, agent, :size]
            # Agents that may share weights must share their units.
            examples = actions[acted & [space == spaces[agent] for space in spaces]][:, :size].astype(float)
            if len(examples):
                centre[agent, :size] = mean = examples.mean(0)
                spread[agent, :size] = np.maximum(examples.std(0), 1e-5 * np.abs(mean) + 1e-12)
        if is_padded(data):  # another task will use the entries that this one leaves at zero
            centre, spread = np.zeros(box.shape), np.maximum(np.abs(bounds).max(0).clip(max=1), spread)
        low, high = (bounds - centre) / spread
        return cls(box=box, centre=centre, spread=spread, low=low, high=high)

    def encode(self, data: Episodes) -> Tensor:
        """The logged actions, [steps, agents, width]. An absent agent's are zeros."""
        acted = torch.tensor(data.alive[data.step_frames], device=self.box.device)
        return (_unscaled(data).to(self.box.device) - self.centre) / self.spread * acted[..., None]

    def choose(
        self,
        spec: TaskSpec,
        scores: np.ndarray,
        means: np.ndarray,
        log_std: np.ndarray,
        rng: np.random.Generator | None,
    ) -> np.ndarray:
        """Joint actions from distributions [batch, agents, width]: drawn, or with no `rng` the likeliest."""
        if rng is not None:
            scores, means = scores + rng.gumbel(size=scores.shape), rng.normal(means, np.exp(log_std))
        return self.decode(spec, np.where(np.array(spec.action_counts)[:, None] > 0, scores, means))

    def decode(self, spec: TaskSpec, codes: np.ndarray) -> np.ndarray:
        """[batch, agents, width] to joint actions within their spaces. A discrete action is its largest entry."""
        low, high = spec.action_bounds
        boxes = (codes * self.spread.cpu().numpy() + self.centre.cpu().numpy())[..., : low.shape[1]]
        actions = np.where(np.array(spec.action_counts)[:, None] > 0, codes.argmax(-1)[..., None] + low, boxes)
        return actions.clip(low, high).reshape(len(codes), *spec.action_shape).astype(spec.action_dtype)
