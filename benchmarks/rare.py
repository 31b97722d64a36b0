"""The value of good play in a model of logs that seldom succeed. Run again, it goes on."""

import time
from pathlib import Path

import numpy as np
import torch
import tyro

from marl_wm_envs import Dataset, WorldModel, behaviour_policy, make, record, scripted_policy
from marl_wm_envs.core.policy import Policy, RandomPolicy
from resumable import complete
from simulated import EVALUATION_SEED, LOGGED_EPISODES, Figures

GRID = "grid-cn/4"
# The expert's share of random actions in the logs, and in a policy that succeeds more often than not.
NOISES = {GRID: (1.0, 0.8), "lbf/8x8-2p-2f-coop": (0.76, 0.55), "lbf/6x6-2p-1f-coop": (0.9, 0.55)}
IDLE = 0.55
IMAGINED_EPISODES, REAL_EPISODES = 1000, 500
POLICIES = ("Expert", "Noisy expert", "Medium", "Random")
ROW = "ensemble"


class Idling(RandomPolicy):
    """Mostly stands still. On the grid, even random play succeeds in 7% of the episodes."""

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        actions = super().act_batch(observations, masks)
        return np.where(self.rng.random(actions.shape) < IDLE, 0, actions)


def poor_logs(task: str, seed: int) -> Dataset:
    policy = Idling(scripted_policy(task).spec) if task == GRID else scripted_policy(task, NOISES[task][0])
    return record(make(task), policy, LOGGED_EPISODES, seed)


def policies(task: str) -> dict[str, Policy]:
    expert, noisy, random = (scripted_policy(task, noise) for noise in (0.0, NOISES[task][1], 1.0))
    return dict(zip(POLICIES, (expert, noisy, behaviour_policy(task, "medium"), random), strict=True))


def endings(model: WorldModel, data: Dataset) -> Figures:
    """How the model judges real steps when it is shown their next state. Good play is full of near misses."""
    found = model.dynamics.given_next_frame(data, np.arange(data.n_transitions), torch.Generator().manual_seed(0))
    imagined, real = ~found.alive.any(1), ~data.alive[data.step_frames + 1].any(1)
    hits = int((imagined & real).sum())
    return {"recall": hits / int(real.sum()), "precision": hits / max(int(imagined.sum()), 1)}


def measure(task: str, dynamics: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    data, started, judged = poor_logs(task, seed), time.perf_counter(), EVALUATION_SEED + seed
    model = WorldModel.fit(data, dynamics=dynamics, seed=seed, device="cpu")
    figures = {"seconds": time.perf_counter() - started, "success": float((data.returns > 0.999).mean())}
    for name, policy in policies(task).items():
        real = record(make(task), policy, REAL_EPISODES, judged)
        imagined = model.rollout(None, policy, None, IMAGINED_EPISODES, seed=judged)
        figures[name] = {"imagined": float(imagined.returns.mean()), "real": float(real.returns.mean())}
        if name == "Noisy expert":
            figures |= endings(model, real)
    return figures


def main(
    tasks: tuple[str, ...] = tuple(NOISES),
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path(__file__).parent / "results",
) -> None:
    """Prints the table, and keeps the figures behind it in `out`/rare.json. Returns are imagined / real."""
    results = complete(out / "rare.json", [(task, ROW, seed) for seed in seeds for task in tasks], measure, workers)
    header = ["Task", "Seed", "Logs' success", *POLICIES, "Largest gap", "Endings' recall", "Endings' precision"]
    print(f"| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    for task, rows in results.items():
        for seed, run in sorted(rows[ROW].items()):
            pairs = [(run[name]["imagined"], run[name]["real"]) for name in POLICIES]
            cells = [f"`{task}`", seed, f"{run['success']:.1%}", *(f"{a:.2f} / {b:.2f}" for a, b in pairs)]
            cells += [
                f"{max((a - b for a, b in pairs), key=abs):+.2f}",
                f"{run['recall']:.3f}",
                f"{run['precision']:.3f}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main)
