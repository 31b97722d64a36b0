"""The small files that ship with the tasks. The scripts in tools/ make them."""

from pathlib import Path
from typing import Any

from marl_wm_envs.core import files

FOLDER = Path(__file__).with_name("assets")


def read_json(name: str) -> Any:
    return files.read_json(FOLDER / name)
