"""The trials that a sweep's flags stand for, with whatever can be checked before one starts."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl_wm_agents.cli.commands import DATA, MODEL, Evaluate, Fit, Record
from marl_wm_agents.cli.deciding import Compare
from marl_wm_agents.cli.environments import is_own, open_task, spec_of
from marl_wm_agents.cli.flags import WITH_MODEL, find_method, table_of, with_tables
from marl_wm_agents.cli.job import Job
from marl_wm_agents.cli.stream import Stream
from marl_wm_agents.cli.sweep.trials import Trial
from marl_wm_agents.cli.train import Train
from marl_wm_agents.continual.sources import open_stream
from marl_wm_agents.conventions import AGENT, UNSEEN_SEEDS
from marl_wm_agents.registry import METHODS, is_agent
from marl_wm_envs import ConfigError, behaviour_policy
from marl_wm_envs.core.registry import import_path
from marl_wm_envs.world_model.dynamics.registry import find_dynamics

if TYPE_CHECKING:
    from marl_wm_agents.cli.sweep.command import Sweep

USUAL_ON_TASKS, USUAL_ON_STREAMS = ("bc", "cql", "cql-model"), ("comad", "scratch", "finetune")
MOST_TRIALS = 10_000


def task_trials(sweep: "Sweep", out: Path, refits: Path) -> list[Trial]:
    """Those that share a model lie far apart."""
    methods = list(map(method_name, sweep.methods or USUAL_ON_TASKS))
    _check_size(sweep.tasks or [path.stem for path in sweep.data], methods, sweep.seeds)
    if sweep.updates is not None:
        raise ConfigError("--updates is for --streams: with --tasks, each method has its own, such as --cql.updates")
    if sweep.data and sweep.tasks and len(sweep.data) != len(sweep.tasks):
        raise ConfigError(f"--data needs one file for each of the {len(sweep.tasks)} tasks, not {len(sweep.data)}")
    plays = [m for m in methods if getattr(find_method(m), "learns_online", False) and not m.endswith(WITH_MODEL)]
    if plays and not sweep.tasks:
        raise ConfigError(f"{plays[0]} plays the real task: name that in --tasks, or take {plays[0]}{WITH_MODEL}")
    tasks = [_checked_task(sweep, name, len(plays) < len(methods)) for name in sweep.tasks]
    tasks = tasks or [path.stem for path in sweep.data]
    if sweep.reference_returns and len(sweep.reference_returns) != 2 * len(tasks):
        raise ConfigError(f"--reference-returns needs two for each of the {len(tasks)} tasks")
    if any(low >= high for low, high in zip(sweep.reference_returns[::2], sweep.reference_returns[1::2], strict=True)):
        raise ConfigError("--reference-returns must give each task's lower return first")
    names = {"tasks" if sweep.tasks else "data": list(map(_folder_name, tasks))}
    _check_distinct(**names, methods=list(map(_folder_name, methods)), seeds=sweep.seeds)
    return [
        _task_trial(sweep, task, method, seed, logs, out / _folder_name(task) / f"seed-{seed}", refits)
        for method in methods
        for task, logs in zip(tasks, sweep.data or [None] * len(tasks), strict=True)
        for seed in sweep.seeds
    ]


def _checked_task(sweep: "Sweep", name: str, needs_logs: bool) -> str:
    """Its name in the table."""
    with closing(open_task(name)) as env:
        spec = spec_of(env)
    if needs_logs and not sweep.data:
        if is_own(name):
            raise ConfigError(f"{name} has no bundled behaviour to record: pass its logs as --data")
        behaviour_policy(name, sweep.quality)
    return name if is_own(name) else spec.name


def stream_trials(sweep: "Sweep", out: Path, recordings: Path) -> list[Trial]:
    """All runs on a stream share its recordings."""
    methods = [METHODS.name(method) for method in sweep.methods or USUAL_ON_STREAMS]
    _check_size(sweep.streams, methods, sweep.seeds)
    _check_distinct(streams=sweep.streams, methods=list(map(_folder_name, methods)), seeds=sweep.seeds)
    for name in ("final_episodes", "reference_returns", "preset", "model", "dynamics"):
        if getattr(sweep, name) != getattr(type(sweep)(), name):
            raise ConfigError(f"--{name.replace('_', '-')} applies to --tasks, not to --streams")
    if sweep.data and len(sweep.streams) > 1:
        raise ConfigError("--data gives the logs of one stream, so --streams must name only that one")
    for name in sweep.streams:
        with closing(open_stream(name, native=True)) as stream:
            if sweep.data and len(sweep.data) != len(stream.tasks):
                raise ConfigError(f"--data needs one file for each of the {len(stream.tasks)} tasks of {name}")
            for spec in () if sweep.data else stream.specs:
                behaviour_policy(spec.name, sweep.quality)
    trials, shared = [], ("quality", "episodes", "data", "table", "updates", "evaluations", "evaluation_episodes")
    for method in methods:
        flags = {name: getattr(sweep, name) for name in shared} | _method_flags(sweep, method)
        for name in sweep.streams:
            for seed in sweep.seeds:
                job = with_tables(Stream, flags)(
                    tasks=(name,), recordings=recordings, **flags, **_training(sweep, seed)
                )
                folder = out / _folder_name(name) / f"seed-{seed}" / _folder_name(method)
                trials.append(Trial(name, method, seed, [(job, folder)]))
        replace(job, device="cpu").new_learner()
    return trials


def _task_trial(
    sweep: "Sweep", task: str, method: str, seed: int, logs: Path | None, folder: Path, refits: Path
) -> Trial:
    learner, kind, training = method.removesuffix(WITH_MODEL), find_method(method), _training(sweep, seed)
    if not is_agent(kind):
        raise ConfigError(
            f"{method} is no subclass of Agent, so it goes with --streams, which also takes a task's name"
        )
    common, has_model = {name: training[name] for name in ("seed", "device")}, method != learner or kind.needs_model
    if has_model and getattr(kind, "dynamics", None) not in (None, find_dynamics(sweep.dynamics)):
        raise ConfigError(f"with another kind of model, {method} would not be {kind.algorithm}: {learner} fits its own")
    steps: list[tuple[Job, Path]] = []
    source: dict[str, Any] = {"data": folder / "data" / DATA}
    source |= {"data": logs, "task": task if sweep.tasks else None, "table": sweep.table} if logs else {}
    if not logs and (has_model or not kind.learns_online):
        steps.append((Record(task=task, quality=sweep.quality, episodes=sweep.episodes, **common), folder / "data"))
    fitting, model = training | {"dynamics": sweep.dynamics}, folder / "model" / MODEL
    if has_model or not sweep.tasks:
        steps.append((with_tables(Fit, fitting)(model=sweep.model, **source, **fitting), model.parent))
    if kind.learns_online:
        source = {"task": task} if (sweep.tasks and is_own(task)) or not has_model else {}
    flags = _method_flags(sweep, learner) | source | (fitting if has_model else training)
    flags |= {"evaluations": sweep.evaluations * bool(sweep.tasks), "evaluation_episodes": sweep.evaluation_episodes}
    train = with_tables(Train, flags)(model=model if has_model else None, **flags)
    replace(train, device="cpu").new_agent()
    common |= {"seed": UNSEEN_SEEDS + seed, "method": None if learner in METHODS.bundled else flags["method"]}
    own = folder / _folder_name(method)
    common |= {"agent": own / AGENT, "episodes": sweep.final_episodes}
    final: Job = Evaluate(task=task, **common)
    if logs and not sweep.tasks:
        common |= {
            "table": sweep.table,
            "dynamics": sweep.dynamics,
            "keep_refits": refits / _folder_name(task) / f"seed-{seed}",
        }
        final = Compare(model=model, data=logs, **common)
    return Trial(task, method, seed, [*steps, (train, own), (final, own / "final")])


def _method_flags(sweep: "Sweep", method: str) -> dict[str, Any]:
    """A worker is another process, which knows a registered class only by where it is defined."""
    kind = METHODS.find(method)
    table = {name: getattr(sweep, name) for name in filter(None, [table_of(kind)])}
    return {"method": import_path(kind) if method in METHODS.registered else method, **table}


def method_name(text: str) -> str:
    return METHODS.name(name := text.removesuffix(WITH_MODEL)) + text[len(name) :]


def _training(sweep: "Sweep", seed: int) -> dict[str, Any]:
    return {
        "seed": seed,
        "device": sweep.device and sweep.device.partition(":")[0],  # a worker sees only its own GPU
        "checkpoint_seconds": sweep.checkpoint_seconds,
        "tensorboard": sweep.tensorboard,
    }


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "-", name)


def _check_size(names: Sequence[str], methods: Sequence[str], seeds: Sequence[int]) -> None:
    if not 0 < len(names) * len(methods) * len(seeds) <= MOST_TRIALS:
        raise ConfigError(f"--tasks or --streams, --methods and --seeds must make from 1 to {MOST_TRIALS:,} runs")


def _check_distinct(**flags: Sequence[object]) -> None:
    for flag, values in flags.items():
        if len(set(values)) < len(values):
            raise ConfigError(f"--{flag} has one twice: {' '.join(map(str, values))}")
