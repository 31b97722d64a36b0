"""The flags of a sweep, and its course from the first trial to the table."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from marl_wm_agents.cli.flags import ModelFlags, UsesModels
from marl_wm_agents.cli.folders import FLAGS, latest_command
from marl_wm_agents.cli.job import Command
from marl_wm_agents.cli.logs import ReadsLogs
from marl_wm_agents.cli.replacing import Replacement, check_room_for, staging_folder
from marl_wm_agents.cli.sweep import launchers, results, stream_results, tables
from marl_wm_agents.cli.sweep.planning import USUAL_ON_STREAMS, USUAL_ON_TASKS, method_name, stream_trials, task_trials
from marl_wm_agents.cli.sweep.trials import ERROR, LOG, Trial
from marl_wm_agents.continual.loop import RECORDINGS
from marl_wm_agents.conventions import SUMMARY
from marl_wm_envs import ConfigError, MarlWmError, Run
from marl_wm_envs.core.errors import check_counts, check_range
from marl_wm_envs.core.files import write_text
from marl_wm_envs.nn.devices import pick_device
from marl_wm_envs.tasks.behaviours import Quality
from marl_wm_envs.training.run import locked, versions

TABLES = {"table.md": tables.markdown, "table.csv": tables.comma_separated, "table.tex": tables.latex}
CURVES, REFITS = "curves.png", "refits"
OWN_FILES = FLAGS, SUMMARY, *TABLES, CURVES


@dataclass(kw_only=True)
class Sweep(ReadsLogs, UsesModels, Command):
    """Train every method on every task or stream and seed, and tabulate the final agents. Run again, it goes on."""

    tasks: tuple[str, ...] = ()
    """Built-in tasks, or module:function for an environment of your own. With --data alone, `compare` scores."""
    streams: tuple[str, ...] = ()
    """Named streams, in place of tasks. A task's name is a stream of that one task."""
    methods: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--method"])] = ()
    """Those of `train` or `stream`, module:Class included. NAME-model learns with a world model. By default bc, cql
    and cql-model on tasks, and comad, scratch and finetune on streams. With --help, lists their flags."""
    seeds: Annotated[tuple[int, ...], tyro.conf.arg(aliases=["--seed"])] = (0, 1, 2)
    """Each has its own logs, model and learners."""
    quality: Quality = "medium"
    """The bundled behaviour that is recorded."""
    episodes: int | None = None
    """Episodes to record. By default as `record` does."""
    data: tuple[Path, ...] = ()
    """Your own logs, one file for each task, in place of recording."""
    against: str | None = None
    """The method that the others are to beat, for the probability of improvement. By default the first."""
    reference_returns: tuple[float, ...] = ()
    """The returns that score 0 and 100, two for each task, to pool tasks. Built-in ones have their own."""
    updates: int | None = None
    """With --streams: every method's gradient steps for each task."""
    evaluations: int = 10
    """Points of each learning curve beside the start, or of each task's period in a stream."""
    evaluation_episodes: int = 32
    """Episodes of each such point."""
    final_episodes: int = 200
    """With --tasks: episodes that each final agent plays for the table."""
    workers: int | None = None
    """The most runs at once on this machine, of one thread each. By default one for each core."""
    ray: str | None = None
    """HOST:PORT of a running Ray cluster, to run there instead. Its machines must share --out."""
    gpu_share: float = 1.0
    """The part of one GPU that a run gets, where there are GPUs."""
    retries: int = 2
    """How often a run whose process is lost is resumed."""
    checkpoint_seconds: float = 20.0
    """The least time between two checkpoints of a run."""
    tensorboard: bool = False
    """Also write each run's metrics for TensorBoard."""
    preset: str = "default"
    """The model's: default, or paper for SOLAR's sizes. The --model flags change it."""
    model: ModelFlags = field(default_factory=ModelFlags)

    @classmethod
    def methods_in(cls, flags: Mapping[str, Any]) -> list[str]:
        given = flags.get("methods") or (USUAL_ON_STREAMS if flags.get("streams") else USUAL_ON_TASKS)
        return [text for text in (given if isinstance(given, list | tuple) else [given]) if isinstance(text, str)]

    def work(self, out: Path) -> None:
        check_room_for(out / name for name in OWN_FILES)
        home, folder = out.resolve(), out
        trials = in_place = self._plan(home, home)
        written = [*(out / name for name in OWN_FILES), *(folder for trial in trials for _, folder in trial.steps)]
        if self.overwrite and any(path.exists() for path in written):
            folder = staging_folder(out, self.name)
            trials = [trial._replace(is_staged=True) for trial in self._plan(staging_folder(home, self.name), home)]
        failed = self._run_all(folder, trials)
        self._conclude(folder, trials, failed)
        if failed:
            kept = " The earlier results stay until all have finished." * (folder != out)
            raise MarlWmError(
                f"{len(failed)} of {len(trials)} runs failed, and the table lacks them.{kept} "
                f"The same command with --out {out} tries them again. See {failed[0]['log']}"
            )
        if folder != out:
            self._replace(home, in_place)
        print(f"Wrote {', '.join(name for name in OWN_FILES[1:] if (out / name).exists())} in {out}")

    def _run_all(self, out: Path, trials: list[Trial]) -> list[dict[str, Any]]:
        """Gives those that failed."""
        with ExitStack() as stack:
            if self.ray:
                stack.callback((ray := launchers.join_cluster(self.ray)).shutdown)
                has_gpus = "GPU" in ray.cluster_resources() and self.device != "cpu"
            else:
                slots = launchers.local_slots(pick_device(self.device), self.workers, self.gpu_share)
            todo = self._begin(out, trials)
            print(f"{len(trials)} runs, of which {len(trials) - len(todo)} are finished", flush=True)
            if self.ray:
                endings = launchers.run_on_ray(ray, todo, self.gpu_share * has_gpus, self.retries)
            else:
                endings = launchers.run_locally(todo, slots, self.gpu_share, self.retries)
            causes = {}
            for count, (trial, cause) in enumerate(stack.enter_context(closing(endings)), 1):
                print(f"{count}/{len(todo)} {trial}: {'finished' if cause is None else f'FAILED: {cause}'}", flush=True)
                causes[str(trial)] = cause
        failed, hashes = [], dict[object, list[str]]()
        for trial in trials if todo else ():
            if (cause := causes.get(str(trial))) is None:
                try:
                    trial.is_finished(hashes)  # the logs may have been replaced meanwhile
                    continue
                except MarlWmError as error:
                    print(f"{trial}: FAILED: {(cause := str(error))}", flush=True)
            where = {"task": trial.task, "method": trial.method, "seed": trial.seed}
            failed.append(where | {"cause": cause, "log": str(trial.folder / LOG)})
        return failed

    def _plan(self, out: Path, home: Path) -> list[Trial]:
        """The trials in `out`. Recordings and refits are only ever added to, and so go straight to `home`."""
        check_counts(0, retries=self.retries, seeds=min(self.seeds, default=0))
        check_counts(evaluations=self.evaluations, final_episodes=self.final_episodes)
        check_counts(**{name: n for name in ("workers", "episodes") if (n := getattr(self, name)) is not None})
        check_range(0.01, 1, gpu_share=self.gpu_share)
        if (self.tasks and self.streams) or not (self.tasks or self.streams or self.data):
            raise ConfigError("a sweep takes either --tasks or --streams, or else --data alone")
        if self.ray and self.workers:
            raise ConfigError("--workers is for this machine: with --ray, the cluster's cores set the number")
        Run(out, checkpoint_seconds=self.checkpoint_seconds, tensorboard=self.tensorboard)
        self.model_config()
        trials = stream_trials(self, out, home / RECORDINGS) if self.streams else task_trials(self, out, home / REFITS)
        if missing := [path for path in self.data if not path.exists()]:
            raise ConfigError(f"{missing[0]} does not exist")
        if self._rival(trials) not in (methods := list(dict.fromkeys(trial.method for trial in trials))):
            raise ConfigError(f"--against must be one of the methods, {', '.join(methods)}, not {self.against!r}")
        return trials

    def _rival(self, trials: list[Trial]) -> str:
        return trials[0].method if self.against is None else method_name(self.against)

    def _begin(self, out: Path, trials: list[Trial]) -> list[Trial]:
        """Take the folder over, and give the trials that are not finished."""
        taken = [name for name in OWN_FILES if (out / name).exists()]
        if taken and latest_command(out) != self.name and not (out / f"{self.name}.{FLAGS}").exists():
            raise ConfigError(f"{out} holds another command's {', '.join(taken)}: choose another --out, or --overwrite")
        todo, hashes = [], dict[object, list[str]]()
        for trial in trials:
            try:
                if trial.is_finished(hashes):
                    continue
            except MarlWmError:
                if not trial.is_staged:
                    raise
            todo.append(trial)
        self.write_flags(out)
        for trial in todo:
            trial.folder.mkdir(parents=True, exist_ok=True)
            (trial.folder / ERROR).unlink(missing_ok=True)
        return todo

    def _conclude(self, out: Path, trials: list[Trial], failed: list[dict[str, Any]]) -> None:
        lacking = {(row["task"], row["method"], row["seed"]) for row in failed}
        finished = sorted((t for t in trials if (t.task, t.method, t.seed) not in lacking), key=lambda t: t.task)
        rows = (
            stream_results.rows_of(finished)
            if self.streams
            else results.rows_of(trials, finished, self.reference_returns)
        )
        results.add_improvements(rows, against := self._rival(trials))
        summary = {"rows": rows, "against": against, "failed": failed, "versions": versions()}
        write_text(out / SUMMARY, json.dumps(summary, indent=1) + "\n")
        for name, text_of in TABLES.items():
            write_text(out / name, text_of(rows, against))
        print(f"\n{tables.markdown(rows, against)}")
        if finished and finished[0].has_real_task:
            (stream_results if self.streams else results).draw_curves(finished, out / CURVES)
        else:
            (out / CURVES).unlink(missing_ok=True)

    def _replace(self, out: Path, trials: list[Trial]) -> None:
        """Move the staged sweep to where `trials` have their folders."""
        replacement = Replacement(out, self.name)
        replacement.add(self.name, out, replacement.staged.glob("*"))
        # A folder within another comes later, so that its own flags win.
        for folder, job in {folder: job for trial in trials for job, folder in trial.steps}.items():
            with locked(folder):
                replacement.add(job.name, folder, (replacement.staged / folder.relative_to(out)).rglob("*"), [ERROR])
            write_text(replacement.new_file(folder / FLAGS), job.flags_text)
        replacement.commit()
