"""COMAD's Algorithm 1."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.acting import readable
from marl_wm_agents.continual.anchors import anchor, named_weights
from marl_wm_agents.continual.config import COMADConfig
from marl_wm_agents.continual.course import Plan
from marl_wm_agents.continual.density import Density, Estimator, fit_ranges, population
from marl_wm_agents.continual.lesson import Lesson, Library
from marl_wm_agents.continual.networks import Networks
from marl_wm_agents.continual.omiga import OMIGA
from marl_wm_agents.continual.reading import Scales
from marl_wm_agents.continual.scales import state_rows
from marl_wm_envs.core.arrays import pack_observations
from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.nn.settings import own_settings

CONFIDENCE_ROWS = 4096


class COMAD(OMIGA):
    """Keeps a library of heads. A task reuses the one that knows its states, or else gets a new one.

    >>> from marl_wm_envs import make, record
    >>> agent = COMAD(seed=0)
    >>> for task in ("cn/2", "cn/3"):
    ...     agent = agent.learn(record(make(task), episodes=4), updates=2)
    >>> agent.heads, agent.policy(0).spec.name
    ([0, 1], 'cn/2')
    """

    algorithm = "COMAD"
    config_type = COMADConfig
    config: COMADConfig
    _records = (*OMIGA._records, "confidences", "_ranges")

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
        self._index(None)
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

    def _choose_head(self, dataset: Dataset) -> int:
        """Lines 4 to 16. A state with other entities lies outside a head's density, whatever each entity looks like."""
        spec, rows, count = dataset.spec, state_rows(dataset)[:CONFIDENCE_ROWS], len(self._ranges)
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
            self._ranges = [fit_ranges(dataset, self._kinds(spec)) | self._ranges[0]]
            return 0
        if best is not None and confidences[best] > self.config.threshold:
            return best
        if count:
            nearest = max(reversed(range(count)), key=lambda head: round(confidences[head], 2))
            self._all.heads.append(deepcopy(self._all.heads[nearest]))
            self._all.estimators.append(Estimator(self.config.width).to(self.device))
        self._ranges = [*self._ranges, fit_ranges(dataset, self._kinds(spec))]
        return count

    def _plan(self, dataset: Dataset, old_episodes: Mapping[int, Dataset]) -> Plan:
        config, spec, active, plan = self.config, dataset.spec, self.heads[-1], super()._plan(dataset, old_episodes)
        advisers = [
            (head, self._density(index, spec))
            for index, head in enumerate(map(self._all.head, range(len(self._ranges))))
            if index != active and self._reads(index, spec) and all(map(head.decoder.knows, plan.lesson.task.groups))
        ]
        density = self._density(active, spec)
        plan.lesson.library = Library(density, config.noise, advisers, config.guidance, config.reusability_gate)
        return plan._replace(first_stage=config.first_stage)

    def _consolidate(self, lesson: Lesson, trained: dict[str, Tensor]) -> None:
        """Line 32. A layer for a kind of entity that comes later is held where its own first task left it."""
        networks = self._all
        assert networks.density is not None
        held = named_weights(networks, [networks.encoder, networks.density])
        new = [name for name in held if name in trained and f"centre.{name}" not in networks.anchors.tensors]
        anchor(networks, {name: torch.ones_like(held[name]) for name in new})

    def _new_networks(self, heads: int) -> Networks:
        return Networks(self.config, self.config.skills, heads, estimates=True)

    def _population(self, spec: TaskSpec) -> dict[str, int]:
        return population(self._kinds(spec))

    def _reads(self, head: int, spec: TaskSpec) -> bool:
        return self._population(spec).keys() <= self._ranges[head].keys()

    def _density(self, head: int, spec: TaskSpec) -> Density:
        encoder, estimator = self._all.density, self._all.estimators[head]
        assert encoder is not None and isinstance(estimator, Estimator)
        return Density(encoder, estimator, self._kinds(spec), self._ranges[head]).to(self.device)

    @torch.no_grad()
    def _energies(self, head: int, spec: TaskSpec, rows: np.ndarray) -> Tensor:
        """[rows, columns] to [rows]."""
        return self._density(head, spec)(torch.tensor(readable(spec, rows.T), device=self.device))
