"""The logs that a command is given: a dataset's file, or a table."""

from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from marl_wm_agents.cli.environments import is_own, open_task
from marl_wm_envs import ConfigError, Dataset, TaskSpec
from marl_wm_envs.data.storage import is_table

BY_AGENT, EACH = ("action", "reward", "observations", "randomised"), "{}"


@dataclass(frozen=True, kw_only=True)
class TableFlags:
    """The columns of logs in a CSV or Parquet file. A model or an agent remembers those of its own table."""

    action: tuple[str, ...] = ()
    """One or several columns."""
    reward: str | None = None
    """The column of rewards."""
    agent: str | None = None
    """The column that names the agent, in a table with a row for each agent and step."""
    agents: tuple[str, ...] = ()
    """The agents of a table with a row for each step. In the names of their own columns, {} stands for each."""
    time: str | None = None
    """A column of numbers or timestamps. Without one, the rows are in order."""
    episode: str | None = None
    """A column that names the episode. Without one, episodes end at gaps in time and at the horizon."""
    observations: tuple[str, ...] = ()
    """By default, all columns that no other flag names."""
    exogenous: tuple[str, ...] = ()
    """Columns that no action can change."""
    randomised: str | None = None
    """A column that is true where the action was drawn at random."""
    terminated: str | None = None
    """A column that is true where the task ended."""
    horizon: int | None = None
    """The most steps in an episode."""
    no_clock: bool = False
    """Leave out the time of day and the day of the week."""
    zone: str | None = None
    """The time zone of the clock, such as Europe/Berlin."""
    time_format: str | None = None
    """As for strptime, for timestamps that could be read in two ways."""
    decimal: str | None = None
    """The decimal sign, if it is a comma."""
    encoding: str | None = None
    """That of a CSV file, if it is not UTF-8."""

    def arguments(self) -> dict[str, Any]:
        """Of `Dataset.from_table`."""
        given = {name: value for name, value in asdict(self).items() if value not in (None, ()) and name != "no_clock"}
        if agents := given.pop("agents", ()):
            for name in given.keys() & BY_AGENT:
                columns = [given[name]] if isinstance(given[name], str) else given[name]
                given[name] = {agent: [column.replace(EACH, agent) for column in columns] for agent in agents}
            if self.exogenous:
                given["exogenous"] = [column.replace(EACH, agent) for column in self.exogenous for agent in agents]
        return given | ({"clock": False} if self.no_clock else {})


@dataclass(kw_only=True)
class ReadsLogs:
    table: TableFlags = field(default_factory=TableFlags)

    def read(self, path: Path, task: str | TaskSpec | None = None, like: TaskSpec | None = None) -> Dataset:
        """A table is read `like` the logs of a model or an agent. The `task` supplies the spec that a file lacks."""
        own, task = (str(task), None) if is_own(task) else (None, task)
        if not is_table(path):
            if self.table != TableFlags():
                raise ConfigError(f"the --table flags are for CSV and Parquet files, and {path} is neither")
            return Dataset.load(path, task)
        if not (like and like.table) and not (self.table.action and self.table.reward):
            raise ConfigError(f"{path} is a table, so name at least its --table.action and its --table.reward")
        arguments = self.table.arguments()
        if own:  # an agent must read what that environment shows, and act within its space
            with closing(open_task(own)) as env:
                first, *others = map(env.action_space, env.possible_agents)
            arguments |= {"clock": False, "action_space": first if all(first == other for other in others) else None}
        return Dataset.from_table(path, task=like or task, **arguments)
