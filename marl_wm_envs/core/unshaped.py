"""Tells every layer of an environment that a call comes from `evaluate` or `record`, and not from a learner."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_UNSHAPED = ContextVar("unshaped", default=False)


def unshaped(call: Callable[..., Result], *args: Any, **options: Any) -> Result:
    """Call an environment's `reset` or `step` with all shaping idle, however deep it lies.

    No switch is set, so none needs putting back, and copies that train in other threads notice nothing.
    """
    token = _UNSHAPED.set(True)
    try:
        return call(*args, **options)
    finally:
        _UNSHAPED.reset(token)


def is_unshaped() -> bool:
    return _UNSHAPED.get()
