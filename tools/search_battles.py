"""Searches the weights of the scripted SMAX team, on batches of battles in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from marl_wm_envs.tasks.bundled import read_json
from marl_wm_envs.tasks.smax_engine import engine_of
from marl_wm_envs.tasks.smax_expert import WEIGHTS, choose, weight_set
from marl_wm_envs.tasks.smax_maps import UNITS, Battle
from search import evolve, store

HORIZON, POPULATION = 100, 32
# Close in, keep together and off the walls, circle the middle while no enemy shows, and shoot the weakest.
FIRST_MOVES = [*[0] * 10, -0.3, 0, 0, 0, 0, 0, 0, 0, -0.1, 0, 0, 0.5, -0.6, 0, 0.3, 0, -0.3, -3]
FIRST_ATTACKS = [3, -1, 0, -1, -1, 0, 0, 0, 0, 0]


def main(map_name: str, generations: int = 40, battles: int = 12, resume: bool = False, seed: int = 100) -> None:
    """Searches the weights that `map_name` shares with its kind of battle. `resume` starts from the bundled ones."""
    engine, name = engine_of(map_name), weight_set(Battle(map_name))

    def play(weights: jax.Array, key: jax.Array) -> jax.Array:
        def going(loop: tuple) -> jax.Array:
            _, view, _, step = loop
            return view.alive[: engine.allies].any() & view.alive[engine.allies :].any() & (step < HORIZON)

        def advance(loop: tuple) -> tuple:
            carry, view, total, step = loop
            carry, view = engine.step(carry, choose(jnp, weights, view.observations, view.masks))
            return carry, view, total + view.reward, step + 1

        _, view, total, _ = jax.lax.while_loop(going, advance, (*engine.reset(key), jnp.zeros(()), 0))
        health = view.state.reshape(len(view.alive), -1)[: engine.allies, 0].mean()
        return total + 2 * health * ~view.alive[engine.allies :].any()  # a wide margin tells more than a win

    # One candidate at a time, so that a battle that drags on holds up few others.
    play_all = jax.jit(jax.vmap(play, (None, 0)))

    def fitness(candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        keys = jax.random.split(jax.random.PRNGKey(rng.integers(2**31)), battles)
        return np.array([play_all(weights.astype(np.float32), keys).mean() for weights in candidates])

    start = np.array(read_json(WEIGHTS)[name] if resume else [FIRST_MOVES + FIRST_ATTACKS] * len(UNITS))
    weights = evolve(fitness, start, np.geomspace(0.3, 0.15, generations), POPULATION, seed)
    store(WEIGHTS, name, weights.round(3).tolist())


if __name__ == "__main__":
    tyro.cli(main)
