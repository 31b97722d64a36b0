"""COMAD's Algorithm 1 (Xiao et al., 2026)."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.algorithms.omiga import OMIGA, OMIGAConfig, TaskBatch
from marl_wm_agents.config import check_choice
from marl_wm_agents.continual.anchors import anchor, named_weights
from marl_wm_agents.networks.population.density import Density, Estimator, fit_ranges, population
from marl_wm_agents.networks.population.heads import Head
from marl_wm_agents.networks.population.layers import EntityTokens
from marl_wm_agents.networks.population.reading import Scales
from marl_wm_agents.networks.population.scales import state_rows
from marl_wm_agents.networks.population.team import TeamNetworks
from marl_wm_envs.core.arrays import pack_observations, readable
from marl_wm_envs.core.errors import DataError, check_counts, check_range
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.nn.settings import own_settings

CONFIDENCE_ROWS, MOST_SKILLS = 4096, 64
HARSHEST_ADVICE = -4.0  # or a head that is sure of a wrong action would silence the logs that could correct it


@dataclass(frozen=True, kw_only=True)
class COMADConfig(OMIGAConfig):
    """Settings of COMAD: OMIGA's, and those of its skills and heads."""

    skills: int = 4
    """Skills in each head. 1 is the ablation without skills."""
    expand: bool = True
    """Give a task with new states a new head. False is the ablation without expansion."""
    reusability_gate: bool = True
    """Weigh the heads' advice by their densities. False is the ablation in which all count alike."""
    threshold: float = 0.45
    """d_0: the mean confidence, from 0 to 1, above which a task reuses a head."""
    noise: float = 0.5
    """sigma_s: of the states that the estimators contrast with the logs', in half of a feature's logged range."""
    first_stage: float = 0.1
    """Share of a later task's updates that have neither the heads' advice nor the penalty."""
    guidance: float = 1.0
    """Weight of the other heads' advice in the advantage."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(skills=self.skills)
        check_range(1, MOST_SKILLS, skills=self.skills)
        check_range(0, 1, threshold=self.threshold, first_stage=self.first_stage, guidance=self.guidance)
        check_range(0, noise=self.noise)
        for name in ("expand", "reusability_gate"):
            check_choice(name, getattr(self, name), (True, False))


@dataclass(frozen=True)
class SkillLibrary:
    density: Density
    """Of the head that learns."""
    advisers: list[tuple[Head, Density]]
    """The other heads that can judge this task."""


class COMAD(OMIGA):
    """Keeps a library of heads. A task reuses the one that knows its states, or else gets a new one.

    >>> from marl_wm_envs import make, record
    >>> agent = COMAD(seed=0)
    >>> for task in ("cn/2", "cn/3"):
    ...     agent = agent.learn(record(make(task), episodes=4), updates=2)
    >>> agent.heads, agent.policy(0).spec.name
    ([0, 1], 'cn/2')
    """

    config_type = COMADConfig
    config: COMADConfig

    def __init__(self, config: COMADConfig | None = None, *, seed: int = 0, device: Device = None) -> None:
        super().__init__(config, seed=seed, device=device)
        self.confidences: list[list[float]] = []
        """For each task, the mean confidence in its states of each head that was there when it came."""
        self._ranges: list[Scales] = []

    @own_settings()
    def identify(self, spec: TaskSpec, state: Any, observations: Mapping[str, Any]) -> int:
        """Which task so far this state is likeliest to be from, by the heads' densities alone. Pass it to `policy`.

        Only the shapes of `spec` count. `state` is None for a task that has none beside its observations.
        """
        self.spec  # noqa: B018
        shapes = spec.describe_shapes(), self._population(spec)
        alike = {
            head: (task, known)
            for task, (head, known) in enumerate(zip(self.heads, self.tasks, strict=True))
            if (known.describe_shapes(), self._population(known)) == shapes
        }
        if not alike:
            raise DataError(f"this agent has learned no task with the entities and shapes of {spec.name}")
        spec = replace(spec, double_precision=True)
        seen = spec.join(pack_observations(spec, observations, {})[0])
        row = np.concatenate([seen if state is None else flatten(spec.state_space, state, spec.dtype), seen])
        if not np.isfinite(row).all():
            raise DataError("the state or an observation holds NaN or an infinite value")
        return alike[max(alike, key=lambda head: self._energies(head, alike[head][1], row[None]).item())][0]

    def head_for(self, data: Dataset) -> int:
        """Lines 4 to 16. A state with other entities lies outside a head's density, whatever each entity looks like."""
        spec, rows, count = data.spec, state_rows(data)[:CONFIDENCE_ROWS], len(self._ranges)
        energies = [self._energies(head, spec, rows) if self._reads(head, spec) else None for head in range(count)]
        confidences = [0.0 if energy is None else energy.sigmoid().mean().item() for energy in energies]
        self.confidences = [*self.confidences, confidences]
        alike = {
            head
            for head, known in zip(self.heads, self.tasks, strict=True)
            if self._population(known) == self._population(spec)
        }
        best = max(sorted(alike), key=confidences.__getitem__, default=None)
        if count and not self.config.expand:
            self._ranges = [fit_ranges(data, self.kinds(spec)) | self._ranges[0]]
            return 0
        if best is not None and confidences[best] > self.config.threshold:
            return best
        if count:
            nearest = max(reversed(range(count)), key=lambda head: round(confidences[head], 2))
            self.add_head(deepcopy(self.networks.head(nearest)))
            self.networks.estimators.append(Estimator(self.config.width).to(self.device))
        self._ranges = [*self._ranges, fit_ranges(data, self.kinds(spec))]
        return count

    def new_networks(self, heads: int) -> TeamNetworks:
        return TeamNetworks(self.config, self.config.skills, heads, estimates=True)

    def prepare(self, data: Dataset, updates: int) -> None:
        spec, active, groups = data.spec, self.heads[-1], self.playing.inputs.groups
        advisers = [
            (head, self._density(index, spec))
            for index, head in enumerate(map(self.networks.head, range(len(self._ranges))))
            if index != active and self._reads(index, spec) and all(map(head.decoder.knows, groups))
        ]
        self.library = SkillLibrary(self._density(active, spec), advisers)
        self.first_stage_updates = self.config.first_stage * updates
        super().prepare(data, updates)

    def sample(self, index: int) -> TaskBatch:
        self.second_stage.fill_(index >= self.first_stage_updates)
        return super().sample(index)

    def losses(self, batch: TaskBatch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = super().losses(batch)
        if batch.source:
            return loss, metrics
        columns = self.playing.inputs.state_columns(batch.steps.now)
        density_loss = self.library.density.losses(columns, self.config.noise).mean()
        return loss + density_loss, metrics | {"density_loss": density_loss}

    @torch.no_grad()
    def advice(self, batch: TaskBatch, views: list[EntityTokens]) -> Tensor | float:
        """How much the heads that know these states approve of the logged actions.

        The learning head has its share of the gate but abstains, or it would neglect the steps that it has wrong.
        """
        if batch.source or not self.library.advisers:
            return 0.0
        (heads, densities), task, steps = zip(*self.library.advisers, strict=True), self.playing.inputs, batch.steps
        approvals = [head.explain(task, views, steps.now, steps.actions).approval for head in heads]
        approvals.append(torch.zeros_like(approvals[0]))
        energies = torch.stack([each(task.state_columns(steps.now)) for each in (*densities, self.library.density)])
        weight = self.second_stage * self.config.guidance
        return weight * gated_advice(energies * self.config.reusability_gate, torch.stack(approvals))

    def consolidate(self) -> None:
        """Line 32. A layer for a kind of entity that comes later is held where its own first task left it."""
        networks = self.networks
        assert networks.density is not None
        held = named_weights(networks, [networks.encoder, networks.density])
        new = [name for name in held if name in self.trained and f"mean.{name}" not in networks.anchors.tensors]
        anchor(networks, {name: torch.ones_like(held[name]) for name in new})

    def _population(self, spec: TaskSpec) -> dict[str, int]:
        return population(self.kinds(spec))

    def _reads(self, head: int, spec: TaskSpec) -> bool:
        return self._population(spec).keys() <= self._ranges[head].keys()

    def _density(self, head: int, spec: TaskSpec) -> Density:
        encoder, estimator = self.networks.density, self.networks.estimators[head]
        assert encoder is not None and isinstance(estimator, Estimator)
        return Density(encoder, estimator, self.kinds(spec), self._ranges[head]).to(self.device)

    @torch.no_grad()
    def _energies(self, head: int, spec: TaskSpec, rows: np.ndarray) -> Tensor:
        """[rows, columns] to [rows]."""
        return self._density(head, spec)(torch.tensor(readable(spec, rows.T), device=self.device))


def gated_advice(energies: Tensor, likelihoods: Tensor) -> Tensor:
    """The second term of COMAD's augmented advantage, [batch, agents].

    `energies` [heads, batch] are log densities, and `likelihoods` [heads, batch, agents] those of the logged actions.
    """
    return (energies.softmax(0)[..., None] * likelihoods.clamp(min=HARSHEST_ADVICE)).sum(0)
