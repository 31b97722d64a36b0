"""A small network that corrects the scripted SMAX team's scores. tools/refine_battles.py trains it."""

from collections.abc import Mapping
from typing import Any

from marl_wm_envs.tasks.smax_patrol import Array, norm

NETWORKS = "battle_networks.json"


def surroundings(xp: Any, observations: Array, n_enemies: int) -> Array:
    """[..., features] to [..., 30]: the unit itself, and sums over the teammates and the enemies that it sees."""
    units = observations[..., :-10].reshape(*observations.shape[:-1], -1, 13)
    near = (units[..., :1] > 0) * (1 - norm(units[..., 1:3]))[..., None]
    each = xp.concatenate([units[..., :1], near, near**3, units[..., 6:]], -1)
    sums = each[..., :-n_enemies, :].sum(-2), each[..., -n_enemies:, :].sum(-2)
    return xp.concatenate([observations[..., -10:], *sums], -1)


def corrections(xp: Any, weights: Mapping[str, Array], moves: Array, attacks: Array, around: Array) -> Array:
    """[..., actions], from the cues of each move and attack, and the result of `surroundings`."""
    parts = []
    for kind, cues in (("move", moves), ("attack", attacks)):
        hidden = cues @ weights[f"{kind}_cues"] + (around @ weights[f"{kind}_surroundings"])[..., None, :]
        parts.append(xp.maximum(hidden, 0) @ weights[f"{kind}_out"])
    return xp.concatenate(parts, -1)
