"""The tables of shaping.py, from its figures."""

from collections.abc import Iterator, Sequence

import numpy as np

from marl_wm_agents.cli.sweep.statistics import bootstrap_interval, mean
from rows import Row, markdown
from simulated import Figures

SOLAR, WITH_MODEL, CLONE = "SOLAR", "CQL with the model", "Behaviour cloning"
ONLINE = "Online MAPPO", "Online MAPPO with SolarShaping"
SLACK = 0.03  # about the standard error of a point of a curve


def area(run: Figures) -> float:
    return float(np.trapezoid(run["curve"], run["at"]) / run["at"][-1])


def first_reaches(run: Figures, level: float) -> float:
    """Where the straight lines between the curve's points first get there, or infinity."""
    at, curve = run["at"], run["curve"]
    if (index := next((i for i, value in enumerate(curve) if value >= level), None)) is None:
        return np.inf
    return float(np.interp(level, curve[index - 1 : index + 1], at[index - 1 : index + 1])) if index else 0.0


def percent(values: Sequence[float]) -> str:
    interval = bootstrap_interval(mean, [shares := 100 * np.array(values)])
    return f"{shares.mean():.1f}" + ("" if interval is None else f" ({interval[0]:.1f} to {interval[1]:.1f})")


def task_table(rows: dict[str, dict[str, Figures]], order: Sequence[str]) -> Iterator[str]:
    yield "| Row | Seeds | Final success, % | Area under the curve, % | Gate open, % |\n" + "| --- " * 5 + "|"
    for name in (name for name in order if name in rows):
        runs = list(rows[name].values())
        gate = f"{100 * np.mean([np.mean(run['gate']) for run in runs]):.0f}" if "gate" in runs[0] else ""
        cells = name, len(runs), percent([run["final"] for run in runs]), percent(list(map(area, runs))), gate
        yield f"| {' | '.join(map(str, cells))} |"


def comparisons(rows: dict[str, dict[str, Figures]], seeds: Sequence[str]) -> Iterator[Row]:
    def pairs(first: str, second: str) -> list[tuple[Figures, Figures]]:
        return [(rows[first][seed], rows[second][seed]) for seed in seeds]

    def gains(first: str, second: str) -> list[float]:
        return [ours["final"] - theirs["final"] for ours, theirs in pairs(first, second)]

    def sooner(ours: Figures, theirs: Figures, level: float) -> float:
        return first_reaches(ours, level) / min(first_reaches(theirs, level), theirs["at"][-1])

    yield Row("SOLAR's success", [rows[SOLAR][seed]["final"] for seed in seeds])
    yield Row("SOLAR's gain over behaviour cloning", gains(SOLAR, CLONE))
    yield Row("Gain from the model (paper: 0.08)", gains(WITH_MODEL, "CQL alone"))
    yield Row("Further gain from shaping (paper: 0.11)", gains(SOLAR, WITH_MODEL))
    for name in (name for name in (SOLAR, "Always on", "Threshold gate") if name in rows):
        shares = [sooner(ours, theirs, theirs["final"] - SLACK) for ours, theirs in pairs(name, WITH_MODEL)]
        yield Row(f"{name}: relative updates", shares)
    yield Row("SOLAR's success in the model", [rows[SOLAR][seed]["imagined"] for seed in seeds])
    yield Row("Logged action valued above random ones", [rows[SOLAR][seed]["logged_above_random"] for seed in seeds])
    if all(name in rows for name in ONLINE):
        shares = [sooner(shaped, plain, 0.5) for plain, shaped in pairs(*ONLINE)]
        yield Row("Shaped MAPPO: relative steps to 50% success", shares)


def tables(results: dict[str, dict[str, dict[str, Figures]]], tasks: Sequence[str], order: Sequence[str]) -> str:
    lines = []
    seeds = sorted(set.intersection(*(set(runs) for rows in results.values() for runs in rows.values())))
    for task in tasks:
        if rows := results.get(task):
            lines += [f"## {task}", "", *task_table(rows, order), ""]
            if seeds and set(order[:4]) <= rows.keys():
                lines += [markdown(comparisons(rows, seeds), seeds), ""]
    return "\n".join(lines)
