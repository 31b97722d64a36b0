"""One set of agents and spaces for several tasks, and the way between it and each task's own."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.entities import layout_of
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.precision import box_dtype, shown_as
from marl_wm_envs.core.spaces import flat_bounds
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.streams.columns import Column, SharedVector, columns_of


@dataclass(frozen=True)
class Padding:
    """Where one task lies in the stream. Its agents are the stream's first ones, in order."""

    task: TaskSpec
    stream: TaskSpec
    observation_columns: list[np.ndarray]
    """For each of the task's agents, the stream's column of each of its features."""
    state_columns: np.ndarray

    @property
    def width(self) -> int:
        """The stream's number of discrete actions, or the size of its Box."""
        return self.stream.action_counts[0] or self.stream.action_sizes[0]

    def observation(self, index: int, values: np.ndarray) -> np.ndarray:
        """[..., the agent's features] to [..., the stream's]."""
        return self._scattered(values, self.observation_columns[index], self.stream.observation_sizes[0])

    def state(self, values: np.ndarray) -> np.ndarray:
        return self._scattered(values, self.state_columns, self.stream.state_size)

    def _scattered(self, values: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
        padded: np.ndarray = np.zeros((*values.shape[:-1], width), self.stream.dtype)
        padded[..., columns] = shown_as(values, self.stream.dtype)
        return padded

    def dataset(self, data: Dataset) -> Dataset:
        """The logs as the stream would have shown them, dummies included."""
        if data.spec.double_precision and not self.stream.double_precision:
            return replace(self, stream=replace(self.stream, double_precision=True)).dataset(data)
        n, stream = self.task.n_agents, self.stream
        shape = len(data.states), stream.n_agents, stream.observation_sizes[0]
        observations: np.ndarray = np.zeros(shape, stream.dtype)
        for index, columns in enumerate(self.observation_columns):
            observations[:, index, columns] = data.observations[:, index, : len(columns)]
        masks = np.zeros((len(data.states), *stream.full_masks.shape), bool)
        if masks.size:
            masks[:, :n, : data.masks.shape[-1]], masks[:, n:, 0] = data.masks, True

        def with_dummies(array: np.ndarray, theirs: Any) -> np.ndarray:
            return np.column_stack([array, *[theirs] * (stream.n_agents - n)])

        timed_out = ~data.team_ended & np.isin(np.arange(data.n_transitions), data.first_steps + data.lengths - 1)
        origin = {field: getattr(data.spec, field) for field in ("name", "horizon", "simulator", "simulator_version")}
        return replace(
            data,
            spec=replace(stream, **origin),
            metadata={**data.metadata, "dummies": list(stream.agents[n:])},
            observations=observations,
            states=self.state(data.states),
            masks=masks,
            alive=with_dummies(data.alive, data.alive.any(1)),
            actions=self._logged_actions(data),
            rewards=with_dummies(data.rewards, data.team_rewards),
            terminated=with_dummies(data.terminated, data.team_ended),
            truncated=with_dummies(data.truncated, timed_out),
        )

    def _logged_actions(self, data: Dataset) -> np.ndarray:
        task, logged = self.task, data.actions.reshape(data.n_transitions, self.task.n_agents, -1)
        shape = len(logged), self.stream.n_agents, self.stream.action_sizes[0]
        actions: np.ndarray = np.zeros(shape, self.stream.dtype)
        for index, (count, start) in enumerate(zip(task.action_counts, task.action_starts, strict=True)):
            values = logged[:, index, : task.action_sizes[index]] - start
            if count and not self.stream.action_counts[0]:
                values = values == np.arange(count)
            actions[:, index, : values.shape[1]] = values * data.alive[data.step_frames, index, None]
        return actions.reshape(len(logged), *self.stream.action_shape)

    def task_action(self, index: int, action: np.ndarray, mask: np.ndarray) -> Any:
        """An agent's checked action in the stream's space, as arrays of its task hold it."""
        task, space = self.task, self.task.flat_action_spaces[index]
        if isinstance(space, spaces.Box):
            return np.clip(action[: task.action_sizes[index]].reshape(space.shape), space.low, space.high).astype(
                space.dtype
            )
        return task.action_starts[index] + int(np.where(mask, action, -np.inf).argmax() if action.ndim else action)


def is_padded(data: object) -> bool:
    """Whether these are logs in a stream's spaces, in which another task may vary what this one holds constant."""
    return isinstance(data, Dataset) and "dummies" in data.metadata


def paddings(tasks: Sequence[TaskSpec], name: str) -> list[Padding]:
    """One for each task. They share their `stream`."""
    agents = default_agents(max(task.n_agents for task in tasks))
    if len({task.agents for task in tasks}) == 1:
        agents = list(tasks[0].agents)
    names = [_entity_names(task, agents) for task in tasks]
    views = [
        [columns_of(layout_of(task).observations[agent], agent, known) for agent in task.agents]
        for task, known in zip(tasks, names, strict=True)
    ]
    states = [_state_columns(task, known) for task, known in zip(tasks, names, strict=True)]
    all_views = [view for team in views for view in team]
    seen, world = SharedVector(all_views), SharedVector(states)

    layout = None
    if any(task.layout for task in tasks):
        slots = {agent: seen.slots([t[i] for t in views if i < len(t)], agent) for i, agent in enumerate(agents)}
        state = world.slots(states, None) if all(task.layout and task.layout.state for task in tasks) else []
        layout = _layout(tasks, names, slots, state)
    double_precision = any(task.double_precision for task in tasks)
    dtype = np.float64 if double_precision else np.float32
    bounds = [flat_bounds(task.observation_spaces[agent], dtype) for task in tasks for agent in task.agents]
    origins = {(task.simulator, task.simulator_version) for task in tasks}
    stream = TaskSpec(
        agents,
        dict.fromkeys(agents, seen.space(all_views, bounds, zero=len(all_views) < len(agents) * len(tasks))),
        dict.fromkeys(agents, _action_space(tasks)),
        world.space(states, [flat_bounds(task.state_space, dtype) for task in tasks], zero=False),
        max(task.horizon for task in tasks),
        layout,
        name,
        *(origins.pop() if len(origins) == 1 else (None, None)),
        double_precision=double_precision,
    )
    return [
        Padding(task, stream, [seen.indices(view) for view in team], world.indices(state))
        for task, team, state in zip(tasks, views, states, strict=True)
    ]


def _entity_names(task: TaskSpec, agents: list[str]) -> dict[str | None, str]:
    """The stream's name of each entity: an agent's by its index, and any other's by its kind and order."""
    names: dict[str | None, str] = dict(zip(task.agents, agents, strict=False))
    layout, counts = layout_of(task), defaultdict[str, int](int)
    for slots in (layout.state, *layout.observations.values()):
        for slot in slots:
            if slot.entity is not None and slot.entity not in names:
                names[slot.entity] = f"{slot.kind}_{counts[slot.kind]}"
                counts[slot.kind] += 1
    return names


def _state_columns(task: TaskSpec, names: dict[str | None, str]) -> list[Column]:
    slots = layout_of(task).state or [Slot(None, "state", [str(column) for column in range(task.state_size)])]
    return columns_of(slots, None, names)


def _action_space(tasks: Sequence[TaskSpec]) -> spaces.Space:
    """Where any agent's actions are a Box, a discrete agent scores its actions, and takes the best legal one."""
    own = [space for task in tasks for space in task.flat_action_spaces]
    counts = [int(space.n) for space in own if isinstance(space, spaces.Discrete)]
    if len(counts) == len(own):
        return spaces.Discrete(max(counts))
    dtype = np.result_type(*map(box_dtype, tasks)).type
    bounds = [flat_bounds(space, dtype) for space in own if isinstance(space, spaces.Box)]
    bounds += [np.outer([-1, 1], np.ones(count)) for count in counts]
    padded = np.zeros((len(bounds), 2, max(limits.shape[1] for limits in bounds)), dtype)
    for row, limits in zip(padded, bounds, strict=True):
        row[:, : limits.shape[1]] = limits
    return spaces.Box(np.minimum(padded[:, 0].min(0), 0), np.maximum(padded[:, 1].max(0), 0), dtype=dtype)


def _layout(
    tasks: Sequence[TaskSpec], names: list[dict[str | None, str]], slots: dict[str, list[Slot]], state: list[Slot]
) -> Layout:
    """Keeps the position, the presence and the aimed actions on which the tasks agree."""
    layouts = [layout_of(task) for task in tasks]
    positions, presences = {tuple(layout.position) for layout in layouts}, {layout.presence for layout in layouts}
    entities = {slot.entity for vector in ([state] if state else slots.values()) for slot in vector}
    aims: defaultdict[tuple[str, int], set[str | None]] = defaultdict(set)
    if all(all(task.action_counts) for task in tasks):
        for task, layout, known in zip(tasks, layouts, names, strict=True):
            for agent, count in zip(task.agents, task.action_counts, strict=True):
                for action in range(count):
                    aims[known[agent], action].add(known.get(layout.targets.get(agent, {}).get(action)))
    targets: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for (agent, action), (entity, *others) in aims.items():
        if entity is not None and entity in entities and not others:
            targets[agent][action] = entity
    position = positions.pop() if len(positions) == 1 else ("x", "y")
    return Layout(slots, state, position, presences.pop() if len(presences) == 1 else None, targets)
