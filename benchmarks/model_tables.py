"""The tables of run.py, from its figures."""

from collections.abc import Iterator

import numpy as np

import families
import starcraft
from rows import Row, markdown
from simulated import Figures


def fit_rows(runs: list[Figures]) -> Iterator[Row]:
    for threads in sorted({run["fit"]["threads"] for run in runs}):
        seconds = [run["fit"]["seconds"] for run in runs if run["fit"]["threads"] == threads]
        yield Row(f"Fit on {threads} core{'s' * (threads > 1)}, seconds", seconds)


def simulated_rows(task: str, real: list[float], runs: list[Figures]) -> Iterator[Row]:
    """`real` has the fixed policies' returns, from the expert's to random play's."""
    foraging, random, span = task.startswith("lbf"), real[-1], real[0] - real[-1]

    def each(stage: str, name: str) -> list[float]:
        return [run[stage][name] for run in runs]

    yield from fit_rows(runs)
    yield Row("Logs' score", [(value - random) / span for value in each("fit", "data_return")])
    yield Row("Next joint observations exact", each("held_out", "exact_observations"))
    if not foraging:
        yield Row("Reward R²", each("held_out", "reward_r2"))
        yield Row("Spearman of uncertainty and error, exact steps tied", each("held_out", "spearman"))
        yield Row("The same over the inexact steps alone", each("held_out", "spearman_where_wrong"))
        yield Row("The same with float32 rounding ranked as error", each("held_out", "spearman_with_rounding"))
    gaps = [(np.array(imagined) - real) / span for imagined in each("fixed_policies", "imagined")]
    yield Row("Six fixed policies: worst imagined minus real score", [max(gap, key=abs) for gap in gaps])
    for stage in (stage for stage in ("ppo", "cql") if stage in runs[0]):
        name, gaps = stage.upper(), (np.array(each(stage, "imagined")) - each(stage, "real")) / span
        yield Row(f"{name}: real score", [(value - random) / span for value in each(stage, "real")])
        yield Row(f"{name}: imagined minus real score", list(gaps))


def family_rows(real: list[float] | None, runs: list[Figures]) -> Iterator[Row]:
    def each(stage: str, name: str) -> list[float]:
        return [run[stage][name] for run in runs]

    yield from fit_rows(runs)
    yield Row("Reward R²", each("held_out", "reward_r2"))
    if real:
        gaps = [(np.array(imagined) - real) / (real[0] - real[-1]) for imagined in each("fixed_policies", "imagined")]
        yield Row("Six fixed policies: worst imagined minus real score", [max(gap, key=abs) for gap in gaps])
    yield Row("Logs' return", each("fit", "data_return"))
    if "cql" not in runs[0]:
        return
    yield Row("CQL: imagined return", each("cql", "imagined"))
    yield Row("CQL: real return", each("cql", "real"))
    yield Row("CQL: real return minus the logs'", list(np.subtract(each("cql", "real"), each("fit", "data_return"))))


def starcraft_rows(runs: list[Figures]) -> Iterator[Row]:
    played = [
        {name: part for name, part in run["policies"].items() if isinstance(part, dict)}
        | {"remembering_clone": run["remembering_clone"]}
        for run in runs
    ]

    def each(policy: str, name: str) -> list[float]:
        return [figures[policy][name] for figures in played]

    yield from fit_rows(runs)
    yield Row("Reward R²", [run["held_out"]["reward_r2"] for run in runs])
    yield Row("Spearman of uncertainty and error", [run["held_out"]["spearman"] for run in runs])
    for clone, name in (("remembering_clone", "Clone that recalls its last action"), ("clone", "Clone with no memory")):
        yield Row(f"{name}: return (logs: 14.0)", each(clone, "return"))
        yield Row(f"{name}: wins (logs: 0.54)", each(clone, "wins"))
    yield Row("Never attacking, wandering: return", each("wandering", "return"))
    yield Row("Never attacking, walking at the enemy: return", each("advancing", "return"))
    yield Row("Random play: wins", each("random", "wins"))
    yield Row("Focus fire: wins", each("focus_fire", "wins"))
    highest = [max(figures[policy]["highest"] for policy in figures if policy != "logs") for figures in played]
    yield Row("Highest return of any episode", highest)


def table(task: str, figures: Figures) -> str:
    """Markdown for one task's entry of the results."""
    runs = list(figures["seeds"].values())
    real = figures.get("reference", {}).get("real")
    if task == starcraft.TASK:
        rows = starcraft_rows(runs)
    elif task in families.PLANS:
        rows = family_rows(real, runs)
    else:
        rows = simulated_rows(task, real, runs)
    scale = [f"Score 0 is a return of {real[-1]:.3f}, and score 1 a return of {real[0]:.3f}.", ""] if real else []
    return "\n".join([f"### {task}", "", *scale, markdown(rows, figures["seeds"]), ""])
