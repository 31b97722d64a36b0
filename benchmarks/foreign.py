"""Takes other people's environments from a recording to a trained agent, with no adapter. Run again, it goes on."""

import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from foreign_tasks import TASKS, tag_layout
from marl_wm_agents import MAPPO
from marl_wm_envs import (
    Dataset,
    SolarShaping,
    StepsPotential,
    WorldModel,
    WorldModelConfig,
    WorldModelEnv,
    evaluate,
    record,
    report,
)
from resumable import Results, complete
from simulated import EVALUATION_SEED, Figures

PLAIN, DECLARED = "None", "Declared"
ROWS = [*((task, PLAIN) for task in TASKS), ("simple_tag_v4", DECLARED)]
LOGGED_STEPS, EVALUATED_STEPS, FEWEST_EPISODES = 25_000, 5000, 10
IMAGINED_STEPS, REAL_STEPS = 50_000, 1024
SHORT_FITS = {"collect_treasure_v1": 1000, "simple_world_comm_v3": 1000}  # updates, since these are the slowest
CHECKED_HORIZON = 8  # the suite needs random play to reach the time limit
SUITE = Path(__file__).parents[1] / "tests" / "conformance.py"


def measure(task: str, row: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    make_env, layout = TASKS[task], tag_layout() if row == DECLARED else None
    length = record(make_env(), None, 5, seed).lengths.mean()
    with tempfile.TemporaryDirectory() as folder:
        record(make_env(), None, round(LOGGED_STEPS / length), seed, layout=layout).save(
            logs := Path(folder, "data.h5")
        )
        data, began = Dataset.load(logs), time.process_time()
        config = WorldModelConfig(updates=SHORT_FITS.get(task, WorldModelConfig.updates))
        WorldModel.fit(data, config, seed=seed, device="cpu").save(checkpoint := Path(folder, "model.safetensors"))
        seconds, model = time.process_time() - began, WorldModel.load(checkpoint, "cpu")
    runpy.run_path(str(SUITE))["check_conformance"](partial(WorldModelEnv, model, horizon=CHECKED_HORIZON))

    shaped = SolarShaping(WorldModelEnv(model), data=data, progress=False)
    agent = MAPPO(seed=seed, device="cpu").learn(shaped, IMAGINED_STEPS)
    source = {"potential": shaped.potential} if isinstance(shaped.potential, StepsPotential) else {"data": data}
    MAPPO(seed=seed, device="cpu").learn(lambda: SolarShaping(make_env(), model=model, **source), REAL_STEPS)

    episodes = max(FEWEST_EPISODES, round(EVALUATED_STEPS / data.spec.horizon))
    trust, real = (
        report(model, data, agent, episodes=episodes, seed=seed),
        evaluate(make_env(), agent, episodes, EVALUATION_SEED + seed),
    )
    errors = {
        name: [feature[name] for feature in trust.measures["features"]] for name in ("model", "linear", "no_change")
    }
    return {
        **{name: float(np.sqrt(np.mean(np.square(own)))) for name, own in errors.items()},
        "kind": model.dynamics.description,
        "updates": config.updates,
        "steps": data.n_transitions,
        "seconds": round(seconds),
        "r2": trust.measures["reward"]["r2"],
        "logged": float(data.returns.mean()),
        "imagined": trust.measures["policy"]["imagined_return"],
        "real": real.mean,
        "real_standard_error": real.standard_error,
        "warnings": [warning.code for warning in trust.warnings],
    }


def table(results: Results) -> str:
    columns = {"Model": "model", "Linear fit": "linear", "No change": "no_change", "Reward R²": "r2"}
    columns |= {"Logs' return": "logged", "Imagined": "imagined", "Real": "real"}
    columns["Standard error"] = "real_standard_error"
    lines = [["Task", *columns, "Warnings"], ["---"] * (len(columns) + 2)]
    for task, row in ROWS:
        if runs := list(results.get(task, {}).get(row, {}).values()):
            values = [[run[key] for run in runs if run[key] is not None] for key in columns.values()]
            cells = [f"{float(f'{np.mean(own):.3g}'):z.3f}".rstrip("0").rstrip(".") if own else "" for own in values]
            warnings = ", ".join(sorted({f"`{code}`" for run in runs for code in run["warnings"]}))
            lines.append([f"`{task}`" + ", with a Layout" * (row == DECLARED), *cells, warnings])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    seeds: tuple[int, ...] = (0,),
    workers: int = 2,
    out: Path = Path("runs/foreign"),
) -> None:
    """Prints the table, and keeps the figures behind it in `out`/foreign.json."""
    planned = [(task, row, seed) for seed in seeds for task, row in ROWS if task in tasks]
    print(table(complete(out / "foreign.json", planned, measure, workers)))


if __name__ == "__main__":
    tyro.cli(main)
