"""COMAD along a named stream. It records the datasets, and the same command resumes a stopped run."""

from pathlib import Path
from typing import Literal

import tyro

from marl_wm_agents import COMAD, run_stream


def main(
    stream: str = "lbf",
    quality: Literal["expert", "medium", "poor"] = "expert",
    updates: int | None = None,
    seed: int = 0,
    out: Path = Path("runs/comad-example"),
) -> None:
    """`out` gets summary.json, stream.png and agent.safetensors."""
    result = run_stream(COMAD(), stream, quality, seed, updates=updates, out=out, progress=True)
    print(f"heads {result.heads}")
    print(f"performance {result.performance:.1f}, backward transfer {result.backward_transfer:.1f}")


if __name__ == "__main__":
    tyro.cli(main)
