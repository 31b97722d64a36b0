"""Small models of the toys, fitted once for all tests."""

from functools import cache

from marl_wm_envs import WorldModel, WorldModelConfig, make, record
from toys import Coin, Corridor, Delayed, Drift, Ledge, Mixed

ENVS = {
    "corridor": Corridor,
    "drift": Drift,
    "mixed": Mixed,
    "ledge": Ledge,
    "coin": Coin,
    "delayed": Delayed,
    "navigation": lambda: make("cn/2"),
    "foraging": lambda: make("lbf/5x5-2p-1f"),
}


def tiny(**changes):
    return WorldModelConfig(
        **{"members": 3, "width": 16, "feedforward": 32, "pair_width": 16, "history": 1, "updates": 500} | changes
    )


@cache
def logs(name, episodes=400):
    """Of random play."""
    return record(ENVS[name](), None, episodes, seed=0)


@cache
def model(name, **changes):
    return WorldModel.fit(logs(name), tiny(**changes), device="cpu")


@cache
def barely_fitted(name):
    """For promises that must hold however little was learned."""
    return WorldModel.fit(logs(name, 30), tiny(updates=3), device="cpu")


@cache
def latent(name):
    """Barely fitted, too."""
    return WorldModel.fit(logs(name, 30), tiny(updates=50), dynamics="latent", device="cpu")


def always(**actions):
    """A policy that repeats one action for each agent."""
    return lambda observations, infos: {agent: actions[agent] for agent in observations}
