"""The command that takes a learner along a stream."""

from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional

from marl_wm_agents.cli.commands import MODEL
from marl_wm_agents.cli.flags import (
    ModelFlags,
    RunsOneMethod,
    UsesModels,
    changed_tables,
    config_of,
    method_help,
    table_of,
)
from marl_wm_agents.cli.job import Summary, TrainingJob, code_of
from marl_wm_agents.cli.logs import ReadsLogs
from marl_wm_agents.continual import sources
from marl_wm_agents.continual.learners import check_learner, offered
from marl_wm_agents.continual.loop import EVALUATIONS, RECORDINGS, blank_result, global_seed, run_stream
from marl_wm_agents.continual.progress import LEARNERS, PROGRESS
from marl_wm_agents.continual.result import PLOT, StreamResult
from marl_wm_agents.conventions import AGENT
from marl_wm_agents.registry import METHODS, is_agent
from marl_wm_envs import ConfigError, Dataset, WorldModel
from marl_wm_envs.core.errors import check_counts
from marl_wm_envs.data.storage import is_table
from marl_wm_envs.nn.devices import pick_device
from marl_wm_envs.tasks.behaviours import Quality
from marl_wm_envs.training.checkpointer import REVISION
from marl_wm_envs.training.identity import digest, fingerprint
from marl_wm_envs.training.run import locked


@dataclass(kw_only=True)
class Stream(RunsOneMethod, ReadsLogs, UsesModels, TrainingJob):
    """Take one learner along a stream of datasets, and measure what it learns, transfers and forgets."""

    tasks: Positional[tuple[str, ...]]
    """A named stream such as lbf, or the names of tasks. See `marl-wm tasks`."""
    method: Annotated[
        str, method_help("The learner", (n for n in METHODS.names if not METHODS.find(n).learns_online))
    ] = "comad"
    quality: Quality = "expert"
    """The bundled behaviour that is recorded."""
    episodes: int | None = None
    """Episodes to record of each task. With other than a named stream's own, results no longer compare with others'."""
    data: tuple[Path, ...] = ()
    """Your own logs, one file for each task, in place of recording."""
    recordings: Path | None = None
    """A folder that keeps recordings and fitted models for several runs. By default data/ in --out."""
    updates: int | None = None
    """Gradient steps for each task. By default those of the method's config, or 1,000."""
    evaluations: int = EVALUATIONS
    """In each task's period. Each plays every task so far."""
    evaluation_episodes: int = 32
    """Episodes of each task in an evaluation."""
    reference_returns: tuple[float, ...] = ()
    """The returns that score 0 and 100, two for each task. Tasks with bundled behaviours have their own."""
    baseline: Path | None = None
    """The folder of the same run with --method scratch, for the forward transfer."""
    models: tuple[Path, ...] = ()
    """A world model of each task: for shaped rollouts, for rehearsal, and to measure forgetting in."""
    fit_models: bool = False
    """Fit those models to the logs first."""
    model: ModelFlags = field(default_factory=ModelFlags)

    @property
    def writes(self) -> tuple[str, ...]:  # type: ignore[override]
        return (AGENT, PLOT) if is_agent(METHODS.find(self.method)) else (PLOT,)

    @property
    def owns(self) -> tuple[str, ...]:
        return (*super().owns, PROGRESS, f"{LEARNERS}*")

    @property
    def _stream(self) -> sources.Stream:
        return self.tasks[0] if len(self.tasks) == 1 else self.tasks

    def read_logs(self, kept: Path | None = None) -> list[Dataset]:
        """Recordings that are missing are made, in `kept` or else in --recordings."""
        if not self.data:
            return sources.recorded(self._stream, self.quality, self.episodes, kept or self.recordings, progress=True)
        with closing(sources.open_stream(self._stream, native=True)) as tasks:
            pairs = zip(self.data, tasks.specs, strict=False)
            return [(self.read if is_table(path) else sources.loaded)(path, spec) for path, spec in pairs]

    def new_learner(self) -> Any:
        """Checks the flags, and reads no file."""
        check_counts(evaluations=self.evaluations, evaluation_episodes=self.evaluation_episodes)
        check_counts(**{name: n for name in ("updates", "episodes") if (n := getattr(self, name)) is not None})
        kind = METHODS.find(self.method)
        if others := [table for table in changed_tables(self) if table != table_of(kind)]:
            raise ConfigError(f"the --{others[0]} flags do not apply to --method {self.method}")
        if self.models and self.fit_models:
            raise ConfigError("pass --models or --fit-models, not both")
        if not self.fit_models and self.model != type(self.model)():
            raise ConfigError("the --model flags need --fit-models")
        if self.data and self.episodes is not None:
            raise ConfigError("--episodes is for recording, which --data replaces")
        config = [config_of(self, kind)] if is_agent(kind) else []
        device = str(pick_device(self.device))
        try:
            signature(kind).bind(*config, **(options := offered(kind, seed=self.seed, device=device)))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"--method {self.method} is given at most a seed and a device: {error}") from None
        code_of(kind)  # noted before the constructor runs
        with global_seed(self.seed):
            check_learner(learner := kind(*config, **options))
        return learner

    def compute(self, out: Path) -> Summary:
        learner, config = self.new_learner(), self.model_config()
        baseline = None if self.baseline is None else StreamResult.load(self.baseline)
        stream, kept = self._stream, self.recordings or self.home(out) / RECORDINGS
        models = [self.load_model(path) for path in self.models]
        references = [self.reference_returns[k : k + 2] for k in range(0, len(self.reference_returns), 2)] or None
        # run_stream checks all this again, but by then the folder has been taken over.
        with closing(sources.open_stream(stream, bool(getattr(learner, "native", False)))) as tasks:
            counts = self.updates, self.evaluations, self.evaluation_episodes, self.seed
            planned = blank_result(learner, tasks, *counts, references)
            if self.data and len(self.data) != (count := len(tasks.tasks)):
                raise ConfigError(f"--data needs one file for each of the {count} tasks, not {len(self.data)}")
            if models:
                sources.check_models(tasks, models)
            if models or self.fit_models:
                sources.check_learns_in_models(tasks, learner)
            datasets = self.read_logs(kept)
            sources.joined(tasks, datasets)
            if baseline is not None:
                replace(planned, data=sources.hashes(datasets), logs=sources.contents(datasets))._check_comparable(
                    baseline
                )
        self.begin(out, datasets)
        if self.fit_models:
            models = [self._fitted(data, config, kept) for data in datasets]
        result = run_stream(
            learner,
            stream,
            seed=self.seed,
            datasets=datasets,
            models=models or None,
            updates=self.updates,
            evaluations=self.evaluations,
            episodes=self.evaluation_episodes,
            reference_returns=references,
            baseline=baseline,
            out=self.run_in(out),
            progress=True,
        )
        settings = {"config": asdict(learner.config)} if is_agent(type(learner)) else {}
        return result.summary() | {
            "method": METHODS.name(self.method),
            "quality": None if self.data else self.quality,
            **settings,
        }

    def _fitted(self, data: Dataset, config: Any, kept: Path) -> WorldModel:
        inputs = REVISION, self.seed, asdict(config), self.inputs([]).get("dynamics")
        folder = kept / f"model-{digest(data)}-{fingerprint(inputs)}"
        with locked(folder, wait=True):
            if not (folder / MODEL).exists():
                options: dict[str, Any] = {"dynamics": self.dynamics, "seed": self.seed, "device": self.device}
                WorldModel.fit(data, config, **options, progress=True, run=self.run_in(folder)).save(folder / MODEL)
        return self.load_model(folder / MODEL)
