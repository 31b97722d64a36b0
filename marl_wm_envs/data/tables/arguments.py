"""The arguments of `Dataset.from_table`, as the columns of each agent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.spec import check_horizon
from marl_wm_envs.core.table import tidy

Names = str | Sequence[str]
ByAgent = Names | Mapping[str, Names]


@dataclass(frozen=True, kw_only=True)
class Arguments:
    action: ByAgent
    reward: ByAgent | Callable[[Any], Any]
    agent: str | None = None
    time: str | None = None
    episode: str | None = None
    observations: ByAgent | None = None
    exogenous: Names = ()
    randomised: ByAgent | None = None
    terminated: str | bool | None = None
    horizon: int | None = None
    clock: bool = True
    zone: str | None = None
    time_format: str | None = None
    decimal: str = "."
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        check_horizon(horizon=self.horizon)
        for name in ("agent", "time", "episode"):
            if not isinstance(given := getattr(self, name), str | int | None):
                raise ConfigError(f"{name} must be the name of one column, not {given!r}")
            object.__setattr__(self, name, None if given is None else tidy(given))
        if not names_in(self.action):
            raise ConfigError("action must name at least one column")
        if isinstance(self.action, Mapping) and self.agent is not None:
            raise ConfigError("pass agent for a long table, or an action for each agent for a wide one, but not both")
        for name in ("observations", "reward", "randomised"):
            given = getattr(self, name)
            if isinstance(given, Mapping) and not (
                isinstance(self.action, Mapping) and given.keys() == self.action.keys()
            ):
                raise ConfigError(f"{name} can be given by agent only for the same agents as action")

    def of(self, name: str, agent: str) -> list[str]:
        """The columns that the argument `name` gives the `agent`."""
        given = getattr(self, name)
        return names_in({tidy(key): own for key, own in given.items()}[agent] if isinstance(given, Mapping) else given)

    def single(self, name: str, agent: str) -> str:
        if len(columns := self.of(name, agent)) != 1:
            raise ConfigError(f"{name} must be one column for each agent, not {columns}")
        return columns[0]

    @property
    def roles(self) -> list[str]:
        """The columns that are no observations unless they are listed as such."""
        named = self.agent, self.time, self.episode, self.action, self.reward, self.randomised, self.terminated
        return [name for given in named for name in names_in(given)]

    def plain(self) -> dict[str, Any]:
        """As JSON holds them. A function is left out."""

        def listed(given: Any) -> Any:
            if isinstance(given, Mapping):
                return {tidy(agent): names_in(own) for agent, own in given.items()}
            return given if isinstance(given, str | bool | None) else names_in(given)

        found = {part.name: getattr(self, part.name) for part in fields(self)}
        return {n: v and int(v) if n == "horizon" else listed(v) for n, v in found.items() if not callable(v)}


def names_in(given: Any) -> list[str]:
    if isinstance(given, Mapping):
        return [name for own in given.values() for name in names_in(own)]
    if given is None or isinstance(given, bool) or callable(given):
        return []
    return [tidy(name) for name in (given if isinstance(given, Iterable) and not isinstance(given, str) else [given])]
