"""An agent's file names the stream that it learned along, so that it can play each of those tasks on its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from marl_wm_agents.agent import KIND, Agent
from marl_wm_agents.algorithms.omiga import OMIGA
from marl_wm_agents.checks import check_can_play
from marl_wm_agents.continual.progress import PROGRESS
from marl_wm_envs.core.errors import MarlWmError
from marl_wm_envs.core.files import atomic_path, read_json
from marl_wm_envs.core.policy import BatchPolicy, Memory
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.streams.padding import Padding, paddings
from marl_wm_envs.streams.stream import TaskStream
from marl_wm_envs.tasks.registry import task_spec
from marl_wm_envs.training import checkpoint


class UnpaddedPolicy(BatchPolicy):
    """Plays in one task's own spaces as `base` does in the stream's."""

    def __init__(self, base: BatchPolicy, padding: Padding) -> None:
        super().__init__(padding.task)
        self.base, self.padding, self.provenance = base, padding, base.provenance

    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self.base.reset(seed)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.act_with_memory(observations, masks, None)[0]

    def act_with_memory(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        task, stream, rows = self.spec, self.padding.stream, len(observations)
        legal = np.zeros((rows, stream.n_agents, self.padding.width), bool)
        legal[:, : task.n_agents, : masks.shape[-1]], legal[:, task.n_agents :, 0] = masks, True
        shown = legal[..., : stream.full_masks.shape[1]]  # a Box has no mask
        chosen, memory = self.base.act_with_memory(self._padded(observations), shown, memory)
        actions = np.zeros((rows, task.n_agents, max(task.action_sizes)))
        for row, index in np.ndindex(rows, task.n_agents):
            action = self.padding.task_action(index, chosen[row, index], legal[row, index])
            actions[row, index, : task.action_sizes[index]] = np.ravel(action)
        return actions.clip(*task.action_bounds).reshape(rows, *task.action_shape).astype(task.action_dtype), memory

    def _padded(self, observations: np.ndarray) -> np.ndarray:
        """[..., the task's agents, features] to [..., the stream's agents, features]."""
        sizes = self.spec.observation_sizes
        own = [self.padding.observation(index, observations[..., index, :size]) for index, size in enumerate(sizes)]
        return np.stack(own + [np.zeros_like(own[0])] * (self.padding.stream.n_agents - len(own)), -2)


def save_with_stream(agent: Agent[Any], stream: TaskStream, path: Path) -> None:
    with atomic_path(path) as scratch:
        agent.save(scratch)
        with checkpoint.reading(scratch, KIND) as (header, tensors):
            header["stream"] = {"tasks": [spec.to_dict() for spec in stream.specs], "padded": not stream.native}
        checkpoint.write(scratch, KIND, header, tensors)


def policy_for(agent: Agent[Any], path: Path, spec: TaskSpec, what: str) -> BatchPolicy:
    """The agent from `path` as a policy in the task `spec`. One that has learned it twice plays as it last did."""
    tasks, padded = _stream_of(agent, path)
    named = [index for index, task in enumerate(tasks) if task.name == spec.name]
    alike = [index for index, task in enumerate(tasks) if padded and _same_columns(task, spec)]
    index = max(named or alike, default=None)
    policy: Any = agent.policy(index) if isinstance(agent, OMIGA) else agent
    if padded and index is not None and not _same_columns(policy.spec, spec):
        policy = UnpaddedPolicy(policy, paddings(tasks, "stream")[index])
    check_can_play(policy.spec, "the agent", spec, what)
    return policy


def _stream_of(agent: Agent[Any], path: Path) -> tuple[Sequence[TaskSpec], bool]:
    """The tasks that it has learned, and whether it saw them padded."""
    with checkpoint.reading(path, KIND) as (header, _):
        if stream := header.get("stream"):
            return [TaskSpec.from_dict(task) for task in stream["tasks"]], stream["padded"]
    if isinstance(agent, OMIGA):
        return agent.tasks, False
    # A file that does not say, such as the agent of a checkpoint, may lie in the folder of a stream that does.
    for progress in (folder / PROGRESS for folder in path.resolve().parents[:2]):
        try:
            tasks = [task_spec(name) for name in read_json(progress)["settings"]["tasks"]]
        except (OSError, KeyError, MarlWmError):
            continue
        if _same_columns(paddings(tasks, "stream")[0].stream, agent.spec):
            return tasks, True
    return [], False


def _same_columns(ours: TaskSpec, theirs: TaskSpec) -> bool:
    """Padding may reorder the features even of a task that it does not widen."""
    first, second = ((s.describe_shapes(), s.agents, s.to_dict()["layout"], s.action_starts) for s in (ours, theirs))
    return first == second and np.array_equal(ours.action_bounds, theirs.action_bounds)
