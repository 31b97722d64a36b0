"""Refuses work that cannot fit in memory. Linux grants such an allocation, and kills the process once it is used."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from marl_wm_envs.core.errors import MarlWmError, OutOfMemoryError, is_out_of_memory
from marl_wm_envs.core.files import memory_bytes

ALWAYS_FITS = 2**26  # bytes
SMALLEST_OBJECT = 500  # bytes, of an environment

Made = TypeVar("Made")


def check_memory(least_bytes: float, what: str, **sizes: object) -> None:
    """`least_bytes` must be a lower bound, so that nothing that fits is refused. `sizes` are the user's to lower."""
    if least_bytes > ALWAYS_FITS and least_bytes > (memory := memory_bytes()):
        named = ", ".join(f"{name}={value}" for name, value in sizes.items())
        raise OutOfMemoryError(
            f"out of memory: {what} with {named} would take at least {least_bytes / 2**30:,.1f} GiB, "
            f"and there are {memory / 2**30:,.1f} GiB here. Ask for less"
        )


def many(make: Callable[[], Made], what: str, name: str, count: int) -> list[Made]:
    """`count` objects of an unknown size. What the first of them take tells whether all can fit."""
    check_memory(SMALLEST_OBJECT * int(count), what, **{name: count})
    made = [make()]  # which also pays for imports and caches
    before = _resident_bytes()
    while len(made) < count:
        made.append(make())
        if (grown := _resident_bytes() - before) > ALWAYS_FITS:
            check_memory(grown / len(made) * count, what, **{name: count})
    return made


def _resident_bytes() -> int:
    """Zero where the system does not tell."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def shortage(error: BaseException) -> OutOfMemoryError:
    """Our error for that of an allocator."""
    if isinstance(error, OutOfMemoryError):
        return error
    detail = str(error).strip().partition("\n")[0].rpartition("DefaultCPUAllocator: ")[2]
    return OutOfMemoryError(
        f"out of memory{f' ({detail[:200]})' * bool(detail)}. Ask for less: a smaller batch, network or count"
    )


@contextmanager
def memory_errors() -> Iterator[None]:
    """An allocation that fails in the block raises OutOfMemoryError, whichever library or device refused it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MarlWmError) or not is_out_of_memory(error):
            raise
        raise shortage(error) from error
