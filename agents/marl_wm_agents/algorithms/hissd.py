"""HiSSD (Liu et al., 2025): a planner's common skill and a contrasted task skill steer one controller."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.batch import Batch, Frames
from marl_wm_agents.config import BaselineConfig
from marl_wm_agents.losses import LARGEST_WEIGHT, expectile_loss, mean_where
from marl_wm_agents.networks import (
    ActionDistribution,
    Actors,
    Head,
    LinearMixer,
    Optimiser,
    Scaling,
    mixed,
    soft_update,
    target_copy,
)
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.layers import SelfAttention
from marl_wm_envs.training.identity import digest

CONTRAST_TEMPERATURE, KEPT_FRAMES = 0.1, 64


@dataclass(frozen=True, kw_only=True)
class HiSSDConfig(BaselineConfig):
    """Settings of HiSSD."""

    skill_size: int = 32
    """Features of each of the two skills."""
    expectile: float = 0.9
    """Of the next steps' values, which a state's value learns."""
    beta: float = 10.0
    """How much more the planner foresees a step that went better than expected, for each unit of value."""
    contrast: float = 0.05
    """Weight of the task skill's contrastive loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(skill_size=self.skill_size)
        check_range(0.5, 0.999, expectile=self.expectile)
        check_range(0, beta=self.beta, contrast=self.contrast)


class LocalHead(nn.Module):
    """A vector for each agent, from its own history."""

    def __init__(self, scaling: Scaling, config: HiSSDConfig, outputs: int) -> None:
        super().__init__()
        self.encoder, self.head = Actors(scaling, config), Head(2 * config.width, 2 * config.width, outputs)

    def forward(self, observations: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """[..., agents, outputs], and the memory."""
        seen = self.encoder.encode(observations, memory)
        return self.head(seen.features), seen.memory


class Foresight(nn.Module):
    """Predicts how each agent's observation changes, from the whole team's common skills."""

    def __init__(self, scaling: Scaling, size: int) -> None:
        super().__init__()
        self.attention, self.head = SelfAttention(1, size, 1), Head(size, 2 * size, max(scaling.spec.observation_sizes))

    def forward(self, skills: Tensor) -> Tensor:
        """[..., agents, size] to [..., agents, features]."""
        shared = self.attention(skills.flatten(0, -3).transpose(0, 1)[None])[0].transpose(0, 1)
        return self.head(shared.reshape(skills.shape))


class HiSSD(Agent[HiSSDConfig]):
    """Along a stream it keeps a few observations of each earlier task, as the negatives of its contrastive loss."""

    def build(self, scaling: Scaling) -> None:
        config, size, spec = self.config, self.config.skill_size, scaling.spec
        self.planner, self.task_encoder = LocalHead(scaling, config, size), LocalHead(scaling, config, size)
        self.foresight, self.scale = Foresight(scaling, size), scaling.observations()
        self.value, self.mixer = LocalHead(scaling, config, 1), LinearMixer(scaling, config)
        self.controller = Actors(scaling, config, conditions=2 * size)
        self.kept = torch.from_numpy(spec.observation_bounds[:0].copy())
        """[frames, agents, features], of each of the `datasets` in turn."""
        self.datasets: list[str] = []

    def prepare(self, data: Dataset, updates: int) -> None:
        self.target, self.target_mixer = target_copy(self.value), target_copy(self.mixer)
        parts = [self.planner, self.task_encoder, self.foresight, self.value, self.mixer, self.controller]
        self.optimiser = Optimiser(nn.ModuleList(parts), self.config.learning_rate, updates, self.config.weight_decay)
        if (own := digest(data)) not in self.datasets:
            logged = self.replay.take(self.replay.steps, *self.replay.draw(KEPT_FRAMES, None)).now
            self.kept = torch.cat([self.kept, logged.observations * logged.alive[..., None]])
            self.datasets = [*self.datasets, own]
        self.negatives = self.kept[[name != own for name in self.datasets for _ in range(KEPT_FRAMES)]]

    def update(self, batch: Batch) -> dict[str, Tensor]:
        config, now, acting = self.config, batch.now, batch.acting
        with torch.no_grad():
            later = batch.of_next(lambda frames: _team_value(self.target, self.target_mixer, frames))
            targets = self.replay.targets(batch, later)
        surprises = targets - _team_value(self.value, self.mixer, now)
        value_loss = mean_where(batch.valid, expectile_loss(surprises, config.expectile))

        common, task = self.planner(now.observations)[0], self.task_encoder(now.observations)[0]
        changes = self.scale(batch.next.observations) - self.scale(now.observations)
        weights = (config.beta * surprises.detach()).exp().clamp(max=LARGEST_WEIGHT)[..., None] * acting
        planner_loss = mean_where(weights, (self.foresight(common) - changes).square().mean(-1))

        policy, _ = self.controller(now.observations, now.masks, None, _joined(common.detach(), task))
        actor_loss = -mean_where(acting, policy.log_prob(batch.actions))
        others = task.new_zeros(0, config.skill_size)
        if len(self.negatives):
            drawn = self.negatives[torch.randint(len(self.negatives), (KEPT_FRAMES // 4,), device=self.device)]
            others = self.task_encoder(drawn)[0][drawn.any(2)]
        # A stream's dummies see only zeros, in every task alike.
        contrast = contrastive_loss(task.flatten(0, -3), (acting & now.observations.any(-1)).flatten(0, -2), others)

        self.optimiser.minimise(value_loss + planner_loss + actor_loss + config.contrast * contrast)
        for target, online in ((self.target, self.value), (self.target_mixer, self.mixer)):
            soft_update(target, online, config.target_rate)
        return {"value_loss": value_loss, "planner_loss": planner_loss, "actor_loss": actor_loss, "contrast": contrast}

    def act(
        self, observations: Tensor, masks: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        memories = (None, None, None) if memory is None else memory.chunk(3, -1)
        common, of_planner = self.planner(observations, memories[0])
        task, of_task = self.task_encoder(observations, memories[1])
        policy, own = self.controller(observations, masks, memories[2], _joined(common, task))
        return policy, None if own is None else torch.cat([of_planner, of_task, own], -1)


def contrastive_loss(skills: Tensor, acting: Tensor, others: Tensor) -> Tensor:
    """InfoNCE. Each of `skills` [rows, agents, size] is to be nearer to a teammate's than to any of `others`.

    Those are [count, size], from other tasks. With none, the loss is zero.
    """
    skills, others = (nn.functional.normalize(part, dim=-1) for part in (skills, others))
    near = (skills * skills.roll(1, 1)).sum(2, keepdim=True)
    scores = torch.cat([near, skills @ others.T], 2) / CONTRAST_TEMPERATURE
    return -mean_where(acting & acting.roll(1, 1), scores.log_softmax(2)[..., 0])


def _team_value(value: LocalHead, mixer: LinearMixer, frames: Frames) -> Tensor:
    return mixed(value(frames.observations)[0][..., 0], *mixer(frames))


def _joined(common: Tensor, task: Tensor) -> Tensor:
    return torch.cat([nn.functional.layer_norm(part, part.shape[-1:]) for part in (common, task)], -1)
