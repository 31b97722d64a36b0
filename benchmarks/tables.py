"""Real games from a table, a hotter season, and the time and memory that large tables take."""

import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import tyro

from marl_wm_envs import Dataset, TaskSpec, WorldModel, compare, report
from marl_wm_envs.core.policy import Policy
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.clone import Clone
from marl_wm_envs.world_model.comparison.reruns import Reruns
from plants import Campus

ROWS, ROWS_A_DAY, GAMES = 80_000, 96, 20_000


def dilemma(seed: int) -> None:
    """People's games of the prisoner's dilemma (Nay and Gilligan, MIT), played again by a clone of the players."""
    path = Path(os.environ["MARL_WM_TEST_DATA"], "tables", "dilemma.csv")
    data = Dataset.from_table(path, agent="player", time="round", episode="game", action="move", reward="payoff")
    model = WorldModel.fit(data, seed=seed)
    with Trainer(seed=seed, device="cpu") as trainer:
        clone = Clone(data, 3000, trainer)
    played = model.rollout(None, clone, None, GAMES, seed=seed)
    for name in ("lengths", "returns"):
        imagined, logged = (getattr(games, name).mean() for games in (played, data))
        print(f"Seed {seed}, mean {name}: {imagined:.3f} against {logged:.3f}, {imagined / logged - 1:+.1%}")
    print([warning.code for warning in report(model, data).warnings])


def drift(seed: int) -> None:
    """Thirty newer days, in the same climate and in one that is 4 °C hotter."""
    model = WorldModel.fit(Dataset.from_table(Campus(seed).table(), **Campus.arguments), seed=seed)
    for hotter in (0.0, 4.0):
        newer, later = (
            Dataset.from_table(Campus(seed + more, 30, hotter).table(), task=model.spec) for more in (100, 200)
        )
        flagged = "drift" in dict(report(model, newer).warnings)
        plant = Campus(seed + 200, 30, hotter)
        rules = plant.policies(model.spec)
        true = np.array([plant.true_return(rule) for rule in rules.values()])
        errors = [_error(each, later, rules, true) for each in (model, model.update(newer, seed=seed))]
        print(f"Seed {seed}, {hotter:+g} °C: flagged {flagged}. Error {errors[0]:.1%}, after update {errors[1]:.1%}")


def _error(model: WorldModel, data: Dataset, rules: dict, true: np.ndarray) -> float:
    """Of the rules' returns, as a share of their range."""
    reruns = Reruns(model, data, 8, 0)
    imagined = [reruns.returns(reruns.play(rule)).mean() for rule in rules.values()]
    return float(np.sqrt(np.square(imagined - true).mean()) / np.ptp(true))


def verdict(seed: int) -> None:
    """From the file to a verdict on five rules, which are plain functions as a user writes them."""

    def thermostat(spec: TaskSpec, low: float) -> Policy:
        def setting(indoor: float) -> str:
            return "high" if indoor > low + 1.5 else "low" if indoor > low else "off"

        return lambda seen, infos: {name: setting(row["indoor"]) for name, row in spec.decode(seen).items()}

    with tempfile.TemporaryDirectory() as folder:
        Campus(seed, -(-ROWS // ROWS_A_DAY)).table().to_csv(path := Path(folder, "logs.csv"), index=False)
        began, used = time.perf_counter(), time.process_time()
        data = Dataset.from_table(path, **Campus.arguments)
    rules = {f"from {low}": thermostat(data.spec, low) for low in range(21, 26)}
    print(compare(WorldModel.fit(data, seed=seed), data, rules, seed=seed))
    print(f"{time.perf_counter() - began:.0f} s, and {time.process_time() - used:.0f} s of one core")


def loading(seed: int) -> None:
    """The best of five times, and the peak that tracemalloc counts."""
    table, found = Campus(seed, -(-ROWS // ROWS_A_DAY)).table(), []
    span = np.ptp(table["timestamp"]) + pd.Timedelta(hours=1)
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            parts = [table.assign(timestamp=table["timestamp"] + copy * span) for copy in range(copies)]
            pd.concat(parts).to_csv(path := Path(folder, "logs.csv"), index=False)
            seconds = []
            for _ in range(5):
                began = time.process_time()
                Dataset.from_table(path, **Campus.arguments)
                seconds.append(time.process_time() - began)
            tracemalloc.start()
            Dataset.from_table(path, **Campus.arguments)
            found.append((min(seconds), tracemalloc.get_traced_memory()[1] / 1e6))
            tracemalloc.stop()
        print(f"{copies * len(table):,} rows: {found[-1][0]:.2f} s, {found[-1][1]:.0f} MB")
    print("Ratios: {:.1f} and {:.1f}".format(*np.divide(found[1], found[0])))


PARTS: dict[str, Callable[[int], None]] = {part.__name__: part for part in (dilemma, drift, verdict, loading)}


def main(
    parts: tuple[Literal["dilemma", "drift", "verdict", "loading"], ...] = tuple(PARTS), seeds: tuple[int, ...] = (0,)
) -> None:
    """The dilemma needs tables/dilemma.csv in the folder that MARL_WM_TEST_DATA names."""
    for part in parts:
        for seed in seeds:
            PARTS[part](seed)


if __name__ == "__main__":
    tyro.cli(main)
