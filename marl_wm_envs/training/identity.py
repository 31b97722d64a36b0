"""Hashes of a run's inputs, by their content: logs, weights, and other people's objects and code."""

import json
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.files import checksum
from marl_wm_envs.core.registry import PACKAGES
from marl_wm_envs.data.episodes import Episodes

SCALARS = (type(None), Number, str, bytes, Enum, PurePath, np.generic)
DEEPEST = 40  # of nested objects


def digest(data: Episodes | nn.Module) -> str:
    """Tells a resumed run whether it has the same logs, or the same model."""
    if isinstance(data, nn.Module):
        return fingerprint(data.state_dict())
    return checksum(json.dumps(data.spec.to_dict()), data.arrays())[:16]


def fingerprint(value: object) -> str:
    """The same in every process and on every device. A library's object, such as a logger, counts by its class."""
    return checksum(json.dumps(_Walk().content(value)), {})[:16]


def code_identity(code: object, scalars_only: bool = False) -> dict[str, Any]:
    """A hash of a class or function and of all the user's code that it names, and each constant that they read."""
    walk = _Walk(names_constants=True)
    content = walk.content(code)
    constants = {k: readable(v) for k, v in walk.constants.items() if not scalars_only or isinstance(v, SCALARS)}
    return {"code": checksum(json.dumps(content), {})[:16]} | constants


def readable(value: object) -> Any:
    """For a message about what has changed: a short value as it is, and the hash of any other."""
    return value if type(value) in (type(None), bool, int, float, str) and value == value else fingerprint(value)


def is_users_code(code: Any) -> bool:
    """Whether a class, function or module may be edited between two runs, as an installed one is not."""
    name = code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
    file = PurePath(getattr(sys.modules.get(name), "__file__", None) or "")
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return not installed and name.partition(".")[0] not in {*PACKAGES, *sys.stdlib_module_names}


class _Walk:
    """Turns objects into what JSON can hold. With `names_constants`, those that code reads are kept apart."""

    def __init__(self, names_constants: bool = False) -> None:
        self.names_constants = names_constants
        self.constants: dict[str, object] = {}
        self._entered: dict[int, tuple[int, object]] = {}

    def content(self, value: Any, depth: int = 0) -> Any:
        inner = partial(self.content, depth=depth + 1)
        if isinstance(value, SCALARS):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, Tensor | np.ndarray):
            return _array(value)
        if isinstance(value, Episodes):
            return digest(value)
        if depth > DEEPEST:
            return None
        if isinstance(value, tuple):
            return list(map(inner, value))
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(inner(item)) for item in value)
        if id(value) in self._entered:
            return self._entered[id(value)][0]
        self._entered[id(value)] = len(self._entered), value  # held, so that no other object takes its id
        if isinstance(value, list | deque):
            return list(map(inner, value))
        if isinstance(value, Mapping):
            keys = sorted(((json.dumps(inner(key)), key) for key in value), key=lambda pair: pair[0])
            return [[text, inner(value[key])] for text, key in keys]
        if isinstance(value, CodeType):  # without its lines, so that a comment changes nothing
            return [value.co_code.hex(), value.co_names, inner(value.co_consts)]
        if isinstance(value, type | FunctionType):
            return self._code(value, depth + 1) if is_users_code(value) else _installed(value)
        return inner(_parts(value))

    def _code(self, code: Any, depth: int) -> list[Any]:
        if isinstance(code, type):
            own, named = code.__bases__, {k: v for k, v in vars(code).items() if not _is_bookkeeping(k, v)}
        else:
            own, named = (code.__code__, code.__defaults__, code.__kwdefaults__), dict(_read_by(code))
        found = [self.content(own, depth)]
        for name, value in named.items():
            key = f"{code.__name__}.{name}" if isinstance(code, type) else name
            if _is_data(value) and self.names_constants and self.constants.setdefault(key, value) is value:
                continue
            if _is_data(value) or isinstance(
                value, type | FunctionType | partial | property | staticmethod | classmethod
            ):
                found.append([name, self.content(value, depth)])
            elif hasattr(value, "__wrapped__"):
                found.append([name, self.content(value.__wrapped__, depth)])
        return found


def _parts(value: Any) -> tuple[Any, ...]:
    """What of an object fixes its behaviour."""
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType | staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, nn.Module):
        return tuple(map(type, value.modules())), value.state_dict()
    if isinstance(value, torch.optim.Optimizer):
        return type(value), value.defaults
    kind, attributes = type(value), getattr(value, "__dict__", {})
    if is_dataclass(value):
        return kind, {name: getattr(value, name, None) for name in kind.__dataclass_fields__}
    if kind.__module__.startswith(PACKAGES):  # what else is private is a cache
        return kind, {k: v for k, v in attributes.items() if not k.startswith("_") or isinstance(v, nn.Module)}
    if is_users_code(kind) or kind.__name__.endswith("Namespace"):
        return kind, {name: item for name, item in attributes.items() if name != "device"}
    return (kind,)


def _array(array: Tensor | np.ndarray) -> str | None:
    if isinstance(array, Tensor):
        if nn.parameter.is_lazy(array) or array.is_meta:
            return None
        array = array.detach().cpu().to_dense()
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    return fingerprint(array.tolist()) if array.dtype.hasobject else checksum("", {"": array})


def _installed(code: Any) -> str:
    return f"{str(code.__module__).partition('.')[0]}.{code.__qualname__}"


def _read_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    """The variables around a function that it names, those in the user's other modules included."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    names = sorted(set(_names_in(function.__code__)))
    for name in filter(function.__globals__.__contains__, names):
        if isinstance(value := function.__globals__[name], ModuleType) and is_users_code(value):
            yield from ((f"{name}.{inner}", vars(value)[inner]) for inner in names if inner in vars(value))
        elif not name.startswith("__"):
            yield name, value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_bookkeeping(name: str, value: object) -> bool:
    """Such as `__module__` and `__doc__`."""
    return name.startswith("__") and not isinstance(value, FunctionType)


def _is_data(value: object) -> bool:
    plain = isinstance(value, (*SCALARS, tuple, list, set, frozenset, dict, np.ndarray))
    return plain or (is_dataclass(value) and not isinstance(value, type))
