"""A task's options, which are keywords of `make` and also suffixes of its name, so that a name says everything."""

import re
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from marl_wm_envs.core.errors import ConfigError


def option(default: Any, kind: type) -> Any:
    """A field of `Settings` that shows in the name when it differs from `default`."""
    return field(default=default, kw_only=True, metadata={"kind": kind})


@dataclass(frozen=True)
class Settings:
    """All that fixes one task of a family."""

    @property
    def stem(self) -> str:
        """The name without options."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        name = self.stem
        for part in fields(self):
            if "kind" in part.metadata and (value := getattr(self, part.name)) != part.default:
                shown = "" if part.metadata["kind"] is bool else np.format_float_positional(float(value), trim="-")
                name += f"-{part.name}{shown}"
        return name

    @classmethod
    def option_kinds(cls) -> dict[str, type]:
        return {part.name: part.metadata["kind"] for part in fields(cls) if "kind" in part.metadata}

    @classmethod
    def suffix_pattern(cls) -> str:
        numbers = {bool: "", int: r"\d+", float: r"\d+(?:\.\d+)?"}
        return f"((?:-(?:{'|'.join(name + numbers[kind] for name, kind in cls.option_kinds().items()) or '(?!)'}))*)"

    @classmethod
    def read_options(cls, name: str, suffixes: str, keywords: dict[str, Any]) -> dict[str, Any]:
        kinds = cls.option_kinds()
        written = [(key, kinds[key](number) if number else True) for key, number in re.findall(SUFFIX, suffixes)]
        options: dict[str, Any] = {}
        for key, value in [*written, *keywords.items()]:
            if key not in kinds:
                raise ConfigError(f"{name} has no option {key!r}: its options are {list(kinds)}")
            if kinds[key] is bool and value not in (True, False):
                raise ConfigError(f"{key} must be True or False, not {value!r}")
            if options.setdefault(key, value) is not value and options[key] != value:
                raise ConfigError(f"{name} is given {key} twice, as {options[key]} and as {value}")
        return options


SUFFIX = r"-([a-z]+)([\d.]*)"
