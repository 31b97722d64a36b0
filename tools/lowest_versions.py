"""Prints pip constraints that pin each requirement in pyproject.toml to its lowest version, except those named."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if (found := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)) and found[1] not in sys.argv[1:]:
            print(f"{found[1]}=={found[2]}")
