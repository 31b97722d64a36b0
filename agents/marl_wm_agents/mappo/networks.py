"""MAPPO's shared actor and central critic."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.equations import gaussian_log_density
from marl_wm_agents.mappo.scales import Moments, RewardLimits
from marl_wm_agents.networks.actor import ILLEGAL
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.tasks.network_policy import action_units

FIRST_LOG_STD = -0.5
VAST = 1e30  # such a bound stands in for infinity


def _layers(inputs: int, width: int, outputs: int, last_gain: float) -> nn.Sequential:
    linear = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(linear, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(linear[0], nn.ReLU(), linear[1], nn.ReLU(), linear[2])


def _action_units(spec: TaskSpec) -> np.ndarray:
    """As `action_units`. A Box with one bound starts at that bound, wherever it lies."""
    low, high = np.where(abs(spec.action_bounds) < VAST, spec.action_bounds.astype(float), np.nan)
    centres = np.nan_to_num(np.fmin(low, high) / 2 + np.fmax(low, high) / 2)
    return np.array([centres, np.where(high > low, (high - low) / 2, 1)])


class Networks(nn.Module):
    box: Tensor
    action_units: Tensor

    def __init__(self, spec: TaskSpec, width: int) -> None:
        super().__init__()
        counts, sizes = np.array(spec.action_counts), np.array(spec.action_sizes)
        features, outputs = max(spec.observation_sizes), int(np.where(counts, counts, sizes).max())
        self.seen, self.states, self.returns = Moments(features), Moments(spec.state_size + spec.n_agents), Moments(1)
        self.reward_limits = RewardLimits()
        self.actor = _layers(features, width, outputs, 0.01)
        self.identities = nn.Parameter(0.1 * torch.randn(spec.n_agents, width))
        self.log_std = nn.Parameter(torch.full((spec.n_agents, outputs), FIRST_LOG_STD))
        self.critic = _layers(spec.state_size + spec.n_agents, width, 1, 1.0)
        box = np.arange(outputs) < np.where(counts, 0, sizes)[:, None]
        self.register_buffer("box", torch.from_numpy(box), persistent=False)
        self.register_buffer("action_units", torch.from_numpy(_action_units(spec)))

    def upgraded(self, spec: TaskSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Stored tensors, with those that format 1 lacks."""
        found = dict(tensors)
        if "action_units" not in found:
            found["action_units"] = torch.from_numpy(action_units(spec))
            found |= self.reward_limits.state_dict(prefix="reward_limits.")
            for name in ("seen", "states", "returns"):
                buffers = Moments.from_format_1(*(found[f"{name}.{key}"] for key in ("count", "mean", "variance")))
                found |= {f"{name}.{key}": buffer for key, buffer in buffers.items()}
        return found

    def choices(self, observations: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, agents, ...] to discrete log-probabilities and Boxes' means, both [batch, agents, width]."""
        outputs = self.actor[1:](self.actor[0](self.seen(observations)) + self.identities)
        legal = nn.functional.pad(masks, (0, outputs.shape[-1] - masks.shape[-1]))
        return outputs.masked_fill(~legal, ILLEGAL).log_softmax(-1) * legal, outputs

    def log_likelihood(self, choices: tuple[Tensor, Tensor], samples: Tensor) -> Tensor:
        """`samples` [batch, agents, width] to [batch, agents]."""
        densities = gaussian_log_density(samples, choices[1], self.log_std)
        return torch.where(self.box, densities, samples * choices[0]).sum(-1)

    def entropy(self, choices: tuple[Tensor, Tensor]) -> Tensor:
        """[batch, agents], up to a constant."""
        return torch.where(self.box, self.log_std, -choices[0].exp() * choices[0]).sum(-1)

    def standard_values(self, situations: Tensor) -> Tensor:
        """States joined with who is alive, [..., features], to [...] in standard scores of the returns."""
        return self.critic(self.states(situations))[..., 0]

    def actor_arrays(self) -> dict[str, np.ndarray]:
        """What a NetworkPolicy takes."""
        tensors = {"mean": self.seen.mean, "scale": self.seen.scale, "log_std": self.log_std}
        tensors["action_units"] = self.action_units
        for index, layer in enumerate(module for module in self.actor if isinstance(module, nn.Linear)):
            tensors[f"weight_{index}"] = layer.weight.T.contiguous()
            tensors[f"bias_{index}"] = layer.bias if index else layer.bias + self.identities
        return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
