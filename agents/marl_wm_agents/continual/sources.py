"""A stream with its datasets and models, all checked before anything learns."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from marl_wm_agents.checks import check_outcomes, check_same_task
from marl_wm_agents.continual.learners import learning_options
from marl_wm_envs.core.errors import ConfigError, DataError
from marl_wm_envs.core.files import checksum
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.data.recording import record
from marl_wm_envs.streams.named import ALIASES, STREAMS
from marl_wm_envs.streams.padding import is_padded
from marl_wm_envs.streams.stream import TaskStream
from marl_wm_envs.tasks.behaviours import Quality, behaviour_policy
from marl_wm_envs.tasks.registry import find, make, task_spec
from marl_wm_envs.training.run import locked
from marl_wm_envs.world_model.env import WorldModelEnv
from marl_wm_envs.world_model.model import WorldModel

Stream = str | TaskStream | Sequence[Any]


def open_stream(stream: Stream, native: bool) -> TaskStream:
    """One of our own, which leaves a caller's where it stands. A task's name is a stream of that one task."""
    if isinstance(stream, str) and not _names_a_task(stream):
        opened = TaskStream.named(stream, native=native)
    elif isinstance(stream, TaskStream):
        opened = TaskStream(stream.tasks, native=native)
        opened.definition = stream.definition
    elif isinstance(stream, Sequence):
        tasks = [stream] if isinstance(stream, str) else stream
        opened = TaskStream(
            [partial(WorldModelEnv, t) if isinstance(t, WorldModel) else t for t in tasks], native=native
        )
    else:
        raise ConfigError(f"stream must be a name, a TaskStream or a list of tasks, not {type(stream).__name__}")
    opened.training = False
    return opened


def _names_a_task(name: str) -> bool:
    if name in ALIASES or any(name == known for known, _ in STREAMS):
        return False
    try:
        return bool(find(name))
    except ConfigError:
        return False


def recorded(
    stream: Stream, quality: Quality, episodes: int | None, folder: Path | None, progress: bool
) -> list[Dataset]:
    """The bundled behaviours' logs in each task's own spaces. `folder` keeps them for other runs."""
    with closing(open_stream(stream, native=True)) as native:
        for task in native.tasks:
            if not isinstance(task, str):
                raise ConfigError("only built-in tasks have bundled behaviours to record: pass datasets")
            behaviour_policy(task, quality)
        if folder is None:
            return native.datasets(quality, episodes=episodes, progress=progress)
        plan = native._recording_plan(episodes)
        with locked(folder, wait=True):
            return [
                kept_recording(folder, task, quality, count, seed, progress)
                for task, count, seed in zip(plan.tasks, plan.episodes, plan.seeds, strict=True)
            ]


def kept_recording(folder: Path, task: str, quality: Quality, episodes: int, seed: int, progress: bool) -> Dataset:
    """A file of that name with other logs, such as another version of the simulator's, is passed over and kept."""
    policy, spec = behaviour_policy(task, quality), task_spec(task)
    stem = f"{task.replace('/', '-')}-{quality}-{episodes}-{seed}"
    wanted, number = (spec.name, spec.simulator_version, episodes, *policy.provenance.values()), 1
    while (path := folder / f"{stem}{f'-{number}' * (number > 1)}.h5").exists():
        data, number = Dataset.load(path), number + 1
        noted = map(data.metadata.get, policy.provenance)
        if (data.spec.name, data.spec.simulator_version, data.n_episodes, *noted) == wanted:
            return data
    with closing(make(task)) as env:
        record(env, policy, episodes, seed, progress=progress).save(path)
    return Dataset.load(path)


def loaded(path: Path, spec: TaskSpec) -> Dataset:
    """Our own files name their task, which may then prove to be the wrong one. Other people's get `spec`."""
    try:
        data = Dataset.load(path)
    except DataError:
        return Dataset.load(path, spec)
    return data if data.spec.simulator is not None else Dataset.load(path, spec)


def are_padded(datasets: object) -> bool:
    return isinstance(datasets, Sequence) and all(map(is_padded, datasets))


def check_count(stream: TaskStream, given: object, name: str, kind: type) -> None:
    if not isinstance(given, Sequence) or not all(isinstance(item, kind) for item in given):
        raise ConfigError(f"{name} must be a list of {kind.__name__}s: see {kind.__name__}.load")
    if len(given) != len(stream.tasks):
        raise ConfigError(f"the stream has {len(stream.tasks)} tasks, and needs as many {name}, not {len(given)}")


def hashes(datasets: Sequence[Dataset]) -> list[str]:
    """The same for padded logs as for their task's own."""
    return [checksum("", {"returns": data.returns.round(3), "lengths": data.lengths})[:16] for data in datasets]


def contents(datasets: Sequence[Dataset]) -> dict[str, str]:
    """These tell more logs apart than `hashes`, but padded logs compare only with padded ones."""
    return {
        f"{task}{' padded' * is_padded(data)}": checksum("", data.arrays())[:16] for task, data in enumerate(datasets)
    }


def joined(stream: TaskStream, datasets: Sequence[Dataset]) -> list[Dataset]:
    """In the stream's spaces. Those that a stream has padded already stay as they are."""
    check_count(stream, datasets, "datasets", Dataset)
    adapted = []
    for task, (data, spec) in enumerate(zip(datasets, stream.specs, strict=True)):
        try:
            check_outcomes(data)
            if not stream.native and is_padded(data):
                check_same_task(data.spec, "it", stream.task_spec, "the padded stream")
                stream._check_place(data.spec, "it", task)
            else:
                check_same_task(data.spec, "it", spec, "the task")
                # Logs that come without a Layout get their task's.
                data = stream.adapt(
                    data if data.spec.layout else replace(data, spec=replace(data.spec, layout=spec.layout)), task
                )
        except DataError as error:
            raise DataError(f"dataset {task} cannot join the stream: {error}") from None
        adapted.append(data)
    return adapted


def check_models(stream: TaskStream, models: Sequence[WorldModel]) -> None:
    check_count(stream, models, "models", WorldModel)
    for task, (spec, model) in enumerate(zip(stream.specs, models, strict=True)):
        check_same_task(model.spec, f"model {task}", spec, "its task")
        stream._check_place(model.spec, f"model {task}", task)


def check_learns_in_models(stream: TaskStream, learner: Any) -> None:
    """A model has its own task's spaces, so it cannot feed a learner to which the stream pads them."""
    if not stream.native and learning_options(learner, model=None, old_models=None):
        for spec in stream.specs:
            check_same_task(spec, "the task of a model", stream.task_spec, "this learner's padded stream")
