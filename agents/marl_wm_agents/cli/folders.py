"""Which command wrote what in a folder that several may share.

The latest command's flags and summary have the plain names. Those of an earlier one have its name before them.
"""

import json
from pathlib import Path
from typing import Any

from marl_wm_agents.cli.settings import read_toml
from marl_wm_agents.continual.progress import PROGRESS
from marl_wm_agents.conventions import SUMMARY
from marl_wm_envs.core.errors import ConfigError, FileFormatError
from marl_wm_envs.core.files import read_json, write_text
from marl_wm_envs.training.run import MANIFEST

FLAGS = "run.toml"
# A flag that each command always records, and none of those after it.
TELLTALES = {
    "sweep": "methods",
    "stream": "tasks",
    "train": "evaluations",
    "fit": "preset",
    "record": "noise",
    "compare": "refits",
    "export": "greedy",
    "report": "data",
    "evaluate": "agent",
    "demo": "checkpoint_seconds",
}


def latest_command(out: Path) -> str | None:
    if not (out / FLAGS).exists():
        return "stream" if (out / SUMMARY).exists() and (out / PROGRESS).exists() else None  # as `run_stream`
    try:
        flags = read_toml(out / FLAGS)
    except ConfigError:
        return None
    command = next((command for command, flag in TELLTALES.items() if flag in flags), None)
    # On its own, the file may be a config that the user wrote.
    has_run = command == "sweep" or any((out / name).exists() for name in (SUMMARY, MANIFEST, f".{command}.json"))
    return command if has_run else None


def file_of(out: Path, command: str, name: str) -> Path:
    """Where that command's flags or summary are."""
    latest, aside = latest_command(out), out / f"{command}.{name}"
    return out / name if latest == command or (latest is None and not aside.exists()) else aside


def take_over(out: Path, command: str) -> None:
    """Free the plain names for `command`."""
    if (latest := latest_command(out)) not in (None, command):
        for name in (SUMMARY, FLAGS):
            if (out / name).exists():
                (out / name).replace(out / f"{latest}.{name}")
    if latest != command:
        for name in (FLAGS, SUMMARY):
            if (aside := out / f"{command}.{name}").exists():
                aside.replace(out / name)


def notes_path(out: Path, command: str) -> Path:
    return out / f".{command}.json"


def read_notes(out: Path, command: str) -> dict[str, Any]:
    """The hashes of a run's `inputs`, the `files` that it writes, and once it is finished its `stages` of training."""
    try:
        notes = read_json(notes_path(out, command))
    except (FileNotFoundError, NotADirectoryError, FileFormatError):
        return {}
    return notes if isinstance(notes, dict) else {}


def add_notes(out: Path, command: str, **notes: Any) -> None:
    write_text(notes_path(out, command), json.dumps(read_notes(out, command) | notes, indent=1) + "\n")


def claimed_by_others(out: Path, command: str, kind: str) -> set[str]:
    """The `files` or the `stages` of the other commands."""
    return {name for other in TELLTALES if other != command for name in read_notes(out, other).get(kind, ())}
