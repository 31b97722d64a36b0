"""A scripted SMAX team. Each unit weighs a few tactical cues, with weights that tools/search_battles.py found."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.tasks.bundled import read_json
from marl_wm_envs.tasks.smax_maps import MAP_SIDE, UNAIMED_ACTIONS, UNITS, Battle, smax_spec
from marl_wm_envs.tasks.smax_network import NETWORKS, corrections, surroundings
from marl_wm_envs.tasks.smax_patrol import RALLY, Array, norm, patrol

WEIGHTS = "battle_weights.json"
STEP_SECONDS = 0.5
# By unit type: speed, range, sight, health, damage and seconds between shots.
TRAITS = np.array(
    [
        (3.15, 5, 9, 45, 9, 0.61),
        (2.25, 6, 10, 125, 10, 1.07),
        (4.13, 6, 10, 160, 13, 1.87),
        (3.15, 2, 9, 150, 8, 0.86),
        (4.13, 2, 8, 35, 5, 0.5),
        (3.15, 5, 9, 80, 12, 0.59),
    ],
    np.float32,
)
DIRECTIONS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0), (0, 0)], np.float32)
FAR = 99.0

Weights = Mapping[str, Array]
"""`linear` [unit types, cues], and those of a correcting network where there is one."""


def weight_set(battle: Battle) -> str:
    """The searched map whose weights a battle uses: the nearest in size among those with its kind of units."""

    def kind(some: Battle) -> str | bool:
        return some.race or any(UNITS[unit] in ("stalker", "zealot") for _, unit in some.armies[0])

    searched = [other for other in map(Battle, read_json(WEIGHTS)) if kind(other) == kind(battle)]
    return min(searched, key=lambda other: abs(other.sizes[0] - battle.sizes[0])).map


def cues(xp: Any, observations: Array, n_enemies: int) -> tuple[Array, Array]:
    """From observations [..., features]: [..., moves, cues] and [..., enemies, cues]. `xp` is numpy or jax.numpy."""
    own, units = observations[..., -10:], observations[..., :-10].reshape(*observations.shape[:-1], -1, 13)
    speed, reach, sight, full_health, hit, reload = xp.moveaxis(own[..., None, 4:] @ TRAITS, -1, 0)
    health, busy = own[..., :1], (own[..., 3:4] * reload > STEP_SECONDS - 0.1) * 1.0
    their_speed, their_reach, _, their_health, damage, their_reload = xp.moveaxis(units[..., 7:] @ TRAITS, -1, 0)
    offsets, power = units[..., 1:3] * sight[..., None], damage / xp.maximum(their_reload, 0.1) / 15
    friends, foes = slice(None, -n_enemies), slice(-n_enemies, None)
    seen = units[..., 0] > 0
    engaged, company = seen[..., foes].any(-1, keepdims=True) * 1.0, seen[..., friends].any(-1, keepdims=True) * 1.0

    def least(values: Array, valid: Array) -> Array:
        return xp.where(valid, values, FAR).min(-1, initial=FAR)

    steps = DIRECTIONS * (STEP_SECONDS * speed)[..., None]
    gaps = norm(offsets[..., None, :, :] - steps[..., None, :])  # [..., moves, units]
    visible = seen[..., None, :]
    nearest = least(gaps[..., foes], visible[..., foes])

    def danger(lead: float) -> Array:
        margins = (their_reach + lead * their_speed)[..., None, foes] - gaps[..., foes]
        return (power[..., None, foes] * (1 + xp.tanh(margins)) / 2).sum(-1)

    apart = norm(offsets[..., friends, None, :] - offsets[..., None, foes, :])  # [..., friends, foes]
    distance, friendly = gaps[..., -1, foes], seen[..., friends, None]
    foremost = (seen[..., foes] & ~(friendly & (apart < distance[..., None, :])).any(-2)).any(-1, keepdims=True) * 1.0
    hit_points = (units[..., 0] * their_health)[..., foes] / 100
    weakest = seen[..., foes] & (hit_points <= least(hit_points, seen[..., foes])[..., None])
    crowd = xp.maximum(seen[..., friends].sum(-1, keepdims=True), 1)
    spread = (gaps * visible)[..., friends].sum(-1) / crowd
    outward = own[..., None, 1:3] * MAP_SIDE - MAP_SIDE / 2
    radius, wall = norm(outward + steps), MAP_SIDE / 2 - abs(outward + steps).max(-1)
    circling = (outward[..., 0] * steps[..., 1] - outward[..., 1] * steps[..., 0]) / (norm(outward) + 1)
    following = (units[..., None, friends, 3:5].sum(-2) * DIRECTIONS).sum(-1) / crowd
    # A scattered team gathers first. Wounds are its only memory that the fight has begun.
    unhurt = (health > 0.999) & (~seen | (units[..., 0] > 0.999))[..., friends].all(-1, keepdims=True)
    missing = (gaps[..., -1, friends] + FAR * ~seen[..., friends] > 7).sum(-1, keepdims=True)
    gathering = (unhurt & (3 * missing > seen.shape[-1] - n_enemies)) * 1.0
    rally = norm(outward + steps - RALLY) * gathering
    now, soon, hurt, idle = danger(0), danger(STEP_SECONDS), 1 - health, (1 - engaged) * (1 - gathering)
    might = power * units[..., 0] * their_health
    ours = might[..., friends].sum(-1, keepdims=True) + health * full_health * hit / xp.maximum(reload, 0.1) / 15
    odds = engaged * (
        2 * might[..., foes].sum(-1, keepdims=True) / (might[..., foes].sum(-1, keepdims=True) + ours + 1) - 1
    )
    their_nearest = (least(apart, seen[..., None, foes]) * seen[..., friends]).sum(-1, keepdims=True) / crowd
    lead = engaged * company * xp.tanh((their_nearest - nearest[..., -1:]) / 2)
    moves = xp.stack(
        xp.broadcast_arrays(
            *(cue * mood for cue in (now, soon, nearest) for mood in (1, busy, hurt, hurt * foremost, odds, lead)),
            abs(nearest - reach),
            least(gaps[..., foes], weakest[..., None, :]),
            spread * engaged,
            spread * idle,
            spread * odds,
            norm(steps) * engaged,
            rally * engaged,
            rally * (1 - engaged),
            nearest * gathering,
            xp.minimum(radius, 11) * gathering,
            company * xp.minimum(least(gaps[..., friends], visible[..., friends]), 3),
            radius * engaged,
            radius * idle,
            radius**2 / 16 * idle,
            circling * engaged,
            circling * idle,
            following * idle,
            xp.maximum(4 - wall, 0),
            xp.maximum(1 - wall, 0) * 10,
        ),
        -1,
    )
    order = xp.arange(n_enemies)
    aimed = xp.round(units[..., friends, 5:6] * (UNAIMED_ACTIONS - 1 + n_enemies)) == UNAIMED_ACTIONS + order
    covering = friendly & (apart < their_reach[..., friends, None])
    ahead = (covering & (apart < distance[..., None, :])).sum(-2)
    overkill = ahead * hit >= hit_points * 100 - 0.1
    attacks = xp.stack(
        xp.broadcast_arrays(
            xp.ones_like(distance),
            busy,
            hurt * foremost,
            odds,
            overkill * 1.0,
            hit_points,
            units[..., foes, 0],
            distance / 5,
            power[..., foes],
            order / n_enemies,
            aimed.sum(-2) / 2,
            covering.sum(-2) / 2,
        ),
        -1,
    )
    return moves - moves[..., -1:, :], attacks


def scores(xp: Any, weights: Weights, moves: Array, attacks: Array, around: Array) -> Array:
    """[..., actions], from the results of `cues` and `surroundings`."""
    own, count = (around[..., 4:10] @ weights["linear"])[..., None, :], moves.shape[-1]
    linear = xp.concatenate([(moves * own[..., :count]).sum(-1), (attacks * own[..., count:]).sum(-1)], -1)
    return linear + corrections(xp, weights, moves, attacks, around) if len(weights) > 1 else linear


def walks(xp: Any, observations: Array, n_enemies: int) -> tuple[Array, Array]:
    """For a team [..., agents, features] that starts scattered: who lives and sees no enemy, and where each walks."""
    own = observations[..., -10:]
    alive, engaged = own[..., 0] > 0, (observations[..., -10 - 13 * n_enemies : -10 : 13] > 0).any(-1)
    steps = DIRECTIONS * STEP_SECONDS * (own[..., 4:] @ TRAITS[:, 0])[..., None, None]
    return alive & ~engaged, patrol(xp, (own[..., 1:3] - 0.5) * MAP_SIDE, steps, alive, engaged)


def choose(xp: Any, battle: Battle, weights: Weights, observations: Array, masks: Array) -> Array:
    """`observations` [..., agents, features] and `masks` [..., agents, actions] to actions [..., agents]."""
    n_enemies = masks.shape[-1] - UNAIMED_ACTIONS
    rated = scores(xp, weights, *cues(xp, observations, n_enemies), surroundings(xp, observations, n_enemies))
    best = xp.where(masks, rated, -xp.inf).argmax(-1)
    return xp.where(*walks(xp, observations, n_enemies), best) if battle.race else best


class SmaxExpert(BatchPolicy):
    def __init__(self, battle: Battle) -> None:
        super().__init__(smax_spec(battle))
        stored = read_json(NETWORKS).get(battle.race) or {"linear": read_json(WEIGHTS)[weight_set(battle)]}
        self.battle, self.weights = battle, {name: np.array(values, np.float32) for name, values in stored.items()}

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return choose(np, self.battle, self.weights, observations, masks)
