"""A run's folder: what is in it, and who may write there."""

import json
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from marl_wm_envs.core.errors import ConfigError, check_counts, check_range
from marl_wm_envs.core.extras import installed_version, require
from marl_wm_envs.core.files import PathLike, read_json, write_text
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.runs.plots import draw_metrics

MANIFEST, METRICS, PLOT, CHECKPOINTS, LOCK = "run.json", "metrics.jsonl", "metrics.png", "checkpoints", ".lock"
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
        self.folder = Path(folder).expanduser().absolute()
        self.checkpoint_seconds, self.tensorboard = checkpoint_seconds, tensorboard
        self.evaluate, self.evaluations = evaluate, evaluations

    @property
    def metrics(self) -> list[Row]:
        """The lines of metrics.jsonl so far. Each has its `stage`, and its `update` or `step`."""
        path = self.folder / METRICS
        # A kill can leave the last line unfinished.
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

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
        if not (run.folder / MANIFEST).exists() and (run.folder / METRICS).exists():
            raise ConfigError(f"{run.folder} holds another program's {METRICS}: choose another folder")
        for leftover in (run.folder / CHECKPOINTS).glob(".*.partial"):
            leftover.unlink()
        yield run
        draw_metrics(run.metrics, run.folder / PLOT)


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: installed_version(name) for name in PACKAGES}


def checkpoint_path(folder: Path, stage: str) -> Path:
    return folder / CHECKPOINTS / f"{stage}.resume.safetensors"


def note_stage(folder: Path, stage: str, settings: Mapping[str, Any], rows: Sequence[Row]) -> None:
    """Enter a stage in the manifest, and cut its metrics back to `rows`, those that its checkpoint knows of."""
    manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {"versions": [], "stages": {}}
    manifest["stages"][stage] = settings
    manifest["versions"] += [] if versions() in manifest["versions"] else [versions()]
    write_text(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
    order = list(manifest["stages"])
    kept = [*(row for row in Run(folder).metrics if row["stage"] != stage), *rows]
    kept.sort(key=lambda row: order.index(row["stage"]))
    write_text(folder / METRICS, "".join(json.dumps(row) + "\n" for row in kept))


def forget(folder: Path) -> None:
    """Remove the record and the checkpoints of a run, and nothing else in its folder."""
    if (folder / MANIFEST).exists():
        resumes = (folder / CHECKPOINTS).glob("*.resume.safetensors")
        for path in (*resumes, *(folder / name for name in (LAST_AGENT, METRICS, PLOT, MANIFEST))):
            path.unlink(missing_ok=True)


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
