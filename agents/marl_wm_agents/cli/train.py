"""The command that trains an agent."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from marl_wm_agents import BC, COMAD, CQL, MAPPO, OMIGA, SOLAR, MAPPOConfig, load_agent
from marl_wm_agents.algorithms.solar import FIGURE
from marl_wm_agents.checks import check_same_task
from marl_wm_agents.cli.commands import describe
from marl_wm_agents.cli.flags import BCFlags, COMADFlags, CQLFlags, MAPPOFlags, OMIGAFlags, SOLARFlags
from marl_wm_agents.cli.job import Summary, TrainingJob
from marl_wm_agents.conventions import AGENT, UNSEEN_SEEDS
from marl_wm_agents.registry import AnyAgent
from marl_wm_envs import ConfigError, Dataset, Run, TaskSpec, WorldModel, evaluate, make
from marl_wm_envs.core.errors import check_counts
from marl_wm_envs.core.policy import Policy

OFFLINE: dict[str, Any] = {"cql": CQL, "solar": SOLAR, "bc": BC, "omiga": OMIGA, "comad": COMAD}


@dataclass(kw_only=True)
class Train(TrainingJob):
    """Train an agent. MAPPO plays in a task or a model. The others learn from logs and never see the real task."""

    data: Positional[Path | None] = None
    """A dataset: ours, PyMARL's or a Vault."""
    method: Literal["cql", "solar", "bc", "mappo", "omiga", "comad"] = "cql"
    """Conservative Q-learning, the same with shaping, behaviour cloning, multi-agent PPO, OMIGA or COMAD."""
    agent: Path | None = None
    """A saved offline agent that goes on, with its own method and settings. OMIGA's and COMAD's take any new task."""
    model: Path | None = None
    """A world model's checkpoint, for an offline agent's rollouts or for MAPPO to play in. SOLAR can fit its own."""
    task: str | None = None
    """Supplies the spec and Layout that other people's files lack, such as smac/3m; or the task that MAPPO plays."""
    updates: int | None = None
    """Gradient steps. By default those of the method's config."""
    evaluations: int = 0
    """Points of a learning curve, played in the real task. They are only reported: the agent never learns of them."""
    evaluation_episodes: int = 32
    """Episodes of each such point."""
    cql: CQLFlags = field(default_factory=CQLFlags)
    solar: SOLARFlags = field(default_factory=SOLARFlags)
    bc: BCFlags = field(default_factory=BCFlags)
    mappo: MAPPOFlags = field(default_factory=MAPPOFlags)
    omiga: OMIGAFlags = field(default_factory=OMIGAFlags)
    comad: COMADFlags = field(default_factory=COMADFlags)

    @property
    def writes(self) -> tuple[str, ...]:  # type: ignore[override]
        return (AGENT, FIGURE) if self.method == "solar" else (AGENT,)

    def read_logs(self) -> list[Dataset]:
        return [Dataset.load(self.data, self.task)] if self.data else []

    def compute(self, out: Path) -> Summary:
        agent = self.new_agent() if self.agent is None else self._saved_agent(self.agent)
        data = logs[0] if (logs := self.read_logs()) else None
        model = WorldModel.load(self.model, self.device) if self.model else None
        if data and model:
            check_same_task(data.spec, "the dataset", model.spec, "the model")
        with ExitStack() as opened:
            source = data or model
            spec = source.spec if source else opened.enter_context(closing(make(str(self.task)))).task_spec
            run = self._run(out, spec, opened)
            self.begin(out, logs)
            if isinstance(agent, MAPPO):
                agent.learn(model or spec.name, progress=True, run=run)
                summary: Summary = {"task": spec.name, "steps": agent.steps_done}
            else:
                assert data is not None
                if isinstance(agent, CQL | OMIGA):
                    agent.learn(data, self.updates, model=model, progress=True, run=run)
                else:
                    agent.learn(data, self.updates, progress=True, run=run)
                summary = describe(data) | {"updates": agent.updates_done}
        agent.save(out / AGENT)
        return summary | {"method": agent.algorithm.lower(), "config": asdict(agent.config)}

    def new_agent(self) -> AnyAgent:
        """Checks the flags, and reads no file."""
        check_counts(0, evaluations=self.evaluations)
        check_counts(evaluation_episodes=self.evaluation_episodes, updates=1 if self.updates is None else self.updates)
        configs = {name: kind.config_type(**asdict(getattr(self, name))) for name, kind in OFFLINE.items()}
        for method in (*OFFLINE, "mappo"):
            if method != self.method and (flags := getattr(self, method)) != type(flags)():
                raise ConfigError(f"the --{method} flags need --method {method}")
        if self.method == "mappo":
            if self.data or self.updates is not None or bool(self.task) == bool(self.model):
                raise ConfigError(
                    "--method mappo takes --task or --model, and --mappo.steps, but no dataset or --updates"
                )
            return MAPPO(MAPPOConfig(**asdict(self.mappo)), seed=self.seed, device=self.device)
        if self.method == "bc" and self.model:
            raise ConfigError("--method bc takes no --model")
        if self.data is None:
            raise ConfigError(f"--method {self.method} needs a dataset")
        return OFFLINE[self.method](configs[self.method], seed=self.seed, device=self.device)

    def _saved_agent(self, path: Path) -> AnyAgent:
        self.new_agent()
        agent = load_agent(path, self.device)
        if isinstance(agent, MAPPO) or (isinstance(agent, BC) and self.model):
            raise ConfigError(f"--agent takes one that learns from these sources, but {path} holds {agent.algorithm}")
        changed = (flags := getattr(self, self.method)) != type(flags)()
        if changed or self.method not in (Train.method, agent.algorithm.lower()):
            raise ConfigError(f"{path} goes on as {agent.algorithm} with its own settings: leave those flags out")
        agent.seed = self.seed
        return agent

    def _run(self, out: Path, spec: TaskSpec, opened: ExitStack) -> Run:
        if not self.evaluations:
            return self.run_in(out)
        if spec.simulator is None:
            raise ConfigError(f"--evaluations plays the real task, but {spec.name} is not built in")
        env = opened.enter_context(closing(make(spec.name)))
        check_same_task(spec, "what the agent learns from", env.task_spec, "the task")

        def score(policy: Policy) -> float:
            return evaluate(env, policy, self.evaluation_episodes, UNSEEN_SEEDS + self.seed).mean

        return self.run_in(out, evaluate=score, evaluations=self.evaluations)
