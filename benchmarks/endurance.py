"""A million steps of a shaped stream of models: does memory stay flat, and every value finite and inside its space?"""

import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

from marl_wm_envs import SolarShaping, TaskStream, WorldModel, WorldModelConfig, WorldModelEnv, make, record

TASKS, READINGS = ("cn/2", "lbf/5x5-2p-1f"), 10


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def inside(values: list, space) -> bool:
    array = np.array(values)
    return array.dtype == space.dtype and (np.isfinite(array) & (array >= space.low) & (array <= space.high)).all()


def main(steps: int = 1_000_000, seed: int = 0) -> None:
    """The models are fitted only briefly, since a poor one strays further."""
    torch.set_num_threads(1)
    config, rng = WorldModelConfig(updates=200), np.random.default_rng(seed)
    models = [WorldModel.fit(record(make(task), None, 200, seed), config, seed=seed, device="cpu") for task in TASKS]
    env = SolarShaping(TaskStream([partial(WorldModelEnv, model) for model in models * 2], steps // 4))
    infos, faults, shaped, began = env.reset(seed=seed)[1], 0, 0, time.process_time()
    for step in range(1, steps + 1):
        legal = {agent: np.flatnonzero(infos[agent]["action_mask"]) for agent in env.agents}
        observations, rewards, _, _, infos = env.step({a: own[rng.integers(len(own))] for a, own in legal.items()})
        numbers = [*rewards.values(), *(v for info in infos.values() for k, v in info.items() if k != "action_mask")]
        fine = inside(list(observations.values()), env.observation_space("agent_0")) and np.isfinite(numbers).all()
        faults += not (fine and inside([env.state()], env.state_space))
        shaped += infos["agent_0"]["gate"]
        if not env.agents:
            infos = env.reset()[1]
        if step % (steps // READINGS) == 0:
            print(f"step {step:,}: task {env.task_index}, {resident_megabytes():.0f} MB", flush=True)
    print(f"{faults} faulty steps, {shaped / steps:.0%} shaped, {time.process_time() - began:.0f} seconds")
    if faults:
        raise SystemExit(1)


if __name__ == "__main__":
    tyro.cli(main)
