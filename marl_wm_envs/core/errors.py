"""The errors that this library raises, and the argument checks that raise them."""

import math
import re
from numbers import Integral, Real


class MarlWmError(Exception):
    """Base of every error that names a fault in what the library was given."""


class ConfigError(MarlWmError, ValueError):
    """An argument, a task's name or a Layout is wrong."""


class SpaceError(MarlWmError, ValueError):
    """A space is unsupported."""


class DataError(MarlWmError, ValueError):
    """Logs are malformed, or do not fit their task."""


class FileFormatError(DataError):
    """A file is damaged, foreign, too new or too large."""


class ActionError(MarlWmError, ValueError):
    """An action is missing, illegal or out of range."""


class ResetNeededError(MarlWmError, RuntimeError):
    """An environment was used with no episode running."""


class MissingDependencyError(MarlWmError, ImportError):
    """An extra, a simulator or a game is not installed."""


class DivergenceError(MarlWmError, ArithmeticError):
    """A loss or a weight has turned NaN or infinite."""


class OutOfMemoryError(MarlWmError, MemoryError):
    """A batch, a network or a count is too large for the machine or for its GPU."""


class StateWarning(UserWarning):
    """An environment's `state()` failed or is unsupported, and something else stands in for it."""


class SimulatorVersionWarning(UserWarning):
    """A policy plays in another version of the simulator than the one that it came from."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch on a CPU, and NumPy beyond what it can address, say so only in their messages."""
    words = (
        "out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED|RESOURCE_EXHAUSTED|"
        "array is too big|maximum allowed (dimension|size) exceeded|calculation overflowed|multiplication overflow"
    )
    said = isinstance(error, RuntimeError | ValueError) and re.search(words, str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(said)


def check_counts(minimum: int = 1, /, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < minimum:
            raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_range(low: float, high: float = math.inf, /, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
            allowed = f"of at least {low}" if math.isinf(high) else f"from {low} to {high}"
            raise ConfigError(f"{name} must be a finite number {allowed}, not {value!r}")
