"""Where the units of a scattered SMAX team walk while they see no enemy.

A unit cannot tell a dead teammate from one out of sight, and would wait for it until the time runs out. So teammates
tell each other where they stand and whether they see an enemy.
"""

from typing import Any

import numpy as np

from marl_wm_envs.tasks.smax_maps import MAP_SIDE

Array = Any  # NumPy's, or JAX's while the weights are searched

RALLY = np.array([-12, 0], np.float32)  # from the middle of the map, through which scattered enemies walk
TOGETHER = 5
ROUND = 8.5  # half the side of a square from which nearly the whole map comes into sight


def norm(vectors: Array) -> Array:
    return (vectors**2).sum(-1) ** 0.5


def patrol(xp: Any, positions: Array, steps: Array, alive: Array, engaged: Array) -> Array:
    """Joins a teammate that fights, or else gathers at the rally point, or else walks round the map with the others.

    `positions` [..., agents, 2] count from the middle. With `steps` [..., agents, moves, 2], and the flags `alive` and
    `engaged` [..., agents], they give each agent's move [..., agents].
    """
    ahead, rim = positions[..., None, :] + steps, norm(RALLY)
    centre = (positions * alive[..., None]).sum(-2, keepdims=True) / xp.maximum(alive.sum(-1), 1)[..., None, None]
    scattered = (alive & (norm(positions - centre) > TOGETHER)).any(-1)

    join = xp.where(engaged[..., None, None, :], norm(ahead[..., None, :] - positions[..., None, None, :, :]), xp.inf)
    arc, radius = abs(xp.arctan2(ahead[..., 1], -ahead[..., 0])) * rim, norm(ahead)
    gather = arc + 2 * xp.maximum(rim - radius, 0) + xp.maximum(radius - rim - 2, 0) / 2
    bearing = xp.arctan2(centre[..., 1], centre[..., 0]) + 0.5
    heading = xp.stack([xp.cos(bearing), xp.sin(bearing)], -1)
    onward = norm(ahead - (ROUND * heading / abs(heading).max(-1, keepdims=True))[..., None, :])

    cost = xp.where(scattered[..., None, None], gather, onward)
    cost = xp.where(engaged.any(-1)[..., None, None], join.min(-1), cost)
    return (cost + 100 * (abs(ahead).max(-1) > MAP_SIDE / 2 - 0.5)).argmin(-1)  # the walls kill
