"""What the commands that compute share: their flags, their folder and their summary."""

import json
import shlex
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import tomli_w
from rich.console import Console
from rich.table import Table
from rich.text import Text

from marl_wm_agents.agent import KIND as AGENT_KIND
from marl_wm_agents.cli.environments import is_own, maker_of
from marl_wm_agents.cli.folders import FLAGS, add_notes, claimed_by_others, file_of, notes_path, read_notes, take_over
from marl_wm_agents.cli.replacing import Replacement, check_room_for, finish_replacing, staging_folder, training_record
from marl_wm_agents.cli.settings import Settings, blank, check_numbers, read_toml, settings_of
from marl_wm_agents.conventions import AGENT, SUMMARY
from marl_wm_agents.registry import METHODS
from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.core.files import expanded, write_text
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.devices import pick_device
from marl_wm_envs.tasks.registry import task_spec
from marl_wm_envs.training import checkpoint
from marl_wm_envs.training.identity import code_identity, digest, fingerprint
from marl_wm_envs.training.run import (
    CHECKPOINTS,
    LAST_AGENT,
    LOCK,
    MANIFEST,
    METRICS,
    PLOT,
    Run,
    check_same_run,
    locked,
    of_an_earlier_release,
    read_manifest,
    versions,
)
from marl_wm_envs.world_model.dynamics.registry import DYNAMICS
from marl_wm_envs.world_model.model import KIND as MODEL_KIND

Summary = dict[str, Any]
IN_ANY_RUN = SUMMARY, MANIFEST, METRICS, PLOT, FLAGS
UNRECORDED = ("out", "overwrite", "config")
FREE_TO_CHANGE = ("device", "tensorboard", "checkpoint_seconds", "recordings", "baseline", "keep_refits")
SAVED_FILES = {"agent": AGENT_KIND, "model": MODEL_KIND, "models": MODEL_KIND}
ADVICE = "Choose another --out, or pass --overwrite"
code_of = cache(code_identity)  # as it was imported, before a run has changed any variable of its module


@dataclass(kw_only=True)
class Command(ABC):
    device: str | None = None
    """cpu or cuda. By default CUDA if there is one."""
    out: Path | None = None
    """The folder for the results. By default a new one under runs/. An unfinished run in it is resumed."""
    overwrite: bool = False
    """Start afresh, and once finished replace this command's earlier results in that folder."""
    config: Path | None = None
    """A TOML file of these flags. Those on the command line win."""

    def __post_init__(self) -> None:
        self._flags_file: Path | None = None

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
        check_numbers(self.settings)
        stem = Path("runs", self.name)
        fresh = (path for n in count(1) if not (path := Path(f"{stem}-{n}") if n > 1 else stem).exists())
        out = next(fresh) if self.out is None else expanded(self.out)
        if out.is_file():
            raise ConfigError(f"--out takes a folder, but {out} is a file")
        is_new = not out.exists()
        try:
            with locked(out):
                finish_replacing(out)
                self.work(out)
        except KeyboardInterrupt:
            if self._flags_file and self._flags_file.exists():
                again = ["marl-wm", self.name, "--config", str(self._flags_file), "--out", str(out)]
                again += ["--overwrite"] * (self._flags_file.parent != out)
                print(f"\nStopped. To go on: {shlex.join(again)}", file=sys.stderr)
            raise
        finally:
            if is_new and out.is_dir() and {path.name for path in out.iterdir()} <= {LOCK}:
                (out / LOCK).unlink(missing_ok=True)
                out.rmdir()

    @property
    def flags_text(self) -> str:
        """TOML cannot hold a path that is not Unicode."""
        return tomli_w.dumps(self.settings).encode(errors="replace").decode()

    def write_flags(self, out: Path) -> None:
        take_over(out, self.name)
        write_text(out / FLAGS, self.flags_text)
        self._flags_file = out / FLAGS


@dataclass(kw_only=True)
class Job(Command):
    """One run. It is finished once it has a summary, and the same flags and inputs resume it until then."""

    seed: int = 0
    """Fixes the result."""

    writes: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute(self, out: Path) -> Summary:
        """Read and check the inputs, call `begin`, and leave the files that `writes` names in `out`."""

    @property
    def owns(self) -> tuple[str, ...]:
        """Patterns of what goes when another run of this command replaces this one, beside its stages of training."""
        return (*self.writes, LAST_AGENT) if AGENT in self.writes else self.writes

    def read_logs(self) -> list[Dataset]:
        return []

    def inputs(self, logs: Sequence[str]) -> Settings:
        """Hashes of all that the flags name but do not hold, given those of `read_logs`."""
        found: Settings = {"data": " ".join(logs)} if logs else {}
        for flag, kind in SAVED_FILES.items():
            given = getattr(self, flag, None)
            if paths := [given] if isinstance(given, Path) else given if isinstance(given, tuple) else []:
                found[flag] = " ".join(_file_hash(path, kind) for path in paths)
        for flag, table in {"method": METHODS, "dynamics": DYNAMICS}.items():
            if (name := getattr(self, flag, None)) and table.name(name) not in table.bundled:
                found[flag] = code_of(table.find(name))
        if not logs and (task := getattr(self, "task", None)):
            found |= (
                {"task": code_of(maker_of(task))}
                if is_own(task)
                else {"simulator_version": task_spec(task).simulator_version}
            )
        return found

    def home(self, out: Path) -> Path:
        """The folder that the user named, also while `out` is the one in which an overwrite is made."""
        return out.parent if self.overwrite and out == staging_folder(out.parent, self.name) else out

    def is_finished(self, out: Path) -> bool:
        return file_of(out, self.name, SUMMARY).exists()

    def has_results(self, out: Path) -> bool:
        """Whether a run of this command has got further in `out` than to write its flags."""
        left = any((out / name).exists() for name in (*self.writes, MANIFEST, CHECKPOINTS))
        return file_of(out, self.name, FLAGS).exists() and (left or self.is_finished(out))

    def check_same_flags(self, out: Path) -> None:
        """Files are compared by their content, in `check_same_inputs`."""
        old, new = (
            {k: v for k, v in flags.items() if isinstance(v, dict) or k not in (*FREE_TO_CHANGE, *SAVED_FILES, "data")}
            for flags in (read_toml(file_of(out, self.name, FLAGS)), self.settings)
        )
        # A flag that a later release added is no change while it has its default.
        added = {key: value for key, value in blank(type(self)).settings.items() if key in new and new[key] == value}
        check_same_run(out, added | old, new, ADVICE)

    def check_same_inputs(self, out: Path, logs: Callable[[], Sequence[str]]) -> None:
        if (old := read_notes(out, self.name).get("inputs")) is None:
            raise of_an_earlier_release(out, ADVICE)
        check_same_run(out, old, self.inputs(logs()), ADVICE)

    def begin(self, out: Path, logs: Sequence[Dataset] = ()) -> None:
        """Take the folder over. Until then, bad input leaves it as it was."""
        hashes, goes_on = list(map(digest, logs)), self.has_results(out)
        inputs, is_staged = self.inputs(hashes), self.home(out) != out
        if goes_on:
            try:
                self.check_same_flags(out)
                self.check_same_inputs(out, lambda: hashes)
            except ConfigError:
                if not is_staged:
                    raise
                goes_on = False
        if is_staged and not goes_on and out.exists():  # what another attempt to overwrite has left
            shutil.rmtree(out)
        add_notes(out, self.name, inputs=inputs, files=self.owns)
        self.write_flags(out)

    def work(self, out: Path) -> None:
        check_counts(0, seed=self.seed)
        device, started = pick_device(self.device), time.perf_counter()
        folder = self._folder_to_work_in(out)
        was_there = set(out.iterdir())
        try:
            summary = self.compute(folder)
            summary |= {"seed": self.seed, "device": str(device), "seconds": round(time.perf_counter() - started, 1)}
            if isinstance(self, TrainingJob):
                own = set(read_manifest(folder)["stages"]) - claimed_by_others(folder, self.name, "stages")
                add_notes(folder, self.name, stages=sorted(own))
            write_text(folder / SUMMARY, json.dumps(summary | {"versions": versions()}, indent=1) + "\n")
        except Exception:
            with suppress(OSError):
                self._withdraw(out, folder, was_there)
            raise
        if folder != out:
            replacement = Replacement(out, self.name)
            replacement.add(self.name, out, folder.rglob("*"))
            replacement.commit()

        table = Table(box=None, show_header=False)
        for name, value in summary.items():
            if not isinstance(value, dict | list):
                table.add_row(name, Text(f"{value:.3f}" if isinstance(value, float) else str(value)))
        Console().print(table)
        print(f"Wrote {', '.join([*self.writes, SUMMARY])} in {out}")

    def _folder_to_work_in(self, out: Path) -> Path:
        taken = [name for name in (*self.writes, *IN_ANY_RUN) if (out / name).exists()]
        check_room_for(out / name for name in (*self.writes, SUMMARY, FLAGS))
        if self.overwrite:
            if isinstance(self, TrainingJob):
                check_room_for(out / name for name in (MANIFEST, METRICS, PLOT, LAST_AGENT))
                training_record(out, self.name)
            return staging_folder(out, self.name) if taken or (out / CHECKPOINTS).exists() else out
        if file_of(out, self.name, FLAGS).exists() and not self.is_finished(out):
            if self.has_results(out) or not notes_path(out, self.name).exists():  # then it is the user's config
                self.check_same_flags(out)
        elif taken:
            raise ConfigError(f"{out} already holds {', '.join(taken)}: choose another --out, or pass --overwrite")
        return out

    def _withdraw(self, out: Path, folder: Path, was_there: set[Path]) -> None:
        """After a failure that leaves nothing to resume, the folder is as it was."""
        if folder != out:
            if not self.has_results(folder):
                shutil.rmtree(folder)
        elif (added := set(out.iterdir()) - was_there) <= {out / FLAGS, notes_path(out, self.name)}:
            for path in added:
                path.unlink()


@dataclass(kw_only=True)
class TrainingJob(Job):
    checkpoint_seconds: float = 20.0
    """The least time between two checkpoints."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard. Needs the tensorboard extra."""

    def run_in(self, out: Path, **evaluation: Any) -> Run:
        return Run(out, checkpoint_seconds=self.checkpoint_seconds, tensorboard=self.tensorboard, **evaluation)


def _file_hash(path: Path, kind: str) -> str:
    """Of a saved model or agent. Its bytes would not do, as safetensors writes its metadata in any order."""
    with checkpoint.reading(path, kind) as content:
        return fingerprint(content)
