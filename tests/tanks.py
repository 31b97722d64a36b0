"""Two tanks that the rain fills and a pump empties, as a table. What each rule returns is known."""

from functools import cache

import numpy as np
import pandas as pd

from marl_wm_envs import Dataset, WorldModel, WorldModelConfig

STEPS, NAMES = 12, ["east", "west"]
COLUMNS = {"agent": "tank", "time": "step", "episode": "run", "action": "pump", "reward": "reward"}


def run(rule, episodes, seed=0, wetter=0.0, flow=1.0, leaks=False):
    """`rule` says from the levels whether to pump. None is the operator, who also sees surges and makes 30% trials."""
    rng, rows = np.random.default_rng(seed), []
    level, rain = rng.normal(0, 0.5, (episodes, 2)), rng.normal(0, 0.15, (episodes, 1))
    for step in range(STEPS):
        surge, trial = (rng.random((2, episodes, 2)) < 0.3) & np.array([leaks, rule is None])[:, None, None]
        pump = np.where(trial, rng.random(level.shape) < 0.5, (level > 1) | surge) if rule is None else rule(level)
        after = 0.9 * level + 0.3 + rain + wetter + 1.5 * surge - flow * pump + rng.normal(0, 0.05, level.shape)
        cells = {"run": np.arange(episodes)[:, None], "step": step, "tank": NAMES, "level": level}
        cells |= {"rain": rain + wetter, "pump": np.where(pump, "on", "off"), "trial": trial, "reward": -abs(after)}
        rows.append(pd.DataFrame({name: np.broadcast_to(part, level.shape).ravel() for name, part in cells.items()}))
        level, rain = after, 0.8 * rain + rng.normal(0, 0.09, rain.shape)
    return pd.concat(rows, ignore_index=True)


def true_return(rule, **plant):
    return STEPS * run(rule, 3000, 1, **plant)["reward"].mean()


def logs(episodes=200, randomised=None, **plant):
    table = run(None, episodes, **plant)
    return Dataset.from_table(table, **COLUMNS, observations="level", exogenous="rain", randomised=randomised)


@cache
def fitted(**options):
    data = logs(**options)
    return WorldModel.fit(data, WorldModelConfig(updates=400), device="cpu"), data


def above(limit, spec):
    """As a user writes it."""

    def policy(observations, infos):
        return {tank: "on" if row["level"] > limit else "off" for tank, row in spec.decode(observations).items()}

    return policy
