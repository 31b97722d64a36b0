"""jaxmarl's SMAX as two pure functions. Importing this needs the `smax` extra."""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxmarl.environments.smax import HeuristicEnemySMAX, Scenario

from marl_wm_envs.tasks.smax_maps import MAP_SIDE, RACES, STOP, UNAIMED_ACTIONS, UNITS, Battle

Carry = tuple[jax.Array, Any]
"""A random key, and jaxmarl's state."""


class View(NamedTuple):
    observations: jax.Array
    """[agents, features]"""
    masks: jax.Array
    """[agents, actions]"""
    state: jax.Array
    alive: jax.Array
    """[units], allies first."""
    reward: jax.Array


class RaceTeams:
    """Draws each unit from one race. The enemy mirrors the allies, as far as their numbers go."""

    def __init__(self, race: str, allies: int, enemies: int) -> None:
        self.types, self.allies, self.enemies = RACES[race], allies, enemies

    def generate(self, key: jax.Array) -> jax.Array:
        drawn = jax.random.choice(key, jnp.array(self.types, jnp.uint8), (max(self.allies, self.enemies),))
        return jnp.concatenate([drawn[: self.allies], drawn[: self.enemies]])


class Engine:
    def __init__(self, battle: Battle) -> None:
        self.allies, self.enemies = battle.sizes
        types = jnp.array([unit for army in battle.armies for count, unit in army for _ in range(count)], jnp.uint8)
        drawn = battle.race is not None
        self.simulator = HeuristicEnemySMAX(scenario=Scenario(types, self.allies, self.enemies, drawn, drawn))
        if battle.race:  # its own generator mixes the races, and makes extra enemies marines
            self.simulator._env.unit_type_generator = RaceTeams(battle.race, self.allies, self.enemies)
        self.flat_reset = jax.jit(lambda seed: _flattened(*self.reset(jax.random.PRNGKey(seed))))
        self.flat_step = jax.jit(lambda carry, actions: _flattened(*self.step(carry, actions)))

    def reset(self, key: jax.Array) -> tuple[Carry, View]:
        key, start_key = jax.random.split(key)
        observations, state = self.simulator.reset(start_key)
        # With the weak types that reset leaves, the step would be compiled twice.
        state = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)
        return (key, state), self._view(observations, state, jnp.zeros(()))

    def step(self, carry: Carry, actions: jax.Array) -> tuple[Carry, View]:
        (key, step_key), state, agents = jax.random.split(carry[0]), carry[1], self.simulator.agents
        actions = jnp.where(state.state.unit_alive[: self.allies], actions, STOP)
        # Not `step`, which would reset by itself and hide the last observation.
        observations, state, rewards, _, _ = self.simulator.step_env(
            step_key, state, dict(zip(agents, actions, strict=True))
        )
        return (key, state), self._view(observations, state, rewards[agents[0]])

    def _view(self, observations: dict[str, jax.Array], state: Any, reward: jax.Array) -> View:
        simulator, units = self.simulator, state.state
        masks = simulator.get_avail_actions(state)
        last_actions = UNAIMED_ACTIONS - 1 + jnp.where(units.unit_teams == 0, self.enemies, self.allies)
        # Scaled as the observations are. jaxmarl's own state lacks the last actions, and its cooldown falls for ever.
        rows = jnp.column_stack(
            [
                units.unit_health / simulator.unit_type_health[units.unit_types],
                units.unit_positions / MAP_SIDE,
                units.prev_movement_actions,
                units.prev_attack_actions / last_actions,
                jnp.clip(units.unit_weapon_cooldowns / simulator.unit_type_weapon_cooldowns[units.unit_types], 0, 1),
                jax.nn.one_hot(units.unit_types, len(UNITS)),
            ]
        )
        return View(
            jnp.stack([observations[agent] for agent in simulator.agents]),
            jnp.stack([masks[agent] for agent in simulator.agents]) > 0,
            jnp.where(units.unit_alive[:, None], rows, 0).ravel(),
            units.unit_alive,
            reward,
        )


def _flattened(carry: Carry, view: View) -> tuple[Carry, jax.Array]:
    """One array is much cheaper to fetch than five."""
    return carry, jnp.concatenate([part.ravel().astype(jnp.float32) for part in view])


@cache
def engine_of(map_name: str) -> Engine:
    """Compiled once in a process, for all copies of a battle."""
    return Engine(Battle(map_name))
