"""Plays many episodes of a real task side by side. A policy that runs on plain torch is far faster on a batch."""

from contextlib import ExitStack, closing

import numpy as np

from marl_wm_envs import make
from marl_wm_envs.core.arrays import pack_observations, unpack_actions
from marl_wm_envs.core.policy import BatchPolicy

SIDE_BY_SIDE = 100


def returns_of(task: str, policy: BatchPolicy, seeds: list[int]) -> np.ndarray:
    """[episodes]: the team's return from each seed of the task, counted as `evaluate` counts it."""
    spec, episodes, returns = policy.spec, len(seeds), np.zeros(len(seeds))
    with ExitStack() as stack:
        envs = [stack.enter_context(closing(make(task))) for _ in range(min(episodes, SIDE_BY_SIDE))]
        for first in range(0, episodes, len(envs)):
            playing, memory = dict(zip(range(first, episodes), envs, strict=False)), None
            seen = [pack_observations(spec, *env.reset(seed=seeds[episode])) for episode, env in playing.items()]
            while playing:
                actions, memory = policy.act_with_memory(*map(np.stack, zip(*seen, strict=True)), memory)
                seen, rows = [], []
                for row, (episode, env) in enumerate(list(playing.items())):
                    chosen = unpack_actions(spec, actions[row], [agent in env.agents for agent in spec.agents])
                    observations, rewards, _, _, infos = env.step(chosen)
                    returns[episode] += np.mean([rewards[agent] for agent in chosen])
                    if env.agents:
                        seen.append(pack_observations(spec, observations, infos))
                        rows.append(row)
                    else:
                        del playing[episode]
                memory = None if memory is None else memory[rows]
    return returns
