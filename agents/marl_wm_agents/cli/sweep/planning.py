"""The trials that a sweep's flags stand for, with whatever can be checked before one starts."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl_wm_agents.cli.commands import DATA, MODEL, Evaluate, Fit, Record
from marl_wm_agents.cli.flags import WITH_MODEL, find_method, table_of, with_tables
from marl_wm_agents.cli.job import Job
from marl_wm_agents.cli.stream import Stream
from marl_wm_agents.cli.sweep.trials import Trial
from marl_wm_agents.cli.train import Train
from marl_wm_agents.continual.sources import open_stream
from marl_wm_agents.conventions import AGENT, UNSEEN_SEEDS
from marl_wm_agents.registry import METHODS, is_agent
from marl_wm_envs import ConfigError, behaviour_policy, make
from marl_wm_envs.core.registry import import_path

if TYPE_CHECKING:
    from marl_wm_agents.cli.sweep.command import Sweep

USUAL_ON_TASKS, USUAL_ON_STREAMS = ("bc", "cql", "cql-model"), ("comad", "scratch", "finetune")
MOST_TRIALS = 10_000


def task_trials(sweep: "Sweep", out: Path) -> list[Trial]:
    """Those that share a model lie far apart."""
    methods = list(map(_method_name, sweep.methods or USUAL_ON_TASKS))
    _check_size(sweep.tasks, methods, sweep.seeds)
    if sweep.updates is not None:
        raise ConfigError("--updates is for --streams: with --tasks, each method has its own, such as --cql.updates")
    if sweep.data and len(sweep.data) != len(sweep.tasks):
        raise ConfigError(f"--data needs one file for each of the {len(sweep.tasks)} tasks, not {len(sweep.data)}")
    tasks = []
    for name in sweep.tasks:
        with closing(make(name)) as env:
            tasks.append(env.task_spec.name)
        if not sweep.data and not all(
            getattr(find_method(m), "learns_online", False) and not m.endswith(WITH_MODEL) for m in methods
        ):
            behaviour_policy(name, sweep.quality)
    _check_distinct(tasks=tasks, methods=list(map(_folder_name, methods)), seeds=sweep.seeds)
    return [
        _task_trial(sweep, task, method, seed, logs, out / _folder_name(task) / f"seed-{seed}")
        for method in methods
        for task, logs in zip(tasks, sweep.data or [None] * len(tasks), strict=True)
        for seed in sweep.seeds
    ]


def stream_trials(sweep: "Sweep", out: Path, recordings: Path) -> list[Trial]:
    """All runs on a stream share its recordings."""
    methods = [METHODS.name(method) for method in sweep.methods or USUAL_ON_STREAMS]
    _check_size(sweep.streams, methods, sweep.seeds)
    _check_distinct(streams=sweep.streams, methods=list(map(_folder_name, methods)), seeds=sweep.seeds)
    for name in ("final_episodes", "preset", "model", "dynamics"):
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


def _task_trial(sweep: "Sweep", task: str, method: str, seed: int, logs: Path | None, folder: Path) -> Trial:
    learner, kind, training = method.removesuffix(WITH_MODEL), find_method(method), _training(sweep, seed)
    if not is_agent(kind):
        raise ConfigError(
            f"{method} is no subclass of Agent, so it goes with --streams, which also takes a task's name"
        )
    common, has_model = {name: training[name] for name in ("seed", "device")}, method != learner or kind.needs_model
    steps: list[tuple[Job, Path]] = []
    source: dict[str, Any] = {"data": folder / "data" / DATA}
    source |= {"data": logs, "task": task, "table": sweep.table} if logs else {}
    if not logs and (has_model or not kind.learns_online):
        steps.append((Record(task=task, quality=sweep.quality, episodes=sweep.episodes, **common), folder / "data"))
    if has_model:
        training["dynamics"] = sweep.dynamics
        steps.append((with_tables(Fit, training)(model=sweep.model, **source, **training), folder / "model"))
    if kind.learns_online:
        source = {} if has_model else {"task": task}
    flags = _method_flags(sweep, learner) | source | training
    flags |= {"evaluations": sweep.evaluations, "evaluation_episodes": sweep.evaluation_episodes}
    train = with_tables(Train, flags)(model=folder / "model" / MODEL if has_model else None, **flags)
    replace(train, device="cpu").new_agent()
    common |= {"seed": UNSEEN_SEEDS + seed, "method": None if learner in METHODS.bundled else flags["method"]}
    folder = folder / _folder_name(method)
    final = Evaluate(agent=folder / AGENT, task=task, episodes=sweep.final_episodes, **common)
    return Trial(task, method, seed, [*steps, (train, folder), (final, folder / "final")])


def _method_flags(sweep: "Sweep", method: str) -> dict[str, Any]:
    """A worker is another process, which knows a registered class only by where it is defined."""
    kind = METHODS.find(method)
    table = {name: getattr(sweep, name) for name in filter(None, [table_of(kind)])}
    return {"method": import_path(kind) if method in METHODS.registered else method, **table}


def _method_name(text: str) -> str:
    return METHODS.name(name := text.removesuffix(WITH_MODEL)) + text[len(name) :]


def _training(sweep: "Sweep", seed: int) -> dict[str, Any]:
    return {
        "seed": seed,
        "device": sweep.device and sweep.device.partition(":")[0],  # a worker sees only its own GPU
        "checkpoint_seconds": sweep.checkpoint_seconds,
        "tensorboard": sweep.tensorboard,
    }


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name)


def _check_size(names: Sequence[str], methods: Sequence[str], seeds: Sequence[int]) -> None:
    if not 0 < len(names) * len(methods) * len(seeds) <= MOST_TRIALS:
        raise ConfigError(f"--tasks or --streams, --methods and --seeds must make from 1 to {MOST_TRIALS:,} runs")


def _check_distinct(**flags: Sequence[object]) -> None:
    for flag, values in flags.items():
        if len(set(values)) < len(values):
            raise ConfigError(f"--{flag} has one twice: {' '.join(map(str, values))}")
