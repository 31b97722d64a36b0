"""The losses of one task's data: lines 19 to 29 of COMAD's Algorithm 1."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from marl_wm_agents.continual import equations
from marl_wm_agents.continual.config import OMIGAConfig
from marl_wm_agents.continual.critics import Critics
from marl_wm_agents.continual.density import Density
from marl_wm_agents.continual.heads import Head
from marl_wm_agents.continual.layers import Scene
from marl_wm_agents.continual.networks import Networks
from marl_wm_agents.continual.steps import Sample, Steps
from marl_wm_agents.continual.task import Task
from marl_wm_agents.equations import value_moments
from marl_wm_agents.replay import Batch
from marl_wm_agents.values import ValueScale
from marl_wm_envs.data.dataset import Dataset


class Library(NamedTuple):
    """What COMAD adds to a lesson."""

    density: Density
    """Of the head that learns."""
    noise: float
    advisers: Sequence[tuple[Head, Density]]
    """The other heads that can judge this task."""
    guidance: float
    gated: bool


class Lesson:
    def __init__(self, config: OMIGAConfig, networks: Networks, task: Task, head: int, data: Dataset) -> None:
        self.config, self.networks, self.task = config, networks, task
        self.library: Library | None = None
        self.head, self.data, self.gamma = networks.head(head), data, config.discount(data.spec.horizon)
        self.scale = ValueScale(*value_moments(data.team_rewards, data.team_ended, self.gamma), self.gamma)
        self.steps = Steps(data, task.codes, self.scale, config.history)
        self.bounds = self.scale.bounds(data.team_rewards, data.team_ended)

    def views(self, sample: Sample) -> list[Scene]:
        return [self.networks.encoder.views(group, sample.histories) for group in self.task.groups]

    def losses(self, target: Critics, second_stage: Tensor, sample: Sample) -> tuple[Tensor, dict[str, Tensor]]:
        """Each row's part of the loss and of the metrics, [batch]."""
        task, beta, (now, actions, _, _) = self.task, self.config.beta, sample.batch
        values, views = self.networks.critics(task, now, sample.histories, actions), self.views(sample)
        total = equations.mixed(values.weights, values.q, values.bias)
        with torch.no_grad():
            lagging, wanted = target(task, now, sample.histories, actions), self.targets(target, sample)
        value_loss, advantages = equations.value_loss(lagging.weights, lagging.q, values.v, beta)

        told = self.head.explain(task, views, now, actions, lagging.situations)
        if self.library is not None and self.library.advisers:
            advantages = advantages + second_stage * self.advice(self.library, views, sample.batch)
        weights = advantages.exp() * now.alive / task.spec.n_agents
        policy_loss, skill_loss = equations.skill_losses(told.posterior, told.prior, told.likelihoods)

        measures = {
            "critic_loss": (total - wanted).square(),
            "value_loss": value_loss.sum(1),
            "actor_loss": (weights * policy_loss).sum(1),
        }
        if self.head.skills > 1:
            measures["skill_loss"] = (weights * skill_loss).sum(1)
        if self.library is not None:
            measures["density_loss"] = self.library.density.losses(task.state_columns(now), self.library.noise)
        loss = torch.stack(list(measures.values())).sum(0) / self.config.batch_size
        return loss, measures | {"value": total}

    def targets(self, target: Critics, sample: Sample) -> Tensor:
        """[batch], in the critics' units. A time limit is bootstrapped."""
        batch = sample.batch
        after = target(self.task, batch.after, sample.next_histories, batch.actions)
        values = equations.mixed(after.weights, after.v, after.bias).clamp(*self.bounds)
        return batch.rewards + self.gamma * batch.after.alive.any(1) * values

    @torch.no_grad()
    def advice(self, library: Library, views: list[Scene], batch: Batch) -> Tensor:
        """[batch, agents]: how much the heads that know these states approve of the logged actions.

        The learning head has its share of the gate but abstains, or it would neglect the steps that it has wrong.
        """
        (heads, densities), columns = zip(*library.advisers, strict=True), self.task.state_columns(batch.now)
        approvals = [head.explain(self.task, views, batch.now, batch.actions).approval for head in heads]
        approvals.append(torch.zeros_like(approvals[0]))
        energies = torch.stack([density(columns) for density in (*densities, library.density)])
        return library.guidance * equations.advice(energies * library.gated, torch.stack(approvals))

    def log_likelihood(self, sample: Sample) -> Tensor:
        """Of all the logged actions in `sample`, as one number."""
        now, actions, _, _ = sample.batch
        told = self.head.explain(self.task, self.views(sample), now, actions)
        return ((told.prior + told.likelihoods).logsumexp(-1) * now.alive).sum()
