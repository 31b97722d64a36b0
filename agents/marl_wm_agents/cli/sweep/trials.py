"""One task, method and seed of a sweep, as a chain of ordinary commands."""

import json
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from marl_wm_agents.cli.commands import Evaluate, Fit, Record
from marl_wm_agents.cli.deciding import Compare
from marl_wm_agents.cli.flags import command_from
from marl_wm_agents.cli.folders import FLAGS, file_of
from marl_wm_agents.cli.job import Job
from marl_wm_agents.cli.messages import explain
from marl_wm_agents.cli.replacing import finish_replacing, staging_folder
from marl_wm_agents.cli.stream import Stream
from marl_wm_agents.cli.train import Train
from marl_wm_agents.conventions import SUMMARY
from marl_wm_envs.core.errors import ConfigError, MarlWmError
from marl_wm_envs.core.files import read_json, write_text
from marl_wm_envs.training.identity import digest
from marl_wm_envs.training.run import locked, read_manifest
from marl_wm_envs.training.source import source_hash

JOBS: dict[str, type[Job]] = {kind.__name__.lower(): kind for kind in (Record, Fit, Train, Evaluate, Compare, Stream)}
LOG, ERROR = "log.txt", "error.txt"
FAILED = 3  # a worker's exit status once it has written the cause. Any other fault means that it was lost.


class Trial(NamedTuple):
    task: str
    method: str
    seed: int
    steps: list[tuple[Job, Path]]
    """Each with its folder. The methods of one task and seed share the first: the logs and the model."""
    is_staged: bool = False
    """Whether it is part of an --overwrite that has not replaced anything yet."""

    @property
    def folder(self) -> Path:
        """The learner's."""
        return next(folder for job, folder in self.steps if isinstance(job, Train | Stream))

    @property
    def result(self) -> Path:
        job, folder = self.steps[-1]
        return file_of(folder, job.name, SUMMARY)

    @property
    def has_real_task(self) -> bool:
        """Otherwise `compare` scores it, from the logs alone."""
        return not isinstance(self.steps[-1][0], Compare)

    def stale_commits(self) -> set[str]:
        """Of a finished trial: those of its steps that other code than today's has made."""
        made_by = [read_json(file_of(folder, job.name, SUMMARY)).get("versions", {}) for job, folder in self.steps]
        made_by += read_manifest(self.folder)["versions"]  # it may have been resumed by other code
        return {own.get("commit") or "unknown" for own in made_by if own.get("source") != source_hash()}

    def is_finished(self, hashes: dict[object, list[str]]) -> bool:
        """Raises if a step's folder holds another run. `hashes` keeps those of logs from one trial to the next."""

        def logs(job: Job) -> list[str]:
            reads_like_model = isinstance(getattr(job, "model", None), Path)  # as a table is
            if (key := (self.task, getattr(job, "data", None), reads_like_model)) not in hashes:
                hashes[key] = _hashes(job)
            return hashes[key]

        finished = True
        for job, folder in self.steps:
            try:
                # What an earlier step has yet to write is checked by the worker.
                _check_same_run(job, folder, partial(logs, job) if finished else None)
            except MarlWmError:
                is_given_up = (self.folder / ERROR).exists() or staging_folder(folder, job.name).exists()
                if job.is_finished(folder) or not is_given_up:
                    raise
            finished &= job.is_finished(folder)
        return finished

    def order(self, gpu_share: float) -> str:
        """All that a worker needs, as JSON."""
        steps = [(job.name, job.settings, str(folder)) for job, folder in self.steps]
        return json.dumps(
            {"folder": str(self.folder), "steps": steps, "gpu_share": gpu_share, "is_staged": self.is_staged}
        )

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
                job = replace(command_from(JOBS[name], settings, "the sweep"), out=Path(out))
                _finish(job, Path(out), order["is_staged"])
        except Exception as error:
            cause = explain(error) or repr(error)
            with suppress(OSError):  # a full disk
                write_text(folder / ERROR, cause)
                traceback.print_exception(error)
            return cause
    return None


def _finish(job: Job, out: Path, is_staged: bool) -> None:
    with locked(out, wait=True):  # while another method's worker makes the same logs or model
        finish_replacing(out)
        try:
            _check_same_run(job, out, partial(_hashes, job))
        except ConfigError:
            if job.is_finished(out) and not is_staged:
                raise
            replace(job, overwrite=True).run()
        if not job.is_finished(out):
            replace(job, overwrite=not file_of(out, job.name, FLAGS).exists()).run()


def _check_same_run(job: Job, out: Path, logs: Callable[[], list[str]] | None) -> None:
    if job.has_results(out):
        job.check_same_flags(out)
        if logs is not None:
            with suppress(FileNotFoundError):  # an earlier step's file, which has been cleared away to make room
                job.check_same_inputs(out, logs)


def _hashes(job: Job) -> list[str]:
    return list(map(digest, job.read_logs()))
