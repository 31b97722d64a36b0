"""Every method on the same logs, each tuned alike on another seed. Run again, it goes on."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from lockstep import returns_of
from marl_wm_agents.cli.sweep.statistics import bootstrap_interval, interquartile_mean
from marl_wm_agents.registry import METHODS
from marl_wm_envs import Dataset, WorldModel, behaviour_policy, make, record
from marl_wm_envs.core.policy import BatchPolicy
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
    "ant-expert": (ANT, "expert"),
}
"""The task, and the bundled behaviour that is recorded. The others are ODIS's files."""
TUNED = tuple(name for name in LOGS if name != "ant-expert")
EXPERT = ("grid-cn-4-expert", "ant-expert")  # the defaults run on these logs, whatever any tuning finds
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
ONE_SEED = ("madiff", "marie", "ant-medium", "ant-expert")
TUNING_SEED, TUNING_UPDATES, CURVE = 100, 1000, (0.5, 0.75)
FLAT, MOST_UPDATES = 5, 8000  # the updates are doubled while that gains more than so many points
EPISODES, ANT_EPISODES = 400, 12


def logs_of(folder: Path, name: str, seed: int) -> Dataset:
    task, quality = LOGS[name]
    if quality is None:
        return Dataset.load(real_logs(f"{name}.h5"), task)
    with locked(kept := folder / f"{name}-{seed}", wait=True):
        if not (path := kept / "data.h5").exists():
            record(make(task), behaviour_policy(task, quality), 100 if task == ANT else 2000, seed).save(path)
    return Dataset.load(path)


def model_of(folder: Path, name: str, method: str, seed: int) -> WorldModel | None:
    """The model that `method` would fit for itself, if any. It is kept, since several rows use it."""
    if (options := METHODS.find(method)(device="cpu").own_model()) is None:
        return None
    with locked(kept := folder / f"{name}-{method}-{seed}-{source_hash()}", wait=True):
        if not (path := kept / "model.safetensors").exists():
            WorldModel.fit(logs_of(folder, name, seed), **options, seed=seed, device="cpu").save(path)
    return WorldModel.load(path, "cpu")


def scores_of(task: str, policy: BatchPolicy, episodes: int, seed: int) -> np.ndarray:
    """[episodes], from 0 for random play to 100 for the expert."""
    low, high = reference_returns(task)
    policy.reset(EVALUATION_SEED + seed)
    seeds = np.random.default_rng(EVALUATION_SEED + seed).integers(2**31, size=episodes).tolist()
    return 100 * (returns_of(task, policy, seeds) - low) / (high - low)


def measure(folder: Path, name: str, row: str, seed: int) -> Figures:
    """A `row` is a method, its setting's value and any updates but the default. In tuning all get the same few."""
    torch.set_num_threads(1)
    (method, value, *longer), data, task = row.split(), logs_of(folder, name, seed), LOGS[name][0]
    kind, (low, high), curve = METHODS.find(method), reference_returns(task), []
    model = model_of(folder, name, method, seed)
    agent = kind(kind.config_type(**{KNOBS[method][0]: float(value)}), seed=seed, device="cpu")
    updates = TUNING_UPDATES if seed == TUNING_SEED else int(longer[0]) if longer else agent.config.updates

    def score(share: float) -> float:
        return scores_of(task, agent.policy(), round(share * (ANT_EPISODES if task == ANT else EPISODES)), seed).mean()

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


def doublings(results: Results, name: str, method: str) -> tuple[str | None, list[float]]:
    """The row at which the curve is flat, or else the next to run, and the scores at each length on the way there.

    Each length is a run of its own. Within one run, the falling learning rate makes a curve rise and then flatten.
    """
    row = tuned = chosen(results, name, method)
    if tuned is None:
        return None, []
    scores = [results[name][row][str(TUNING_SEED)]["score"]]
    while run := results[name].get(row, {}).get("0"):
        scores.append(run["score"])
        if scores[-1] - scores[-2] <= FLAT or 2 * run["updates"] > MOST_UPDATES:
            break
        row = f"{tuned} {2 * run['updates']}"
    return row, scores


def reported(results: Results, name: str, row: str | None) -> list[Figures]:
    return [run for seed, run in results.get(name, {}).get(row, {}).items() if int(seed) != TUNING_SEED]


def shown(runs: list[Figures]) -> str:
    scores = [run["score"] for run in runs]
    return "" if not runs else f"{np.mean(scores):.0f} " + (f"± {np.std(scores, ddof=1):.0f}" if runs[1:] else "(1)")


def overall(by_logs: list[list[Figures]]) -> tuple[float, str]:
    """The interquartile mean, and its cell."""
    if not all(by_logs):
        return -np.inf, ""
    scores = [np.array([run["score"] for run in runs]) for runs in by_logs]
    mean, interval = interquartile_mean(np.concatenate(scores)), bootstrap_interval(interquartile_mean, scores)
    return mean, f"{mean:.0f}" if interval is None else "{:.0f} ({:.0f} to {:.0f})".format(mean, *interval)


def logged(runs: dict[str, dict[str, list[Figures]]], names: Iterable[str]) -> list[str]:
    """The logs' own scores. `runs` are by method and logs."""
    scores = [[run["logged"] for own in runs.values() for run in own[name]] for name in names]
    return [f"{np.mean(each):.0f}" if each else "" for each in scores]


def listed(numbers: Iterable[float], digits: int = 0) -> str:
    return ", ".join(f"{round(number, digits) + 0.0:g}" for number in numbers)


def curve_of(runs: list[Figures]) -> str:
    return listed(np.mean([[*run["curve"], run["score"]] for run in runs], 0) if runs else ())


def table(header: list[str], rows: dict[str, list[str]]) -> str:
    lines = [["Method", *header], ["---"] * (1 + len(header)), *([name, *cells] for name, cells in rows.items())]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(results: Results) -> Iterator[str]:
    """The scores, the values that the tuning chose, the doublings, and the mean curves. The best method is first."""
    found = {method: {name: doublings(results, name, method) for name in TUNED} for method in KNOBS}
    runs = {method: {name: reported(results, name, found[method][name][0]) for name in TUNED} for method in KNOBS}
    untuned = {method: {name: reported(results, name, default(method)) for name in EXPERT} for method in KNOBS}
    pooled = {method: overall([runs[method][name] for name in TUNED if LOGS[name][0] != ANT]) for method in KNOBS}
    order = sorted(KNOBS, key=lambda method: -pooled[method][0])
    by_scores, by_values = {"The logs": [*logged(runs, TUNED), "", *logged(untuned, EXPERT)]}, {}
    for method in order:
        knob, values = KNOBS[method]
        defaults = map(shown, untuned[method].values())
        by_scores[method] = [*map(shown, runs[method].values()), pooled[method][1], *defaults]
        best = [row.split()[1] if row else "" for row, _ in found[method].values()]
        by_values[method] = [f"`{knob}`: {listed(values, 3)}", *(value.removesuffix(".0") for value in best)]
    yield table([*TUNED, "Interquartile mean (95%)", *(f"{name}, defaults" for name in EXPERT)], by_scores)
    yield table(["Tried", *TUNED], by_values)
    yield table(list(TUNED), {method: [listed(scores) for _, scores in found[method].values()] for method in order})
    yield table(list(TUNED), {method: list(map(curve_of, runs[method].values())) for method in order})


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
    tuned = [(name, method) for name, method in pairs if name in TUNED]
    results = run([(name, f"{method} {value}", TUNING_SEED) for name, method in tuned for value in KNOBS[method][1]])
    rows = []
    while rows != (rows := [(name, method, doublings(results, name, method)[0]) for name, method in tuned]):
        results = run([(name, row, 0) for name, _, row in rows])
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
