"""A sweep's rows and curves, from its finished trials."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from marl_wm_agents.cli.sweep.statistics import (
    bootstrap_interval,
    improvement_interval,
    interquartile_mean,
    mean,
    probability_of_improvement,
)
from marl_wm_agents.cli.sweep.trials import Trial
from marl_wm_envs import ConfigError, Run
from marl_wm_envs.core.files import read_json
from marl_wm_envs.streams.named import reference_returns
from marl_wm_envs.training import plots

OVERALL, ESTIMATE = "all tasks", "estimated gain"

Row = dict[str, Any]


def rows_of(planned: Sequence[Trial], finished: Sequence[Trial], references: Sequence[float]) -> list[Row]:
    """For each task and method. With several tasks, also one over all of them for each method that finished.

    `references` are the returns that score 0 and 100, two for each task. Built-in tasks have their own.
    """
    rows, tasks = [], list(dict.fromkeys(trial.task for trial in planned))
    for (task, method), trials in grouped(finished).items():
        summaries = [read_json(trial.result) for trial in trials]
        if trials[0].has_real_task:
            row: Row = {"measure": "return", "returns": [summary["real_return"] for summary in summaries]}
        else:
            compared = [summary["policies"]["agent"] for summary in summaries]
            codes = {warning["code"] for summary in summaries for warning in summary["warnings"]}
            row = {"measure": ESTIMATE, "values": [found["gain"] for found in compared], "warnings": sorted(codes)}
            row["verdicts"] = [found["verdict"] for found in compared]
        rows.append({"task": task, "method": method, **row, **statistics([values_of(row)]), **origins(trials)})
    scales = dict(zip(tasks, np.reshape(references, (-1, 2)), strict=False))
    if not scales and planned[0].has_real_task:
        with suppress(ConfigError):
            scales = {task: np.array(reference_returns(task)) for task in tasks}
    for method in dict.fromkeys(trial.method for trial in planned if len(tasks) > 1):
        if all(trial in finished for trial in planned if trial.method == method):
            own = [row for row in rows if row["method"] == method]
            row = {"task": OVERALL, "method": method, "measure": own[0]["measure"]}
            row |= {"runs": sum(part["runs"] for part in own), "stale": sorted({c for p in own for c in p["stale"]})}
            if scales:  # a gain counts from the logs' return already
                row["measure"] = f"{ESTIMATE} in score" if row["measure"] == ESTIMATE else "score"
                lows = [scales[part["task"]][0] * (part["measure"] != ESTIMATE) for part in own]
                row |= statistics(
                    [100 * (values_of(p) - low) / np.ptp(scales[p["task"]]) for p, low in zip(own, lows, strict=True)]
                )
            rows.append(row)
    return rows


def add_improvements(rows: Sequence[Row], against: str) -> None:
    """Give each row the chance that a run of it beats one of the method `against`."""
    by_task = [row for row in rows if row["task"] != OVERALL]
    rivals = {(row["task"], row["measure"]): values_of(row) for row in by_task if row["method"] == against}
    for row in rows:
        own = [part for part in by_task if part["method"] == row["method"]] if row["task"] == OVERALL else [row]
        if row["method"] != against and all((part["task"], part["measure"]) in rivals for part in own):
            pair = list(map(values_of, own)), [rivals[part["task"], part["measure"]] for part in own]
            interval = improvement_interval(*pair)
            row["improvement"] = float(probability_of_improvement(*pair))
            row["improvement_interval"] = None if interval is None else interval.tolist()


def values_of(row: Row) -> np.ndarray:
    """[seeds]"""
    return np.array(row["returns" if "returns" in row else "values"])


def origins(trials: Sequence[Trial]) -> Row:
    stale = {commit for trial in trials for commit in trial.stale_commits()}
    return {"seeds": [trial.seed for trial in trials], "stale": sorted(stale)}


def grouped(trials: Sequence[Trial]) -> dict[tuple[str, str], list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.task, trial.method].append(trial)
    return groups


def statistics(tasks: Sequence[np.ndarray]) -> Row:
    row: Row = {"runs": sum(map(len, tasks))}
    for statistic in (mean, interquartile_mean):
        interval = bootstrap_interval(statistic, tasks)
        row[statistic.__name__] = float(statistic(np.concatenate(tasks)))
        row[f"{statistic.__name__}_interval"] = None if interval is None else interval.tolist()
    return row


def draw_curves(finished: Sequence[Trial], path: Path) -> None:
    """The mean over seeds, with its interval. Methods count in different units, so each runs from 0 to 100%."""
    tasks, methods = (list(dict.fromkeys(names)) for names in zip(*grouped(finished), strict=True))
    figure, axes = plots.panels(tasks)
    for (task, method), trials in grouped(finished).items():
        points = [[row for row in Run(trial.folder).metrics if "evaluation" in row] for trial in trials]
        counts = np.array([row.get("update", row.get("step")) for row in points[0]])
        returns = np.array([[row["evaluation"] for row in rows] for rows in points]).T
        draw_curve(axis := axes[tasks.index(task)], 100 * counts / counts[-1], returns, method, methods.index(method))
        axis.set(xlabel="Training done, %", ylabel="Real return")
    plots.save(figure, path)


def draw_curve(axis: Any, shares: np.ndarray, values: np.ndarray, method: str, colour: int) -> None:
    """`values` are [points, seeds]."""
    axis.plot(shares, values.mean(1), color=f"C{colour}", marker=".", label=f"{method} (n = {values.shape[1]})")
    if (interval := bootstrap_interval(mean, [values])) is not None:
        axis.fill_between(shares, *interval, color=f"C{colour}", alpha=0.2, linewidth=0)
    axis.legend()
