"""A sweep's table and curves, from its finished trials."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from marl_wm_agents.cli.sweep.statistics import bootstrap_interval, interquartile_mean, mean
from marl_wm_agents.cli.sweep.trials import Trial
from marl_wm_envs import ConfigError, Run
from marl_wm_envs.core.files import read_json
from marl_wm_envs.streams.named import reference_returns
from marl_wm_envs.training import plots

OVERALL = "all tasks"

Row = dict[str, Any]


def rows_of(planned: Sequence[Trial], finished: Sequence[Trial]) -> list[Row]:
    """Returns for each task and method. Where all tasks have scores, then those of each method that finished."""
    rows, tasks = [], list(dict.fromkeys(trial.task for trial in planned))
    for (task, method), trials in grouped(finished).items():
        returns = np.array([read_json(trial.result)["real_return"] for trial in trials])
        seeds = {"seeds": [trial.seed for trial in trials], "returns": returns.tolist()}
        rows.append({"task": task, "method": method, "measure": "return", **statistics([returns]), **seeds})
    try:
        scales = {task: reference_returns(task) for task in tasks} if len(tasks) > 1 else {}
    except ConfigError:
        return rows
    for method in dict.fromkeys(trial.method for trial in planned if scales):
        if all(trial in finished for trial in planned if trial.method == method):
            own = [(row["returns"], scales[row["task"]]) for row in rows if row["method"] == method]
            scores = [100 * (np.array(returns) - low) / (high - low) for returns, (low, high) in own]
            rows.append({"task": OVERALL, "method": method, "measure": "score", **statistics(scores)})
    return rows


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


def table(rows: Sequence[Row]) -> Table:
    shown = Table("Task", "Method", "Measure", "Runs", "Mean (95%)", "Interquartile mean (95%)", box=box.MARKDOWN)
    for row in rows:
        cells = [row["task"], row["method"], row["measure"], str(row["runs"])]
        for name in ("mean", "interquartile_mean"):
            interval = row[f"{name}_interval"]
            cells.append(f"{row[name]:.4g}" + (f" ({interval[0]:.4g} to {interval[1]:.4g})" if interval else ""))
        shown.add_row(*map(Text, cells))
    return shown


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
