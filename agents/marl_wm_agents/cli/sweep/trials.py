"""One task, method and seed of a sweep, as a chain of ordinary commands."""

import json
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from marl_wm_agents.cli.commands import Evaluate, Fit, Record
from marl_wm_agents.cli.job import FLAGS, Job
from marl_wm_agents.cli.settings import blank, with_settings
from marl_wm_agents.cli.stream import Stream
from marl_wm_agents.cli.train import Train
from marl_wm_agents.conventions import SUMMARY
from marl_wm_envs.core.errors import MarlWmError
from marl_wm_envs.core.files import write_text
from marl_wm_envs.runs.run import locked

JOBS: dict[str, type[Job]] = {"record": Record, "fit": Fit, "train": Train, "evaluate": Evaluate, "stream": Stream}
LOG, ERROR = "log.txt", "error.txt"
FAILED = 3  # a worker's exit status once it has written the cause. Any other fault means that it was lost.


class Trial(NamedTuple):
    task: str
    method: str
    seed: int
    steps: list[tuple[Job, Path]]
    """Each with its folder. The methods of one task and seed share the first: the logs and the model."""

    @property
    def folder(self) -> Path:
        """The learner's."""
        return next(folder for job, folder in self.steps if isinstance(job, Train | Stream))

    @property
    def result(self) -> Path:
        return self.steps[-1][1] / SUMMARY

    def order(self, gpu_share: float) -> str:
        """All that a worker needs, as JSON."""
        steps = [(job.name, job.settings, str(folder)) for job, folder in self.steps]
        return json.dumps({"folder": str(self.folder), "steps": steps, "gpu_share": gpu_share})

    def __str__(self) -> str:
        return f"{self.task}, {self.method}, seed {self.seed}"


def carry_out(text: str) -> str | None:
    """Finish the steps of an order that are not finished. Gives the cause if one fails."""
    order = json.loads(text)
    if not (folder := Path(order["folder"])).is_dir():
        return f"this worker cannot see {folder}: --out must be a folder that all machines share"
    torch.set_num_threads(1)
    with (folder / LOG).open("a", 1, "utf-8") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            if order["gpu_share"]:
                torch.cuda.set_per_process_memory_fraction(order["gpu_share"])
            for name, settings, out in order["steps"]:
                _finish(replace(with_settings(blank(JOBS[name]), settings, "the sweep"), out=Path(out)), Path(out))
        except Exception as error:
            traceback.print_exc()
            cause = str(error) if isinstance(error, MarlWmError) else repr(error)
            write_text(folder / ERROR, cause)
            return cause
    return None


def _finish(job: Job, out: Path) -> None:
    with locked(out, wait=True):  # while another method's worker makes the same logs or model
        if not (out / SUMMARY).exists():
            # With no flags there, what the folder holds is left from a sweep that --overwrite replaced.
            replace(job, overwrite=not (out / FLAGS).exists()).run()
