"""A dataset's spec and metadata as one text, which other people's formats can carry too."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.spec import TaskSpec

HEADER_KEY = "marl_wm_envs"


def header_of(spec: TaskSpec, metadata: Mapping[str, Any]) -> str:
    return json.dumps({"spec": spec.to_dict(), "metadata": dict(metadata)}, default=_plain)


def parsed_header(text: str) -> tuple[TaskSpec, dict[str, Any]]:
    header = json.loads(text)
    return TaskSpec.from_dict(header["spec"]), header["metadata"]


def stored_header(notes: Mapping[str, Any]) -> tuple[TaskSpec | None, dict[str, Any]]:
    """From the `notes` of a file in another format, if this library wrote it."""
    return parsed_header(notes[HEADER_KEY]) if HEADER_KEY in notes else (None, {})


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise ConfigError(f"a dataset's metadata must be plain data that JSON can hold, not {type(value).__name__}")
    return value.tolist()
