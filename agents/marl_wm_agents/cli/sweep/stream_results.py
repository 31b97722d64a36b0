"""The table and the curves of a sweep over streams."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from marl_wm_agents.cli.sweep.results import Row, draw_curve, grouped, origins, statistics
from marl_wm_agents.cli.sweep.trials import Trial
from marl_wm_agents.continual.result import StreamResult
from marl_wm_envs.training import plots

BASELINE = "scratch"


def rows_of(finished: Sequence[Trial]) -> list[Row]:
    """The three measures of each stream and method. Forward transfer needs the from-scratch run of the same seed."""
    results = {(trial.task, trial.method, trial.seed): StreamResult.load(trial.result) for trial in finished}
    rows = []
    for (stream, method), trials in grouped(finished).items():
        runs = {trial.seed: results[stream, method, trial.seed] for trial in trials}
        baselines = {seed: results.get((stream, BASELINE, seed)) for seed in runs}
        measures = {
            "performance": {seed: run.performance for seed, run in runs.items()},
            "forward_transfer": {
                seed: runs[seed].forward_transfer_over(baseline)
                for seed, baseline in baselines.items()
                if baseline is not None and baseline.updates == runs[seed].updates
            },
            "backward_transfer": {seed: run.backward_transfer for seed, run in runs.items()},
        }
        for measure, values in measures.items():
            if values:
                where = {"task": stream, "method": method, "measure": measure}
                seeds = {"seeds": list(values), "values": list(values.values())}
                rows.append(where | statistics([np.array(seeds["values"])]) | origins(trials) | seeds)
    return rows


def draw_curves(finished: Sequence[Trial], path: Path) -> None:
    streams, methods = (list(dict.fromkeys(names)) for names in zip(*grouped(finished), strict=True))
    figure, axes = plots.panels(streams)
    for (stream, method), trials in grouped(finished).items():
        scores = np.array([StreamResult.load(trial.result).scores for trial in trials], float)
        shares = 100 * np.arange(1, scores.shape[1] + 1) / scores.shape[1]
        draw_curve(axis := axes[streams.index(stream)], shares, np.nanmean(scores, 2).T, method, methods.index(method))
        axis.set(xlabel="Stream done, %", ylabel="Mean score of the tasks so far")
    plots.save(figure, path)
