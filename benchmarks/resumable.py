"""Runs the measurements that a JSON file lacks. Several invocations may share that file."""

import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from marl_wm_envs.core.files import write_text
from marl_wm_envs.training.run import locked

Results = dict[str, dict[str, dict[str, dict]]]
"""By task or stream, row and seed."""


def complete(
    path: Path, planned: Iterable[tuple[str, str, int]], measure: Callable[..., dict], workers: int
) -> Results:
    def so_far() -> Results:
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    os.environ["OMP_NUM_THREADS"], known = "1", so_far()
    missing = [(name, row, seed) for name, row, seed in planned if str(seed) not in known.get(name, {}).get(row, {})]
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        for done in as_completed(runs := {pool.submit(measure, *run): run for run in missing}):
            name, row, seed = runs[done]
            if error := done.exception():  # the others may take hours, and must still be kept
                print("FAILED", name, row, seed, repr(error), flush=True)
                continue
            with locked(path.parent, wait=True):
                (results := so_far()).setdefault(name, {}).setdefault(row, {})[str(seed)] = done.result()
                write_text(path, json.dumps(results) + "\n")
            print("Measured", name, row, seed, flush=True)
    for done in runs:
        done.result()
    return so_far()
