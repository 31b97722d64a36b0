"""Runs `marl-wm demo` on one thread, and measures its time and peak memory. Flags are passed on to it."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path


def main() -> None:
    command, started = [str(Path(sys.executable).with_name("marl-wm")), "demo", *sys.argv[1:]], time.perf_counter()
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # Linux counts in KiB
    print(f"{time.perf_counter() - started:.0f} seconds, and {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
