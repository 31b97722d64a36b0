"""Prints pip constraints: each requirement at its lowest declared version, or at its tested one if it is named."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
tested = dict(line.split("==") for line in (ROOT / "tested-versions.txt").read_text(encoding="utf-8").split())
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if found := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement):
            print(f"{found[1]}=={tested[found[1]] if found[1] in sys.argv[1:] else found[2]}")
