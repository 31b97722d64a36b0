"""Why does CQL beat SOLAR on the Ant? Each row changes one thing in the row before. Run again, it goes on."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from baselines import ANT, logs_of, model_of, scores_of, table
from marl_wm_agents.registry import METHODS
from resumable import complete

NAME, EPISODES = "ant-medium", 50
STEPS = {
    "CQL, as tuned": ("cql", 0.003, False),
    "With SOLAR's tuned `alpha`": ("cql", 0.3, False),
    "And the model's rollouts": ("cql", 0.3, True),
    "And shaping, which is SOLAR": ("solar", 0.3, True),
    "SOLAR with CQL's tuned `alpha`": ("solar", 0.003, True),
}
"""The method, its `alpha`, and whether it gets the model."""


def measure(folder: Path, name: str, row: str, seed: int) -> dict:
    torch.set_num_threads(1)
    method, alpha, imagines = STEPS[row]
    kind, model = METHODS.find(method), model_of(folder, name, "solar", seed) if imagines else None
    agent = kind(kind.config_type(alpha=alpha), seed=seed, device="cpu").learn(logs_of(folder, name, seed), model=model)
    return {"scores": scores_of(ANT, agent.policy(), EPISODES, seed).round(1).tolist()}


def cells(scores: list[float]) -> list[str]:
    error = np.std(scores, ddof=1) / len(scores) ** 0.5
    return [f"{np.mean(scores):.1f} ± {error:.1f}", f"{np.median(scores):.1f}", f"{min(scores):.1f}"]


def main(seed: int = 0, workers: int = 2, out: Path = Path("runs/baselines")) -> None:
    """`out` is shared with baselines.py, so that the logs and the model are the same."""
    out.mkdir(parents=True, exist_ok=True)
    runs = complete(out / "baselines-ant.json", [(NAME, row, seed) for row in STEPS], partial(measure, out), workers)
    rows = {row: cells(runs[NAME][row][str(seed)]["scores"]) for row in STEPS}
    print(table(["Mean ± standard error", "Median", "Worst episode"], rows))


if __name__ == "__main__":
    tyro.cli(main)
