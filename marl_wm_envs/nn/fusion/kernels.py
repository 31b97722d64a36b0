"""Builds `kernels.c` for this processor. That takes about a second, so no build is stored to go stale."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

FLAGS = "-O2 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd -shared -fPIC"


class Kernels(NamedTuple):
    run: Callable[..., None]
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
    """None where there is no working C compiler."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), str(Path(folder, "kernels.so"))
        command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS.split(), f"-DMANY_ROWS={many_rows:d}"]
        try:
            subprocess.run([*command, source, "-o", built, "-lm"], check=True, capture_output=True)
            library = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            return None
    library.run.argtypes, library.run.restype = [*[ctypes.c_void_p] * 6, ctypes.c_int64], None
    return Kernels(library.run, *(ctypes.c_int32.in_dll(library, name).value for name in Kernels._fields[1:]))
