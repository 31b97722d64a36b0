"""Every method on the same logs, each tuned alike on another seed. Run again, it goes on."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from lockstep import returns_of
from marl_wm_agents.cli.sweep.statistics import bootstrap_interval, interquartile_mean
from marl_wm_agents.registry import METHODS
from marl_wm_envs import Dataset, WorldModel, behaviour_policy, make, record
from marl_wm_envs.streams.named import reference_returns
from marl_wm_envs.training.run import locked
from marl_wm_envs.training.source import source_hash
from resumable import Results, complete
from simulated import EVALUATION_SEED, Figures, real_logs

ANT = "mamujoco/ant-4x2"
LOGS = {
    "grid-cn-2-medium": ("grid-cn/2", None),
    "grid-cn-4-expert": ("grid-cn/4", None),
    "lbf-poor": ("lbf/8x8-2p-2f-coop", "poor"),
    "cn-3-medium": ("cn/3", "medium"),
    "ant-medium": (ANT, "medium"),
    "grid-cn-2-expert": ("grid-cn/2", None),
}
"""The task, and the bundled behaviour that is recorded. The others are ODIS's files."""
EXPERT = "grid-cn-4-expert", "grid-cn-2-expert"  # the defaults run on these, whatever the tuning finds
UNTUNED = "grid-cn-2-expert"
KNOBS = {
    "bc": ("learning_rate", (1e-3, 3e-3, 1e-2)),
    "cql": ("alpha", (0.003, 0.03, 0.3)),
    "solar": ("alpha", (0.003, 0.03, 0.3)),
    "iql": ("beta", (1.0, 3.0, 10.0)),
    "td3bc": ("alpha", (0.25, 2.5, 25.0)),
    "omar": ("alpha", (0.03, 0.3, 3.0)),
    "qmix": ("target_rate", (0.003, 0.02, 0.1)),
    "bcq": ("threshold", (0.1, 0.4, 0.7)),
    "icq": ("temperature", (0.15, 0.5, 1.5)),
    "mappo-offline": ("clip", (0.2, 0.5, 0.9)),
    "madt": ("optimism", (0.9, 0.99, 0.999)),
    "madiff": ("optimism", (0.9, 0.99, 0.999)),
    "marie": ("cloning", (0.03, 0.3, 1.0)),
    "odis": ("alpha", (0.003, 0.03, 0.3)),
    "hissd": ("learning_rate", (1e-3, 3e-3, 1e-2)),
}
"""Each method's one tuned setting, and its three values. One is the default, which wins a tie."""
ONE_SEED = ("madiff", "marie", "ant-medium", UNTUNED)
TUNING_SEED, TUNING_UPDATES, CURVE = 100, 1000, (0.5, 0.75)
EPISODES, ANT_EPISODES = 400, 12


def logs_of(folder: Path, name: str, seed: int) -> Dataset:
    task, quality = LOGS[name]
    if quality is None:
        return Dataset.load(real_logs(f"{name}.h5"), task)
    with locked(kept := folder / f"{name}-{seed}", wait=True):
        if not (path := kept / "data.h5").exists():
            record(make(task), behaviour_policy(task, quality), 100 if task == ANT else 2000, seed).save(path)
    return Dataset.load(path)


def measure(folder: Path, name: str, row: str, seed: int) -> Figures:
    """A `row` is a method and its setting's value. On the tuning seed all get the same few updates."""
    torch.set_num_threads(1)
    (method, value), data, task = row.split(), logs_of(folder, name, seed), LOGS[name][0]
    kind, (low, high), model, curve = METHODS.find(method), reference_returns(task), None, []
    agent = kind(kind.config_type(**{KNOBS[method][0]: float(value)}), seed=seed, device="cpu")
    updates = TUNING_UPDATES if seed == TUNING_SEED else agent.config.updates
    if (options := agent.own_model()) is not None:
        with locked(kept := folder / f"{name}-{method}-{seed}-{source_hash()}", wait=True):
            if not (path := kept / "model.safetensors").exists():
                WorldModel.fit(data, **options, seed=seed, device="cpu").save(path)
        model = WorldModel.load(path, "cpu")

    def score(share: float) -> float:
        episodes, policy = round(share * (ANT_EPISODES if task == ANT else EPISODES)), agent.policy()
        policy.reset(EVALUATION_SEED + seed)
        seeds = np.random.default_rng(EVALUATION_SEED + seed).integers(2**31, size=episodes).tolist()
        return 100 * (returns_of(task, policy, seeds).mean() - low) / (high - low)

    def after_update(done: int) -> None:
        if seed != TUNING_SEED and done in (round(share * updates) for share in CURVE):
            curve.append(score(0.25))

    began = time.process_time()
    agent.learn(data, updates, model=model, after_update=after_update)
    figures = {"seconds": round(time.process_time() - began), "updates": updates, "curve": curve}
    return figures | {"score": score(1), "logged": 100 * (float(data.returns.mean()) - low) / (high - low)}


def default(method: str) -> str:
    return f"{method} {getattr(METHODS.find(method).config_type(), KNOBS[method][0])}"


def chosen(results: Results, name: str, method: str) -> str | None:
    """The row with the best value on the tuning seed, or None until all three have run."""
    rows = [default(method), *(f"{method} {value}" for value in KNOBS[method][1])]
    tried = [results.get(name, {}).get(row, {}).get(str(TUNING_SEED), {}).get("score") for row in rows]
    return None if None in tried else rows[np.argmax(tried)]


def reported(results: Results, name: str, row: str | None) -> list[Figures]:
    return [run for seed, run in results.get(name, {}).get(row, {}).items() if int(seed) != TUNING_SEED]


def shown(runs: list[Figures]) -> str:
    scores = [run["score"] for run in runs]
    return "" if not runs else f"{np.mean(scores):.0f} " + (f"± {np.std(scores, ddof=1):.0f}" if runs[1:] else "(1)")


def overall(by_logs: list[list[Figures]]) -> str:
    if not all(by_logs):
        return ""
    scores = [np.array([run["score"] for run in runs]) for runs in by_logs]
    interval = bootstrap_interval(interquartile_mean, scores)
    mean = f"{interquartile_mean(np.concatenate(scores)):.0f}"
    return mean if interval is None else "{} ({:.0f} to {:.0f})".format(mean, *interval)


def table(columns: dict[str, list[str]]) -> str:
    """A row for each method, after one for the logs. It leaves out a column in which no method has a figure."""
    kept = {"Method": ["The logs", *KNOBS]} | {name: cells for name, cells in columns.items() if any(cells[1:])}
    rows = [list(kept), ["---"] * len(kept), *(row for row in zip(*kept.values(), strict=True) if any(row[1:]))]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def tables(results: Results) -> Iterator[str]:
    """The tuned methods, the defaults on expert logs, the values that the tuning chose, and the mean curves."""

    def scores(by_method: list[list[Figures]]) -> list[str]:
        logged = [run["logged"] for runs in by_method for run in runs]
        return [f"{np.mean(logged):.0f}" if logged else "", *map(shown, by_method)]

    rows = {name: [chosen(results, name, method) for method in KNOBS] for name in LOGS if name != UNTUNED}
    tuned = {name: [reported(results, name, row) for row in own] for name, own in rows.items()}
    pooled = zip(*(own for name, own in tuned.items() if LOGS[name][0] != ANT), strict=True)
    summary = {"Interquartile mean (95%)": ["", *(overall(list(own)) for own in pooled)]}
    yield table({name: scores(own) for name, own in tuned.items()} | summary)
    yield table({name: scores([reported(results, name, default(method)) for method in KNOBS]) for name in EXPERT})
    yield table({name: ["", *(row.split()[1] if row else "" for row in own)] for name, own in rows.items()})
    curves = [
        [[*run["curve"], run["score"]] for runs in own for run in runs] for own in zip(*tuned.values(), strict=True)
    ]
    yield table(
        {
            f"After {share:.0%}": ["", *(f"{np.mean(own, 0)[index]:.0f}" if own else "" for own in curves)]
            for index, share in enumerate((*CURVE, 1))
        }
    )


def main(
    logs: tuple[str, ...] = tuple(LOGS),
    methods: tuple[str, ...] = tuple(KNOBS),
    seeds: tuple[int, ...] = (0, 1, 2),
    workers: int = 2,
    out: Path = Path("runs/baselines"),
) -> None:
    """Prints scores as mean ± standard deviation. ODIS's files are found through MARL_WM_TEST_DATA."""
    out.mkdir(parents=True, exist_ok=True)
    run = partial(complete, out / "baselines.json", measure=partial(measure, out), workers=workers)
    pairs = [(name, method) for name in logs for method in methods if (LOGS[name][0], method) != (ANT, "qmix")]
    tuned = [pair for pair in pairs if pair[0] != UNTUNED]
    results = run([(name, f"{method} {value}", TUNING_SEED) for name, method in tuned for value in KNOBS[method][1]])
    rows = [(name, method, chosen(results, name, method)) for name, method in tuned]
    rows += [(name, method, default(method)) for name, method in pairs if name in EXPERT]
    planned = [
        (name, row, seed)
        for seed in seeds
        for name, method, row in dict.fromkeys(rows)
        if seed == 0 or not {name, method} & set(ONE_SEED)
    ]
    print("\n".join(tables(run(planned))))


if __name__ == "__main__":
    tyro.cli(main)
