"""SOLAR from a dataset. It fits its own model, and sees the real task only to report."""

from pathlib import Path

import tyro

from marl_wm_agents import SOLAR
from marl_wm_envs import Dataset, behaviour_policy, evaluate, make, record


def main(
    task: str = "lbf/8x8-2p-2f-coop",
    logs: Path | None = None,
    updates: int = 3000,
    out: Path = Path("runs/solar-example"),
) -> None:
    """Without `logs`, it records poor play. `out` gets the metrics and shaping.png, and resumes a stopped run."""
    data = Dataset.load(logs, task) if logs else record(make(task), behaviour_policy(task, "poor"), 2000, seed=0)
    agent = SOLAR().learn(data, updates, progress=True, run=out)
    imagined, real = agent.history[-1]["imagined_return"], evaluate(make(task), agent, 100, seed=1).mean
    print(f"logged return {data.returns.mean():.2f}, imagined {imagined:.2f}, real {real:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
