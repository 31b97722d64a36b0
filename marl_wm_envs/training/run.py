"""A run's folder: what is in it, and who may write there."""

import json
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from marl_wm_envs.core.errors import ConfigError, FileFormatError, check_counts, check_range
from marl_wm_envs.core.extras import installed_version, require
from marl_wm_envs.core.files import PathLike, expanded, read_json, write_text
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.training.plots import draw_metrics
from marl_wm_envs.training.source import stamp

MANIFEST, METRICS, PLOT, CHECKPOINTS, LOCK = "run.json", "metrics.jsonl", "metrics.png", "checkpoints", ".lock"
BOARDS = "tensorboard"
LAST_AGENT = f"{CHECKPOINTS}/agent.safetensors"
PACKAGES = ("marl-wm-envs", "torch", "numpy", "pettingzoo", "gymnasium")

Row = dict[str, Any]


class Run:
    """A folder for one fit or agent. Pass it as `run=`: the same call then goes on from its last checkpoint.

    Args:
        folder: Made if it is missing.
        checkpoint_seconds: The least time between two checkpoints. It does not change the result.
        evaluate: Gives a number for an agent's present policy, which is logged as `evaluation`. Learning never sees it.
        evaluations: How often that is asked in one call to `learn`, at even distances, beside once at the start.
        tensorboard: Also writes the metrics for TensorBoard.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        checkpoint_seconds: float = 20.0,
        evaluate: Callable[[Policy], float] | None = None,
        evaluations: int = 10,
        tensorboard: bool = False,
    ) -> None:
        check_range(0, checkpoint_seconds=checkpoint_seconds)
        check_counts(evaluations=evaluations)
        if evaluate is not None and not callable(evaluate):
            raise ConfigError("evaluate must be a function from a policy to a number")
        if tensorboard:
            require("tensorboard", "tensorboard")
        self.folder = expanded(folder).absolute()
        self.checkpoint_seconds, self.tensorboard = checkpoint_seconds, tensorboard
        self.evaluate, self.evaluations = evaluate, evaluations

    @property
    def metrics(self) -> list[Row]:
        """The lines of metrics.jsonl so far. Each has its `stage`, and its `update` or `step`."""
        path = self.folder / METRICS
        # A kill or a full disk can leave the last line unfinished.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            rows = [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise FileFormatError(f"{path} is damaged: {error}") from error
        if not all(isinstance(row, dict) and "stage" in row for row in rows):
            raise FileFormatError(f"{path} has lines that no run wrote")
        return rows

    @cached_property
    def _evaluator(self) -> dict[str, Any]:
        """Taken before `evaluate` is first called, as it may keep counts of its own."""

        from marl_wm_envs.training.identity import code_identity  # which imports torch

        return code_identity(self.evaluate, scalars_only=True)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Keeps other processes out of `folder`. The system lets go of the lock when its holder is killed."""
    if folder.is_file():
        raise ConfigError(f"a run needs a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / LOCK, is_singleton=True)
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise ConfigError(f"another process is running in {folder}: wait for it, or choose another folder") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def opened(given: Run | PathLike | None) -> Iterator[Run | None]:
    """Holds the folder for a call that trains, and draws its metrics afterwards."""
    if given is None:
        yield None
        return
    if not isinstance(given, Run | str) and not hasattr(given, "__fspath__"):
        raise ConfigError(f"run must be a folder or a Run, not {type(given).__name__}")
    run = given if isinstance(given, Run) else Run(given)
    with locked(run.folder):
        for name in () if (run.folder / MANIFEST).exists() else (METRICS, PLOT, LAST_AGENT):
            if (run.folder / name).exists():
                raise ConfigError(f"{run.folder} holds another program's {name}: choose another folder")
        read_manifest(run.folder)
        for leftover in (run.folder / CHECKPOINTS).glob(".*.partial"):
            leftover.unlink()
        yield run
        if rows := run.metrics:
            draw_metrics(rows, run.folder / PLOT)


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: installed_version(name) for name in PACKAGES} | stamp()


def checkpoint_path(folder: Path, stage: str) -> Path:
    return folder / CHECKPOINTS / f"{stage}.resume.safetensors"


def read_manifest(folder: Path) -> dict[str, Any]:
    """Its `stages`, each with its settings, and the `versions` that have worked on them."""
    if not (folder / MANIFEST).exists():
        return {"versions": [], "stages": {}}
    match manifest := read_json(folder / MANIFEST):
        case {"versions": list(), "stages": dict(stages)} if all(isinstance(s, dict) for s in stages.values()):
            return manifest
    raise ConfigError(f"{folder} holds another program's {MANIFEST}: choose another folder")


def write_record(folder: Path, manifest: dict[str, Any], rows: Sequence[Row]) -> None:
    """The manifest, and the metrics in the order of its stages."""
    known = manifest["versions"] + [versions()] * (versions() not in manifest["versions"])
    write_text(folder / MANIFEST, json.dumps(manifest | {"versions": known}, indent=1) + "\n")
    places = {stage: place for place, stage in enumerate(manifest["stages"])}
    ordered = sorted(rows, key=lambda row: places.get(row["stage"], -1))
    write_text(folder / METRICS, "".join(json.dumps(row) + "\n" for row in ordered))


def note_stage(folder: Path, stage: str, settings: Mapping[str, Any], rows: Sequence[Row]) -> None:
    """Enter a stage in the manifest, and cut its metrics back to `rows`, those that its checkpoint knows of."""
    manifest, logged = read_manifest(folder), Run(folder).metrics
    others = [row for row in logged if row["stage"] != stage]
    if not rows and any(row["stage"] == stage and len(row.keys() - {"evaluation"}) > 2 for row in logged):
        # The checkpoints have been cleared away, so these losses are all that is left of that run.
        check_same_run(folder, manifest["stages"].get(stage, {}), settings)
    manifest["stages"][stage] = settings
    write_record(folder, manifest, [*others, *rows])


def files_of_stage(folder: Path, stage: str) -> list[Path]:
    return [checkpoint_path(folder, stage), *(folder / BOARDS / stage).glob("events.out.tfevents.*")]


def check_same_run(
    folder: Path, old: Mapping[str, Any], new: Mapping[str, Any], advice: str = "Choose another folder"
) -> None:
    if changed := differences(old, new):
        raise ConfigError(f"{folder} holds another run: {'; '.join(changed[:3])}. {advice}")


def of_an_earlier_release(folder: Path, advice: str = "Choose another folder") -> ConfigError:
    return ConfigError(
        f"{folder} holds a run of an earlier release, which this one cannot go on with. "
        f"Its models and agents still load. {advice}"
    )


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each setting that has changed, in nested tables too."""
    found = []
    for key in dict.fromkeys([*old, *new]):
        before, now = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            found += differences(before, now, f"{prefix}{key}.")
        elif before != now:
            found.append(f"{prefix}{key} was {before!r} and is now {now!r}")
    return found
