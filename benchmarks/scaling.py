"""How cost grows with the number of agents and of transitions, on one thread, in processor time."""

import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import tyro

from marl_wm_agents import CQL
from marl_wm_envs import Dataset, Layout, Slot, WorldModel, WorldModelConfig
from rows import Row, markdown
from speed import batched, fitting, in_turns, learning, timed

TEAMS, STEPS, MOVES = (2, 3, 5, 8, 13, 20, 27), 25, np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
FEW, MANY = 20_000, 200_000


def logs(agents: int, transitions: int) -> Dataset:
    """Agents that slip as they walk among as many landmarks, and see everything. No simulator takes every team size."""
    rng, episodes = np.random.default_rng(0), transitions // STEPS
    actions = rng.integers(len(MOVES), size=(episodes, STEPS, agents))
    moves = np.zeros((episodes, STEPS + 1, 2 * agents, 2), np.float32)
    moves[:, 0] = rng.uniform(-1, 1, moves[:, 0].shape)
    moves[:, 1:, :agents] = 0.1 * MOVES[actions] + rng.normal(0, 0.02, (*actions.shape, 2))
    now, later = (places.reshape(transitions, -1, 2) for places in (moves.cumsum(1)[:, :-1], moves.cumsum(1)[:, 1:]))
    gaps = np.linalg.norm(later[:, :agents, None] - later[:, None, agents:], axis=-1)
    slots = [Slot(f"{kind}_{index}", kind, "x y") for kind in ("agent", "landmark") for index in range(agents)]
    orders = [[own, *(other for other in range(2 * agents) if other != own)] for own in range(agents)]
    return Dataset.from_arrays(
        observations=now[:, orders].reshape(transitions, agents, -1),
        next_observations=later[:, orders].reshape(transitions, agents, -1),
        states=now.reshape(transitions, -1),
        next_states=later.reshape(transitions, -1),
        actions=actions.reshape(transitions, agents),
        rewards=-gaps.min(1).mean(1),
        episode_ids=np.arange(transitions) // STEPS,
        layout=Layout({f"agent_{own}": [slots[k] for k in order] for own, order in enumerate(orders)}, slots),
    )


def team_row(agents: int) -> str:
    model, fit = fitting(data := logs(agents, 2000))
    step, update = in_turns(batched(model, 256), fit, rounds=5)
    return f"| {agents} | {1e6 * step:,.0f} | {1e3 * update:,.0f} | {1e3 * learning(CQL, data, 3)():,.0f} |"


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def epoch(learner: str, transitions: int) -> tuple[float, float]:
    """Seconds of one pass, with all that precedes it, and the peak memory that the logs and the learning add."""
    torch.set_num_threads(1)

    def learn(data: Dataset) -> object:
        updates = data.n_transitions // WorldModelConfig().batch_size
        if learner == "CQL":
            return CQL(device="cpu").learn(data, updates)
        return WorldModel.fit(data, WorldModelConfig(updates=updates), device="cpu")

    before = megabytes("VmRSS")
    return timed(partial(learn, logs(3, transitions))), megabytes("VmHWM") - before


def main(teams: tuple[int, ...] = TEAMS, epochs: bool = True) -> None:
    """`epochs` also times a pass over few and over many transitions."""
    torch.set_num_threads(1)
    print("| Agents | Imagined step, µs | Update of the world model, ms | Update of CQL, ms |\n" + "| --- " * 4 + "|")
    for agents in teams:
        print(team_row(agents), flush=True)
    if not epochs:
        return
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for learner in ("The model", "CQL"):
            few, many = np.array(list(pool.map(partial(epoch, learner), (FEW, MANY))))
            for index, name in enumerate(("seconds for an epoch", "MB")):
                measure = f"{learner}: {name}, {many[index]:,.0f} over {few[index]:,.0f}"
                rows.append(Row(measure, [many[index] / few[index]], high=11))
    print(f"\n{markdown(rows, ['0'])}")


if __name__ == "__main__":
    tyro.cli(main)
