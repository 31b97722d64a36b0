"""OMIGA, and the loop that every continual learner shares. Each of those changes a few of its steps."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from marl_wm_agents.agent import Agent
from marl_wm_agents.checks import check_model, check_outcomes
from marl_wm_agents.continual.acting import SkillPolicy
from marl_wm_agents.continual.config import OMIGAConfig
from marl_wm_agents.continual.course import Course, Plan
from marl_wm_agents.continual.imagining import Imagining
from marl_wm_agents.continual.lesson import Lesson
from marl_wm_agents.continual.networks import Networks
from marl_wm_agents.continual.reading import Scales
from marl_wm_agents.continual.scales import fit_task_scales
from marl_wm_agents.continual.task import Task
from marl_wm_agents.networks.actions import action_limits
from marl_wm_agents.networks.inputs import without_bounds
from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.policy import recalled
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import Device
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.training.run import Run
from marl_wm_envs.world_model.model import WorldModel, identity_of


class OMIGA(Agent[OMIGAConfig]):
    """Imitates the logged actions in proportion to their advantage, so it never values an action that the logs lack.

    >>> from marl_wm_envs import make, record
    >>> OMIGA(seed=0).learn(record(make("cn/2"), episodes=4), 2).learn(record(make("cn/3"), episodes=4), 2)
    OMIGA(cn/3: 4 updates)
    """

    algorithm = "OMIGA"
    config_type = OMIGAConfig
    native = True  # a stream need not pad its tasks for this learner
    _rehearses_in_models = True
    _records: tuple[str, ...] = ("metrics", "_specs", "heads", "_scales", "_kinds_follow_bounds")
    _keeps_part_of_a_call = False  # or the same call, made again, would count as a further task

    def __init__(self, config: OMIGAConfig | None = None, *, seed: int = 0, device: Device = None) -> None:
        super().__init__(config, seed=seed, device=device)
        self.memory = self.config.history
        self.heads: list[int] = []
        """The head of each task so far."""
        self._specs: list[dict[str, Any]] = []
        self._scales: list[Scales] = []  # of each task
        self._kinds_follow_bounds = False  # as in files of format 1

    @property
    def tasks(self) -> list[TaskSpec]:
        """One for each call to `learn`."""
        return [TaskSpec.from_dict(spec) for spec in self._specs]

    @property
    def spec(self) -> TaskSpec:  # type: ignore[override]
        """The latest task, which is the one that the agent itself plays."""
        return self._acting.spec if self._acting else TaskSpec.from_dict(self._specs[self._index(None)])

    def learn(
        self,
        dataset: Dataset,
        updates: int | None = None,
        *,
        model: WorldModel | None = None,
        old_models: Sequence[WorldModel | None] = (),
        progress: bool = False,
        run: Run | PathLike | None = None,
        after_update: Callable[[int], None] | None = None,
    ) -> Self:
        """Learn one more task, of any shape, in `updates` gradient steps. No earlier dataset is needed.

        Args:
            model: Of this task. Part of each batch then comes from its rollouts, and rewards are shaped.
            old_models: One, or None, for each earlier task. The agent rehearses its own play in them.
            run: A folder for metrics and checkpoints, from which the same call resumes.
            after_update: Called with the number of this call's updates so far.
        """
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"learn takes a Dataset, not a {type(dataset).__name__}: see Dataset.load")
        check_outcomes(dataset)
        if not isinstance(old_models, Sequence) or len(old_models) not in (0, len(self.heads)):
            raise ConfigError(f"old_models must list a model or None for each of the {len(self.heads)} earlier tasks")
        for spec, given in zip([dataset.spec, *self.tasks], [model, *old_models], strict=False):
            check_model(spec, given, "rollout")

        def start(data: Dataset, count: int) -> Course:
            self._earlier = self._acting = None  # both are of the last task
            imagined = self._imagined_episodes(old_models if self._rehearses_in_models else ())
            self._scales = [*self._scales, self._scales_for(dataset, data)]
            self._admit(data)
            plan = self._plan(data, imagined)
            imagining = None if model is None else Imagining(plan.lesson, model)
            return Course(plan, count, imagining, partial(self._consolidate, plan.lesson))

        models = None if run is None else [identity_of(given) for given in (model, *old_models)]
        return self._train(dataset, updates, progress, run, start, after_update, models=models)

    @own_settings()
    def policy(self, task: int | None = None, *, greedy: bool = False) -> SkillPolicy:
        """A copy that plays the task with that index, by default the latest. Later learning leaves it alone.

        `greedy` takes the likeliest action instead of sampling, which can leave a team stuck in a loop.
        """
        index = self._index(task)
        encoder, head = deepcopy((self._all.encoder, self._all.head(self.heads[index])))
        played = self._task(TaskSpec.from_dict(self._specs[index]), self._scales[index])
        policy = SkillPolicy(played, encoder, head, self.config.history, self.seed, greedy)
        policy.provenance = self.provenance
        return policy

    def act_batch(self, observations: np.ndarray, masks: np.ndarray, earlier: np.ndarray | None = None) -> np.ndarray:
        return self._present_policy().act_batch(observations, masks, *recalled(earlier))

    # The steps that a strategy may change.

    def _scales_for(self, logged: Dataset, data: Dataset) -> Scales:
        """Of the task that comes, from its logs and their usable steps."""
        return self._fit_scales(logged, data, self._scales)

    def _admit(self, dataset: Dataset) -> None:
        self.heads = [*self.heads, self._choose_head(dataset)]
        self._specs = [*self._specs, dataset.spec.to_dict()]

    def _choose_head(self, dataset: Dataset) -> int:
        return 0

    def _plan(self, dataset: Dataset, old_episodes: Mapping[int, Dataset]) -> Plan:
        rehearsed = [
            self._lesson(old, self.heads[task], self._scales[task]) for task, old in sorted(old_episodes.items())
        ]
        return Plan(self._lesson(dataset, self.heads[-1], self._scales[-1]), rehearsed, self.config.rehearsal_share)

    def _consolidate(self, lesson: Lesson, trained: dict[str, Tensor]) -> None:
        """Called after a task's last update."""

    def _new_networks(self, heads: int) -> Networks:
        return Networks(self.config, 1, heads, estimates=False)

    # What they build on.

    @property
    def _all(self) -> Networks:
        networks = self._networks["all"]
        assert isinstance(networks, Networks)
        return networks

    def _fit_networks(self, data: Dataset, limits: np.ndarray) -> dict[str, nn.Module]:
        return {"all": self._new_networks(1)}

    def _read_networks(self, spec: TaskSpec, tensors: Mapping[str, Tensor]) -> dict[str, nn.Module]:
        return {"all": self._new_networks(len(set(self.heads)))}

    def _kinds(self, spec: TaskSpec) -> TaskSpec:
        """The spec that says which agents are of one kind."""
        return spec if self._kinds_follow_bounds else without_bounds(spec)

    def _fit_scales(self, logged: Dataset, data: Dataset, earlier: Sequence[Scales]) -> Scales:
        return fit_task_scales(data, self._kinds(data.spec), action_limits(logged, data), earlier)

    def _task(self, spec: TaskSpec, scales: Scales) -> Task:
        return Task(spec, self._kinds(spec), scales).to(self.device)

    def _lesson(self, dataset: Dataset, head: int, scales: Scales) -> Lesson:
        return Lesson(self.config, self._all, self._task(dataset.spec, scales), head, dataset)

    def _imagined_episodes(self, models: Sequence[WorldModel | None]) -> dict[int, Dataset]:
        count, seed = self.config.rehearsal_episodes, self.seed + self.updates_done
        return {
            task: replace(model.rollout(None, self.policy(task), None, count, seed=seed).to_dataset(), spec=spec)
            for task, (spec, model) in enumerate(zip(self.tasks, models, strict=False))
            if model is not None
        }

    def _index(self, task: int | None) -> int:
        if not self.heads:
            raise ConfigError(f"this {self.algorithm} agent has not learned yet: call learn(dataset) first")
        if task is None:
            return len(self.heads) - 1
        check_counts(0, task=task)
        if task >= len(self.heads):
            raise ConfigError(f"there is no task {task}: this agent has learned {len(self.heads)}")
        return task
