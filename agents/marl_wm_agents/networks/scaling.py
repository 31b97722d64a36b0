"""What an agent's networks know of its first logs: the task, and the scales of its columns."""

from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import numpy as np
from torch import Tensor, nn

from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.inputs import groups_in_same_units, shares_scales, thinned
from marl_wm_agents.networks.values import ValueScale
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.features import CLIP
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.streams.padding import is_padded

Table = TypeVar("Table", bound=Tables)


def scaler_of(data: Episodes, values: np.ndarray, counted: np.ndarray | bool) -> Scaler:
    """Of `values` [rows, ...] from the logs. A later task of a stream may use columns that are constant in these."""
    scaler = Scaler.fit(values, counted, data.spec.dtype, CLIP)
    if is_padded(data):
        varies = scaler.std > 0
        scaler.std[~varies] = scaler.std[varies].median() if varies.any() else 1
    return scaler


class Groups(Tables):
    """Agents who see and act alike, and so share an actor."""

    group: Tensor  # [agents]
    share_scales: Tensor

    @classmethod
    def fit(cls, data: Episodes) -> Self:
        group = np.zeros(data.spec.n_agents, np.int64)
        for index, members in enumerate(groups_in_same_units(data)):
            group[members] = index
        return cls(group=group, share_scales=shares_scales(data))

    @property
    def members(self) -> list[list[int]]:
        return [(self.group == index).nonzero()[:, 0].tolist() for index in range(int(self.group.max()) + 1)]


class Scaling(nn.Module):
    """`Agent.build` gets this, and makes its networks from it.

    Each scale is read from the logs when `build` first asks for it. It is then saved with the agent, so the same
    `build` works when the agent is loaded without its logs.
    """

    def __init__(self, spec: TaskSpec, source: Episodes | Mapping[str, Tensor]) -> None:
        """`source` is the logs, or the `state_dict` of a Scaling that has seen them."""
        super().__init__()
        self.spec, self.tables = spec, nn.ModuleDict()
        self._source: Episodes | Mapping[str, Tensor] | None = source
        for name, kind in {"groups": Groups, "actions": ActionCodec, "returns": ValueScale}.items():
            if isinstance(source, Mapping) and any(key.startswith(f"tables.{name}.") for key in source):
                self.tables[name] = kind.read(source, f"tables.{name}")

    def observations(self) -> nn.Module:
        """A layer that turns observations [..., agents, features] into standard scores."""

        def fit(data: Episodes) -> Scaler:
            rows = thinned(data.step_frames)
            return scaler_of(data, data.observations[rows], data.alive[rows, :, None])

        return self.table("observations", Scaler, fit)

    def states(self) -> nn.Module:
        """A layer that turns states [..., features] into standard scores."""

        def fit(data: Episodes) -> Scaler:
            return scaler_of(data, data.states[thinned(data.step_frames)], True)

        return self.table("states", Scaler, fit)

    def actions(self, limits: np.ndarray | None = None) -> ActionCodec:
        """Turns the task's actions into the networks' and back. By default its `limits` are the spaces' bounds."""
        limits = self.spec.action_bounds if limits is None else limits
        return self.table("actions", ActionCodec, lambda data: ActionCodec.fit(data, self.groups().members, limits))

    def groups(self) -> Groups:
        """Which agents share an actor."""
        return self.table("groups", Groups, Groups.fit)

    def returns(self, gamma: float) -> ValueScale:
        """A layer that turns values, in the units of a batch's rewards, into the task's returns."""
        return self.table("returns", ValueScale, lambda data: ValueScale.fit(data, gamma))

    def table(self, name: str, kind: type[Table], fit: Callable[[Episodes], Table]) -> Table:
        """The constants of that name: as they were saved, or else as `fit` reads them from the logs."""
        if name not in self.tables:
            if self._source is None:
                raise ConfigError(f"the scale of the {name} was first asked for after build(): ask for it there")
            is_saved = isinstance(self._source, Mapping)
            self.tables[name] = kind.read(self._source, f"tables.{name}") if is_saved else fit(self._source)  # type: ignore[arg-type]
        table = self.tables[name]
        assert isinstance(table, kind)
        return table

    def forget_source(self) -> None:
        self._source = None
