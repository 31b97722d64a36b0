"""What the commands that compute share: their flags, their folder and their summary."""

import json
import shlex
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import tomli_w
from rich.console import Console
from rich.table import Table
from rich.text import Text

from marl_wm_agents.cli.settings import Settings, blank, read_toml, settings_of
from marl_wm_agents.conventions import SUMMARY
from marl_wm_envs.core.errors import ConfigError, MarlWmError, check_counts
from marl_wm_envs.core.files import write_text
from marl_wm_envs.nn.devices import pick_device
from marl_wm_envs.runs.run import LOCK, MANIFEST, METRICS, PLOT, Run, differences, forget, locked, versions

Summary = dict[str, Any]
FLAGS = "run.toml"
IN_ANY_RUN = SUMMARY, MANIFEST, METRICS, PLOT
UNRECORDED = ("out", "overwrite", "config")
FREE_TO_CHANGE = ("device", "tensorboard", "checkpoint_seconds")


@dataclass(kw_only=True)
class Command(ABC):
    device: str | None = None
    """cpu or cuda. By default CUDA if there is one."""
    out: Path | None = None
    """The folder for the results. By default a new one under runs/. An unfinished run in it is resumed."""
    overwrite: bool = False
    """Start afresh, and replace results that are already in that folder."""
    config: Path | None = None
    """A TOML file of these flags. Those on the command line win."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def settings(self) -> Settings:
        return {key: value for key, value in settings_of(self).items() if key not in UNRECORDED}

    @abstractmethod
    def work(self, out: Path) -> None:
        """With `out` locked."""

    def run(self) -> None:
        stem = Path("runs", self.name)
        fresh = (path for n in count(1) if not (path := Path(f"{stem}-{n}") if n > 1 else stem).exists())
        out = next(fresh) if self.out is None else self.out.expanduser()
        if out.is_file():
            raise ConfigError(f"--out takes a folder, but {out} is a file")
        is_new = not out.exists()
        try:
            with locked(out):
                self.work(out)
        except KeyboardInterrupt:
            if (out / FLAGS).exists():
                again = shlex.join(["marl-wm", self.name, "--config", str(out / FLAGS), "--out", str(out)])
                print(f"\nStopped. To go on: {again}", file=sys.stderr)
            raise
        finally:
            if is_new and out.is_dir() and {path.name for path in out.iterdir()} <= {LOCK}:
                (out / LOCK).unlink(missing_ok=True)
                out.rmdir()

    def write_flags(self, out: Path) -> None:
        write_text(out / FLAGS, tomli_w.dumps(self.settings))


@dataclass(kw_only=True)
class Job(Command):
    """One run. It is finished once it has a summary, and the same flags resume it until then."""

    seed: int = 0
    """Fixes the result."""

    writes: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute(self, out: Path) -> Summary:
        """Read and check the inputs, call `begin`, and leave the files that `writes` names in `out`."""

    def begin(self, out: Path) -> None:
        """Take the folder over. Until then, bad input leaves it as it was."""
        if self.overwrite:
            clear(out)
        self.write_flags(out)

    def check_same_flags(self, out: Path) -> None:
        old, new = (
            {key: value for key, value in settings.items() if key not in FREE_TO_CHANGE}
            for settings in (read_toml(out / FLAGS), self.settings)
        )
        # A flag that a later release added is no change while it has its default.
        added = {key: value for key, value in blank(type(self)).settings.items() if key in new and new[key] == value}
        if changed := differences(added | old, new):
            raise ConfigError(
                f"{out} holds another run: {'; '.join(changed[:3])}. Choose another --out, or pass --overwrite"
            )

    def work(self, out: Path) -> None:
        check_counts(0, seed=self.seed)
        device, started = pick_device(self.device), time.perf_counter()
        if not self.overwrite:
            if (out / FLAGS).exists() and not (out / SUMMARY).exists():
                self.check_same_flags(out)
            elif taken := [name for name in (*self.writes, *IN_ANY_RUN) if (out / name).exists()]:
                raise ConfigError(f"{out} already holds {', '.join(taken)}: choose another --out, or pass --overwrite")
        was_there = set(out.iterdir())
        try:
            summary = self.compute(out)
        except (MarlWmError, OSError):
            if set(out.iterdir()) - was_there == {out / FLAGS}:  # nothing to resume, so corrected flags may run here
                (out / FLAGS).unlink()
            raise
        summary |= {"seed": self.seed, "device": str(device), "seconds": round(time.perf_counter() - started, 1)}
        write_text(out / SUMMARY, json.dumps(summary | {"versions": versions()}, indent=1) + "\n")

        table = Table(box=None, show_header=False)
        for name, value in summary.items():
            if not isinstance(value, dict | list):
                table.add_row(name, Text(f"{value:.3f}" if isinstance(value, float) else str(value)))
        Console().print(table)
        print(f"Wrote {', '.join([*self.writes, SUMMARY])} in {out}")


@dataclass(kw_only=True)
class TrainingJob(Job):
    checkpoint_seconds: float = 20.0
    """The least time between two checkpoints."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard. Needs the tensorboard extra."""

    def run_in(self, out: Path, **evaluation: Any) -> Run:
        return Run(out, checkpoint_seconds=self.checkpoint_seconds, tensorboard=self.tensorboard, **evaluation)


def clear(out: Path) -> None:
    """Makes `out` a folder in which no run has begun. Results stay until new ones replace them."""
    (out / FLAGS).unlink(missing_ok=True)  # first, so that a kill leaves no old checkpoint to be resumed
    forget(out)
    (out / SUMMARY).unlink(missing_ok=True)
