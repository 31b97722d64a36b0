"""Makes the bundled expert, medium and poor policies of some tasks, and measures them on fresh seeds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tyro
from safetensors.numpy import save_file

from judges import BattleJudge, Scorer
from marl_wm_agents import MAPPO, MAPPOConfig
from marl_wm_envs import scripted_policy
from marl_wm_envs.core.policy import BatchPolicy, RandomPolicy
from marl_wm_envs.streams.named import STREAMS
from marl_wm_envs.tasks.behaviours import CATALOGUE
from marl_wm_envs.tasks.bundled import FOLDER
from marl_wm_envs.tasks.network_policy import NetworkPolicy
from search import store

# Results are published on these, so their data comes from partly trained policies and not from noise.
TRAINED = {
    *("lbf/8x8-2p-2f-coop", "smax/3m-sparse"),
    *(task for name in ("lbf", "cn", "grid-cn", "smax/marines", "ant-reward") for task in STREAMS[name, 1].tasks),
}
TRAINED_TO_THE_END = STREAMS["lbf", 1].tasks  # where so small a network becomes an expert
TASKS = sorted(TRAINED | {"lbf/6x6-2p-1f-coop"} | {t for s in STREAMS.values() if s.episodes for t in s.tasks})
AIMS = {"medium": 0.5, "poor": 0.08}
CLOSE_ENOUGH = 0.035
TUNING_SEED, MEASURING_SEED = 100, 0

Point = tuple[int, float]  # an index and its score


def closest(score: Callable[[int], float], low: Point, high: Point, aim: float) -> Point:
    """The point between `low` and `high` whose score is nearest to `aim`. Scores rise with the index."""
    tried = {}
    while high[0] - low[0] > 1 and len(tried) < 7:
        share = np.clip((aim - low[1]) / (high[1] - low[1]), 0.25, 0.75)
        index = int(np.clip(round(low[0] + share * (high[0] - low[0])), low[0] + 1, high[0] - 1))
        tried[index] = score(index)
        if abs(tried[index] - aim) < CLOSE_ENOUGH:
            break
        low, high = ((index, tried[index]), high) if tried[index] < aim else (low, (index, tried[index]))
    print(f"  aiming at {aim}: { {index: round(value, 2) for index, value in tried.items()} }", flush=True)
    return min(tried.items(), key=lambda point: abs(point[1] - aim))


def actor_arrays(agent: MAPPO) -> dict[str, np.ndarray]:
    """What a NetworkPolicy takes, so that the bundled behaviours need no torch."""
    actors = agent.actors
    tensors = {"mean": actors.scale.mean, "scale": actors.scale.scale, "log_std": actors.log_std}
    for index, layer in enumerate(actors.layers[::2]):
        tensors[f"weight_{index}"] = layer.weight.T
        tensors[f"bias_{index}"] = layer.bias if index else layer.bias + actors.identities
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def checkpoints(task: str, rate: float, enough: Callable[[float], bool], seed: int) -> list[NetworkPolicy]:
    """One for each round of MAPPO, in half precision as they are shipped, until its recent return is `enough`."""
    kept = []

    def keep(agent: MAPPO) -> bool:
        kept.append(NetworkPolicy(agent.spec, {name: halved(array) for name, array in actor_arrays(agent).items()}))
        kept[-1].provenance = agent.provenance
        recent = [row["return"] for row in agent.metrics[-12:] if row["return"] is not None]
        return len(recent) > 2 and len(kept) > 2 and enough(float(np.mean(recent)))

    if task.startswith("mamujoco"):  # few rounds of its long episodes end, and imitating the gait takes few steps
        config = MAPPOConfig(steps=30_000, episodes=8, epochs=2, learning_rate=rate)
    else:
        steps = 60_000 if task in TRAINED_TO_THE_END else 400_000
        config = MAPPOConfig(steps=steps, episodes=16, epochs=3, minibatches=3, width=96, learning_rate=rate)
    MAPPO(config, seed=seed, device="cpu").learn(task, teacher=scripted_policy(task), after_round=keep)
    return kept


def halved(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float16) if array.ndim > 1 else array


def make_entry(task: str, seed: int) -> dict[str, Any]:
    judge = (BattleJudge if task.startswith("smax") else Scorer)(task)
    entry = {"simulator_version": judge.spec.simulator_version}
    entry["random"] = judge(RandomPolicy(judge.spec), MEASURING_SEED, 4 if task.startswith("mamujoco") else 1)
    entry["expert"] = {"behaviour": "scripted", "noise": 0.0} | judge(scripted_policy(task), MEASURING_SEED)
    floor, span = entry["random"]["return"], entry["expert"]["return"] - entry["random"]["return"]

    def score(policy: BatchPolicy) -> float:
        return (judge(policy, seed)["return"] - floor) / span

    if task not in TRAINED:
        for quality, aim in AIMS.items():
            share, _ = closest(lambda share: score(scripted_policy(task, 1 - share / 200)), (0, 0), (200, 1), aim)
            chosen = {"behaviour": "scripted", "noise": round(1 - share / 200, 3)}
            entry[quality] = chosen | judge(scripted_policy(task, chosen["noise"]), MEASURING_SEED)
        return entry

    def enough(value: float) -> bool:
        return task not in TRAINED_TO_THE_END and value > floor + 0.65 * span

    # Easy tasks are learned too fast to be caught half way.
    rate = 3e-3
    while rate > 1e-4 and score(checkpoints(task, rate, lambda _: True, seed)[2]) > 0.15:
        rate /= 5

    def nearest(kept: list[NetworkPolicy], aim: float) -> Point:
        return closest(lambda index: score(kept[index]), (-1, 0), (len(kept), 0.8), aim)

    for slowed in (rate, rate / 2, rate / 4):
        kept = checkpoints(task, slowed, enough, seed)
        print(f"  {len(kept)} checkpoints at the rate {slowed:g}", flush=True)
        medium, reached = nearest(kept, AIMS["medium"])
        if abs(reached - AIMS["medium"]) < 2 * CLOSE_ENOUGH:
            break
    picks = {"medium": kept[medium], "poor": kept[nearest(kept, AIMS["poor"])[0]]}
    for quality, policy in (picks | ({"expert": kept[-1]} if task in TRAINED_TO_THE_END else {})).items():
        file = f"{task.replace('/', '-')}-{quality}.safetensors"
        save_file({name: np.ascontiguousarray(halved(array)) for name, array in policy.arrays.items()}, FOLDER / file)
        behaviour = "MAPPO guided by the scripted expert"
        entry[quality] = {**policy.provenance, "behaviour": behaviour, "file": file} | judge(policy, MEASURING_SEED)
    return entry


def main(tasks: tuple[str, ...] = tuple(TASKS), seed: int = TUNING_SEED) -> None:
    """Replaces the bundled behaviours of `tasks`. A stream that holds one of them then needs a new version."""
    torch.set_num_threads(1)
    for task in tasks:
        entry = make_entry(task, seed) | {"seed": seed}
        store(CATALOGUE, task, entry)
        floor, top = entry["random"]["return"], entry["expert"]["return"]
        scores = {quality: round((entry[quality]["return"] - floor) / (top - floor), 3) for quality in AIMS}
        print(task, scores, "random", floor, "expert", entry["expert"], flush=True)


if __name__ == "__main__":
    tyro.cli(main)
