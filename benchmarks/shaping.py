"""Does shaping help offline? SOLAR against CQL and its own ablations, on hard sparse tasks. Run again, it goes on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import tyro
from scipy import stats

from marl_wm_agents import CQL, SOLAR, imagined_replay
from marl_wm_envs import Dataset, WorldModel
from marl_wm_envs.shaping import batches
from marl_wm_envs.training.run import locked
from resumable import Results, complete
from rows import spread
from simulated import EVALUATION_SEED, Figures
from sparse_tasks import HARDER, LARGE, NARROW, OFFLINE

UPDATES, POINTS = 3000, 5
EPISODES, LONG_EPISODES = (50, 300), (3, 20)  # at a point of the curve, and at its end


class Variant(NamedTuple):
    kind: type[CQL]
    changes: dict
    rival: str | None = "SOLAR"
    """The row from which its gain is measured."""


RIVAL, SHUFFLED, LONG_SHUFFLED = "CQL with the model", "Throttled, shuffled", "Long rollouts, shuffled"
THROTTLE, LONG = {"throttle": "exponential", "doubt": 4.0}, {"rollout_horizon": 20}
PAPER = {"mode": "paper", "features": ("coordination", "proximity", "novelty"), "weight": 0.5, "hold": False}
ROWS = {
    RIVAL: Variant(CQL, {}, None),
    "SOLAR": Variant(SOLAR, {}, RIVAL),
    "CQL, short discount": Variant(CQL, {"gamma": 0.5}, RIVAL),
    "CQL, weak penalty": Variant(CQL, {"alpha": 0.003}, RIVAL),
    "CQL, strong penalty": Variant(CQL, {"alpha": 0.3}, RIVAL),
    "CQL, long rollouts": Variant(CQL, LONG, RIVAL),
    "Fading": Variant(SOLAR, {"fade": 0.1}, RIVAL),
    "No reliance": Variant(SOLAR, {"reliance": 0.0}),
    "Always on": Variant(SOLAR, {"gate": "open"}),
    "Weight search": Variant(SOLAR, {"probe_updates": 25}),
    "The paper's form": Variant(SOLAR, PAPER | {"throttle": "exponential", "probe_updates": 25}),
    "Throttled": Variant(SOLAR, THROTTLE),
    SHUFFLED: Variant(SOLAR, THROTTLE, "Throttled"),
    "Long rollouts": Variant(SOLAR, LONG),
    "Long rollouts, throttled": Variant(SOLAR, LONG | THROTTLE, "Long rollouts"),
    LONG_SHUFFLED: Variant(SOLAR, LONG | THROTTLE, "Long rollouts, throttled"),
}
ABLATIONS = {
    LARGE: ("Fading", "Always on", "Weight search", "The paper's form"),
    "grid-cn/5": (*(row for row in ROWS if row.startswith("CQL, ")), "Fading", "No reliance"),
    "smax/3m-sparse": ("Fading", "Throttled", SHUFFLED),
    NARROW: ("Throttled", SHUFFLED, "Long rollouts", "Long rollouts, throttled", LONG_SHUFFLED),
}


def sources(out: Path, name: str, seed: int) -> tuple[Dataset, WorldModel]:
    """All rows of a task and seed share these."""
    with locked(folder := out / f"{name.replace('/', '-')}-{seed}", wait=True):
        logs, model = folder / "data.h5", folder / "model.safetensors"
        if not model.exists():
            (data := OFFLINE[name].logs(seed)).save(logs)
            WorldModel.fit(data, seed=seed, device="cpu").save(model)
    return Dataset.load(logs), WorldModel.load(model, "cpu")


def shuffled(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """The paper's control: the same amount of throttling, at other steps."""
    rng = np.random.default_rng(0)
    return lambda *arguments: rng.permutation(function(*arguments))


def measure(out: Path, name: str, row: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    task, (kind, changes, _), (data, model) = OFFLINE[name], ROWS[row], sources(out, name, seed)
    agent, curve = kind(kind.config_type(**changes), seed=seed, device="cpu"), []
    few, many = LONG_EPISODES if data.spec.horizon > 100 else EPISODES

    def note(done: int) -> None:
        if done % (UPDATES // POINTS) == 0 and done < UPDATES:
            curve.append(task.score(agent.policy(), few, EVALUATION_SEED + seed))

    with ExitStack() as stack:
        if row in (SHUFFLED, LONG_SHUFFLED):
            for module, function in (imagined_replay, "certainties"), (batches, "logged_shares"):
                stack.enter_context(patch.object(module, function, shuffled(getattr(module, function))))
        agent.learn(data, UPDATES, model=model, after_update=note)
    return {
        "curve": [*curve, task.score(agent, many, EVALUATION_SEED + seed)],
        "imagined": float(task.scores(model.rollout(None, agent, None, many).returns).mean()),
        "logs": float(task.scores(data.returns).mean()),
    }


def gains(rows: dict[str, dict[str, Figures]], row: str) -> dict[str, float]:
    """In the final score, by seed."""
    ours, theirs = rows.get(row, {}), rows.get(ROWS[row].rival, {})
    return {seed: ours[seed]["curve"][-1] - theirs[seed]["curve"][-1] for seed in ours.keys() & theirs.keys()}


def interval(values: list[float]) -> str:
    """The mean, and Student's 95% interval."""
    if len(values) < 2:
        return "".join(f"{value:+.1f}" for value in values)
    mean, reach = np.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{mean:+.1f} ({mean - reach:+.1f} to {mean + reach:+.1f})"


def tables(results: Results) -> Iterator[str]:
    for name in (name for name in OFFLINE if name in results):
        rows = results[name]
        logs = np.mean([run["logs"] for runs in rows.values() for run in runs.values()])
        yield f"### {name}\n\nThe logs score {logs:.1f}.\n"
        yield (
            "| Row | Seeds | Final score | In the model | Mean of the curve | Final gain | Over |\n"
            + "| --- " * 7
            + "|"
        )
        for row in (row for row in ROWS if row in rows):
            curves, imagined = (np.array([run[key] for run in rows[row].values()]) for key in ("curve", "imagined"))
            cells = row, str(len(curves)), spread(curves[:, -1]), spread(imagined), spread(curves.mean(1))
            yield f"| {' | '.join(cells)} | {interval([*gains(rows, row).values()])} | {ROWS[row].rival or ''} |"
        yield ""
    by_task = [gains(results.get(name, {}), "SOLAR") for name in HARDER]
    if means := [np.mean([task[seed] for task in by_task]) for seed in set.intersection(*map(set, by_task))]:
        yield f"SOLAR's mean gain over CQL on the four harder tasks is {interval(means)} (seeds: {len(means)})."


def main(
    tasks: tuple[str, ...] = tuple(OFFLINE),
    rows: tuple[str, ...] = tuple(ROWS),
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    workers: int = 2,
    out: Path = Path("runs/solar"),
) -> None:
    """Prints the tables, and keeps the figures behind them in `out`/shaping.json."""
    if unknown := (set(tasks) - set(OFFLINE)) | (set(rows) - set(ROWS)):
        raise SystemExit(f"unknown tasks or rows: {sorted(unknown)}")
    wanted = [(task, row) for task in tasks for row in (RIVAL, "SOLAR", *ABLATIONS.get(task, ())) if row in rows]
    planned = [(task, row, seed) for seed in seeds for task, row in wanted]
    print("\n".join(tables(complete(out / "shaping.json", planned, partial(measure, out), workers))))


if __name__ == "__main__":
    tyro.cli(main)
