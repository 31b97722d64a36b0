"""What the commands that compute share: their flags, their folder and their summary."""

import json
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from rich.console import Console
from rich.table import Table
from rich.text import Text

from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.core.files import atomic_path
from marl_wm_envs.nn.devices import pick_device

Summary = dict[str, Any]
SUMMARY = "summary.json"


@dataclass(kw_only=True)
class Job(ABC):
    seed: int = 0
    """Fixes the result."""
    device: str | None = None
    """cpu or cuda. By default CUDA if there is one."""
    out: Path | None = None
    """The folder for the results. By default a new one under runs/."""
    overwrite: bool = False
    """Replace results that are already in that folder."""

    writes: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute(self, out: Path) -> Summary:
        """Do the work, and leave the files that `writes` names in `out`."""

    def run(self) -> None:
        check_counts(0, seed=self.seed)
        device, out, started = pick_device(self.device), self._claim_folder(), time.perf_counter()
        try:
            summary = self.compute(out)
        finally:
            if self.out is None and not any(out.iterdir()):
                out.rmdir()
        summary |= {"seed": self.seed, "device": str(device), "seconds": round(time.perf_counter() - started, 1)}
        with atomic_path(out / SUMMARY) as scratch:
            scratch.write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")

        table = Table(box=None, show_header=False)
        for name, value in summary.items():
            if not isinstance(value, dict | list):
                table.add_row(name, Text(f"{value:.3f}" if isinstance(value, float) else str(value)))
        Console().print(table)
        print(f"Wrote {', '.join([*self.writes, SUMMARY])} in {out}")

    def _claim_folder(self) -> Path:
        """Made before the work starts, so that a bad path costs no time."""
        if self.out is None:
            stem = Path("runs", type(self).__name__.lower())
            out = next(path for n in count(1) if not (path := Path(f"{stem}-{n}") if n > 1 else stem).exists())
            out.mkdir(parents=True)
            return out
        out = self.out.expanduser()
        if out.is_file():
            raise ConfigError(f"--out takes a folder, but {out} is a file")
        if not self.overwrite and (taken := [name for name in (*self.writes, SUMMARY) if (out / name).exists()]):
            raise ConfigError(f"{out} already holds {', '.join(taken)}: choose another --out, or pass --overwrite")
        out.mkdir(parents=True, exist_ok=True)
        return out
