"""MADiff (Zhu et al., 2024): a diffusion model plans the team's observations, and inverse dynamics acts on them."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch
from marl_wm_agents.config import SequenceConfig, check_choice
from marl_wm_agents.losses import mean_where
from marl_wm_agents.networks import ActionDistribution, Actors, Optimiser, ReturnToGo, Scaling
from marl_wm_agents.networks.inputs import thinned
from marl_wm_agents.networks.scaling import scaler_of
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, SelfAttention, normalised
from marl_wm_envs.nn.scaler import Scaler

FREQUENCIES, PLAN_NOISE = 4, 0.1  # of the noise level's code, and on the changes that inverse dynamics learns from
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"plan_steps": 4, "denoising_steps": 200, "denoiser_width": 256, "blocks": 4, "updates": 1_000_000}
    | {"recurrent": True, "sequence_length": 24, "sequences": 32, "learning_rate": 2e-4, "width": 64},
}


@dataclass(frozen=True, kw_only=True)
class MADiffConfig(SequenceConfig):
    """Settings of MADiff. The defaults are sized for a CPU."""

    plan_steps: int = 2
    """How many steps ahead it plans."""
    denoising_steps: int = 4
    """Steps from noise to a plan."""
    guidance: float = 1.2
    """How far a plan moves from one with no return towards one with the return. At 1 it is the latter."""
    dropout: float = 0.25
    """The share of the plans that it learns without their return."""
    optimism: float = 0.9
    """The expectile of the logged returns that it asks of itself in play."""
    denoiser_width: int = 96
    """Features of an agent's token in the denoiser."""
    blocks: int = 2
    """The denoiser's rounds of attention across agents."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(**{n: getattr(self, n) for n in ("plan_steps", "denoising_steps", "denoiser_width", "blocks")})
        check_range(0, guidance=self.guidance)
        check_range(0, 1, dropout=self.dropout)
        check_range(0.5, 0.9999, optimism=self.optimism)

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """`default`, or `paper` for about the paper's size, which wants a GPU."""
        check_choice("preset", name, tuple(PRESETS))
        return replace(cls(**PRESETS[name]), **changes)


class Denoiser(nn.Module):
    """Has a token for each agent. It is told what one of them has seen, as that agent would be in play."""

    def __init__(self, agents: int, plan: int, config: MADiffConfig) -> None:
        super().__init__()
        width = config.denoiser_width
        self.noisy, self.told = EnsembleLinear(1, plan, width), EnsembleLinear(1, 2 * FREQUENCIES + 2, width)
        self.seen = EnsembleLinear(1, 2 * config.width, 2 * width)
        self.names = nn.Parameter(0.5 * torch.randn(agents, width))
        blocks = [(FeedForward(1, width, 2 * width), SelfAttention(1, width, 1)) for _ in range(config.blocks)]
        self.blocks = nn.Sequential(*(part for block in blocks for part in block), FeedForward(1, width, 2 * width))
        self.plans = EnsembleLinear(1, width, plan, gain=0.1)

    def forward(
        self, noisy: Tensor, level: Tensor, seen: Tensor, planner: Tensor, goal: Tensor, kept: Tensor
    ) -> Tensor:
        """The clean plans, from `noisy` ones [rows, agents, plan].

        `seen` [rows, features] is of the `planner` [rows, agents], which is one-hot. The noise's `level`, the `goal`
        and whether that is `kept` are [rows, 1].
        """
        angles = math.pi * level * torch.arange(1, FREQUENCIES + 1, device=level.device)
        told = self.told(torch.cat([angles.sin(), angles.cos(), 2 * goal * kept, kept], 1)[None])[0]
        own, others = self.seen(seen[None])[0, :, None].chunk(2, 2)
        tokens = self.noisy(noisy[None])[0] + self.names + told[:, None] + others + planner[..., None] * own
        return self.plans(normalised(self.blocks(tokens.transpose(0, 1)[None])))[0].transpose(0, 1)


class MADiff(Agent[MADiffConfig]):
    """Each agent plans for the whole team from its own observations, and takes the first step of its own part."""

    def build(self, scaling: Scaling) -> None:
        config, size = self.config, max(scaling.spec.observation_sizes)
        self.scale_changes = scaling.table("changes", Scaler, _scale_of_changes)
        self.encoder, self.returns = Actors(scaling, config), ReturnToGo(2 * config.width, config.optimism)
        self.denoiser = Denoiser(scaling.spec.n_agents, config.plan_steps * size, config)
        self.inverse = Actors(scaling, replace(config, recurrent=False), conditions=size)

    def prepare(self, data: Dataset, updates: int) -> None:
        networks = nn.ModuleList([self.encoder, self.returns, self.denoiser, self.inverse])
        self.optimiser = Optimiser(networks, self.config.learning_rate, updates, self.config.weight_decay)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, now, acting = self.config, batch.now, batch.acting
        features = self.encoder.encode(batch.unrolled.observations).features
        returns, return_loss = self.returns.logged(features, batch, self.gamma)
        changes = self.scale_changes(batch.next.observations - now.observations) * now.alive[..., None]
        plans = plans_of(changes * batch.valid[..., None, None], config.plan_steps).flatten(0, 1)

        rows, counted = len(plans), acting.flatten(0, 1)
        lots = torch.rand(counted.shape, device=plans.device) + counted
        planner = nn.functional.one_hot(lots.argmax(1), counted.shape[1]).float()
        seen, goal = ((part.flatten(0, 1) * planner[..., None]).sum(1) for part in (features[:, :-1], returns))
        level, lot = torch.rand(2, rows, 1, device=plans.device)
        noisy = noised(plans, torch.randn_like(plans), level[..., None])
        errors = (self.denoiser(noisy, level, seen, planner, goal, (lot >= config.dropout).float()) - plans).square()
        # Only the planner's own part is acted on, so it counts as much as all the others.
        plan_loss = mean_where(counted * (1 + planner * (counted.shape[1] - 1)), errors.mean(2))

        policy, _ = self.inverse(now.observations, now.masks, None, changes + PLAN_NOISE * torch.randn_like(changes))
        inverse_loss = -mean_where(acting, policy.log_prob(batch.actions))
        self.optimiser.minimise((plan_loss + inverse_loss) / 2 + return_loss)
        return {"plan_loss": plan_loss, "inverse_loss": inverse_loss, "return_loss": return_loss}

    def act(
        self, observations: Tensor, masks: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        config, (rows, agents, size) = self.config, observations.shape
        seen = self.encoder.encode(observations, memory)
        features, planner = seen.features.flatten(0, 1), torch.eye(agents, device=observations.device).repeat(rows, 1)
        given = [part.repeat(2, 1) for part in (features, planner, self.returns(features))]
        kept = (torch.arange(2 * len(features), device=planner.device) >= len(features)).float()[:, None]
        noisy = features.new_zeros(len(features), agents, config.plan_steps * size)
        noisy = noisy if self.greedy else torch.randn_like(noisy)
        for level, lower in pairwise(1 - step / config.denoising_steps for step in range(config.denoising_steps + 1)):
            free, wanted = self.denoiser(noisy.repeat(2, 1, 1), level + 0 * kept, *given, kept).chunk(2)
            noisy = denoised(noisy, free.lerp(wanted, config.guidance), level, lower)
        changes = (noisy[..., :size] * planner[..., None]).sum(1).view(rows, agents, size)
        return self.inverse(observations, masks, None, changes)[0], seen.memory


def plans_of(changes: Tensor, steps: int) -> Tensor:
    """Each of `changes` [batch, time, agents, features] joined with the `steps` - 1 after it, or with zeros."""
    padded = nn.functional.pad(changes, (0, 0, 0, 0, 0, steps - 1))
    return torch.cat([padded[:, ahead : ahead + changes.shape[1]] for ahead in range(steps)], 3)


def noised(plans: Tensor, noise: Tensor, level: Tensor) -> Tensor:
    """By the cosine schedule: the `level` runs from 0 for the plan to 1 for pure noise."""
    return (level * math.pi / 2).cos() * plans + (level * math.pi / 2).sin() * noise


def denoised(noisy: Tensor, plans: Tensor, level: float, lower: float) -> Tensor:
    """A step of DDIM (Song et al., 2021): the predicted `plans` and the noise that they imply, at a `lower` level."""
    noise = (noisy - math.cos(level * math.pi / 2) * plans) / math.sin(level * math.pi / 2)
    return math.cos(lower * math.pi / 2) * plans + math.sin(lower * math.pi / 2) * noise


def _scale_of_changes(data: Episodes) -> Scaler:
    """A step changes an observation by far less than it varies, so plans are made of the changes."""
    now = thinned(data.step_frames)
    counted = data.alive[now, :, None] & data.logged_frames[now + 1, None, None]
    return scaler_of(data, data.observations[now + 1] - data.observations[now], counted)
