"""What the scripts that make the bundled files share: an evolution strategy, and updating one entry of a file."""

import fcntl
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from marl_wm_envs.core.files import write_text
from marl_wm_envs.tasks.bundled import FOLDER, read_json


def evolve(
    fitness: Callable[[np.ndarray, np.random.Generator], np.ndarray],
    start: np.ndarray,
    spreads: np.ndarray,
    population: int,
    seed: int,
    pace: float = 1.0,
) -> np.ndarray:
    """One generation for each of `spreads`. `fitness` takes [population, *start.shape] and gives [population].

    A `pace` below one moves only part of the way to the best candidates, which suits a noisy fitness.
    """
    rng, mean = np.random.default_rng(seed), start.astype(float)
    shares = np.log(population / 2 + 0.5) - np.log(np.arange(population // 2) + 1)
    for generation, spread in enumerate(spreads):
        noise = rng.normal(size=(population // 2, *mean.shape))
        candidates = mean + spread * np.concatenate([noise, -noise])
        scores = fitness(candidates, rng)
        mean = (1 - pace) * mean + pace * np.average(candidates[np.argsort(-scores)[: len(shares)]], 0, shares)
        print(f"generation {generation}: mean {scores.mean():.3f}, best {scores.max():.3f}", flush=True)
    return mean


def store(name: str, key: str, value: Any) -> None:
    """Sets one entry of a bundled JSON file, which holds an entry a line. Several scripts may do so at once."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        entries = (read_json(name) if (FOLDER / name).exists() else {}) | {key: value}
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
        write_text(FOLDER / name, f"{{\n{lines}\n}}\n")
