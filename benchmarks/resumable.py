"""Runs the measurements that a JSON file lacks. Several invocations may share that file.

Each carries its commit. One that other code made is stale: it is named, or with RERUN_STALE=1 measured again.
"""

import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from marl_wm_envs.core.files import write_text
from marl_wm_envs.training.run import locked
from marl_wm_envs.training.source import source_hash, stamp

Results = dict[str, dict[str, dict[str, dict]]]
"""By task or stream, row and seed."""


def complete(
    path: Path, planned: Iterable[tuple[str, str, int]], measure: Callable[..., dict], workers: int
) -> Results:
    def so_far() -> Results:
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    os.environ["OMP_NUM_THREADS"], known, made_by = "1", so_far(), stamp()
    found = {(name, row, seed): known.get(name, {}).get(row, {}).get(str(seed)) for name, row, seed in planned}
    stale = {run: figures for run, figures in found.items() if figures and figures.get("source") != source_hash()}
    reruns = os.environ.get("RERUN_STALE") == "1"
    missing = [run for run, figures in found.items() if figures is None or (reruns and run in stale)]
    if stale and not reruns:
        commits = sorted({figures.get("commit") or "an unknown commit" for figures in stale.values()})
        print(f"STALE: {len(stale)} of {len(found)} measurements are from other code ({', '.join(commits)})")
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        for done in as_completed(runs := {pool.submit(measure, *run): run for run in missing}):
            name, row, seed = runs[done]
            if error := done.exception():  # the others may take hours, and must still be kept
                print("FAILED", name, row, seed, repr(error), flush=True)
                continue
            with locked(path.parent, wait=True):
                (results := so_far()).setdefault(name, {}).setdefault(row, {})[str(seed)] = done.result() | made_by
                write_text(path, json.dumps(results) + "\n")
            print("Measured", name, row, seed, flush=True)
    for done in runs:
        done.result()
    return so_far()
