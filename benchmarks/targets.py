"""Holds the measured figures against the targets."""

import math
from collections.abc import Iterator

import numpy as np

import families
import starcraft
from rows import Row, markdown
from simulated import Figures


def fit_rows(runs: list[Figures], limit: float = math.inf) -> Iterator[Row]:
    for threads in sorted({run["fit"]["threads"] for run in runs}):
        seconds = [run["fit"]["seconds"] for run in runs if run["fit"]["threads"] == threads]
        yield Row(f"Fit on {threads} core{'s' * (threads > 1)}, seconds", seconds, high=limit)


def simulated_rows(task: str, real: list[float], runs: list[Figures]) -> Iterator[Row]:
    """`real` has the fixed policies' returns, from the expert's to random play's."""
    foraging, random, span = task.startswith("lbf"), real[-1], real[0] - real[-1]

    def each(stage: str, name: str) -> list[float]:
        return [run[stage][name] for run in runs]

    yield from fit_rows(runs, 600)
    yield Row("Logs' score", [(value - random) / span for value in each("fit", "data_return")])
    exact = each("held_out", "exact_observations")
    yield Row("Next joint observations exact", exact, 0.995 if foraging else -math.inf)
    if not foraging:
        yield Row("Reward R²", each("held_out", "reward_r2"), 0.98)
        yield Row("Spearman of uncertainty and error, exact steps tied", each("held_out", "spearman"), 0.62)
        yield Row("The same over the inexact steps alone", each("held_out", "spearman_where_wrong"))
        yield Row("The same with float32 rounding ranked as error", each("held_out", "spearman_with_rounding"))
    gaps = [(np.array(imagined) - real) / span for imagined in each("fixed_policies", "imagined")]
    yield Row("Six fixed policies: worst imagined minus real score", [max(gap, key=abs) for gap in gaps], -0.05, 0.05)
    for stage, least, most_gap in (("ppo", 0.9 if foraging else 0.7, 0.1), ("cql", 0.9, math.inf)):
        name, gaps = stage.upper(), (np.array(each(stage, "imagined")) - each(stage, "real")) / span
        yield Row(f"{name}: real score", [(value - random) / span for value in each(stage, "real")], least)
        yield Row(f"{name}: imagined minus real score", list(gaps), -most_gap, most_gap)


def family_rows(task: str, real: list[float] | None, runs: list[Figures]) -> Iterator[Row]:
    def each(stage: str, name: str) -> list[float]:
        return [run[stage][name] for run in runs]

    yield from fit_rows(runs)
    yield Row("Reward R²", each("held_out", "reward_r2"))
    if real:
        gaps = [(np.array(imagined) - real) / (real[0] - real[-1]) for imagined in each("fixed_policies", "imagined")]
        yield Row("Six fixed policies: worst imagined minus real score", [max(gap, key=abs) for gap in gaps], -0.1, 0.1)
    yield Row("Logs' return", each("fit", "data_return"))
    yield Row("CQL: imagined return", each("cql", "imagined"))
    yield Row("CQL: real return", each("cql", "real"), 0.9 if task == families.GRID else -math.inf)
    yield Row("CQL: real return minus the logs'", list(np.subtract(each("cql", "real"), each("fit", "data_return"))), 0)


def starcraft_rows(runs: list[Figures]) -> Iterator[Row]:
    played = [run["policies"] | {"remembering_clone": run["remembering_clone"]} for run in runs]

    def each(policy: str, name: str) -> list[float]:
        return [figures[policy][name] for figures in played]

    yield from fit_rows(runs, 600)
    yield Row("Reward R²", [run["held_out"]["reward_r2"] for run in runs])
    yield Row("Spearman of uncertainty and error", [run["held_out"]["spearman"] for run in runs])
    for clone, name in (("remembering_clone", "Clone that recalls its last action"), ("clone", "Clone with no memory")):
        yield Row(f"{name}: return (logs: 14.0)", each(clone, "return"), 13, 15)
        yield Row(f"{name}: wins (logs: 0.54)", each(clone, "wins"), 0.48, 0.6)
    yield Row("Never attacking, wandering: return", each("wandering", "return"), high=0.5)
    yield Row("Never attacking, walking at the enemy: return", each("advancing", "return"), high=0.5)
    yield Row("Random play: wins", each("random", "wins"), high=0.05)
    yield Row("Focus fire: wins", each("focus_fire", "wins"))
    highest = [max(figures[policy]["highest"] for policy in figures if policy != "logs") for figures in played]
    yield Row("Highest return of any episode", highest, high=20.5)


def table(task: str, figures: Figures) -> str:
    """Markdown for one task's entry of the results."""
    runs = list(figures["seeds"].values())
    real = figures.get("reference", {}).get("real")
    if task == starcraft.TASK:
        rows = starcraft_rows(runs)
    else:
        rows = (family_rows if task in families.PLANS else simulated_rows)(task, real, runs)
    scale = [f"Score 0 is a return of {real[-1]:.3f}, and score 1 of {real[0]:.3f}.", ""] if real else []
    return "\n".join([f"## {task}", "", *scale, markdown(rows, figures["seeds"]), ""])
