"""Record, fit, report and train on mpe2 tasks that the library knows nothing of. Run again, it goes on."""

from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import tyro

from marl_wm_agents import MAPPO
from marl_wm_envs import Layout, Slot, WorldModel, evaluate, record, report
from resumable import complete
from simulated import EVALUATION_SEED, LEARNER_EPISODES, LOGGED_EPISODES, Figures

PLAIN, DECLARED = "None", "Declared"
ROWS = [(f"simple_{name}", PLAIN) for name in ("speaker_listener_v4", "reference_v3", "tag_v4")]
ROWS.append(("simple_tag_v4", DECLARED))
IMAGINED_STEPS = 300_000
COLUMNS = {"Reward R²": "r2", "Logs' return": "logged", "MAPPO, imagined": "imagined", "MAPPO, real": "real"}


def tag_layout() -> Layout:
    kinds = {"adversary_0": "hunter", "adversary_1": "hunter", "adversary_2": "hunter", "agent_0": "prey"}

    def view(me: str) -> list[Slot]:
        rocks = [Slot(f"rock_{index}", "rock", "x y", relative=True) for index in range(2)]
        others = [Slot(name, kind, "x y", relative=True) for name, kind in kinds.items() if name != me]
        speed = [Slot("agent_0", "prey", "vx vy")] if me != "agent_0" else []
        return [Slot(me, kinds[me], "vx vy x y"), *rocks, *others, *speed]

    return Layout({agent: view(agent) for agent in kinds})


def measure(task: str, row: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    env = import_module(f"mpe2.{task}").parallel_env()
    data = record(env, None, LOGGED_EPISODES, seed, layout=tag_layout() if row == DECLARED else None)
    model = WorldModel.fit(data, seed=seed, device="cpu")
    agent = MAPPO(seed=seed, device="cpu").learn(model, IMAGINED_STEPS)
    trust = report(model, data, agent, episodes=LEARNER_EPISODES, seed=seed)
    real = evaluate(env, agent, LEARNER_EPISODES, EVALUATION_SEED + seed)
    return {
        "r2": trust.measures["reward"]["r2"],
        "logged": float(data.returns.mean()),
        "imagined": trust.measures["policy"]["imagined_return"],
        "real": real.mean,
        "real_standard_error": real.standard_error,
        "warnings": [warning.code for warning in trust.warnings],
    }


def main(seeds: tuple[int, ...] = (0,), workers: int = 2, out: Path = Path("runs/foreign")) -> None:
    """Prints the table, and keeps the figures behind it in `out`/foreign.json."""
    results = complete(out / "foreign.json", [(*row, seed) for seed in seeds for row in ROWS], measure, workers)
    print(f"| Task | Layout | Seeds | {' | '.join(COLUMNS)} | Warnings |\n" + "| --- " * 8 + "|")
    for task, row in ROWS:
        runs = list(results[task][row].values())
        means = [f"{np.mean([run[key] for run in runs]):.{3 if key == 'r2' else 1}f}" for key in COLUMNS.values()]
        warnings = ", ".join(sorted({f"`{code}`" for run in runs for code in run["warnings"]}))
        print(f"| `{task}` | {row} | {len(runs)} | {' | '.join(means)} | {warnings} |")


if __name__ == "__main__":
    tyro.cli(main)
