"""Times a step of each adapter against one of its bare simulator, on the same actions."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium_robotics import mamujoco_v1
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario
from lbforaging.foraging import ForagingEnv
from mpe2 import simple_spread_v4

from marl_wm_envs import make, record
from marl_wm_envs.core.arrays import unpack_actions

ROUNDS, EPISODES, STEPS = 61, 4, 20

Episode = Callable[[int], Callable[[Any], object]]
"""Resets with a seed, and gives the function that takes a step."""


def stepping(env: Any) -> Episode:
    def start(seed: int) -> Callable[[Any], object]:
        env.reset(seed=seed)
        return env.step

    return start


def bare_smax(name: str) -> Episode:
    """All that a caller needs from a step: observations, masks and the reward, as NumPy arrays."""
    env = HeuristicEnemySMAX(scenario=map_name_to_scenario(name))

    @jax.jit
    def advance(key: jax.Array, state: Any, actions: jax.Array) -> Any:
        key, step_key = jax.random.split(key)
        seen, state, rewards, done, _ = env.step_env(step_key, state, dict(zip(env.agents, actions, strict=True)))
        return key, state, (seen, env.get_avail_actions(state), rewards["ally_0"], done["__all__"])

    def start(seed: int) -> Callable[[Any], object]:
        carry = [jax.random.PRNGKey(seed), env.reset(jax.random.PRNGKey(seed))[1]]

        def step(actions: np.ndarray) -> object:
            *carry[:], shown = advance(*carry, actions)
            return jax.tree.map(np.asarray, shown)

        return step

    return start


def microseconds(start: Episode, episodes: list[list[Any]], seeds: list[int]) -> float:
    spent = 0.0
    for seed, actions in zip(seeds, episodes, strict=True):
        step, began = start(seed), time.process_time()
        for action in actions:
            step(action)
        spent += time.process_time() - began
    return 1e6 * spent / sum(map(len, episodes))


def main() -> None:
    plain = {"include_cfrc_ext_in_observation": False, "local_categories": [["qpos", "qvel"], ["qpos"]]}
    simulators = {
        "lbf/6x6-2p-1f-coop": stepping(ForagingEnv(2, 1, 2, 1, None, (6, 6), 1, 6, 25, True)),
        "cn/3": stepping(simple_spread_v4.parallel_env(N=3)),
        "smax/3m": bare_smax("3m"),
        "mamujoco/ant-4x2": stepping(mamujoco_v1.parallel_env("Ant", "4x2", **plain)),
    }
    print("| Task | Bare simulator, µs | Adapter, µs | Added | At most 15% |\n| --- | --- | --- | --- | --- |")
    for name, bare in simulators.items():
        env, seeds = make(name), np.random.SeedSequence(0).generate_state(2 * EPISODES)[::2].tolist()
        data = record(env, episodes=EPISODES, seed=0, max_steps=STEPS)
        joint = np.split(data.actions, data.first_steps[1:])
        dicts = [[unpack_actions(data.spec, row, [True] * len(row)) for row in rows] for rows in joint]
        theirs = dicts if name.startswith(("cn", "mamujoco")) else joint
        # In turns, so that both meet the same load on the machine.
        times = [(microseconds(bare, theirs, seeds), microseconds(stepping(env), dicts, seeds)) for _ in range(ROUNDS)]
        alone, adapted = np.median(times, 0)
        added = adapted / alone - 1
        print(f"| `{name}` | {alone:.0f} | {adapted:.0f} | {added:+.0%} | {'yes' if added <= 0.15 else '**no**'} |")


if __name__ == "__main__":
    main()
