"""Builds `kernels.c` for this processor. That takes about a second, so no build is stored to go stale."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

FLAGS = "-O2 -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd -shared"
# The first that the compiler takes is used: Apple's clang before 15 knows only the second. On Windows, GCC misaligns
# registers that are wider than the default when it spills them.
PLATFORM_FLAGS = ("",) if sys.platform == "win32" else ("-fPIC -march=native", "-fPIC -mcpu=native", "-fPIC")
MOST_SECONDS = 120


class Kernels(NamedTuple):
    run: Callable[..., None]
    checksum: Callable[[bytes, int], int]
    width: int
    """Floats in a register."""
    lanes: int
    """Rows that are computed at once."""
    panel: int
    """Outputs of a layer that are computed at once."""
    tile_rows: int
    """Tokens that share one pass over a panel."""


@cache
def build(many_rows: bool) -> Kernels | None:
    """None without a working C compiler, or without a temporary folder from which a library may be loaded."""
    for flags in PLATFORM_FLAGS:
        try:
            return _built([*FLAGS.split(), *flags.split(), f"-DMANY_ROWS={many_rows:d}"])
        except subprocess.CalledProcessError:
            continue
        except (OSError, ValueError, AttributeError, subprocess.TimeoutExpired):
            break
    return None


def _built(flags: list[str]) -> Kernels:
    compiler = os.environ.get("CC") or "cc"
    command = [compiler] if shutil.which(compiler) else shlex.split(compiler)  # a path may hold spaces or backslashes
    folder = tempfile.mkdtemp(prefix="marl-wm-")
    try:
        built = str(Path(folder, "kernels.so"))
        command += [*flags, str(Path(__file__).with_suffix(".c")), "-o", built, "-lm"]
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=MOST_SECONDS)
        library = ctypes.CDLL(built)
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # Windows and NFS keep a library that is loaded
    library.run.argtypes, library.run.restype = [*[ctypes.c_void_p] * 5, ctypes.c_int64], None
    library.checksum.argtypes, library.checksum.restype = [ctypes.c_char_p, ctypes.c_int64], ctypes.c_uint64
    sizes = (ctypes.c_int32.in_dll(library, name).value for name in Kernels._fields[2:])
    return Kernels(library.run, library.checksum, *sizes)
