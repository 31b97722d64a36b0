"""Improves a race's scripted SMAX team by PPO, starting from the weights that search_battles.py found."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro

from marl_wm_envs.tasks.bundled import read_json
from marl_wm_envs.tasks.smax_engine import Engine, View, engine_of
from marl_wm_envs.tasks.smax_expert import WEIGHTS, cues, scores, walks, weight_set
from marl_wm_envs.tasks.smax_maps import MAP_SIDE, RACES, Battle
from marl_wm_envs.tasks.smax_network import NETWORKS, surroundings
from marl_wm_envs.tasks.smax_patrol import norm
from search import store

BATTLES, STEPS, HORIZON = 384, 16, 100
MINIBATCHES, EPOCHS, CRITIC_ALONE = 4, 2, 12  # the last counts the first rounds
GAMMA, TRACE, CLIP, SHARPNESS = 0.995, 0.88, 0.2, 3.0
RANGES = (2.5, 5.0, 8.5, 13.0)

Weights = dict[str, dict[str, jax.Array]]


class Played(NamedTuple):
    """All start with [battles, steps]."""

    inputs: tuple[jax.Array, ...]
    masks: jax.Array
    actions: jax.Array
    decides: jax.Array
    log_chances: jax.Array
    field: jax.Array
    reward: jax.Array
    over: jax.Array
    won: jax.Array


def first_weights(battle: Battle, seed: int) -> Weights:
    rng = np.random.default_rng(seed)

    def drawn(gain: float, *shape: int) -> jax.Array:
        return jnp.array(gain * rng.normal(size=shape) / shape[0] ** 0.5)

    team = {"linear": jnp.array(read_json(WEIGHTS)[weight_set(battle)])}
    for kind, count, gain in (("move", 37, 0.5), ("attack", 12, 1.0)):
        team[f"{kind}_cues"], team[f"{kind}_surroundings"] = drawn(gain, count, 32), drawn(1, 30, 32)
        team[f"{kind}_out"] = drawn(0.01, 32)
    critic = {"unit": drawn(1, 30, 48), "bias": jnp.zeros(48), "sides": drawn(0.5, 96, 64), "out": drawn(0.1, 64)}
    return {"team": team, "critic": critic}


def field_of(view: View, battle: Battle) -> jax.Array:
    """What the critic reads, [units, 30]: each unit, and how much of each side stands within some ranges of it."""
    units, allies, types = view.state.reshape(len(view.alive), -1), battle.sizes[0], np.add(RACES[battle.race], 7)
    places, ours = units[:, 1:3] * MAP_SIDE, jnp.arange(len(units)) < allies
    within = jax.nn.sigmoid(jnp.array(RANGES) - norm(places[:, None] - places)[..., None])
    nearby = [jnp.einsum("ijr,jk->irk", within, units[:, [0, *types]] * side[:, None]) for side in (ours, ~ours)]
    own = [units[:, [0, 6, *types]], norm(places - MAP_SIDE / 2) / 10, ours]
    return jnp.column_stack([*own, *(part.reshape(len(units), -1) for part in nearby)]) * view.alive[:, None]


def value(critic: dict[str, jax.Array], field: jax.Array) -> jax.Array:
    """The two sides are equally large."""
    sides = [side.sum(-2) for side in jnp.split(jax.nn.relu(field @ critic["unit"] + critic["bias"]), 2, -2)]
    return 1 + jax.nn.relu(jnp.concatenate(sides, -1) @ critic["sides"]) @ critic["out"]


def log_chances(team: dict[str, jax.Array], inputs: tuple[jax.Array, ...], masks: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(jnp.where(masks, SHARPNESS * scores(jnp, team, *inputs), -1e9))


def of_chosen(values: jax.Array, actions: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, actions[..., None], -1)[..., 0]


def play(engine: Engine, battle: Battle, weights: Weights, running: Any, key: jax.Array) -> tuple[Any, Played, Any]:
    """Some steps of one battle and of those that follow it. Also gives the field after the last."""
    fresh, n = engine.reset(key), engine.allies

    def advance(running: Any, key: jax.Array) -> tuple[Any, Played]:
        (carry, view), step = running
        inputs = (*cues(jnp, view.observations, n), surroundings(jnp, view.observations, n))
        chances = log_chances(weights["team"], inputs, view.masks)
        actions, (idle, walk) = jax.random.categorical(key, chances), walks(jnp, view.observations, n)
        carry, after = engine.step(carry, jnp.where(idle, walk, actions))
        ours, theirs = after.alive[:n].any(), after.alive[n:].any()
        over = ~(ours & theirs) | (step + 1 == HORIZON)
        choice = inputs, view.masks, actions, view.alive[:n] & ~idle, of_chosen(chances, actions)
        going_on = jax.tree.map(partial(jnp.where, over), fresh, (carry, after))
        return (going_on, (step + 1) * ~over), Played(
            *choice, field_of(view, battle), after.reward, over, ours & ~theirs
        )

    running, played = jax.lax.scan(advance, running, jax.random.split(key, STEPS))
    return running, played, field_of(running[0][1], battle)


def loss(weights: Weights, played: Played, advantages: jax.Array, returns: jax.Array, acts: jax.Array) -> jax.Array:
    now = of_chosen(log_chances(weights["team"], played.inputs, played.masks), played.actions)
    ratios, standard = jnp.exp(now - played.log_chances), jax.nn.standardize(advantages)[..., None]
    gain = jnp.minimum(ratios * standard, ratios.clip(1 - CLIP, 1 + CLIP) * standard).mean(where=played.decides)
    return jnp.square(value(weights["critic"], played.field) - returns).mean() - acts * gain


def improve(optimiser: Any, learner: tuple[Weights, Any], played: Played, last: jax.Array, acts: float) -> Any:
    values = value(learner[0]["critic"], jnp.concatenate([played.field, last[:, None]], 1))
    errors = played.reward + GAMMA * values[:, 1:] * ~played.over - values[:, :-1]

    def trace_back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = step[0] + GAMMA * TRACE * ~step[1] * later
        return advantage, advantage

    advantages = jax.lax.scan(trace_back, jnp.zeros(BATTLES), (errors.T, played.over.T), reverse=True)[1].T
    rows = played, advantages, advantages + values[:, :-1]
    batches = jax.tree.map(lambda part: part.reshape(MINIBATCHES, -1, *part.shape[2:]), rows)

    def update(learner: tuple[Weights, Any], index: jax.Array) -> tuple[Any, None]:
        gradient = jax.grad(loss)(learner[0], *jax.tree.map(lambda part: part[index], batches), acts)
        change, state = optimiser.update(gradient, learner[1])
        return (optax.apply_updates(learner[0], change), state), None

    return jax.lax.scan(update, learner, jnp.arange(EPOCHS * MINIBATCHES) % MINIBATCHES)[0]


def main(race: str = "zerg", rounds: int = 300, seed: int = 100) -> None:
    """Trains on three units a side. The result serves the race's maps of every size."""
    battle = Battle(f"{race}_3_vs_3")
    engine, weights = engine_of(battle.map), first_weights(battle, seed)
    rate = optax.linear_schedule(2e-3, 1e-4, rounds * EPOCHS * MINIBATCHES)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
    play_all = jax.jit(jax.vmap(partial(play, engine, battle), (None, 0, 0)))
    improve_all, learner = jax.jit(partial(improve, optimiser)), (weights, optimiser.init(weights))

    first, *keys = jax.random.split(jax.random.PRNGKey(seed), (rounds + 1, BATTLES))
    running, wins = (jax.jit(jax.vmap(engine.reset))(first), jnp.zeros(BATTLES, int)), []
    for done, round_keys in enumerate(keys, 1):
        running, played, last = play_all(learner[0], running, round_keys)
        learner = improve_all(learner, played, last, float(done > CRITIC_ALONE))
        wins += np.array(played.won)[np.array(played.over)].tolist()
        if done % 20 == 0:
            print(f"round {done}: {np.mean(wins):.1%} of {len(wins)} battles won", flush=True)
            wins = []
    store(NETWORKS, race, {name: np.array(part, float).round(3).tolist() for name, part in learner[0]["team"].items()})


if __name__ == "__main__":
    tyro.cli(main)
