"""The configs of methods and models as flags. A command has those of the classes that it is asked to run."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from functools import cache
from typing import Annotated, Any

import tyro

from marl_wm_agents.cli.settings import FLAT, Settings, blank, with_settings
from marl_wm_agents.registry import METHODS, is_agent
from marl_wm_envs import ConfigError, WorldModel, WorldModelConfig
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.registry import check_plain_fields
from marl_wm_envs.world_model.dynamics.registry import find_dynamics

WITH_MODEL = "-model"  # ends the name of a sweep's method that learns with a world model
TABLE = {"table": True}


@cache
def unchecked(config_type: type) -> Any:
    """Flags are checked after parsing, so that a preset counts and a fault reads like any other."""
    check_plain_fields(config_type)
    namespace = {"__post_init__": lambda self: None, "__doc__": config_type.__doc__}
    return make_dataclass(
        config_type.__name__, [], bases=(config_type,), namespace=namespace, frozen=True, kw_only=True
    )


ModelFlags: Any = unchecked(WorldModelConfig)


@dataclass(kw_only=True)
class UsesModels:
    dynamics: str | None = None
    """The kind of world model: ensemble, latent, marie, or your own as module:Class. By default it is chosen."""

    def load_model(self, path: PathLike) -> WorldModel:
        return WorldModel.load(path, getattr(self, "device", None), dynamics=self.dynamics)

    def model_config(self) -> Any:
        """Of a command that has the flags of a `model`."""
        return find_dynamics(self.dynamics).config_type(**asdict(vars(self)["model"]))


class RunsOneMethod:
    method: str

    @classmethod
    def methods_in(cls, flags: Mapping[str, Any]) -> list[str]:
        return [method if isinstance(method := flags.get("method"), str) else cls.method]


def find_method(text: str) -> Any:
    return METHODS.find(text.removesuffix(WITH_MODEL))


def table_of(kind: Any) -> str | None:
    """The prefix of a method's flags: its name, or that of the bundled method whose config it shares."""
    if not is_agent(kind):
        return None
    sharing = (name for name in METHODS.bundled if METHODS.find(name).config_type is kind.config_type)
    return _field_name(next(sharing, kind.__name__.lower()))


def _field_name(flag: str) -> str:
    return flag.replace("-", "_")


def with_tables(command: Any, given: Mapping[str, Any], named: Collection[str] = (), shown: bool = False) -> Any:
    """The class `command`, with a table of flags for each method that the flags `given` ask for.

    A bundled method that is `named`, as in --cql.alpha, has its table too. Help lists those, or all if `shown`.
    """
    if not issubclass(command, UsesModels):
        return command
    own, named = {part.name for part in fields(command)}, set(map(_field_name, named))
    kinds = []
    if hasattr(command, "methods_in"):
        kinds = list(map(find_method, command.methods_in(given)))
        unclaimed = {*named, *map(_field_name, given)} - set(map(table_of, kinds))  # a user's own IQL keeps its name
        kinds += [find_method(name) for name in METHODS.bundled if _field_name(name) in unclaimed]
    tables: dict[str, type] = {}
    for kind in filter(is_agent, kinds):
        if (name := str(table_of(kind))) in own or tables.setdefault(name, kind.config_type) is not kind.config_type:
            raise ConfigError(
                f"the flags of {kind.__name__} would be called --{name}, which is taken: rename the class"
            )
    model = find_dynamics(given["dynamics"]).config_type if isinstance(given.get("dynamics"), str) else WorldModelConfig
    return _with_tables(command, tuple((n, c, shown or n in named) for n, c in sorted(tables.items())), model)


@cache
def _with_tables(command: Any, tables: tuple[tuple[str, type, bool], ...], model: type) -> Any:
    added: list[Any] = []
    for name, config_type, shown in tables:
        flags = unchecked(config_type)
        kind = flags if shown else Annotated[flags, tyro.conf.Suppress]
        added.append((name, kind, field(default_factory=flags, metadata=TABLE)))
    for part in fields(command):
        if part.default_factory is ModelFlags and model is not WorldModelConfig:
            flags = unchecked(model)
            kind = Annotated[flags, tyro.conf.OmitArgPrefixes] if part.metadata == FLAT else flags
            added.append((part.name, kind, field(default_factory=flags, metadata=part.metadata)))
    namespace = {"__doc__": command.__doc__, "__module__": command.__module__}
    return make_dataclass(command.__name__, added, bases=(command,), namespace=namespace, kw_only=True)


def command_from(command: Any, settings: Settings, source: object) -> Any:
    """An instance of the class `command` with `settings`, as a config file gives them."""
    return with_settings(blank(with_tables(command, settings)), settings, source)


def changed_tables(command: Any) -> list[str]:
    """The methods' tables in which a flag has not its default."""
    tables = {part.name: getattr(command, part.name) for part in fields(command) if part.metadata == TABLE}
    return [name for name, flags in tables.items() if flags != type(flags)()]


def config_of(command: Any, kind: Any) -> Any:
    """The checked config of the Agent class `kind`."""
    return kind.config_type(**asdict(getattr(command, str(table_of(kind)))))


def method_help(text: str, names: Iterable[str]) -> Any:
    return tyro.conf.arg(help=f"{text}: {', '.join(names)}, or your own as module:Class. With --help, lists its flags.")
