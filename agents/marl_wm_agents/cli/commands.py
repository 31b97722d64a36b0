"""One command for each step from a task to a score."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from textwrap import fill
from typing import Any

from rich.console import Console
from tyro.conf import OmitArgPrefixes, Positional

from marl_wm_agents import load_agent
from marl_wm_agents.cli.environments import is_own, open_task, spec_of
from marl_wm_agents.cli.flags import ModelFlags, UsesModels
from marl_wm_agents.cli.job import Job, Summary, TrainingJob
from marl_wm_agents.cli.logs import ReadsLogs
from marl_wm_agents.cli.settings import FLAT
from marl_wm_agents.continual.saved_agents import policy_for
from marl_wm_envs import (
    ConfigError,
    Dataset,
    TaskSpec,
    WorldModel,
    behaviour_policy,
    evaluate,
    record,
    report,
    scripted_policy,
)
from marl_wm_envs.core.adapters import declared_limit
from marl_wm_envs.core.errors import check_counts
from marl_wm_envs.core.evaluation import Evaluation
from marl_wm_envs.core.policy import BatchPolicy, NoisyPolicy, RandomPolicy
from marl_wm_envs.streams.named import STREAMS
from marl_wm_envs.tasks.behaviours import CATALOGUE, Quality
from marl_wm_envs.tasks.bundled import read_json
from marl_wm_envs.tasks.registry import FAMILIES, find

DATA, MODEL = "data.h5", "model.safetensors"
REPORT = ("report.txt", "report.json", "report.png")


@dataclass
class Tasks:
    """List the built-in tasks and the named streams."""

    def run(self) -> None:
        bundled = read_json(CATALOGUE)
        for family in FAMILIES:
            options = ", ".join(
                f"-{n}{'' if kind is bool else '<n>'}" for n, kind in family.settings.option_kinds().items()
            )
            variants = [name for name in bundled if find(name)[0] is family]
            names = [name + "*" * (name in bundled) for name in dict.fromkeys([*family.examples, *variants])]
            _print_entry(
                family.form + f"  options: {options}" * bool(options) + f"  needs {family.needs}" * bool(family.needs),
                names,
            )
        print("* has expert, medium and poor behaviours, for `record --quality`\n")
        for stream in STREAMS.values():
            _print_entry(f"stream {stream.name}, version {stream.version}", stream.tasks)


def _print_entry(heading: str, names: Sequence[str]) -> None:
    print(
        heading,
        fill("  ".join(names), 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False),
        sep="\n",
    )


@dataclass(kw_only=True)
class LoadsAgent(Job):
    method: str | None = None
    """The class of a saved agent of your own, as module:Class."""

    def load_agent(self, path: Path) -> Any:
        return load_agent(path, self.device, method=self.method)

    def policy_in(self, spec: TaskSpec, path: Path) -> BatchPolicy:
        return policy_for(self.load_agent(path), path, spec, "the task")


@dataclass(kw_only=True)
class Record(LoadsAgent):
    """Log play in a built-in task, or in an environment of your own."""

    task: Positional[str]
    """A name such as cn/3. See `marl-wm tasks`. Your own, as module:function, is played at random by default."""
    quality: Quality | None = None
    """Plays the bundled behaviour of that quality. By default the scripted expert plays, if the task is built in."""
    episodes: int | None = None
    """Episodes to play. By default 2,000, or as many as could hold 100,000 steps where one may exceed 200."""
    noise: float = 0.0
    """The chance that an agent acts at random."""
    agent: Path | None = None
    """A saved agent, to play in place of the task's scripted expert."""

    writes = (DATA,)

    def compute(self, out: Path) -> Summary:
        if self.quality and is_own(self.task):
            raise ConfigError("--quality is for built-in tasks: yours is played by --agent, or at random")
        if self.quality and (self.agent or self.noise):
            raise ConfigError("--quality takes neither --agent nor --noise")
        with closing(open_task(self.task)) as env:
            spec = spec_of(env)
            if self.quality:
                player = behaviour_policy(self.task, self.quality)
            elif self.agent:
                player = NoisyPolicy(self.policy_in(spec, self.agent), self.noise)
            else:
                at_random = self.noise == 1 or is_own(self.task)
                player = RandomPolicy(spec) if at_random else scripted_policy(self.task, self.noise)
            horizon = max(spec.horizon, (is_own(self.task) and declared_limit(env)) or 1)
            usual = 2000 if horizon <= 200 else 100_000 // horizon
            episodes = usual if self.episodes is None else self.episodes
            check_counts(episodes=episodes)
            self.begin(out)
            try:
                data = record(env, player, episodes, self.seed, progress=True)
            except BaseException as error:
                if (finished := getattr(error, "dataset", None)) is not None:
                    _keep(finished, self.home(out))
                raise
        data.save(out / DATA)
        return describe(data) | {"simulator_version": spec.simulator_version, **data.metadata, "data": data.summary()}


def _keep(data: Dataset, out: Path) -> None:
    """The episodes of a recording that failed, under a name that passes for no whole one and replaces nothing."""
    path = next(path for n in count(1) if not (path := out / f"unfinished-{n}.h5").exists())
    data.save(path)
    print(f"Kept the {data.n_episodes} finished episodes in {path}")


@dataclass(kw_only=True)
class Fit(ReadsLogs, UsesModels, TrainingJob):
    """Fit a world model to logs."""

    data: Positional[Path]
    """A table, or a dataset: ours, Minari's, PyMARL's or a Vault."""
    task: str | None = None
    """Supplies the spec and Layout that other people's files lack, such as smac/3m."""
    preset: str = "default"
    """default, or paper for the sizes in the model's paper. The model's flags change it."""
    model: OmitArgPrefixes[ModelFlags] = field(default_factory=ModelFlags, metadata=FLAT)

    writes = (MODEL,)

    def read_logs(self) -> list[Dataset]:
        return [self.read(self.data, self.task)]

    def compute(self, out: Path) -> Summary:
        config = self.model_config()
        (data,), run = self.read_logs(), self.run_in(out)
        self.begin(out, [data])
        options: dict[str, Any] = {"dynamics": self.dynamics, "seed": self.seed, "device": self.device}
        WorldModel.fit(data, config, **options, progress=True, run=run).save(out / MODEL)
        return describe(data) | {"config": asdict(config)}


@dataclass(kw_only=True)
class Report(ReadsLogs, UsesModels, LoadsAgent):
    """Say how far a model, and an agent's score in it, can be trusted. Needs no simulator."""

    model: Positional[Path]
    """A world model's checkpoint."""
    data: Positional[Path]
    """The logs that it was fitted on, with or without newer ones."""
    agent: Path | None = None
    """A saved agent, to check for signs that it exploits the model."""
    episodes: int = 256
    """Episodes that the agent plays in the model."""

    writes = REPORT

    def compute(self, out: Path) -> Summary:
        model = self.load_model(self.model)
        policy = self.policy_in(model.spec, self.agent) if self.agent else None
        data = self.read(self.data, like=model.spec)
        with Console(stderr=True).status("Checking the model"):
            trust = report(model, data, policy, episodes=self.episodes, seed=self.seed)
        self.begin(out, [data])
        trust.save(out)
        Console().print(trust)
        return {name: value for name, value in trust.to_dict().items() if name != "example_episode"}


@dataclass(kw_only=True)
class Evaluate(UsesModels, LoadsAgent):
    """Play a saved agent in a real task, or in a world model."""

    agent: Positional[Path]
    """A saved agent."""
    task: str | None = None
    """The real task: a built-in one, or module:function for your own. By default that of the agent's logs."""
    model: Path | None = None
    """A world model's checkpoint, to play in instead."""
    episodes: int = 200
    """Episodes to play."""

    def compute(self, out: Path) -> Summary:
        check_counts(episodes=self.episodes)
        if self.model and self.task:
            raise ConfigError("pass --task or --model, not both")
        agent = self.load_agent(self.agent)
        if self.model:
            model = self.load_model(self.model)
            with Console(stderr=True).status("Evaluating"):
                rollout = model.rollout(
                    None, policy_for(agent, self.agent, model.spec, "the model"), None, self.episodes, seed=self.seed
                )
            played = Evaluation(rollout.returns, rollout.lengths)
        else:
            if self.task is None and agent.spec.simulator is None:
                raise ConfigError(f"the agent's task, {agent.spec.name}, is not built in: pass --model or --task")
            with closing(open_task(self.task or agent.spec.name)) as env:
                played = evaluate(
                    env,
                    policy_for(agent, self.agent, spec_of(env), "the task"),
                    self.episodes,
                    self.seed,
                    progress=True,
                )
        self.begin(out)
        return {
            "task": self.task or agent.spec.name,
            "episodes": self.episodes,
            "imagined_return" if self.model else "real_return": played.mean,
            "standard_error": played.standard_error,
            "returns": played.returns.tolist(),
        }


def describe(data: Dataset) -> Summary:
    return {
        "task": data.spec.name,
        "episodes": data.n_episodes,
        "transitions": data.n_transitions,
        "data_return": float(data.returns.mean()),
    }
