"""`--overwrite`: the new run is made in a folder of its own, and takes the old one's place once it is whole."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from marl_wm_agents.cli.folders import FLAGS, TELLTALES, claimed_by_others, file_of, latest_command, read_notes
from marl_wm_agents.conventions import SUMMARY
from marl_wm_envs.core.errors import ConfigError, FileFormatError, MarlWmError
from marl_wm_envs.core.files import atomic_path, read_json, write_text
from marl_wm_envs.training.plots import draw_metrics
from marl_wm_envs.training.run import (
    LOCK,
    MANIFEST,
    METRICS,
    PLOT,
    Row,
    Run,
    files_of_stage,
    read_manifest,
    write_record,
)

PLAN, MERGED = ".plan.json", ".merged"


def staging_folder(out: Path, command: str) -> Path:
    """Inside `out`, so that its files move there without being copied."""
    return out / f".{command}.new"


class Replacement:
    """All that needs room on the disk is written before `commit` changes the first old file."""

    def __init__(self, out: Path, command: str) -> None:
        self.out, self.staged = out, staging_folder(out, command)
        self._moves: dict[Path, Path] = {}  # by where they go
        self._stale: set[Path] = set()
        shutil.rmtree(self.staged / MERGED, ignore_errors=True)

    def add(self, command: str, old: Path, files: Iterable[Path], stale: Iterable[str] = ()) -> None:
        """Let `files`, which that command has staged, replace its earlier run in `old`."""
        self._moves |= {
            self.out / path.relative_to(self.staged): path for path in files if path.is_file() and path.name != LOCK
        }
        if (latest := latest_command(old)) not in (None, command):
            for name in (name for name in (FLAGS, SUMMARY) if (old / name).exists()):
                with atomic_path(self.new_file(old / f"{latest}.{name}")) as scratch:
                    shutil.copyfile(old / name, scratch)
        self._stale |= {old / name for name in (f"{command}.{FLAGS}", f"{command}.{SUMMARY}", *stale)}
        for name in set(read_notes(old, command).get("files", ())) - claimed_by_others(old, command, "files"):
            for path in old.glob(name):
                self._stale |= {path, *path.rglob("*")}
        self._merge_training_records(command, old)

    def new_file(self, target: Path) -> Path:
        """Where to write a file that goes to `target`, in place of any that is staged for it."""
        self._moves[target] = self.staged / MERGED / target.relative_to(self.out)
        return self._moves[target]

    def commit(self) -> None:
        check_room_for(self._moves)
        for target in self._moves:
            target.parent.mkdir(parents=True, exist_ok=True)
        stale = sorted(path for path in self._stale - set(self._moves) if not path.is_dir())
        moves = sorted(self._moves.items(), key=lambda move: move[0].name == SUMMARY)  # which says "finished"
        plan = {
            "stale": [str(path.relative_to(self.out)) for path in stale],
            "moves": [[str(path.relative_to(self.out)) for path in move] for move in moves],
        }
        write_text(self.staged / PLAN, json.dumps(plan))
        try:
            finish_replacing(self.out)
        except KeyboardInterrupt:
            finish_replacing(self.out)
            raise

    def _merge_training_records(self, command: str, old: Path) -> None:
        """The stages that other commands and programs trained stay in the manifest and the metrics."""
        new, own = self.staged / old.relative_to(self.out), read_notes(old, command).get("stages")
        if not own and not (new / MANIFEST).exists():
            return
        (manifest, rows), added = training_record(old, command), read_manifest(new)
        if own is None:  # it did not finish
            own = list(manifest["stages"]) if file_of(old, command, FLAGS).exists() else []
        dropped = set(own) - claimed_by_others(old, command, "stages") | set(added["stages"])
        self._stale |= {path for stage in dropped for path in files_of_stage(old, stage)}
        if kept := {stage: settings for stage, settings in manifest["stages"].items() if stage not in dropped}:
            rows = [row for row in rows if row["stage"] in kept] + Run(new).metrics
            folder = self.new_file(old / MANIFEST).parent
            write_record(folder, manifest | {"stages": kept | added["stages"]}, rows)
            self.new_file(old / METRICS)
            if rows:
                draw_metrics(rows, self.new_file(old / PLOT))
        else:
            self._stale |= {old / name for name in (MANIFEST, METRICS, PLOT)}


def training_record(out: Path, command: str) -> tuple[dict[str, Any], list[Row]]:
    """The manifest and the metrics. Those that cannot be read may be replaced only if they are that command's."""
    try:
        if (out / METRICS).exists() and not (out / MANIFEST).exists():
            raise ConfigError(f"{out} holds another program's {METRICS}: choose another --out")
        return read_manifest(out), Run(out).metrics
    except MarlWmError:
        if not file_of(out, command, FLAGS).exists():
            raise
        return {"versions": [], "stages": {}}, []


def check_room_for(files: Iterable[Path]) -> None:
    for path in files:
        if path.is_dir():
            raise ConfigError(f"{path} is a folder, but the command writes a file there: choose another --out")
        if blocking := next((parent for parent in path.parents if parent.is_file()), None):
            raise ConfigError(f"{blocking} is a file, but the command needs a folder there: choose another --out")


def finish_replacing(out: Path) -> None:
    """Carries out what was committed, also by a process that was then killed. It may be repeated at any point."""
    for path in (staging_folder(out, command) / PLAN for command in TELLTALES):
        if not path.exists():
            continue
        plan = read_json(path)
        stale = [_inside(out, name, path) for name in plan["stale"]]
        moves = [[_inside(out, name, path) for name in move] for move in plan["moves"]]
        for old in stale:
            old.unlink(missing_ok=True)
        for target, source in moves:
            if source.exists():
                shutil.move(source, target)
        shutil.rmtree(path.parent, ignore_errors=True)


def _inside(out: Path, name: str, source: Path) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FileFormatError(f"{source} is damaged: {name} lies outside {out}")
    return out / name
