"""Checks a policy's actions against any of Gymnasium's spaces, also those that a TaskSpec does not support."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import ClipOutOfBoundsWrapper

from marl_wm_envs.core.env import Infos, Observations, layers
from marl_wm_envs.core.errors import ActionError
from marl_wm_envs.core.spaces import MASK_KEY, flat_bounds

ROUNDING = float(np.finfo(np.float32).eps)
MISFIT, OUT_OF_RANGE = "does not fit {space}", "is out of range for {space}"


def check_legal(
    env: ParallelEnv, actions: Any, acting: Iterable[str], observations: Observations, infos: Infos, where: str
) -> None:
    """Only values count, and not their types: a list or a float64 is as good as a float32 array."""
    if not isinstance(actions, Mapping):
        raise ActionError(f"{where}: actions must be a dict by agent, not {type(actions).__name__}")
    if unknown := [agent for agent in actions if agent not in env.possible_agents and agent not in observations]:
        raise ActionError(f"{where}: got actions for the unknown agents {unknown}")
    for agent in acting:
        info = infos.get(agent) or {}
        # Streams and views keep absent agents in the team, and ignore their actions.
        if agent not in observations or info.get("dummy") is True or info.get("alive") is False:
            continue
        if (action := actions.get(agent)) is None:
            raise ActionError(f"{where}: the action of {agent} is missing")
        seen, space = observations[agent], _action_space(env, agent)
        mask = seen[MASK_KEY] if isinstance(seen, Mapping) and MASK_KEY in seen else info.get(MASK_KEY)
        if (fault := fault_of(space, action, mask)) and _replaces_illegal(env):
            fault = fault_of(space, action, None)
        if fault and not (fault == OUT_OF_RANGE and isinstance(space, spaces.Box) and _clips_actions(env)):
            raise ActionError(f"{where}: the action {action} of {agent} {fault.format(space=space, mask=mask)}")


def _action_space(env: ParallelEnv, agent: str) -> spaces.Space | None:
    if not hasattr(env, "action_space"):
        return None
    if getattr(env.action_space, "__func__", None) is ParallelEnv.action_space:  # which only warns, and looks here
        return getattr(env, "action_spaces", {}).get(agent)
    return env.action_space(agent)


def _replaces_illegal(env: ParallelEnv) -> bool:
    return any(getattr(layer, "__dict__", {}).get("_replace_illegal") for layer in layers(env))


def _clips_actions(env: ParallelEnv) -> bool:
    """By PettingZoo's wrapper or SuperSuit's, which are there to take actions from beyond the bounds."""
    changes = [getattr(layer, "__dict__", {}).get("change_action_fn") for layer in layers(env)]
    by_supersuit = any(getattr(change, "__qualname__", "").startswith("clip_actions") for change in changes)
    return by_supersuit or any(isinstance(layer, ClipOutOfBoundsWrapper) for layer in layers(env))


def fault_of(space: spaces.Space | None, action: Any, mask: Any) -> str | None:
    """What is wrong with `action`. Of a space that is somebody's own, nothing is known."""
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return _numeric_fault(space, action, mask)
    if isinstance(space, spaces.Text):
        return None if action in space else MISFIT
    listed = isinstance(action, tuple | list) or bool(getattr(action, "ndim", 0))
    if isinstance(space, spaces.Dict):
        if not isinstance(action, Mapping) or not space.spaces.keys() <= action.keys():
            return MISFIT
        parts = [
            (part, action[key], mask.get(key) if isinstance(mask, Mapping) else None) for key, part in space.items()
        ]
    elif isinstance(space, spaces.Tuple):
        if not listed or len(action) != len(space):
            return MISFIT
        masks = mask if isinstance(mask, tuple | list) and len(mask) == len(space) else [None] * len(space)
        parts = list(zip(space, action, masks, strict=True))
    elif isinstance(space, spaces.OneOf):
        if not listed or len(action) != 2 or action[0] not in range(len(space)):
            return MISFIT
        parts = [(space[int(action[0])], action[1], None)]
    elif isinstance(space, spaces.Sequence) and not space.stack:
        if not listed:
            return MISFIT
        parts = [(space.feature_space, item, None) for item in action]
    else:
        return None
    return next(filter(None, (fault_of(*part) for part in parts)), None)


def _numeric_fault(space: spaces.Space, action: Any, mask: Any) -> str | None:
    low, high = flat_bounds(space, np.float64)
    try:
        given = np.asarray(action.tolist() if hasattr(action, "tolist") else action)  # or a tensor
    except (ValueError, TypeError, RuntimeError):
        return MISFIT
    if given.dtype.kind not in "biuf" or given.size != low.size:
        return MISFIT
    if not np.isfinite(values := given.astype(float).ravel()).all():
        return "is NaN or infinite"
    whole = not np.issubdtype(space.dtype, np.floating)
    if whole and (values != np.round(values)).any():
        return "is not a whole number"
    if ((values < low) | (values > high)).any():
        sizes = np.maximum(*(np.where(np.isfinite(bound), abs(bound), 0) for bound in (low, high)))
        slack = 0 if whole else ROUNDING * sizes + 1e-6 * np.minimum(high - low, np.maximum(sizes, 1))
        if ((values < low - slack) | (values > high + slack)).any():
            return OUT_OF_RANGE
    if mask is not None and isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "is illegal under the mask {mask}" if _is_masked(values - low, high - low + 1, mask) else None
    return None


def _is_masked(chosen: np.ndarray, counts: np.ndarray, mask: Any) -> bool:
    """`chosen` and `counts` are [axes]. The mask has a part for each axis, as a tuple or joined."""
    legal, ends = _joined(mask), counts.cumsum().astype(int)
    if len(legal) != ends[-1]:
        return False
    # Where nothing is legal, the environment still wants some action.
    parts = zip(np.split(legal, ends[:-1]), chosen, strict=True)
    return any(part.any() and not part[int(index)] for part, index in parts)


def _joined(mask: Any) -> np.ndarray:
    return np.concatenate(list(map(_joined, mask))) if isinstance(mask, tuple | list) and mask else np.ravel(mask)
