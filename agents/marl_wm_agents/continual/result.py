"""What a run along a stream measured."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from marl_wm_agents.conventions import SUMMARY
from marl_wm_envs.core.errors import ConfigError, FileFormatError
from marl_wm_envs.core.files import PathLike, expanded, read_json
from marl_wm_envs.streams.metrics import average_performance, backward_transfer, forward_transfer
from marl_wm_envs.training import plots
from marl_wm_envs.training.run import differences

PLOT = "stream.png"

Table = list[list[float | None]]


@dataclass
class StreamResult:
    """Scores run from 0 to 100. A task has None in a table until its period begins."""

    method: str
    tasks: list[str]
    updates: int
    """Of each task."""
    evaluations: int
    """In each task's period."""
    episodes: int
    """Of each evaluation."""
    seed: int
    data: list[str]
    """A hash of each task's logged returns and lengths."""
    reference_returns: list[list[float]]
    scores: Table = field(default_factory=list)
    """[evaluations of the whole stream, tasks]"""
    imagined_scores: Table = field(default_factory=list)
    """[tasks, tasks]: in the world models, at the end of each period."""
    unlabelled_scores: list[float] = field(default_factory=list)
    """The final scores if the learner is not told the task."""
    heads: list[int] = field(default_factory=list)
    """Which of the learner's heads each task used."""
    forward_transfer: float | None = None
    """Against the baseline that `run_stream` was given."""
    logs: dict[str, str] = field(default_factory=dict)
    """A hash of all that each task's logs hold, by its index and whether they were given padded."""

    @property
    def performance(self) -> float:
        """The mean final score over the tasks."""
        return average_performance(np.array(self.scores, float))

    @property
    def backward_transfer(self) -> float:
        """How much later learning changed the scores of earlier tasks. Forgetting makes it negative."""
        return backward_transfer(np.array(self.scores, float))

    def _check_comparable(self, baseline: "StreamResult") -> None:
        names = "tasks", "updates", "data", "reference_returns"
        theirs, ours = ({name: getattr(run, name) for name in names} for run in (baseline, self))
        for known, run in ((theirs, baseline), (ours, self)):
            known["logs"] = {key: run.logs[key] for key in self.logs if key in baseline.logs}
        if changed := differences(theirs, ours):
            raise ConfigError(f"the baseline is of another experiment: {'; '.join(changed)}")
        if baseline.evaluations % self.evaluations:
            raise ConfigError(f"the baseline has {baseline.evaluations} evaluations a task, not {self.evaluations}")

    def forward_transfer_over(self, baseline: "StreamResult") -> float:
        """At the evaluations that both runs have. `baseline` is the from-scratch run."""
        self._check_comparable(baseline)
        stride = baseline.evaluations // self.evaluations
        return forward_transfer(np.array(self.scores, float), np.array(baseline.scores, float)[stride - 1 :: stride])

    def summary(self) -> dict[str, Any]:
        """As plain data. A measure that this run lacks is None."""
        imagined = np.array(self.imagined_scores, float)
        return {
            "performance": self.performance,
            "forward_transfer": self.forward_transfer,
            "backward_transfer": self.backward_transfer,
            "unlabelled_performance": float(np.mean(self.unlabelled_scores)) if self.unlabelled_scores else None,
            "imagined_performance": average_performance(imagined) if imagined.size else None,
            "imagined_backward_transfer": backward_transfer(imagined) if imagined.size else None,
        } | asdict(self)

    @classmethod
    def load(cls, path: PathLike) -> "StreamResult":
        """From a finished run's folder, or from its summary.json."""
        file = expanded(path)
        if file.is_dir():  # a later command in that folder has put the stream's name before its summary
            file = aside if (aside := file / f"stream.{SUMMARY}").exists() else file / SUMMARY
        return cls.from_summary(read_json(file), str(file))

    @classmethod
    def from_summary(cls, summary: Any, source: str = "this") -> "StreamResult":
        """The inverse of `summary`. An error names `source`."""
        try:
            result = cls(**{part.name: summary[part.name] for part in fields(cls) if part.name in summary})
            if np.array(result.scores, float).shape != (result.evaluations * len(result.tasks), len(result.tasks)):
                raise ValueError("its scores do not fit its tasks")
        except (KeyError, TypeError, ValueError) as error:
            raise FileFormatError(f"{source} is not the summary of a run along a stream: {error!r}") from error
        return result

    def draw(self, path: PathLike) -> None:
        """A PNG: each task's score from its arrival to the stream's end, with its own period shaded, and the heads."""
        figure, axes = plots.panels([*self.tasks, *["Head of each task"] * bool(self.heads)])
        scores, count = np.array(self.scores, float), len(self.tasks)
        updates = np.arange(1, len(scores) + 1) * self.updates / self.evaluations
        for task, axis in enumerate(axes[:count]):
            axis.axvspan(task * self.updates, (task + 1) * self.updates, color="0.9")
            axis.plot(updates, scores[:, task], marker=".", label="score")
            if self.imagined_scores:
                ends = updates[self.evaluations - 1 :: self.evaluations]
                axis.plot(ends, np.array(self.imagined_scores, float)[:, task], "x--", label="in its model")
                axis.legend()
            axis.update_datalim([(0, 0), (0, 100)])
            axis.set(xlabel="update", ylabel="score", xlim=(0, 1.02 * count * self.updates))
        if self.heads:
            axes[-1].plot(self.heads, "s", markersize=12)
            axes[-1].margins(0.15)
            axes[-1].set(xlabel="task", ylabel="head", xticks=range(count), yticks=sorted(set(self.heads)))
        plots.save(figure, path)
