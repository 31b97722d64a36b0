"""MAPPO's shared actor and central critic."""

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.actors import ILLEGAL
from marl_wm_agents.equations import gaussian_log_density
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.nn.actions import ActionEncoder
from marl_wm_envs.tasks.network_policy import INPUT_LIMIT

FIRST_LOG_STD = -0.5


class Moments(nn.Module):
    """The running mean and variance of all rows seen."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        for name, start in {"count": 0.0, "mean": [0.0] * features, "variance": [1.0] * features}.items():
            self.register_buffer(name, torch.tensor(start))

    def absorb(self, rows: Tensor) -> None:
        """`rows` [count, features]"""
        self.count += len(rows)
        share, shift = len(rows) / self.count, rows.mean(0) - self.mean
        self.variance.lerp_(rows.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean += share * shift

    @property
    def scale(self) -> Tensor:
        """A feature that has not varied yet may do so later, so it stays as it is."""
        return torch.where(self.variance > 1e-10, self.variance.rsqrt(), 1)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-INPUT_LIMIT, INPUT_LIMIT)


def _layers(inputs: int, width: int, outputs: int, last_gain: float) -> nn.Sequential:
    linear = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(linear, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(linear[0], nn.ReLU(), linear[1], nn.ReLU(), linear[2])


class Networks(nn.Module):
    box: Tensor

    def __init__(self, spec: TaskSpec, width: int) -> None:
        super().__init__()
        features, codes = max(spec.observation_sizes), ActionEncoder(spec)
        self.seen, self.states, self.returns = Moments(features), Moments(spec.state_size + spec.n_agents), Moments(1)
        self.actor = _layers(features, width, codes.width, 0.01)
        self.identities = nn.Parameter(0.1 * torch.randn(spec.n_agents, width))
        self.log_std = nn.Parameter(torch.full((spec.n_agents, codes.width), FIRST_LOG_STD))
        self.critic = _layers(spec.state_size + spec.n_agents, width, 1, 1.0)
        self.register_buffer("box", codes.used & ~codes.discrete, persistent=False)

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
        for index, layer in enumerate(module for module in self.actor if isinstance(module, nn.Linear)):
            tensors[f"weight_{index}"] = layer.weight.T.contiguous()
            tensors[f"bias_{index}"] = layer.bias if index else layer.bias + self.identities
        return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
