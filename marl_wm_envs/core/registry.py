"""Classes by name: the bundled ones, those that a caller registers, and any that a caller names as module:Class."""

import os
import sys
from collections.abc import Mapping
from dataclasses import MISSING, fields
from numbers import Real
from pkgutil import resolve_name
from typing import Any, TypeVar

import numpy as np

from marl_wm_envs.core.errors import ConfigError, FileFormatError

PACKAGES = ("marl_wm_envs", "marl_wm_agents")

Class = TypeVar("Class", bound=type)


def import_path(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def check_plain_fields(kind: type, config: object = None) -> None:
    """The dataclass `kind`, or its instance `config`, can be made from flags and stored as JSON."""
    for field in fields(kind):
        if field.default is MISSING and field.default_factory is MISSING:
            raise ConfigError(f"the setting {field.name} of {kind.__name__} needs a default")
        value = getattr(config or kind, field.name, None)
        parts = value if isinstance(value, tuple | list) else [value]
        if not all(part is None or isinstance(part, Real | str | np.bool_) for part in parts):
            raise ConfigError(f"the setting {field.name} must be a number, text, a flag, None or a tuple of those")


def config_from(kind: type, values: Mapping[str, Any]) -> Any:
    """A config from its fields as JSON holds them, which is with lists for tuples."""
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


class Registry:
    """`bundled` maps names to module:Class. The `noun` is also the argument and the flag that take such a class."""

    def __init__(self, noun: str, bundled: Mapping[str, str], aliases: Mapping[str, str] | None = None) -> None:
        self.noun, self.bundled, self.aliases = noun, dict(bundled), dict(aliases or {})
        self.registered: dict[str, type] = {}

    @property
    def names(self) -> list[str]:
        return [*self.bundled, *self.registered]

    def name(self, text: str) -> str:
        """A known class's own name, however it is spelled, or else `text`."""
        spellings = {_plain(name): name for name in self.names} | self.aliases
        return spellings.get(_plain(text), text)

    def register(self, kind: Class, name: str | None = None) -> Class:
        if (name := self.name(name or kind.__name__.lower())) in self.bundled:
            raise ConfigError(f"{name!r} is a bundled {self.noun}: register {kind.__name__} under another name")
        self.registered[name] = kind
        return kind

    def find(self, text: str) -> Any:
        """The class with that name, or module:Class. The working folder is searched last."""
        if (name := self.name(text)) in self.names:
            return self.registered.get(name) or resolve_name(self.bundled[name])
        if ":" not in text:
            raise ConfigError(
                f"unknown {self.noun} {text!r}: choose from {', '.join(self.names)}, or give module:Class"
            )
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            found = resolve_name(text)
        except (ValueError, ImportError, AttributeError, SyntaxError) as error:
            raise ConfigError(
                f"cannot import the {self.noun} {text!r}, which should read module:Class: {error}"
            ) from error
        if not callable(found):
            raise ConfigError(f"the {self.noun} {text!r} is a {type(found).__name__}, not a class")
        if missing := sorted(getattr(found, "__abstractmethods__", ())):
            raise ConfigError(f"the {self.noun} {text!r} lacks {' and '.join(missing)}")
        return found

    def for_file(self, path: object, stored: str, given: type | str | None) -> Any:
        """The class that opens a file which names `stored`, a module:Class. That module is never imported for it."""
        module, _, qualified = stored.rpartition(":")
        name, is_ours = qualified.rpartition(".")[2], module.partition(".")[0] in PACKAGES
        if given is not None:
            kind = self.find(given) if isinstance(given, str) else given
            if getattr(kind, "__name__", None) != name:
                raise ConfigError(f"{path} holds a {name}, but the {self.noun} that was given is {given!r}")
            return kind
        if is_ours:
            if target := next((target for target in self.bundled.values() if target.endswith(f":{name}")), None):
                return resolve_name(target)
            raise FileFormatError(f"{path} holds the {self.noun} {name}, which needs a later marl-wm-envs")
        if found := [kind for kind in self.registered.values() if kind.__name__ == name]:
            return max(found, key=lambda kind: import_path(kind) == stored)
        raise ConfigError(
            f"{path} holds a {stored!r}, and a file never imports code. If you trust that class, pass it as "
            f"{self.noun}=, register it with register_{self.noun}, or give the flag --{self.noun} module:{name}"
        )


def _plain(text: str) -> str:
    return text.lower().replace("-", "").replace("_", "")
