"""A ParallelEnv that plays one task after another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from marl_wm_envs.core.env import TASK_INDEX, Infos, Observations, SpecEnv, StepResult, pass_on_training
from marl_wm_envs.core.errors import ConfigError, DataError, ResetNeededError, check_counts
from marl_wm_envs.core.evaluation import Evaluation
from marl_wm_envs.core.lineage import Lineage
from marl_wm_envs.core.spec import TaskSpec, check_shapes
from marl_wm_envs.core.unshaped import is_unshaped
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.recording import record
from marl_wm_envs.streams.direct_views import open_view
from marl_wm_envs.streams.members import Task, member_of
from marl_wm_envs.streams.named import NamedStream, named_stream, reference_returns
from marl_wm_envs.streams.padding import paddings
from marl_wm_envs.streams.views import NativeView
from marl_wm_envs.tasks.behaviours import Quality, behaviour_policy
from marl_wm_envs.tasks.registry import make

DEFAULT_EPISODES = 1000
MOST_TASKS = 1000


class TaskStream(SpecEnv):
    """Moves to the next task only at a reset, and stays on the last. Each info holds `task_index`.

    Args:
        tasks: Names, or functions that make an environment, which may be a world model.
        steps_per_task: The stream moves on once a task has had this many steps. One number, one for each task, or
            None to move by `set_task` alone.
        native: Shows each task's own agents and spaces, which then change at a reset. By default they are padded
            to one set for the whole stream.
        render_mode: None or "rgb_array". A function's environment draws only if the function asks it to.

    >>> stream = TaskStream(["cn/2", "cn/3"], steps_per_task=10_000)
    >>> observations, infos = stream.reset(seed=0)
    >>> observations["agent_0"].shape, [info["dummy"] for info in infos.values()]
    ((18,), [False, False, True])
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        steps_per_task: int | Sequence[int] | None = None,
        *,
        native: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if isinstance(tasks, str) or not isinstance(tasks, Sequence) or not 0 < len(tasks) <= MOST_TASKS:
            raise ConfigError(f"tasks must be a list of 1 to {MOST_TASKS}; TaskStream.named takes a stream's name")
        self.tasks, self.native = tuple(tasks), native
        self._budgets = _budgets(steps_per_task, len(tasks))
        self._members = [member_of(task, render_mode) for task in tasks]
        self.specs = tuple(member.spec for member in self._members)
        """Each task's own spec."""
        shown = [replace(member.spec, double_precision=member.double_precision) for member in self._members]
        self._paddings = [] if native else paddings(shown, "stream")
        super().__init__(self.specs[0] if native else self._paddings[0].stream, render_mode)
        self._lineage = Lineage(reseeds=False)
        self._blank_info = {key: zero for member in self._members for key, zero in member.blank_info.items()}
        self.imagined = any(member.imagined for member in self._members)
        """Whether a task is a world model."""
        self.definition: NamedStream | None = None
        """Of a named stream: its `name`, `version`, `tasks`, `episodes`, `seeds` and `reference_returns`."""
        self._training = True
        self._index = self._place = self._steps = 0
        self._visit: int | None = None
        self._view: NativeView | None = None
        self._open: dict[int, NativeView] = {}
        self._rng, self._visitor_rng, self._step = np.random.default_rng(), np.random.default_rng(), 0

    @classmethod
    def named(
        cls, name: str, steps_per_task: int | Sequence[int] | None = None, *, version: int = 1, **options: Any
    ) -> Self:
        """One of the streams that `marl-wm tasks` lists. It takes the constructor's options."""
        definition = named_stream(name, version)
        stream = cls(definition.tasks, steps_per_task, **options)
        stream.definition = definition
        return stream

    @property
    def training(self) -> bool:
        """While false, no steps count, and `set_task` only visits: the stream is back in its place once true again."""
        return self._training

    @training.setter
    def training(self, value: bool) -> None:
        self._training, self._visit = bool(value), None if value else self._visit

    @property
    def task_index(self) -> int:
        """The task of the present, or the last, episode."""
        return self._index

    @property
    def finished(self) -> bool:
        """Whether the last task has had its steps."""
        return self._place == len(self.tasks) - 1 and self._spent

    def set_task(self, index: int) -> None:
        """Takes effect at the next reset. The task gets all its steps, and the stream goes on from there."""
        if self.training:
            self._place, self._steps = self._checked(index), 0
        else:
            self._visit = self._checked(index)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        """With a seed, the episode is the one that the bare task plays with it. `options` go to the task."""
        self.agents = []
        if self.training and self._spent and not self.finished:
            self._place, self._steps = self._place + 1, 0
        view = self._enter(self._place if self._visit is None else self._visit)
        self._part_from_the_original()
        if seed is not None:
            self._visitor_rng = np.random.default_rng([seed, 1])
            if self.training and not is_unshaped():  # the seeds of `evaluate` and `record` are theirs alone
                self._rng = np.random.default_rng(self._lineage.seed_for(seed))
        rng = self._rng if self.training else self._visitor_rng  # or training would replay the same episodes
        observations, infos = view.reset(int(rng.integers(2**31) if seed is None else seed), options)
        self._episode, self._step, self.agents = self._episode + 1, 0, list(view.agents)
        return observations, self._marked(infos)

    def step(self, actions: dict[str, Any]) -> StepResult:
        if self._steps_past_the_end(actions):
            return {}, {}, {}, {}, {}
        view = self._open_view("step")
        observations, rewards, terminated, truncated, infos = view.step(
            actions, f"episode {self._episode}, step {self._step}"
        )
        self._step, self.agents = self._step + 1, list(view.agents)
        self._steps += self.training and self._index == self._place
        return observations, rewards, terminated, truncated, self._marked(infos)

    def state(self) -> Any:
        return self._open_view("state").state()

    def state_uncertainty(self) -> float:
        """That of the present task if it is a world model, and zero if it is real."""
        env = self._open_view("state_uncertainty").env
        return env.unwrapped.state_uncertainty() if self._members[self._index].imagined else 0.0

    def close(self) -> None:
        self._close_all_but()
        self._view, self.agents = None, []

    def state_dict(self) -> dict[str, Any]:
        """The stream's position, as data that JSON can hold. A running episode is not part of it."""
        self._part_from_the_original()
        return {
            "tasks": [spec.name for spec in self.specs],
            "task_index": self._place,
            "steps": self._steps,
            "random_state": self._rng.bit_generator.state,
        }

    def load_state_dict(self, position: Mapping[str, Any]) -> None:
        """Go to a saved position. The next reset plays the episode that the saved stream's would have."""
        rng, names = np.random.default_rng(), [spec.name for spec in self.specs]
        try:
            tasks, index, steps = list(position["tasks"]), position["task_index"], position["steps"]
            rng.bit_generator.state = position["random_state"]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ConfigError(f"this is not a position from TaskStream.state_dict: {error!r}") from error
        if tasks != names:
            raise ConfigError(f"the position is in a stream of {tasks}, but this one has {names}")
        check_counts(0, steps=steps)
        self._part_from_the_original()
        self._place, self._steps, self._visit, self._rng = self._checked(index), steps, None, rng
        self.close()
        self._move_to(self._place)

    def datasets(self, quality: Quality, *, episodes: int | None = None, progress: bool = False) -> list[Dataset]:
        """One Dataset for each task, in order, recorded with its bundled behaviour, in this stream's spaces.

        A named stream fixes their sizes and seeds. With other `episodes`, results no longer compare with others'.
        """
        plan = self._recording_plan(episodes)
        policies = [behaviour_policy(name, quality) for name in plan.tasks]
        return [
            self.adapt(record(make(name), policy, plan.episodes[index], plan.seeds[index], progress=progress), index)
            for index, (name, policy) in enumerate(zip(plan.tasks, policies, strict=True))
        ]

    def _recording_plan(self, episodes: int | None) -> NamedStream:
        names = tuple(self._name_of(index) for index in range(len(self.tasks)))
        plan = self.definition or NamedStream("", names, (DEFAULT_EPISODES,) * len(names))
        return plan if episodes is None else replace(plan, episodes=(episodes,) * len(names))

    def adapt(self, dataset: Dataset, task: int) -> Dataset:
        """Logs of the task with that index, in this stream's spaces."""
        check_shapes(dataset.spec, "the dataset", self.specs[self._checked(task)])
        self._check_place(dataset.spec, "the dataset", task)
        return dataset if self.native else self._paddings[task].dataset(dataset)

    def _check_place(self, spec: TaskSpec, what: str, task: int) -> None:
        """Tasks of one shape are easily given in the wrong order."""
        if spec.name != self.specs[task].name and spec.name in [other.name for other in self.specs]:
            raise DataError(f"{what} is of {spec.name}, but task {task} is {self.specs[task].name}")

    def score(self, returns: ArrayLike | Evaluation, task: int) -> float:
        """The mean of `returns` in the task with that index, on the scale of its reference returns, 0 to 100."""
        low, high = reference_returns(self._name_of(task))
        values = np.asarray(returns.returns if isinstance(returns, Evaluation) else returns)
        if values.dtype.kind not in "biuf" or values.size == 0 or not np.isfinite(values).all():
            raise DataError("returns must be one or more finite numbers")
        return 100 * (float(values.mean()) - low) / (high - low)

    def _name_of(self, index: int) -> str:
        if not isinstance(name := self.tasks[self._checked(index)], str):
            raise ConfigError(
                f"task {index} is made by a function, and so has no bundled behaviours or reference returns"
            )
        return name

    def _checked(self, index: int) -> int:
        check_counts(0, task=index)
        if index >= len(self.tasks):
            raise ConfigError(f"there is no task {index}: the stream has {len(self.tasks)}")
        return int(index)

    @property
    def _spent(self) -> bool:
        return self._budgets is not None and self._steps >= self._budgets[self._place]

    def _part_from_the_original(self) -> None:
        if (seed := self._lineage.seed_for(None)) is not None:
            self._rng, self._visitor_rng = np.random.default_rng(seed), np.random.default_rng([seed, 1])

    def _enter(self, index: int) -> NativeView:
        """A task may hold a game, so few stay open. The stream's own does during a visit: its wrappers have state."""
        self._view = None
        self._close_all_but(index, self._place)
        self._move_to(index)
        if index not in self._open:
            padding = None if self.native else self._paddings[index]
            self._open[index] = open_view(self._members[index], self._blank_info, padding)
        self._view = self._open[index]
        pass_on_training(self._view.env, self.training)
        return self._view

    def _close_all_but(self, *kept: int) -> None:
        for index in self._open.keys() - set(kept):
            self._open.pop(index).env.close()

    def _move_to(self, index: int) -> None:
        if self.native and index != self._index:
            self._serve(self.specs[index])
        self._index = index

    def _open_view(self, call: str) -> NativeView:
        if self._view is None:
            raise ResetNeededError(f"{call}() was called before reset()")
        return self._view

    def _marked(self, infos: Infos) -> Infos:
        for info in infos.values():
            info[TASK_INDEX] = self._index
        return infos

    def _draw(self) -> np.ndarray:
        return self._open_view("render").env.render()


def _budgets(steps_per_task: int | Sequence[int] | None, count: int) -> list[int] | None:
    if steps_per_task is None:
        return None
    budgets = np.ravel(steps_per_task).tolist() * (1 if np.ndim(steps_per_task) else count)
    if len(budgets) != count:
        raise ConfigError(f"steps_per_task has {len(budgets)} numbers, but the stream has {count} tasks")
    for budget in budgets:
        check_counts(steps_per_task=budget)
    return budgets
