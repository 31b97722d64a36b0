"""Searches the weights of the Ant's scripted gait, over random directions and the dynamics of `ant-dynamics`."""

from functools import partial

import mujoco
import numpy as np
import tyro

from marl_wm_envs.tasks.ant_gait import EVEN, ODD, WEIGHTS, stride
from marl_wm_envs.tasks.bundled import read_json
from marl_wm_envs.tasks.registry import find
from marl_wm_envs.tasks.robot_models import build_simulator
from search import evolve, store

TASKS = ("mamujoco/ant-4x2", *(f"mamujoco/ant-4x2-{change}" for change in ("mass2", "friction0.5", "gravity1.5")))
POPULATION, STEPS = 40, 120
FALL_COST = 100  # a fall loses far more of a whole episode than of these short ones
# Generations, first spread, and the speed and height past which nothing is gained. The fastest gaits leap and flip.
STAGES = ((120, 0.06, np.inf, np.inf), (50, 0.035, 1.8, 0.7))


def main(first_stage: int = 0, seed: int = 100) -> None:
    """A later `first_stage` goes on from the bundled weights."""
    simulators = [build_simulator(find(task)[1]) for task in TASKS]
    columns = np.array(list(simulators[0].observation_factorization.values()))
    motors = [motor.act_ids for leg in simulators[0].agent_action_partitions for motor in leg]

    def fitness(candidates: np.ndarray, rng: np.random.Generator, top_speed: float, top_height: float) -> np.ndarray:
        """The task's reward without its contact cost, from one start, with all candidates in step."""
        body, angle = simulators[rng.integers(len(TASKS))].single_agent_env, rng.integers(4) * np.pi / 2
        body.reset(seed=int(rng.integers(2**31)))
        direction, ants = np.array([np.cos(angle), np.sin(angle)]), [body.data.__copy__() for _ in candidates]
        returns, upright = np.zeros(len(ants)), np.ones(len(ants), bool)
        for _ in range(STEPS):
            states = np.array([np.concatenate([ant.qpos[2:], ant.qvel]) for ant in ants])
            upright &= (states[:, 0] > 0.3) & (states[:, 0] < 0.95)
            torques = stride(candidates, states[:, columns], direction).reshape(len(ants), -1)
            speed, leap = np.minimum(states[:, 13:15] @ direction, top_speed), np.maximum(states[:, 0] - top_height, 0)
            returns += upright * (1 + speed - 20 * leap - 0.5 * np.square(torques).sum(1))
            for index in np.flatnonzero(upright):
                ants[index].ctrl[motors] = torques[index]
                mujoco.mj_step(body.model, ants[index], body.frame_skip)
        return (returns - FALL_COST * ~upright) / STEPS

    start = np.zeros((3, EVEN + ODD))
    start[0, [1, EVEN, EVEN + 1]] = -0.2, -0.2, 0.2  # each hip swings by itself
    start[2, EVEN + 1] = -0.2  # and its foot is down while it sweeps backwards
    for stage, (generations, spread, speed, height) in list(enumerate(STAGES))[first_stage:]:
        weights = np.array(read_json(WEIGHTS)["ant-4x2"]) if stage else start
        spreads, judged = np.geomspace(spread, 0.025, generations), partial(fitness, top_speed=speed, top_height=height)
        store(WEIGHTS, "ant-4x2", evolve(judged, weights, spreads, POPULATION, seed + stage).round(4).tolist())


if __name__ == "__main__":
    tyro.cli(main)
