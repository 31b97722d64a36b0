"""Between PettingZoo's dicts and padded [agents, ...] arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import le
from typing import Any

import numpy as np

from marl_wm_envs.core.action_codes import MAX_COMBINATIONS, ActionCode
from marl_wm_envs.core.errors import ActionError, DataError, SpaceError
from marl_wm_envs.core.legality import fault_of
from marl_wm_envs.core.spaces import MASK_KEY, flatten, unflatten, widened
from marl_wm_envs.core.spec import TaskSpec

LARGEST = 1e37


def checked_batch(spec: TaskSpec, observations: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[batch, agents, ...] arrays that a network can read. The observations have the task's precision."""
    observations, masks = np.asarray(observations, float), np.asarray(masks, bool)
    needed = (spec.n_agents, max(spec.observation_sizes))
    if observations.shape[1:] != needed or masks.shape != (len(observations), *spec.full_masks.shape):
        raise DataError(
            f"observations of shape {observations.shape} and masks of shape {masks.shape} do not fit this agent, "
            f"which needs a batch of {needed} and of {spec.full_masks.shape}"
        )
    if not (finite := np.isfinite(observations).all((0, 2))).all():
        raise DataError(f"the observation of {spec.agents[finite.argmin()]} holds NaN or an infinite value")
    masks = masks & spec.full_masks
    masks |= spec.full_masks & ~masks.any(-1, keepdims=True)  # an agent that has left may have no legal action
    return readable(spec, observations), masks


def readable(spec: TaskSpec, observations: np.ndarray) -> np.ndarray:
    """In the task's precision. However wild a reading is, no sum of a few overflows."""
    return observations.clip(-LARGEST, LARGEST).astype(spec.dtype)


def pack_observations(
    spec: TaskSpec, observations: Mapping[str, Any], infos: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Observations [agents, features] and masks [agents, actions]. An absent agent has zeros and a full mask."""
    packed = np.zeros((spec.n_agents, max(spec.observation_sizes)), spec.dtype)
    masks = spec.full_masks.copy()
    for index, agent in enumerate(spec.agents):
        if agent not in observations:
            continue
        observation, space = observations[agent], spec.observation_spaces[agent]
        holder = observation if isinstance(observation, Mapping) and MASK_KEY in observation else infos.get(agent, {})
        try:
            packed[index, : spec.observation_sizes[index]] = flatten(space, observation, spec.dtype)
            mask, code = holder.get(MASK_KEY), spec.action_codes[index]
            mask = mask if mask is None or code is None else code.joined_mask(mask)
            if (count := spec.action_counts[index]) and mask is not None:
                masks[index, :count] = np.reshape(mask, count) if code is None else code.encode_masks(mask)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise DataError(f"the observation or mask of {agent} does not fit its space {space}: {error}") from error
        if code is not None and mask is not None:
            check_can_mask(code, mask, agent)
    return packed, masks


def check_can_mask(code: ActionCode, masks: np.ndarray, agent: str) -> None:
    """Scores have no mask, and a model that dropped one would let a learner break the task's rules."""
    if not code.is_index and not masks.all():
        raise SpaceError(
            f"the action of {agent} is masked, which needs parts that are all discrete, with at most "
            f"{MAX_COMBINATIONS} combinations, and not {code.source}"
        )


def shown_mask(spec: TaskSpec, index: int, masks: np.ndarray) -> np.ndarray | None:
    """The mask of one agent among `masks` [agents, actions] with its parts' joined, if its environment gives one."""
    count, code = spec.action_counts[index], spec.action_codes[index]
    if code is None or not count:
        return masks[index, :count].astype(np.int8) if count else None
    # Trainers that take such an action often fail on its mask, so there is none unless the task has one.
    own = masks[index, :count]
    return code.decode_mask(own).astype(np.int8) if spec.masked_parts or not own.all() else None


def mask_info(spec: TaskSpec, index: int, mask: np.ndarray | None) -> dict[str, Any]:
    """The info that holds a `shown_mask`."""
    code = spec.action_codes[index]
    return {} if mask is None else {MASK_KEY: mask if code is None else code.split_mask(mask)}


def unpack_observations(
    spec: TaskSpec, observations: np.ndarray, masks: np.ndarray, shown: Sequence[bool] | np.ndarray
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """New observation and info dicts for the `shown` [agents], from [agents, features] and [agents, actions]."""
    unpacked, infos = {}, {}
    for index, agent in enumerate(spec.agents):
        if shown[index]:
            mask = shown_mask(spec, index, masks)
            unpacked[agent] = unflatten(spec.observation_spaces[agent], observations[index], mask)
            infos[agent] = mask_info(spec, index, mask)
    return unpacked, infos


def pack_actions(
    spec: TaskSpec, actions: Mapping[str, Any], alive: np.ndarray, masks: np.ndarray, where: str
) -> np.ndarray:
    """The checked joint action of the `alive` [agents]. Actions of agents that have left are ignored."""
    if type(actions) is dict and (plain := _plainly_right(spec, actions, alive, masks)) is not None:
        return plain
    if not isinstance(actions, Mapping):
        raise ActionError(f"{where}: actions must be a dict by agent, not {type(actions).__name__}")
    if unknown := [agent for agent in actions if agent not in spec.action_spaces]:
        raise ActionError(f"{where}: got actions for the unknown agents {unknown}")
    packed = np.zeros((spec.n_agents, max(spec.action_sizes)))
    for index in np.flatnonzero(alive).tolist():
        agent, size = spec.agents[index], spec.action_sizes[index]
        if actions.get(agent) is None:
            raise ActionError(f"{where}: the action of {agent} is missing")
        if (code := spec.action_codes[index]) is not None:
            if fault := fault_of(code.source, actions[agent], None):
                raise ActionError(f"{where}: the action {actions[agent]} of {agent} {fault.format(space=code.source)}")
            packed[index, :size] = code.encode(flatten(code.source, actions[agent], np.float64))
            continue
        try:
            packed[index, :size] = np.asarray(actions[agent], np.float64).reshape(size)
        except (ValueError, TypeError) as error:
            raise ActionError(
                f"{where}: the action {actions[agent]!r} of {agent} does not fit {spec.action_spaces[agent]}"
            ) from error
    check_actions(spec, packed[None], alive[None], masks[None], lambda _: where)
    return packed.reshape(spec.action_shape).astype(spec.action_dtype)


def _plainly_right(spec: TaskSpec, actions: dict[str, Any], alive: np.ndarray, masks: np.ndarray) -> np.ndarray | None:
    """The joint action if it needs no conversion and has no fault. The full check costs as much as a cheap step."""
    if any(spec.action_codes) or not actions.keys() <= spec.action_spaces.keys():
        return None
    packed: np.ndarray = np.zeros(spec.action_shape, spec.action_dtype)
    for index, (agent, acts) in enumerate(zip(spec.agents, alive.tolist(), strict=True)):
        if not acts:
            continue
        action, count, size = actions.get(agent), spec.action_counts[index], spec.action_sizes[index]
        if packed.ndim == 1 and isinstance(action, int | np.integer):
            if not (0 <= (chosen := int(action) - spec.action_starts[index]) < count and masks[index, chosen]):
                return None
            packed[index] = action
        elif not count and type(action) is np.ndarray and action.shape == (size,) and action.dtype == packed.dtype:
            packed[index, :size] = action
        else:
            return None
    if packed.ndim == 1:
        return packed
    values, (low, high) = packed.ravel().tolist(), spec.action_bounds.reshape(2, -1).tolist()  # too few for NumPy
    inside = all(map(le, low, values)) and all(map(le, values, high)) and math.isfinite(sum(values))
    return packed if inside else None


def unpack_actions(spec: TaskSpec, actions: np.ndarray, acting: Sequence[bool] | np.ndarray) -> dict[str, Any]:
    rows = actions.reshape(spec.n_agents, -1)
    return {agent: unpack_action(spec, index, rows[index]) for index, agent in enumerate(spec.agents) if acting[index]}


def unpack_action(spec: TaskSpec, index: int, action: np.ndarray) -> Any:
    """One agent's `action` [..., size or more] as its environment takes it. Each array keeps the leading axes."""
    code = spec.action_codes[index]
    return unflatten(spec.action_spaces[spec.agents[index]], action if code is None else code.decode(action))


def check_actions(
    spec: TaskSpec,
    actions: np.ndarray,
    alive: np.ndarray,
    masks: np.ndarray,
    where: Callable[[int], str],
    error: type[Exception] = ActionError,
) -> None:
    """Raise for the first bad action of a live agent in `actions` [rows, agents, ...]; `where` names its row."""
    actions = actions.reshape(len(actions), spec.n_agents, -1)
    discrete = np.array(spec.action_counts) > 0
    used = np.arange(actions.shape[2]) < np.array(spec.action_sizes)[:, None]
    lowest, highest = widened(spec.action_bounds, 1e-6)  # float32 bounds against float64 actions

    def refuse(bad: np.ndarray, cause: str) -> None:
        if (bad & alive).any():
            row, index = np.argwhere(bad & alive)[0]
            agent, value = spec.agents[index], actions[row, index, : spec.action_sizes[index]]
            shown, mask = f"{value[0]:g}" if discrete[index] else value, masks[row, index]
            if spec.action_codes[index] and "{mask}" in cause:
                shown, mask = unpack_action(spec, index, value), shown_mask(spec, index, masks[row])
            cause = cause.format(space=spec.flat_action_spaces[index], mask=np.asarray(mask, int))
            raise error(f"{where(row)}: the action {shown} of {agent} is {cause}")

    refuse((~np.isfinite(actions) & used).any(-1), "NaN or infinite")
    refuse(discrete & (actions[..., 0] != np.round(actions[..., 0])), "not a whole number")
    refuse((((actions < lowest) | (actions > highest)) & used).any(-1), "out of range for {space}")
    if discrete.any():
        chosen = np.where(alive & discrete, actions[..., 0] - spec.action_bounds[0, :, 0], 0).astype(np.int64)
        legal = np.take_along_axis(masks, chosen[..., None], -1)[..., 0].astype(bool)
        refuse(discrete & ~legal, "illegal under the mask {mask}")
