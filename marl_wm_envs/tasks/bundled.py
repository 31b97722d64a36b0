"""The small files that ship with the tasks. The scripts in tools/ make them."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("assets")


def read_json(name: str) -> Any:
    return json.loads((FOLDER / name).read_bytes())
