"""Networks for learning by play. With no logs to read scales from, they keep running ones."""

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.distribution import ActionDistribution
from marl_wm_agents.networks.layers import Recurrence
from marl_wm_agents.networks.running import Moments, RewardLimits
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_envs.core.spec import TaskSpec

FIRST_LOG_STD = -0.5
VAST = 1e30  # such a bound stands in for infinity


def scaling_from_bounds(spec: TaskSpec, units: np.ndarray | None = None) -> Scaling:
    """A network's -1 and 1 are the ends of a Box, unless `units` [2, agents, size] give its middle and half width."""
    if units is None:  # a Box with one bound starts at that bound, wherever it lies
        low, high = np.where(abs(spec.action_bounds) < VAST, spec.action_bounds.astype(float), np.nan)
        middle = np.nan_to_num(np.fmin(low, high) / 2 + np.fmax(low, high) / 2)
        units = np.array([middle, np.where(high > low, (high - low) / 2, 1)])
    scales = [None if spec.action_counts[i] else units[:, i, :size] for i, size in enumerate(spec.action_sizes)]
    return Scaling(spec, ActionCodec.of(spec, scales, spec.action_bounds).state_dict(prefix="tables.actions."))


class MLPActors(nn.Module):
    """One network for all agents, each of which reads its own observation and its index."""

    def __init__(self, scaling: Scaling, width: int, recurrent: bool) -> None:
        super().__init__()
        spec, features, box = scaling.spec, max(scaling.spec.observation_sizes), scaling.actions().box
        self.box: Tensor = nn.Buffer(box.clone(), persistent=False)
        self.scale, self.has_boxes = Moments(features), not all(spec.action_counts)
        self.layers = _layers(features, width, box.shape[1], 0.01)
        self.identities = nn.Parameter(0.1 * torch.randn(spec.n_agents, width))
        self.log_std = nn.Parameter(torch.full(box.shape, FIRST_LOG_STD))
        self.recurrence = Recurrence(width) if recurrent else None

    def forward(
        self, observations: Tensor, masks: Tensor, memory: Tensor | None = None, over: Tensor | None = None
    ) -> tuple[ActionDistribution, Tensor | None]:
        """As `Actors`. In a sequence, the memory is cleared after each step that is `over` [batch, time]."""
        first, _, second, _, last = self.layers
        hidden = (first(self.scale(observations)) + self.identities).relu()
        if self.recurrence is not None:
            remembered, memory = self.recurrence(hidden.view(len(hidden), -1, *hidden.shape[-2:]), memory, over)
            hidden = remembered.view_as(hidden)
        log_std = self.log_std if self.has_boxes else None
        return ActionDistribution.of(last(second(hidden).relu()), masks, log_std, self.box), memory


class StateValue(nn.Module):
    """V(s), in standard scores of the `returns`."""

    def __init__(self, spec: TaskSpec, width: int) -> None:
        super().__init__()
        self.scale, self.returns = Moments(spec.state_size + spec.n_agents), Moments(1)
        self.reward_limits = RewardLimits()
        self.layers = _layers(spec.state_size + spec.n_agents, width, 1, 1.0)

    def forward(self, states: Tensor) -> Tensor:
        """States joined with who is alive, [..., features + agents], to [...]."""
        return self.layers(self.scale(states))[..., 0]


def _layers(inputs: int, width: int, outputs: int, last_gain: float) -> nn.Sequential:
    linear = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(linear, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(linear[0], nn.ReLU(), linear[1], nn.ReLU(), linear[2])
