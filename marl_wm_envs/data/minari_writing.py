"""Writes a Minari dataset, through Minari's own library."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.arrays import shown_mask, unpack_action
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import new_folder
from marl_wm_envs.core.spaces import MASK_KEY, unflatten
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import MARKS, Episodes
from marl_wm_envs.data.headers import HEADER_KEY, header_of
from marl_wm_envs.data.minari_reading import BY_AGENT, holding_spaces, rows_of


def write(dataset_id: str, data: Episodes, metadata: Mapping[str, Any]) -> Any:
    """Into Minari's local store. Gives the MinariDataset."""
    minari, spec = require("minari", "minari"), data.spec
    try:
        namespace = minari.dataset.minari_dataset.parse_dataset_id(dataset_id)[0]
    except (ValueError, TypeError):
        raise ConfigError(f"a Minari id is such as 'plant/logs-v0', and not {dataset_id!r}") from None
    # Minari has no place for a final observation that is unknown, so the one before stands in.
    shown = np.arange(len(data.states)) - ~data.logged_frames
    acting, actions = data.alive[data.step_frames], data.actions.reshape(data.n_transitions, spec.n_agents, -1)
    actions = np.where(acting[..., None], actions, actions.clip(*spec.action_bounds))
    seen, taken = holding_spaces(spec, data.observations[shown], actions)
    masks = [_shown_masks(spec, index, data.masks[shown]) for index in range(spec.n_agents)]
    observations = [unflatten(seen[i], data.observations[shown, i], masks[i]) for i in range(spec.n_agents)]
    decoded = [
        unpack_action(spec, i, actions[:, i]) if code else unflatten(taken[i], actions[:, i])
        for i, code in enumerate(spec.action_codes)
    ]

    def joint(parts: list[Any], kind: Any = tuple) -> Any:
        return parts[0] if spec.n_agents == 1 else kind(parts)

    notes = {HEADER_KEY: header_of(spec, metadata), "dataset_id": dataset_id, "minari_version": minari.__version__}
    with new_folder(target := minari.storage.get_dataset_path() / dataset_id) as folder:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            folder / "data", joint(seen, spaces.Tuple), joint(taken, spaces.Tuple)
        )
        storage.update_metadata(notes)
        infos = _infos(data, shown) | ({MASK_KEY: masks[0]} if spec.n_agents == 1 and masks[0] is not None else {})
        storage.update_episodes(_buffers(minari, data, joint(observations), joint(decoded), infos))
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
    return minari.MinariDataset(target / "data")


def _shown_masks(spec: TaskSpec, index: int, masks: np.ndarray) -> np.ndarray | None:
    """[frames, ...], of one agent."""
    if spec.action_codes[index] is None:
        return masks[:, index, : spec.action_counts[index]].astype(np.int8) if spec.action_counts[index] else None
    if not (spec.masked_parts and spec.action_counts[index]):
        return None
    return np.array([shown_mask(spec, index, own) for own in masks])


def _infos(data: Episodes, shown: np.ndarray) -> dict[str, Any]:
    """[frames, ...]: what Minari's own fields cannot hold. A step's values stand at the frame to which it leads."""

    def at_frames(values: np.ndarray) -> np.ndarray:
        return np.insert(values, data.first_steps, 0, axis=0)

    agents = {theirs: at_frames(getattr(data, ours)) for theirs, ours in BY_AGENT.items()} | {"alive": data.alive}
    infos: dict[str, Any] = {"logged": data.logged_frames, "block": np.repeat(data.blocks, data.lengths + 1)}
    infos |= {mark: at_frames(marks) for mark in MARKS if (marks := getattr(data, mark)) is not None}
    infos |= {} if data.spec.state_is_observations else {"state": data.states[shown]}
    return infos | {"agents": agents | ({"masks": data.masks} if data.masks.size else {})}


def _buffers(minari: Any, data: Episodes, observations: Any, actions: Any, infos: Any) -> Iterator[Any]:
    rewards, ended = data.team_rewards, data.team_ended
    for frame, step, length in zip(data.first_frames, data.first_steps, data.lengths, strict=True):
        frames, steps = slice(frame, frame + length + 1), slice(step, step + length)
        yield minari.data_collector.EpisodeBuffer(
            observations=rows_of(observations, frames),
            actions=rows_of(actions, steps),
            rewards=rewards[steps],
            terminations=ended[steps],
            truncations=~ended[steps] & (np.arange(length) == length - 1),
            infos=rows_of(infos, frames),
        )
