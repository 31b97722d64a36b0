"""One command for each step from a task to a score."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from tyro.conf import OmitArgPrefixes, Positional

from marl_wm_agents import BC, CQL, BCConfig, CQLConfig, load_agent
from marl_wm_agents.agent import check_same_task
from marl_wm_agents.cli.flags import BCFlags, CQLFlags, ModelFlags
from marl_wm_agents.cli.job import Job, Summary
from marl_wm_envs import (
    ConfigError,
    Dataset,
    TaskSpec,
    WorldModel,
    WorldModelConfig,
    evaluate,
    make,
    record,
    report,
    scripted_policy,
)
from marl_wm_envs.core.errors import check_counts
from marl_wm_envs.core.evaluation import Evaluation
from marl_wm_envs.core.policy import BatchPolicy, NoisyPolicy
from marl_wm_envs.tasks.registry import FAMILIES

DATA, MODEL, AGENT = "data.h5", "model.safetensors", "agent.safetensors"
REPORT = ("report.txt", "report.json", "report.png")


@dataclass
class Tasks:
    """List the built-in tasks."""

    def run(self) -> None:
        table = Table(Column("Names", no_wrap=True), "For example", "Use", box=None)
        for family in FAMILIES:
            use = "simulator and logs" if family.env else "logs only"
            table.add_row(Text(family.form), ", ".join(family.examples), use)
        Console().print(table)


@dataclass(kw_only=True)
class Record(Job):
    """Log play in a built-in task."""

    task: Positional[str]
    """A name such as cn/3. See `marl-wm tasks`."""
    episodes: int = 2000
    """Episodes to play."""
    noise: float = 0.0
    """The chance that an agent acts at random."""
    agent: Path | None = None
    """A saved agent, to play in place of the task's scripted expert."""

    writes = (DATA,)

    def compute(self, out: Path) -> Summary:
        env = make(self.task)
        player = _agent_for(env.task_spec, self.agent, self.device) if self.agent else scripted_policy(self.task)
        data = record(env, NoisyPolicy(player, self.noise), self.episodes, self.seed, progress=True)
        data.save(out / DATA)
        return describe(data)


@dataclass(kw_only=True)
class Fit(Job):
    """Fit a world model to logs."""

    data: Positional[Path]
    """A dataset: ours or PyMARL's."""
    task: str | None = None
    """Supplies the spec and Layout that PyMARL's files lack, such as smac/3m."""
    preset: str = "default"
    """default, or paper for SOLAR's sizes. The config's flags change it."""
    config: OmitArgPrefixes[ModelFlags] = field(default_factory=ModelFlags)

    writes = (MODEL,)

    def compute(self, out: Path) -> Summary:
        config = WorldModelConfig(**asdict(self.config))
        data = Dataset.load(self.data, self.task)
        WorldModel.fit(data, config, seed=self.seed, device=self.device, progress=True).save(out / MODEL)
        return describe(data) | {"config": asdict(config)}


@dataclass(kw_only=True)
class Report(Job):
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
        model = WorldModel.load(self.model, self.device)
        policy = _agent_for(model.spec, self.agent, self.device) if self.agent else None
        trust = report(model, Dataset.load(self.data), policy, episodes=self.episodes, seed=self.seed)
        trust.save(out)
        Console().print(trust)
        return {name: value for name, value in trust.to_dict().items() if name != "example_episode"}


@dataclass(kw_only=True)
class Train(Job):
    """Train an agent on logs, and on a world model if one is given. It never sees the real task."""

    data: Positional[Path]
    """A dataset: ours or PyMARL's."""
    method: Literal["cql", "bc"] = "cql"
    """Conservative Q-learning, or behaviour cloning."""
    model: Path | None = None
    """A world model's checkpoint, whose rollouts CQL mixes with the logs."""
    task: str | None = None
    """Supplies the spec and Layout that PyMARL's files lack, such as smac/3m."""
    updates: int | None = None
    """Gradient steps. By default those of the method's config."""
    cql: CQLFlags = field(default_factory=CQLFlags)
    bc: BCFlags = field(default_factory=BCFlags)

    writes = (AGENT,)

    def compute(self, out: Path) -> Summary:
        cql, bc = CQLConfig(**asdict(self.cql)), BCConfig(**asdict(self.bc))
        if self.method == "bc" and (self.model or cql != CQLConfig()):
            raise ConfigError("--method bc takes neither --model nor the --cql flags")
        if self.method == "cql" and bc != BCConfig():
            raise ConfigError("the --bc flags need --method bc")
        data = Dataset.load(self.data, self.task)
        agent: BC | CQL
        if self.method == "bc":
            agent = BC(bc, seed=self.seed, device=self.device).learn(data, self.updates, progress=True)
        else:
            model = WorldModel.load(self.model, self.device) if self.model else None
            agent = CQL(cql, seed=self.seed, device=self.device)
            agent.learn(data, self.updates, model=model, progress=True)
        agent.save(out / AGENT)
        return describe(data) | {"method": self.method, "updates": agent.updates_done, "config": asdict(agent.config)}


@dataclass(kw_only=True)
class Evaluate(Job):
    """Play a saved agent in a real task, or in a world model."""

    agent: Positional[Path]
    """A saved agent."""
    task: str | None = None
    """The real task. By default the one that the agent's logs came from."""
    model: Path | None = None
    """A world model's checkpoint, to play in instead."""
    episodes: int = 200
    """Episodes to play."""

    def compute(self, out: Path) -> Summary:
        check_counts(episodes=self.episodes)
        if self.model and self.task:
            raise ConfigError("pass --task or --model, not both")
        agent = load_agent(self.agent, self.device)
        if self.model:
            model = WorldModel.load(self.model, self.device)
            check_same_task(agent.spec, "the agent", model.spec, "the model")
            rollout = model.rollout(None, agent, horizon=None, samples=self.episodes, seed=self.seed)
            played = Evaluation(rollout.returns, rollout.lengths)
        else:
            if self.task is None and agent.spec.simulator is None:
                raise ConfigError(f"the agent's task, {agent.spec.name}, is not built in: pass --model or --task")
            env = make(self.task or agent.spec.name)
            check_same_task(agent.spec, "the agent", env.task_spec, "the task")
            played = evaluate(env, agent, self.episodes, self.seed, progress=True)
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


def _agent_for(spec: TaskSpec, path: Path, device: str | None) -> BatchPolicy:
    agent = load_agent(path, device)
    check_same_task(agent.spec, "the agent", spec, "the task")
    return agent
