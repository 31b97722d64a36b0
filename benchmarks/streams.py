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
from marl_wm_envs.streams.named import STREAMS
from resumable import Results, complete
from rows import spread
from streams_tuning import FILE, SCARCE, tuned
from without_index import scores_by_episode


class Variant(NamedTuple):
    method: str
    changes: dict


SEVEN = {"COMAD": "comad", "From scratch": "scratch", "Fine-tuning": "finetune", "Multi-task": "multitask"}
SEVEN |= {"Rehearsal": "rehearsal", "EWC": "ewc", "OWL": "owl"}
THREE, BRIEF = ("COMAD", "Fine-tuning", "OWL"), "COMAD, briefly"
VARIATIONS = {
    "Paper mode": Variant("comad", {"mode": "paper"}),
    "Without advice": Variant("comad", {"guidance": 0.0}),
    "With four skills": Variant("comad", {"skills": 4}),
    "With four skills that may collapse": Variant("comad", {"skills": 4, "diversity": 0.0}),
}
FIXED_SKILLS = {"ODIS": "odis", "HiSSD": "hissd"}  # they get the same updates as the others
ROWS = {name: Variant(method, {}) for name, method in SEVEN.items()}
ROWS |= {name: Variant(method, {"updates": COMADConfig.updates}) for name, method in FIXED_SKILLS.items()}
ROWS |= VARIATIONS
ROWS[BRIEF] = Variant("comad", {"updates": 20})
BRIEF_EPISODES = 4  # recorded and evaluated: these runs show only that the stream works

COSTLY = "cn", "smax/marines", "ant-reward"  # scored at each period's end only
SCARCE_EPISODES = 100  # of an evaluation on those streams, whose scores lie far from the ceiling
TRIALS = {"lbf-hidden": 20, "lbf-combined": 20, "lbf": 20, "ant-reward": 6}  # without the index, for each task
MAIN = {
    **{name: dict.fromkeys((*THREE, *VARIATIONS), 3) for name in SCARCE[:-1]},
    SCARCE[-1]: dict.fromkeys(THREE, 3),
    **{f"{name} expert": dict.fromkeys((*SEVEN, *FIXED_SKILLS, "Paper mode"), 3) for name in ("lbf", "grid-cn")},
    **{f"{name} medium": dict.fromkeys((*THREE, "Paper mode"), 3) for name in ("lbf", "grid-cn")},
    **{f"{name} expert": dict.fromkeys(THREE, 3) | {"Paper mode": 1} for name in COSTLY},
    "lbf-hidden expert": {"COMAD": 3},
}
MEASURED = {experiment.split()[0] for experiment in MAIN}
PLAN = MAIN | {f"{name} expert": {BRIEF: 1} for (name, _), s in STREAMS.items() if s.episodes and name not in MEASURED}
"""The number of seeds, by stream and quality, and row."""


def measure(out: Path, experiment: str, row: str, seed: int) -> dict:
    torch.set_num_threads(1)
    (stream, quality), (method, changes) = experiment.split(), ROWS[row]
    brief, folder = BRIEF_EPISODES if row == BRIEF else None, out / "data" / stream  # recording locks that folder
    datasets, kind = recorded(stream, quality, brief, folder, progress=False), METHODS.find(method)
    agent = kind(kind.config_type(**changes, **tuned(out / FILE, experiment, method)), device="cpu")
    episodes, began = brief or (SCARCE_EPISODES if experiment in SCARCE else 32), time.process_time()
    options = {"evaluations": 1} if brief or experiment in SCARCE or stream in COSTLY else {}
    result = run_stream(agent, stream, seed=seed, datasets=datasets, episodes=episodes, **options)
    figures = result.summary() | {"seconds": round(time.process_time() - began), "config": asdict(agent.config)}
    if row == "COMAD":
        figures["reusabilities"] = [np.round(each, 2).tolist() for each in agent.reusabilities]
        if stream in TRIALS:
            figures["by episode"] = {"the state": scores_by_episode(agent, TRIALS[stream], with_state=True)}
        if stream == "lbf-hidden":
            figures["by episode"]["observations"] = scores_by_episode(agent, TRIALS[stream], with_state=False)
    return figures


def tables(results: Results) -> str:
    header = "Row", "Seeds", "Performance", "Forward", "Backward", "No index", "Heads", "Seconds"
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
    lines += [
        "| Stream | Evidence | Episode 1 | Episode 2 | Episode 3 | Episode 3, with the index |",
        "| --- " * 6 + "|",
    ]
    for experiment in MAIN:
        runs = [run.get("by episode", {}) for run in results.get(experiment, {}).get("COMAD", {}).values()]
        for evidence in runs[0] if runs else ():
            columns = zip(*([*run[evidence]["without"], run[evidence]["with"][-1]] for run in runs), strict=True)
            lines += [f"| {experiment.replace(' ', ', ')} | {evidence} | {' | '.join(map(spread, columns))} |"]
    briefly = [name.split()[0] for name in PLAN if BRIEF in results.get(name, {})]
    if briefly:
        lines += ["", f"These streams ran briefly, to show only that they work: {', '.join(briefly)}."]
    return "\n".join([*lines, ""])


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
