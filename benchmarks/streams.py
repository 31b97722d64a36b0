"""COMAD against its baselines and ablations, along the named streams. Run again, it goes on."""

import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import tyro

from marl_wm_agents import COMADConfig, StreamResult, run_stream
from marl_wm_agents.continual.sources import recorded
from marl_wm_agents.registry import METHODS
from marl_wm_envs import WorldModel
from marl_wm_envs.streams.named import STREAMS
from resumable import Results, complete


class Variant(NamedTuple):
    method: str
    changes: dict
    models: bool = False


SEVEN = {"COMAD": "comad", "From scratch": "scratch", "Fine-tuning": "finetune", "Multi-task": "multitask"}
SEVEN |= {"Rehearsal": "rehearsal", "EWC": "ewc", "OWL": "owl"}
THREE, BRIEF = ("COMAD", "Fine-tuning", "OWL"), "COMAD, briefly"
VARIATIONS = {
    "Without skills": Variant("comad", {"skills": 1}),
    "Without expansion": Variant("comad", {"expand": False}),
    "Without the reusability gate": Variant("comad", {"reusability_gate": False}),
    **{f"Noise {noise}": Variant("comad", {"noise": noise}) for noise in (0.1, 2.0)},
    "Threshold 0.0": Variant("comad", {"threshold": 0.0}),
    "With world models": Variant("comad", {}, models=True),
}
FIXED_SKILLS = {"ODIS": "odis", "HiSSD": "hissd"}  # they get the same updates as the others
ROWS = {name: Variant(method, {}) for name, method in SEVEN.items()}
ROWS |= {name: Variant(method, {"updates": COMADConfig.updates}) for name, method in FIXED_SKILLS.items()}
ROWS |= VARIATIONS
ROWS["Threshold 0.95"] = Variant("comad", {"threshold": 0.95})  # differs only where a head would be reused
ROWS[BRIEF] = Variant("comad", {"updates": 20})
BRIEF_EPISODES = 4  # recorded and evaluated: these runs show only that the stream works

AGAIN = {"lbf-again": ["lbf/bottom", "lbf/right", "lbf/bottom"], "grid-cn-again": [f"grid-cn/{n}" for n in (2, 3, 2)]}
"""The task that comes again has new logs."""
COSTLY = "cn", "smax/marines", "ant-reward"  # one seed, and scored at each period's end only
MAIN = {
    "lbf expert": dict.fromkeys(SEVEN | FIXED_SKILLS, 3),
    "grid-cn expert": dict.fromkeys(SEVEN | FIXED_SKILLS, 3) | dict.fromkeys(VARIATIONS, 1),
    **{f"{name} medium": dict.fromkeys((*THREE, *FIXED_SKILLS), 3) for name in ("lbf", "grid-cn")},
    **{f"{name} expert": dict.fromkeys(THREE, 1) for name in COSTLY},
    "lbf-again expert": dict.fromkeys(("COMAD", "Threshold 0.0", "Threshold 0.95"), 1),
    "grid-cn-again expert": {"COMAD": 1},
}
PLAN = MAIN | {
    f"{name} expert": {BRIEF: 1} for (name, _), s in STREAMS.items() if s.episodes and f"{name} expert" not in MAIN
}
"""The number of seeds, by stream and quality, and row."""


def measure(out: Path, experiment: str, row: str, seed: int) -> dict:
    torch.set_num_threads(1)
    (stream, quality), (method, changes, with_models) = experiment.split(), ROWS[row]
    tasks, brief = AGAIN.get(stream, stream), BRIEF_EPISODES if row == BRIEF else None
    folder = out / "data" / stream  # recording locks it, and must not hold up other streams
    datasets = recorded(tasks, quality, brief, folder, progress=False)
    models = [WorldModel.fit(data, seed=seed, device="cpu") for data in datasets] if with_models else None
    kind = METHODS.find(method)
    agent, began = kind(kind.config_type(**changes), device="cpu"), time.process_time()
    options = {"evaluations": 1, "episodes": brief or 32} if brief or stream in (*COSTLY, *AGAIN) else {}
    result = run_stream(agent, tasks, seed=seed, datasets=datasets, models=models, **options)
    return result.summary() | {
        "seconds": round(time.process_time() - began),
        "confidences": np.concatenate([[], *getattr(agent, "confidences", [])]).round(3).tolist(),
        "config": asdict(agent.config),
    }


def spread(values: list[float | None]) -> str:
    if None in values:
        return ""
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def tables(results: Results) -> str:
    header = "Row", "Seeds", "Performance", "Forward", "Backward", "By density", "Heads", "Seconds"
    lines = []
    for experiment in (name for name in MAIN if name in results):
        rows, table = results[experiment], [header, ["---"] * len(header)]
        afresh = {seed: StreamResult.from_summary(run) for seed, run in rows.get("From scratch", {}).items()}
        for row in (name for name in ROWS if name in rows):
            runs = {seed: StreamResult.from_summary(run) for seed, run in rows[row].items()}
            forward = [
                run.forward_transfer_over(afresh[seed]) if seed in afresh else None for seed, run in runs.items()
            ]
            names = "performance", "backward_transfer", "unlabelled_performance"
            performance, *others = (spread([run[name] for run in rows[row].values()]) for name in names)
            heads = "/".join(sorted({str(len(set(run.heads))) for run in runs.values() if run.heads}))
            seconds = max(run["seconds"] for run in rows[row].values())
            table.append([row, str(len(runs)), performance, spread(forward), *others, heads, str(seconds)])
        lines += [f"### {experiment.replace(' ', ', ')}", "", *(f"| {' | '.join(cells)} |" for cells in table), ""]
    compared = [rows for rows in results.values() if set(THREE) <= rows.keys()]
    for row in THREE if compared else ():
        mean = np.mean([np.mean([run["performance"] for run in rows[row].values()]) for rows in compared])
        lines += [f"- {row}'s mean performance over the {len(compared)} comparisons is {mean:.1f}."]
    briefly = [name.split()[0] for name in PLAN if BRIEF in results.get(name, {})]
    return "\n".join([*lines, f"- These streams ran briefly, to show only that they work: {', '.join(briefly)}.", ""])


def main(
    experiments: tuple[str, ...] = tuple(PLAN),
    rows: tuple[str, ...] = tuple(ROWS),
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path("runs/streams"),
) -> None:
    """Prints the tables, and keeps each run's curves in `out`/streams.json. An experiment is such as "lbf expert"."""
    if unknown := (set(experiments) - set(PLAN)) | (set(rows) - set(ROWS)):
        raise SystemExit(f"unknown experiments or rows: {sorted(unknown)}")
    planned = [
        (experiment, row, seed)
        for index, seed in enumerate(seeds)
        for experiment in experiments
        for row in rows
        if index < PLAN[experiment].get(row, 0)
    ]
    print(tables(complete(out / "streams.json", planned, partial(measure, out), workers)))


if __name__ == "__main__":
    tyro.cli(main)
