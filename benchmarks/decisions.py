"""Can `compare` and the report's warnings be believed? Simulators write a table, and are then hidden. It resumes."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy
import torch
import tyro

from degraded_plants import Ant, Foraging, Navigation, Tag
from linear_search import search
from marl_wm_envs import BatchPolicy, Dataset, WorldModel, WorldModelConfig, compare, report
from marl_wm_envs.interop.sb3 import WorldModelVecEnv
from marl_wm_envs.world_model.comparison.reruns import Reruns
from plants import Campus, District, Plant, TrialCampus, WatchedCampus
from resumable import Results, complete
from simulated import Figures
from stock_ppo import EPISODES, train_ppo_in

PLANTS: dict[str, type[Plant]] = {
    "citylearn": District,
    "campus": Campus,
    "trial": TrialCampus,
    "navigation": Navigation,
    "tag": Tag,
    "ant": Ant,
    "foraging": Foraging,
    "unmarked": WatchedCampus,
}
UNDECIDABLE = "unmarked"  # nothing in its logs shows the hidden cause, so it is not pooled with the others
PPO_STEPS, RIGHT, CLEAR_GAIN = 200_000, 0.1, 0.2  # the last two are shares of the range of the true gains
FEW_UPDATES, FEW_EPISODES = 20, 0.08


def valued(model: WorldModel, data: Dataset, policies: dict[str, BatchPolicy], seed: int) -> Figures:
    """What one model alone says of the policies, and its warnings."""
    reruns = Reruns(model, data, 1, seed)
    returns = {name: float(reruns.returns(reruns.play(policy)).mean()) for name, policy in policies.items()}
    return {"returns": returns, "warnings": [warning.code for warning in report(model, data, seed=seed).warnings]}


def decide(plant: Plant, data: Dataset, model: WorldModel, seed: int) -> Figures:
    policies = plant.policies(data.spec)
    if isinstance(plant, District):
        policies["learned"] = search(model, data, seed)
    else:
        policies["learned"] = train_ppo_in(WorldModelVecEnv(model, EPISODES), model.spec, seed, PPO_STEPS)
    began = time.process_time()
    found = compare(model, data, policies, seed=seed).to_dict() | {"seconds": time.process_time() - began}
    few = data.select(np.arange(round(FEW_EPISODES * data.n_episodes)))
    hurried = WorldModel.fit(data, WorldModelConfig(updates=FEW_UPDATES), seed=seed, device="cpu")
    models = {"default": (model, data), "hurried": (hurried, data)}
    models["short"] = WorldModel.fit(few, seed=seed, device="cpu"), few
    found["models"] = {name: valued(*pair, policies, seed) for name, pair in models.items()}
    found["models"]["default"]["warnings"] = [warning["code"] for warning in found["warnings"]]
    found["models"]["short"]["returns"] = valued(models["short"][0], data, policies, seed)["returns"]
    truth = {name: plant.true_return(policy) for name, policy in policies.items()}
    if isinstance(plant, District):
        found["later"] = {name: plant.true_return(policies[name], later=True) for name in ("learned", "controller")}
    return found | {"truth": truth, "logger": plant.true_return(None)}


def measure(folder: Path, name: str, row: str, seed: int) -> Figures:
    torch.set_num_threads(1)
    plant, table, path = PLANTS[name](seed), folder / f"{name}-{seed}.csv", folder / f"{name}-{seed}.safetensors"
    if not table.exists():
        plant.table().to_csv(table, index=False)
    data = Dataset.from_table(table, **plant.arguments)
    if not path.exists():
        WorldModel.fit(data, seed=seed, device="cpu").save(path)
    return decide(plant, data, WorldModel.load(path, "cpu"), seed)


def scored(run: Figures) -> dict[str, np.ndarray]:
    """Arrays with an entry for each policy, or one for the table."""
    names, found = list(run["truth"]), run["policies"]
    true = np.array([run["truth"][name] - run["logger"] for name in names])
    gain, low, high = (np.array([found[name][key] for name in names]) for key in ("gain", "low", "high"))
    second, span = np.array([found[name]["second_opinion"] for name in names], float), np.ptp(true)
    return {
        "held": (low <= true) & (true <= high),
        "width": (high - low) / span,
        "error": abs(gain - true) / span,
        "second": abs(second - true)[~np.isnan(second)] / span,
        "false": (low > 0) & (true < 0),
        "found": (low > 0)[[true.argmax()] * bool(true.max() > CLEAR_GAIN * span)],
        "rank": np.array([scipy.stats.spearmanr(gain, true).statistic]),
        "regret": np.array([(true.max() - true[gain.argmax()]) / span]),
    }


def lines(results: Results) -> Iterator[str]:
    def count(flags: np.ndarray) -> str:
        return f"{flags.sum()} of {len(flags)}"

    runs = {name: list(results[name]["decide"].values()) for name in PLANTS if "decide" in results.get(name, {})}
    pooled = [run for name, own in runs.items() if name != UNDECIDABLE for run in own]
    yield (
        "| Table | Seeds | Intervals that hold | Median width | Median error | Second opinion's | False “better” "
        "| Best found | Rank correlation | Regret |\n" + "|---" * 10 + "|"
    )
    for name, own in (runs | {"all but unmarked": pooled}).items():
        each = [scored(run) for run in own]
        s = {key: np.concatenate([one[key] for one in each]) for key in each[0]}
        shares = [f"{np.median(s[key]):.0%}" for key in ("width", "error", "second")]
        cells = [count(s["held"]), *shares, count(s["false"]), count(s["found"])]
        yield f"| {name} | {len(own)} | {' | '.join(cells)} | {s['rank'].mean():.2f} | {s['regret'].mean():.1%} |"

    yield "\n| Models | Right, and warned of | Wrong, and warned of |\n|---|---|---|"
    for kind in ("default", "hurried", "short", None):
        pairs = []
        for run in pooled:
            true = np.array(list(run["truth"].values()))
            for model in (run["models"][name] for name in run["models"] if kind in (name, None)):
                errors = np.array([model["returns"][name] for name in run["truth"]]) - true
                pairs.append((np.sqrt(np.square(errors).mean()) <= RIGHT * np.ptp(true), bool(model["warnings"])))
        right, warned = np.transpose(pairs)
        yield f"| {kind or 'all'} | {count(warned[right])} | {count(warned[~right])} |"
    for run in runs.get("citylearn", ()):
        yield "\nCityLearn's later weeks: learned {learned:.2f}, the controller {controller:.2f}".format(**run["later"])


def main(
    plants: tuple[str, ...] = tuple(PLANTS),
    seeds: tuple[int, ...] = (3, 4),
    workers: int = 2,
    out: Path = Path("runs/decisions"),
) -> None:
    """Widths, errors and regrets are shares of the range of the true gains. Seeds below 3 were used for tuning."""
    out.mkdir(parents=True, exist_ok=True)
    planned = [(name, "decide", seed) for seed in seeds for name in plants]
    print("\n".join(lines(complete(out / "decisions.json", planned, partial(measure, out), workers))))


if __name__ == "__main__":
    tyro.cli(main)
