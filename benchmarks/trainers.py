"""Do the examples of other people's trainers learn? Runs them as they are. Run again, it goes on."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import tyro

from marl_wm_envs import WorldModel, behaviour_policy, evaluate, make, record
from marl_wm_envs.core.policy import RandomPolicy
from resumable import complete
from rows import Row, markdown
from simulated import Figures

EXAMPLES = Path(__file__).parents[1] / "examples"
TASK = "grid-cn/2"
NAMES = "sb3_shaping", "sb3_stream", "torchrl_ppo"


def measure(checkpoint: Path, name: str, _: str, seed: int) -> Figures:
    flags = [] if name == "sb3_shaping" else ["--checkpoint", str(checkpoint)]
    command, began = [sys.executable, str(EXAMPLES / f"{name}.py"), "--seed", str(seed), *flags], time.perf_counter()
    printed = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.PIPE)
    return {"real": float(printed.stdout.split()[-1]), "seconds": round(time.perf_counter() - began)}


def main(seeds: tuple[int, ...] = (0, 1, 2), workers: int = 2, out: Path = Path("runs/grid")) -> None:
    """Prints the table. `out` gets the figures, and the model that the examples look for."""
    if not (checkpoint := out / "model.safetensors").exists():
        WorldModel.fit(record(make(TASK), behaviour_policy(TASK, "medium"), 2000), device="cpu").save(checkpoint)
    planned = [(name, "Real return", seed) for seed in seeds for name in NAMES]
    results = complete(out / "trainers.json", planned, partial(measure, checkpoint), workers)
    rows = [Row(name, [results[name]["Real return"][str(seed)]["real"] for seed in seeds]) for name in NAMES]
    print(markdown(rows, map(str, seeds)))
    for task in ("lbf/6x6-2p-1f-coop", TASK):
        print(f"Random play in {task}: {evaluate(make(task), RandomPolicy(make(task).task_spec), 500).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
