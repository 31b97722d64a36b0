"""Logged play."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from marl_wm_envs.core.errors import ConfigError, DataError, FileFormatError, check_counts, check_range
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.layout import Layout
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data import cutting, minari_reading, minari_writing, storage, vault_writing
from marl_wm_envs.data.action_bounds import check_logged_actions
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.data.joining import joined
from marl_wm_envs.data.plain_arrays import PerAgent, read_plain_arrays
from marl_wm_envs.data.recoding import as_task, recoded
from marl_wm_envs.data.splitting import split_episodes
from marl_wm_envs.tasks.registry import task_spec

if TYPE_CHECKING:
    import minari
    import pandas as pd

    from marl_wm_envs.data.tables.arguments import ByAgent, Names


class LoggedStep(NamedTuple):
    """A moment in the logs from which a world model can start. `Dataset.at` makes one."""

    dataset: "Dataset"
    episode: int
    step: int


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Episodes):
    """Checked episodes with their TaskSpec. Get one from `record`, `from_table`, `from_arrays` or `load`."""

    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Free notes that JSON can hold, saved with the data."""

    @classmethod
    def from_arrays(
        cls,
        *,
        observations: PerAgent,
        actions: PerAgent,
        rewards: PerAgent,
        episode_ids: ArrayLike | None = None,
        terminated: PerAgent | None = None,
        truncated: PerAgent | None = None,
        states: ArrayLike | None = None,
        action_masks: PerAgent | None = None,
        alive: PerAgent | None = None,
        next_observations: PerAgent | None = None,
        next_states: ArrayLike | None = None,
        next_action_masks: PerAgent | None = None,
        horizon: int | None = None,
        action_space: spaces.Space | Mapping[str, spaces.Space] | None = None,
        layout: Layout | None = None,
        task: str | TaskSpec | None = None,
    ) -> "Dataset":
        """Logs with one row per step, as [steps, agents, ...] arrays or as dicts of one array per agent.

        Rewards and ending flags may also be the team's, [steps]. An episode ends where `episode_ids` changes, all
        agents are flagged, or `next_observations` differ from the next row; one without a `terminated` flag was cut
        short. Runs longer than `horizon` are cut into episodes and held out in blocks of time. Arrays may also be
        [episodes, steps, ...]. docs/data.md has the details.

        >>> data = Dataset.from_arrays(
        ...     observations=np.zeros((5, 2, 3)), actions=np.ones((5, 2)), rewards=[1, 1, 2, 2, 2],
        ...     episode_ids=[0, 0, 1, 1, 1])
        >>> data.returns.tolist()
        [2.0, 6.0]
        """
        given = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "terminated": terminated,
            "truncated": truncated,
            "states": states,
            "action_masks": action_masks,
            "alive": alive,
            "next_observations": next_observations,
            "next_states": next_states,
            "next_action_masks": next_action_masks,
        }
        present = {name: value for name, value in given.items() if value is not None}
        data = cls(**read_plain_arrays(present, episode_ids, horizon, action_space, _spec_of(task)))
        return data if layout is None else data.with_layout(layout)

    @classmethod
    def from_table(
        cls,
        table: "PathLike | pd.DataFrame",
        *,
        action: "ByAgent | None" = None,
        reward: "ByAgent | Callable[[pd.DataFrame], Any] | None" = None,
        agent: str | None = None,
        time: str | None = None,
        episode: str | None = None,
        observations: "ByAgent | None" = None,
        exogenous: "Names | None" = None,
        randomised: "ByAgent | None" = None,
        terminated: str | bool | None = None,
        horizon: int | None = None,
        action_space: spaces.Space | None = None,
        clock: bool | None = None,
        zone: str | None = None,
        time_format: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        task: str | TaskSpec | None = None,
    ) -> "Dataset":
        """Logs in a CSV file, a Parquet file or a DataFrame. A row has what was seen, then done, then paid.

        Args:
            table: A long one has a row for each agent and step. A wide one has a row for each step.
            action: One or several columns. For a wide table, a dict of them by agent.
            reward: A column, a dict of them by agent, or a function that takes the table and gives a column.
            agent: The column that names the agent, in a long table.
            time: A column of numbers or timestamps. Without one, the rows are in order.
            episode: A column that names the episode. Without one, episodes end at gaps in time and at the `horizon`.
            observations: Columns, or a dict of them by agent. By default all that no other argument names.
            exogenous: Columns that no action can change, such as the weather.
            randomised: A column, or a dict of them by agent, that is true where the action was drawn at random.
            terminated: A column that is true where the task ended, or whether every episode ends it.
            horizon: The most steps in an episode. Longer ones are cut.
            action_space: For all agents, if the logged actions do not show it.
            clock: False leaves out the time of day and the day of the week, which timestamps add.
            zone: The time zone of the clock, such as "Europe/Berlin". By default, the time is as it is written.
            time_format: As for `strptime`, for timestamps that could be read in two ways.
            decimal: The decimal sign of a CSV file, "." or ",".
            encoding: That of a CSV file, if it is not UTF-8.
            task: The spec of an earlier table. This one gets its features, and by default all its arguments. For
                any other spec, or a built-in task's name, the observations are that task's features in their order.

        >>> import pandas as pd
        >>> rows = pd.DataFrame({"t": [1, 2, 3], "level": [0.5, None, 0.7], "pump": ["on", "off", "on"], "paid": 1})
        >>> data = Dataset.from_table(rows, time="t", action="pump", reward="paid", horizon=3)
        >>> data.spec.decode(data.observations[1]), data.spec.decode_actions({"agent_0": data.actions[1, 0]})
        ({'agent_0': {'level': nan}}, {'agent_0': {'pump': 'off'}})
        """
        given = {name: value for name, value in locals().items() if value is not None}
        from marl_wm_envs.data.tables.reading import read_table  # pandas is slow to import

        del given["cls"]
        given["task"] = spec = _spec_of(task)
        data = cls(**read_table(**given))
        return data if spec is None else recoded(data, spec) if spec.table else as_task(data, spec)

    @classmethod
    def load(cls, path: PathLike, task: str | TaskSpec | None = None) -> "Dataset":
        """Read our file, PyMARL's file or folder of parts, a Vault, or the folder of a Minari dataset.

        `task` supplies the spec that other people's files lack.
        """
        return cls._read(path, partial(storage.read, path), task)

    @classmethod
    def from_minari(cls, source: "PathLike | minari.MinariDataset", task: str | TaskSpec | None = None) -> "Dataset":
        """Read a MinariDataset, its folder, or one in Minari's local store by its id. Nothing is downloaded."""
        if isinstance(source, str | os.PathLike):
            return cls.load(minari_reading.located(source), task)
        if not hasattr(source, "iterate_episodes"):
            raise ConfigError(f"expected a MinariDataset, its id or its folder, not a {type(source).__name__}")
        return cls._read(source.id, partial(minari_reading.read, source), task)

    @classmethod
    def _read(
        cls, name: PathLike, read: Callable[[TaskSpec | None], dict[str, Any]], task: str | TaskSpec | None
    ) -> "Dataset":
        try:
            content = read(_spec_of(task))
            try:
                data = cls(**content)
                if task is not None:
                    now = data.step_frames
                    check_logged_actions(data.spec, data.actions, data.alive[now], data.masks[now], data._locate)
                return data
            except DataError as error:
                raise DataError(f"{name}: {error}") from None
        except MemoryError:
            raise FileFormatError(f"{name} is too large: reading it takes more memory than is free") from None

    @classmethod
    def join(cls, datasets: Sequence["Dataset"]) -> "Dataset":
        """All their episodes, in order. They must have the same agents and shapes."""
        parts = [datasets] if isinstance(datasets, Dataset) else list(datasets)
        if not parts or not all(isinstance(part, Dataset) for part in parts):
            raise ConfigError("join takes a list of one or more Datasets")
        return cls(metadata={"parts": [dict(part.metadata) for part in parts]}, **joined(parts))

    def save(self, path: PathLike) -> None:
        """Write one HDF5 file. An interrupted save leaves what was at `path` whole."""
        storage.write(path, self, self.metadata)

    def to_minari(self, dataset_id: str) -> "minari.MinariDataset":
        """Write it to Minari's local store, under an id such as "plant/logs-v0" that is not in use."""
        return minari_writing.write(dataset_id, self, self.metadata)

    def to_vault(self, path: PathLike) -> None:
        """Write a Vault with OG-MARL's fields to a new folder, such as "plant.vlt/Good". It has no final frames."""
        vault_writing.write(path, self, self.metadata)

    def to_dataframe(
        self, *, next_observations: bool = False, states: bool = False, masks: bool = False
    ) -> "pd.DataFrame":
        """A row for each agent and step in which it acted. Logs from a table have its columns and categories.

        The options add columns for what the agent saw next, for the state, and for which actions were legal.

        >>> data = Dataset.from_arrays(observations=np.zeros((2, 2, 1)), actions=[[0, 1], [1, 0]], rewards=[1, 2])
        >>> list(data.to_dataframe())
        ['episode', 'step', 'agent', 'observations[0]', 'action[0]', 'reward', 'terminated', 'truncated']
        """
        from marl_wm_envs.data.tables.writing import data_frame  # pandas is slow to import

        return data_frame(self, next_observations, states, masks)

    def with_layout(self, layout: Layout | None) -> "Dataset":
        """The same logs with another Layout, or with none."""
        return replace(self, spec=replace(self.spec, layout=layout))

    def select(self, episodes: Sequence[int] | np.ndarray) -> "Dataset":
        """The episodes with these indices, or those where a boolean array is true."""
        try:
            chosen = np.arange(self.n_episodes)[np.ravel(episodes)] if np.size(episodes) else []
        except IndexError as error:
            raise ConfigError(f"cannot select these from {self.n_episodes} episodes: {error}") from error
        return Dataset(self.spec, metadata=self.metadata, **self._rows_of(chosen))

    def subsample(self, episodes: int | None = None, *, transitions: int | None = None, seed: int = 0) -> "Dataset":
        """Random whole episodes in their order: that many, or just enough to hold `transitions` steps."""
        if (episodes is None) == (transitions is None):
            raise ConfigError("subsample takes either episodes or transitions")
        check_counts(0, seed=seed)
        order = np.random.default_rng(seed).permutation(self.n_episodes)
        unit, wanted = ("episodes", episodes) if transitions is None else ("transitions", transitions)
        check_counts(1, **{unit: wanted})
        held = np.cumsum(np.ones_like(order) if transitions is None else self.lengths[order])
        if wanted > held[-1]:
            raise ConfigError(f"cannot take {wanted} {unit} from a dataset that has {held[-1]}")
        return self.select(np.sort(order[: (held < wanted).sum() + 1]))

    def summary(self) -> dict[str, Any]:
        """What the dataset holds, as plain data. Every figure is measured on its episodes."""
        spec, returns = self.spec, self.returns
        return {
            "task": spec.name,
            "simulator": spec.simulator,
            "simulator_version": spec.simulator_version,
            "agents": spec.n_agents,
            "episodes": self.n_episodes,
            "transitions": self.n_transitions,
            "mean_return": float(returns.mean()),
            "return_std": float(returns.std()),
            "min_return": float(returns.min()),
            "max_return": float(returns.max()),
            "mean_length": float(self.lengths.mean()),
            "share_ended": float(self.team_ended.sum() / self.n_episodes),
            "share_with_final_observation": float(self.has_final.mean()),
            "metadata": dict(self.metadata),
        }

    def split(self, held_out: float = 0.1, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Training and held-out parts. Episodes, and blocks of time in logs that were cut, stay whole.

        A single episode of more than 100 steps is cut into such blocks.
        """
        check_range(0, 1, held_out=held_out)
        check_counts(0, seed=seed)
        data = self
        if self.n_episodes == 1 and self.n_transitions > cutting.LONGEST_PIECE:
            pieces = cutting.cut(self.arrays(), cutting.piece_length(self.n_transitions))
            data = replace(self, **pieces)
        training, held = split_episodes(data, held_out, seed)
        return data.select(training), data.select(held)

    def at(self, episode: int, step: int = 0) -> LoggedStep:
        """One logged step, from which a rollout or an environment can start."""
        check_counts(0, episode=episode, step=step)
        if episode >= self.n_episodes:
            raise ConfigError(f"there is no episode {episode}: the dataset has {self.n_episodes}")
        if step >= self.lengths[episode]:
            raise ConfigError(f"there is no step {step} in episode {episode}, which has {self.lengths[episode]}")
        return LoggedStep(self, episode, step)

    def fingerprints(self) -> np.ndarray:
        """[episodes]: a hash of each one's content, by which a model knows what it was fitted on."""
        digests = [
            hashlib.blake2b(self.states[frame : frame + n].tobytes() + self.actions[step : step + n].tobytes())
            for frame, step, n in zip(self.first_frames, self.first_steps, self.lengths, strict=True)
        ]
        return np.frombuffer(b"".join(digest.digest()[:8] for digest in digests), "<i8").copy()

    def __repr__(self) -> str:
        return (
            f"Dataset({self.spec.name}: {self.n_episodes} episodes, {self.n_transitions} transitions, "
            f"mean return {self.returns.mean():.3f})"
        )


def _spec_of(task: str | TaskSpec | None) -> TaskSpec | None:
    return task if task is None or isinstance(task, TaskSpec) else task_spec(task)
