"""Searches the weights of the scripted SMAX team, on batches of battles in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from marl_wm_envs.tasks.bundled import read_json
from marl_wm_envs.tasks.smax_engine import engine_of
from marl_wm_envs.tasks.smax_expert import WEIGHTS, choose
from marl_wm_envs.tasks.smax_maps import UNITS, Battle
from search import evolve, store

HORIZON, POPULATION = 70, 40
# For each map: the one whose weights it starts from, its generations, and the battles that judge a candidate.
PLAN = {
    "3m": (None, 30, 16),
    "zerg_3_vs_3": ("3m", 40, 16),
    "zerg_4_vs_4": ("zerg_3_vs_3", 30, 16),
    "2s3z": (None, 20, 8),
    "protoss_4_vs_4": ("2s3z", 20, 12),
    "terran_4_vs_4": ("zerg_4_vs_4", 20, 12),
}
# Gather, close in unless outnumbered, keep off the walls, circle while no enemy shows, and shoot the weakest.
FIRST_MOVES = [*[0] * 12, -0.3, 0, 0, 0, 0.5, 0.3, 0, 0, -0.1, -0.2, 0, 0, -0.5, -1, 1, 1]
FIRST_MOVES += [0, 0, 0.5, -0.6, 0, 0.3, 0, -0.3, -3]
FIRST_ATTACKS = [3, -1, 0, 0, -1, -1, -1, 0, 0.5, 0, 0, 0]


def search(map_name: str, parent: str | None, generations: int, battles: int, seed: int) -> None:
    engine = engine_of(map_name)

    def play(weights: jax.Array, starts: tuple) -> jax.Array:
        """One battle after another in a single loop, so that a long one holds up no other candidate."""

        def advance(loop: tuple) -> tuple:
            (carry, view), total, step, done = loop
            actions = choose(jnp, Battle(map_name), {"linear": weights}, view.observations, view.masks)
            carry, view = engine.step(carry, actions)
            ours, theirs = view.alive[: engine.allies].any(), view.alive[engine.allies :].any()
            health = view.state.reshape(len(view.alive), -1)[: engine.allies, 0].mean()
            total += view.reward + (1.5 * health - 0.6) * (ours & ~theirs)  # the margin tells more than the win
            over = ~(ours & theirs) | (step + 1 == HORIZON)
            battle = jax.tree.map(lambda new, old: jnp.where(over, new[done + 1], old), starts, (carry, view))
            return battle, total, (step + 1) * ~over, done + over

        first = jax.tree.map(lambda leaf: leaf[0], starts)
        return jax.lax.while_loop(lambda loop: loop[-1] < battles, advance, (first, jnp.zeros(()), 0, 0))[1] / battles

    @jax.jit
    def play_all(candidates: jax.Array, key: jax.Array) -> jax.Array:
        return jax.vmap(play, (0, None))(candidates, jax.vmap(engine.reset)(jax.random.split(key, battles + 1)))

    def fitness(candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.array(play_all(candidates.astype(np.float32), jax.random.PRNGKey(rng.integers(2**31))))

    start = np.array(read_json(WEIGHTS)[parent] if parent else [FIRST_MOVES + FIRST_ATTACKS] * len(UNITS))
    if parent == "3m":  # whose other rows were never used
        start[1:] = start[0]
    elif map_name.startswith("terran"):
        start[:2] = start[UNITS.index("hydralisk")]
    weights = evolve(fitness, start, np.geomspace(0.3, 0.15, generations), POPULATION, seed, pace=0.6)
    store(WEIGHTS, map_name, weights.round(3).tolist())


def main(maps: tuple[str, ...] = tuple(PLAN), seed: int = 100) -> None:
    for map_name in maps:
        print(map_name, flush=True)
        search(map_name, *PLAN[map_name], seed)


if __name__ == "__main__":
    tyro.cli(main)
