"""Why does CQL beat SOLAR on the Ant? Each runs with its own tuned `alpha` and the other's. Run again, it goes on."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from baselines import ANT, logs_of, model_of, scores_of, table
from marl_wm_agents.registry import METHODS
from resumable import complete

NAME, EPISODES = "ant-medium", 50
TUNED = {"cql": 0.003, "solar": 0.3}


def measure(folder: Path, name: str, row: str, seed: int) -> dict:
    torch.set_num_threads(1)
    method, alpha = row.split()
    kind = METHODS.find(method)
    agent = kind(kind.config_type(alpha=float(alpha)), seed=seed, device="cpu")
    agent.learn(logs_of(folder, name, seed), model=model_of(folder, name, method, seed))
    return {"scores": scores_of(ANT, agent.policy(), EPISODES, seed).round(1).tolist()}


def cell(scores: list[float]) -> str:
    return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1) / len(scores) ** 0.5:.1f}"


def main(seed: int = 0, workers: int = 2, out: Path = Path("runs/baselines")) -> None:
    """Prints means ± their standard errors. `out` is shared with baselines.py, for the same logs and model."""
    out.mkdir(parents=True, exist_ok=True)
    rows = {method: [f"{method} {alpha}" for alpha in TUNED.values()] for method in TUNED}
    planned = [(NAME, row, seed) for own in rows.values() for row in own]
    runs = complete(out / "baselines-ant.json", planned, partial(measure, out), workers)[NAME]
    cells = {method: [cell(runs[row][str(seed)]["scores"]) for row in own] for method, own in rows.items()}
    print(table([f"`alpha` {alpha}" for alpha in TUNED.values()], cells))


if __name__ == "__main__":
    tyro.cli(main)
