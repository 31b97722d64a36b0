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
IN_THE_DEMO = "benchmarl_mappo", "agilerl_ippo"  # each has a virtual environment of its own, as docs/trainers.md shows


def measure(commands: dict[str, list[object]], name: str, _: str, seed: int) -> Figures:
    python, *flags = map(str, commands[name])
    command, began = [python, str(EXAMPLES / f"{name}.py"), "--seed", str(seed), *flags], time.perf_counter()
    printed = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.PIPE)
    return {"real": float(printed.stdout.split()[-1]), "seconds": round(time.perf_counter() - began)}


def main(
    examples: tuple[str, ...] = NAMES + IN_THE_DEMO,
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path("runs/grid"),
    demo: Path = Path("runs/demo"),
    benchmarl: Path = Path("../benchmarl/bin/python"),
    agilerl: Path = Path("../agilerl/bin/python"),
) -> None:
    """Prints the table. `out` gets the figures and the first examples' model. The last two need `marl-wm demo`."""
    checkpoint = out / "model.safetensors"
    if set(examples) & set(NAMES) and not checkpoint.exists():
        WorldModel.fit(record(make(TASK), behaviour_policy(TASK, "medium"), 2000), device="cpu").save(checkpoint)
    commands = {name: [sys.executable, *(["--checkpoint", checkpoint] if name != NAMES[0] else [])] for name in NAMES}
    commands |= {name: [python, "--run", demo] for name, python in zip(IN_THE_DEMO, (benchmarl, agilerl), strict=True)}
    planned = [(name, "Real return", seed) for seed in seeds for name in examples]
    results = complete(out / "trainers.json", planned, partial(measure, commands), workers)
    rows = [Row(name, [results[name]["Real return"][str(seed)]["real"] for seed in seeds]) for name in examples]
    print(markdown(rows, map(str, seeds)))
    for task in ("lbf/6x6-2p-1f-coop", TASK):
        print(f"Random play in {task}: {evaluate(make(task), RandomPolicy(make(task).task_spec), 500).mean:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
