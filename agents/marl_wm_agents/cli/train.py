"""The command that trains an agent."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional

from marl_wm_agents.checks import check_can_play, check_same_task
from marl_wm_agents.cli.commands import describe
from marl_wm_agents.cli.environments import is_own, maker_of, open_task, spec_of
from marl_wm_agents.cli.flags import RunsOneMethod, UsesModels, changed_tables, config_of, method_help, table_of
from marl_wm_agents.cli.job import Summary, TrainingJob
from marl_wm_agents.cli.logs import ReadsLogs
from marl_wm_agents.conventions import AGENT, UNSEEN_SEEDS
from marl_wm_agents.registry import METHODS, is_agent, load_agent
from marl_wm_envs import ConfigError, Dataset, Run, TaskSpec, evaluate
from marl_wm_envs.core.errors import check_counts
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.data.storage import is_table


@dataclass(kw_only=True)
class Train(RunsOneMethod, ReadsLogs, UsesModels, TrainingJob):
    """Train an agent. MAPPO plays in a task or a model. The others learn from logs and never see the real task."""

    data: Positional[Path | None] = None
    """A table, or a dataset: ours, Minari's, PyMARL's or a Vault."""
    method: Annotated[str, method_help("The agent", METHODS.names)] = "cql"
    agent: Path | None = None
    """A saved offline agent that goes on, with its own method and settings. OMIGA's and COMAD's take any new task."""
    model: Path | None = None
    """A world model's checkpoint, for an offline agent's rollouts or for MAPPO to play in. SOLAR can fit its own."""
    task: str | None = None
    """Supplies the spec and Layout that other people's files lack, such as smac/3m; or the task that MAPPO plays.
    An environment of your own, for MAPPO or for --evaluations, is module:function."""
    updates: int | None = None
    """Gradient steps. By default those of the method's config."""
    evaluations: int = 0
    """Points of a learning curve, played in the real task. They are only reported: the agent never learns of them."""
    evaluation_episodes: int = 32
    """Episodes of each such point."""

    @property
    def kind(self) -> Any:
        if not is_agent(kind := METHODS.find(self.method)):
            raise ConfigError(f"--method {self.method} is no subclass of Agent, so only `marl-wm stream` can run it")
        return kind

    @property
    def writes(self) -> tuple[str, ...]:  # type: ignore[override]
        return (AGENT, *self.kind.run_files)

    def read_logs(self) -> list[Dataset]:
        like = None
        if self.data and is_table(self.data) and not self.task and (self.model or self.agent):
            like = (self._saved_agent(self.agent) if self.agent else self.load_model(str(self.model))).spec
        return [self.read(self.data, self.task, like)] if self.data else []

    def compute(self, out: Path) -> Summary:
        agent = self.new_agent() if self.agent is None else self._saved_agent(self.agent)
        data = logs[0] if (logs := self.read_logs()) else None
        model = self.load_model(self.model) if self.model else None
        if data and model:
            check_same_task(data.spec, "the dataset", model.spec, "the model")
        with ExitStack() as opened:
            source = data or model
            spec = source.spec if source else spec_of(opened.enter_context(closing(open_task(str(self.task)))))
            run = self._run(out, spec, opened)
            self.begin(out, logs)
            if data is None:
                agent.learn(
                    model or (maker_of(str(self.task)) if is_own(self.task) else spec.name), progress=True, run=run
                )
            else:
                agent.learn(data, self.updates, model=model, progress=True, run=run)
        agent.save(out / AGENT)
        summary = ({"task": spec.name} if data is None else describe(data)) | {
            f"{agent.progress_unit}s": agent.updates_done
        }
        return summary | {"method": agent.algorithm.lower(), "config": asdict(agent.config)}

    def new_agent(self) -> Any:
        """Checks the flags, and reads no file."""
        check_counts(0, evaluations=self.evaluations)
        check_counts(evaluation_episodes=self.evaluation_episodes, updates=1 if self.updates is None else self.updates)
        kind, method = self.kind, f"--method {self.method}"
        if others := [table for table in changed_tables(self) if table != table_of(kind)]:
            raise ConfigError("the --{0} flags need --method {0}".format(others[0].replace("_", "-")))
        config = config_of(self, kind)
        plays_task = bool(self.task) and not (self.model and is_own(self.task))  # which is then only evaluated in
        if kind.learns_online and (self.data or self.updates is not None or plays_task == bool(self.model)):
            own = f"--{table_of(kind)}.steps"
            raise ConfigError(f"{method} takes --task or --model, and {own}, but no dataset or --updates")
        if self.dynamics and not self.model:
            raise ConfigError("--dynamics names the class of a --model: fit that first, with `marl-wm fit --dynamics`")
        if kind.imitates and self.model:
            raise ConfigError(f"{method} takes no --model")
        if not kind.learns_online and self.data is None:
            raise ConfigError(f"{method} needs a dataset")
        return kind(config, seed=self.seed, device=self.device)

    def _saved_agent(self, path: Path) -> Any:
        self.new_agent()
        agent = load_agent(
            path, self.device, method=None if METHODS.name(self.method) in METHODS.bundled else self.kind
        )
        if agent.learns_online or (agent.imitates and self.model):
            raise ConfigError(f"--agent takes one that learns from these sources, but {path} holds {agent.algorithm}")
        if changed_tables(self) or (self.method != Train.method and self.kind is not type(agent)):
            raise ConfigError(f"{path} goes on as {agent.algorithm} with its own settings: leave those flags out")
        agent.seed = self.seed
        return agent

    def _run(self, out: Path, spec: TaskSpec, opened: ExitStack) -> Run:
        if not self.evaluations:
            return self.run_in(out)
        if spec.simulator is None and not is_own(self.task):
            raise ConfigError(
                f"--evaluations plays the real task, but {spec.name} is not built in: pass --task module:function"
            )
        env = opened.enter_context(closing(open_task(str(self.task) if is_own(self.task) else spec.name)))
        check_can_play(spec, "what the agent learns from", spec_of(env), "the task")

        def score(policy: Policy) -> float:
            return evaluate(env, policy, self.evaluation_episodes, UNSEEN_SEEDS + self.seed).mean

        return self.run_in(out, evaluate=score, evaluations=self.evaluations)
