"""A command's flags as a TOML table, and back. Keys are the flags' names, and dotted flags are tables."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import tyro

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.files import expanded

FLAT = {"flat": True}
"""Marks a nested config whose flags have no prefix."""
MOST_BYTES = 2**20
WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", Path: "a path"}

Settings = dict[str, Any]
Command = TypeVar("Command")


def read_toml(path: Path) -> Settings:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ConfigError(f"{path} is too large for a config: the limit is 1 MiB")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8, which TOML needs: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error


def settings_of(command: Any) -> Settings:
    """All flags that have a value. Paths are absolute, so that they hold in any working folder."""
    settings: Settings = {}
    for field in fields(command):
        if is_dataclass(value := getattr(command, field.name)):
            settings |= settings_of(value) if field.metadata == FLAT else {field.name: settings_of(value)}
        elif value is not None:
            settings[field.name] = [_plain(item) for item in value] if isinstance(value, tuple) else _plain(value)
    return settings


def check_numbers(settings: Mapping[str, Any], prefix: str = "") -> None:
    """TOML, torch and NumPy all stop at 64 bits."""
    for key, value in settings.items():
        if isinstance(value, dict):
            check_numbers(value, f"{prefix}{key}.")
        elif any(isinstance(n, int) and abs(n) >= 2**63 for n in (value if isinstance(value, list) else [value])):
            raise ConfigError(f"--{prefix}{key.replace('_', '-')} is too large: the limit is {2**63 - 1:,}")


def blank(kind: type[Command]) -> Command:
    """A command with its defaults. What has none is left for a file or the command line to give."""
    required = (f.name for f in fields(kind) if f.default is MISSING and f.default_factory is MISSING)  # type: ignore[arg-type]
    return kind(**dict.fromkeys(required, tyro.MISSING))


def with_settings(command: Any, settings: Mapping[str, Any], source: object, prefix: str = "") -> Any:
    """A copy of `command` that has `settings`. An error names `source` and the key."""
    kinds, changes = get_type_hints(type(command)), Settings()
    flat = {inner.name: f.name for f in fields(command) if f.metadata == FLAT for inner in fields(kinds[f.name])}
    names = [*(f.name for f in fields(command) if f.metadata != FLAT and f.name != "config"), *flat]
    for key, value in settings.items():
        name, where = key.replace("-", "_"), f"{source}: {prefix + key!r}"
        if name not in names:
            raise ConfigError(f"{where} is not a setting. {_hint(command, name, names)}")
        if name != key and name in settings:
            raise ConfigError(f"{where} is given twice, once as {name!r}")
        if name in flat:
            inner = changes.get(flat[name], getattr(command, flat[name]))
            changes[flat[name]] = with_settings(inner, {key: value}, source, prefix)
        elif is_dataclass(kinds[name]):
            if not isinstance(value, dict):
                raise ConfigError(f"{where} must be a table, which starts with the line [{key}]")
            changes[name] = with_settings(getattr(command, name), value, source, f"{prefix}{key}.")
        else:
            changes[name] = _typed(kinds[name], value, where)
    return replace(command, **changes)


def _plain(value: Any) -> Any:
    return os.path.realpath(value) if isinstance(value, Path) else value


def _hint(command: Any, name: str, names: list[str]) -> str:
    tables = {f.name: getattr(command, f.name) for f in fields(command) if f.metadata != FLAT}
    nested = [f"{table}.{f.name}" for table, value in tables.items() if is_dataclass(value) for f in fields(value)]
    nearest = [key for key in nested if key.endswith(f".{name}")] or get_close_matches(name[:100], names + nested, 1)
    return f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else f"The settings are {', '.join(names)}"


def _typed(kind: Any, value: Any, where: str) -> Any:
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if get_origin(kind) is tuple:
        return tuple(_typed(get_args(kind)[0], item, where) for item in (value if isinstance(value, list) else [value]))
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ConfigError(f"{where} must be one of {', '.join(get_args(kind))}, not {value!r}")
        return value
    if kind is Path and isinstance(value, str) and value.isprintable():
        return expanded(Path(value))
    if kind is int and isinstance(value, float) and value.is_integer():  # as in 5e5
        return int(value)
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    if kind not in WORDS:
        raise ConfigError(f"{where} cannot be set from a file: a setting is a number, text, a flag, a path or a tuple")
    hint = " Put a path with backslashes in single quotes" * (kind is Path and isinstance(value, str))
    raise ConfigError(f"{where} must be {WORDS[kind]}, not {value!r}.{hint}")
