"""All that anyone needs to know about a task without its simulator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core import spaces as flat
from marl_wm_envs.core.action_codes import ActionCode, check_action_space, is_composite
from marl_wm_envs.core.errors import ConfigError, DataError, SpaceError, check_counts
from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.table import Column, TableFormat, tidy

MAX_AGENTS = 128
MAX_EPISODE_STEPS = 100_000
LATER_FIELDS = ("table", "masked_parts")  # stored only where set, since a run knows its task by a hash of the rest


@dataclass(frozen=True)
class TaskSpec:
    """A task's agents, spaces, horizon, Layout and origin. It travels inside every dataset and checkpoint.

    `state_is_observations` says that the state is the agents' observations joined. `double_precision` says that it
    has values which float32 cannot tell apart, such as timestamps. `table` has the columns of logs from a table.
    `masked_parts` says that the task masks an action of several parts, such as a MultiDiscrete.
    """

    agents: Sequence[str]
    observation_spaces: Mapping[str, spaces.Space]
    action_spaces: Mapping[str, spaces.Space]
    state_space: spaces.Space
    horizon: int
    layout: Layout | None = None
    name: str = "unnamed"
    simulator: str | None = None
    simulator_version: str | None = None
    state_is_observations: bool = False
    double_precision: bool = False
    table: TableFormat | None = None
    masked_parts: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "agents", tuple(self.agents))
        check_horizon(horizon=self.horizon)
        check_counts(horizon=self.horizon)
        object.__setattr__(self, "horizon", int(self.horizon))
        if not 0 < len(self.agents) <= MAX_AGENTS:
            raise ConfigError(f"a task needs 1 to {MAX_AGENTS} agents, not {len(self.agents)}")
        if len(set(self.agents)) < len(self.agents) or not all(isinstance(a, str | int) for a in self.agents):
            raise ConfigError(f"agents need distinct names, strings or integers, not {self.agents}")
        for agent in self.agents:
            if agent not in self.observation_spaces or agent not in self.action_spaces:
                raise SpaceError(f"{agent} lacks an observation space or an action space")
            flat.check_observation_space(self.observation_spaces[agent], f"the observation of {agent}")
            check_action_space(self.action_spaces[agent], f"the action of {agent}")
            self._check_mask_space(agent)
        flat.check_observation_space(self.state_space, "the state")
        if self.state_is_observations and self.state_size != (joined := sum(self.observation_sizes)):
            raise ConfigError(f"a state of {self.state_size} features cannot be the observations, which have {joined}")
        if self.layout is not None:
            self._check_layout(self.layout)

    def _check_mask_space(self, agent: str) -> None:
        seen, taken = self.observation_spaces[agent], self.action_spaces[agent]
        masked = isinstance(seen, spaces.Dict) and is_composite(taken) and seen.get(flat.MASK_KEY)
        if isinstance(masked, spaces.Space) and flat.flat_size(masked) != (options := sum(ActionCode(taken).counts)):
            raise SpaceError(
                f"the mask in the observation of {agent} needs {options} entries, one for each option of each part "
                "of its action: give any other form in the info"
            )

    def _check_layout(self, layout: Layout) -> None:
        if not isinstance(layout, Layout):
            raise ConfigError(f"layout must be a Layout, not {type(layout).__name__}")

        def check_width(slots: Sequence[Slot], size: int, what: str) -> None:
            if (width := sum(len(slot.features) for slot in slots)) != size:
                raise ConfigError(f"the Layout covers {width} columns of {what}, which has {size}")

        if set(layout.observations) != set(self.agents) or set(layout.targets) - set(self.agents):
            named = list(dict.fromkeys([*layout.observations, *layout.targets]))
            raise ConfigError(f"the Layout describes the agents {named}, but the task has {list(self.agents)}")
        for agent, size, n_actions in zip(self.agents, self.observation_sizes, self.action_counts, strict=True):
            check_width(layout.observations[agent], size, f"the observation of {agent}")
            if any(not 0 <= action < n_actions for action in layout.targets.get(agent, {})):
                raise ConfigError(f"the Layout aims an action that {agent}, with {n_actions} discrete ones, lacks")
        if layout.state:
            check_width(layout.state, self.state_size, "the state")

    @property
    def n_agents(self) -> int:
        """The size of the team."""
        return len(self.agents)

    @cached_property
    def state_size(self) -> int:
        """The columns of a flattened state."""
        return flat.flat_size(self.state_space)

    @cached_property
    def observation_sizes(self) -> tuple[int, ...]:
        """The columns of each agent's flattened observation."""
        return tuple(flat.flat_size(self.observation_spaces[agent]) for agent in self.agents)

    @cached_property
    def action_codes(self) -> tuple[ActionCode | None, ...]:
        """Each agent's, or None where its action is a Discrete or a Box."""
        own = [self.action_spaces[agent] for agent in self.agents]
        return tuple(ActionCode(space) if is_composite(space) else None for space in own)

    @cached_property
    def flat_action_spaces(self) -> tuple[spaces.Space, ...]:
        """The Discrete or the Box in which arrays hold each agent's action."""
        pairs = zip(self.agents, self.action_codes, strict=True)
        return tuple(self.action_spaces[agent] if code is None else code.space for agent, code in pairs)

    @cached_property
    def action_counts(self) -> tuple[int, ...]:
        """Each agent's number of discrete actions; 0 for a Box."""
        return tuple(int(getattr(space, "n", 0)) for space in self.flat_action_spaces)

    @cached_property
    def action_starts(self) -> tuple[int, ...]:
        """Each agent's lowest discrete action; 0 for a Box."""
        return tuple(int(getattr(space, "start", 0)) for space in self.flat_action_spaces)

    @cached_property
    def action_sizes(self) -> tuple[int, ...]:
        """The numbers in each agent's action, which is one for a discrete agent."""
        return tuple(map(flat.flat_size, self.flat_action_spaces))

    @cached_property
    def action_shape(self) -> tuple[int, ...]:
        """A joint action's shape: [agents] if all are discrete, else [agents, widest action]."""
        return (self.n_agents,) if all(self.action_counts) else (self.n_agents, max(self.action_sizes))

    @property
    def dtype(self) -> type[np.floating]:
        """Of its observations, states, rewards and Box actions as arrays."""
        return np.float64 if self.double_precision else np.float32

    @property
    def action_dtype(self) -> type[np.number]:
        return np.int64 if all(self.action_counts) else self.dtype

    @cached_property
    def action_bounds(self) -> np.ndarray:
        """[2, agents, widest action], zero in the padding."""
        return padded([flat.flat_bounds(space, self.dtype) for space in self.flat_action_spaces])

    @cached_property
    def observation_bounds(self) -> np.ndarray:
        """[2, agents, widest observation], zero in the padding."""
        return padded([flat.flat_bounds(self.observation_spaces[agent], self.dtype) for agent in self.agents])

    @cached_property
    def full_masks(self) -> np.ndarray:
        """[agents, most actions]: true for each discrete action that exists."""
        return np.arange(max(self.action_counts)) < np.array(self.action_counts)[:, None]

    @cached_property
    def frame_bytes(self) -> int:
        """Of one state, with its observations and masks."""
        numbers = self.state_size + self.n_agents * max(self.observation_sizes)
        return numbers * np.dtype(self.dtype).itemsize + self.full_masks.size

    def join(self, observations: np.ndarray) -> np.ndarray:
        """[..., agents, widest observation] to [..., all features], without the padding."""
        return np.concatenate([observations[..., i, :size] for i, size in enumerate(self.observation_sizes)], axis=-1)

    @cached_property
    def feature_names(self) -> dict[str, tuple[str, ...]]:
        """For each agent, a name for each feature of its flattened observation."""
        named = zip(self.agents, self._columns.observations, strict=True)
        return {agent: tuple(name for column in own for name in column.features) for agent, own in named}

    @cached_property
    def exogenous(self) -> tuple[int, ...]:
        """The features of the state that came from a table's exogenous columns, or from its clock."""
        return tuple(i for c, place in (self.table.joined_places() if self.table else ()) if c.exogenous for i in place)

    def decode(self, observations: Mapping[str, Any] | np.ndarray) -> dict[str, dict[str, Any]]:
        """Observations by agent, or [agents, features], in the table's units and categories. Missing ones are NaN."""
        if not isinstance(observations, Mapping):
            rows = enumerate(zip(self.agents, np.asarray(observations, self.dtype), strict=True))
            return {agent: self._columns.decode(index, own) for index, (agent, own) in rows}
        return {
            agent: self._columns.decode(index, flat.flatten(self.observation_spaces[agent], own, self.dtype))
            for index, agent, own in self._by_agent(observations)
        }

    def encode(self, rows: Any) -> dict[str, Any]:
        """The inverse of `decode`, for live rows. Columns that it does not know are ignored.

        It takes {agent: {column: value}}, or one step of the table: a DataFrame, a list of rows, or a wide row.
        """
        rows = rows.to_dict("records") if hasattr(rows, "columns") else dict(rows) if hasattr(rows, "keys") else rows
        if not (isinstance(rows, dict) and all(hasattr(row, "keys") for row in rows.values())):
            rows, key = [rows] if isinstance(rows, dict) else list(rows), self._columns.arguments.get("agent")
            pairs = [
                (tidy(row.get(key)) if key else agent, row)
                for row in rows
                for agent in self.agents[: 1 if key else None]
            ]
            if len(rows := dict(pairs)) < len(pairs):
                raise DataError("encode takes the rows of one step, but these have an agent twice")
        return {
            agent: flat.unflatten(self.observation_spaces[agent], self._columns.encode(index, row))
            for index, agent, row in self._by_agent(rows)
        }

    def decode_actions(self, actions: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """A policy's actions as {agent: {column: value}}, in the table's units and categories."""
        return {
            agent: self._columns.decode_action(
                index, flat.flatten(code.source, own, float) if (code := self.action_codes[index]) else own
            )
            for index, agent, own in self._by_agent(actions)
        }

    def encode_actions(self, actions: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse. An agent's action may also be a category alone, its values in order, or encoded already."""
        encoded = {}
        for index, agent, given in self._by_agent(actions):
            space, code = self.action_spaces[agent], self.action_codes[index]
            named = isinstance(given, Mapping) and self._columns.actions[index][0].name in given
            if (own := given if code and not named else self._columns.encode_action(index, given)) is not given:
                own = flat.unflatten(space, own) if code else own[0].item() if space.shape == () else own
            encoded[agent] = own
        return encoded

    def _by_agent(self, given: Mapping[Any, Any]) -> Iterator[tuple[int, str, Any]]:
        places = {str(agent): index for index, agent in enumerate(self.agents)}
        for key, value in given.items():
            if (index := places.get(tidy(key))) is None:
                raise DataError(f"there is no agent {key!r}: the agents are {list(self.agents)}")
            yield index, self.agents[index], value

    @cached_property
    def _columns(self) -> TableFormat:
        """Without a table, each feature is a column that its Layout or its index names."""
        if self.table is not None:
            return self.table
        names = [[f"observations[{index}]" for index in range(size)] for size in self.observation_sizes]
        if self.layout is not None:
            views = [self.layout.observations[agent] for agent in self.agents]
            names = [[f"{slot.entity or slot.kind}: {f}" for slot in view for f in slot.features] for view in views]
        sizes = [flat.flat_size(self.action_spaces[agent]) for agent in self.agents]
        actions = tuple(tuple(Column(f"action[{index}]") for index in range(size)) for size in sizes)
        return TableFormat(tuple(tuple(map(Column, own)) for own in names), actions)

    def without_state(self) -> "TaskSpec":
        """For logs of this task that hold no state, which is then the observations joined."""
        layout = self.layout and replace(self.layout, state=self.layout.state if self.state_is_observations else ())
        joined = joined_state_space([self.observation_spaces[agent] for agent in self.agents])
        return replace(self, state_space=joined, layout=layout, state_is_observations=True)

    def describe_shapes(self) -> str:
        """Equal for two specs exactly when the arrays of one fit the other."""
        actions = [n or f"Box({size})" for n, size in zip(self.action_counts, self.action_sizes, strict=True)]
        return f"observations {list(self.observation_sizes)}, actions {actions}, state {self.state_size}"

    def to_dict(self) -> dict[str, Any]:
        return {
            **{field.name: getattr(self, field.name) for field in fields(self) if field.name not in LATER_FIELDS},
            **({} if self.table is None else {"table": self.table.to_dict()}),
            **({"masked_parts": True} if self.masked_parts else {}),
            "observation_spaces": [flat.to_plain(self.observation_spaces[agent]) for agent in self.agents],
            "action_spaces": [flat.to_plain(self.action_spaces[agent]) for agent in self.agents],
            "state_space": flat.to_plain(self.state_space),
            "layout": self.layout and self.layout.to_dict(),
        }

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "TaskSpec":
        restored = dict(plain)
        try:
            for key in ("observation_spaces", "action_spaces"):
                restored[key] = dict(zip(plain["agents"], map(flat.from_plain, plain[key]), strict=True))
            restored["state_space"] = flat.from_plain(plain["state_space"])
        except AssertionError as error:  # which is how Gymnasium 1.2 refuses a space
            raise ValueError(error) from error
        restored["layout"] = plain["layout"] and Layout.from_dict(plain["layout"])
        restored["table"] = TableFormat.from_dict(plain["table"]) if "table" in plain else None
        return cls(**restored)


def check_shapes(ours: TaskSpec, our_name: object, theirs: TaskSpec, their_name: object = None) -> None:
    if (found := ours.describe_shapes()) != (expected := theirs.describe_shapes()):
        raise DataError(f"{our_name} has {found}, but {their_name or theirs.name} has {expected}")
    if ours.table and theirs.table and (ours.agents, ours.table.meaning) != (theirs.agents, theirs.table.meaning):
        raise DataError(
            f"{our_name} has other agents, columns or categories than {their_name or theirs.name}: pass the spec of "
            "the first table as `task` when you read the second"
        )


def check_horizon(**values: int | None) -> None:
    """None passes."""
    for name, value in values.items():
        if value is not None:
            check_counts(**{name: value})
            if value > MAX_EPISODE_STEPS:
                raise ConfigError(
                    f"{name} is {value:,}, more than the limit of {MAX_EPISODE_STEPS:,} steps: cut the episodes shorter"
                )


def padded(per_agent: Sequence[np.ndarray]) -> np.ndarray:
    """One [rows, width] array per agent to [rows, agents, widest], padded with zeros."""
    widest = max(array.shape[1] for array in per_agent)
    result = np.zeros((len(per_agent[0]), len(per_agent), widest), np.result_type(*per_agent))
    for index, array in enumerate(per_agent):
        result[:, index, : array.shape[1]] = array
    return result


def joined_state_space(observation_spaces: Sequence[spaces.Space], dtype: type = np.float32) -> spaces.Box:
    """The space of these observations joined, where an absent agent's are zeros."""
    low, high = np.concatenate([flat.flat_bounds(space, dtype) for space in observation_spaces], axis=1)
    return spaces.Box(np.minimum(low, 0), np.maximum(high, 0), dtype=dtype)


def default_agents(count: int) -> list[str]:
    return [f"agent_{index}" for index in range(count)]
