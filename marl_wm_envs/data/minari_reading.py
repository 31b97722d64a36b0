"""Reads Minari's datasets, through Minari's own library. A team's spaces have a part for each agent."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.adapters import limit_among, paired_keys
from marl_wm_envs.core.arrays import check_can_mask
from marl_wm_envs.core.errors import DataError, FileFormatError, MarlWmError, is_out_of_memory
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import PathLike, check_fits_memory, expanded, read_json
from marl_wm_envs.core.spaces import MASK_KEY, check_observation_space, flatten, unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents, joined_state_space, padded
from marl_wm_envs.data import reading
from marl_wm_envs.data.episodes import MARKS
from marl_wm_envs.data.headers import stored_header
from marl_wm_envs.data.observed_spaces import holding
from marl_wm_envs.data.precision import in_double_precision

METADATA = "metadata.json"
PEAK_WHILE_READING = 6  # times the frames' size: as Minari gives them, in float64, and padded
BY_AGENT = {"rewards": "rewards", "terminations": "terminated", "truncations": "truncated"}
"""Minari's names and ours. Under "agents", the infos hold these for each agent."""


def find(path: Path) -> Path | None:
    """The folder of a Minari dataset's files, if `path` is that or the one above it."""
    for folder in (path / "data", path):
        if (folder / METADATA).is_file() and b'"minari_version"' in (folder / METADATA).read_bytes():
            return folder
    return None


def located(source: PathLike) -> Path:
    """The same, also from the id of a dataset in Minari's local store."""
    store = require("minari.storage", "minari").get_dataset_path()
    if (folder := find(expanded(source)) or find(store / source)) is None:
        raise FileNotFoundError(
            f"{source} is neither a Minari dataset's folder nor an id in {store}: see minari.download_dataset"
        )
    return folder


def read(source: Any, task: TaskSpec | None) -> dict[str, Any]:
    """The fields of a Dataset, from a MinariDataset or the folder that `find` gives."""
    minari, name = require("minari", "minari"), source if isinstance(source, Path) else source.id
    try:
        if isinstance(source, Path):
            # Without them, Minari would import and run whatever environment the file names.
            if not {"observation_space", "action_space"} <= set(read_json(source / METADATA)):
                raise FileFormatError(
                    f"{source} does not hold its spaces. If you trust it, open it with minari.load_dataset, which "
                    "runs the environment that it names, and pass that to Dataset.from_minari"
                )
            source = minari.MinariDataset(source)
        return _fields(name, source, task)
    except (MarlWmError, PermissionError):
        raise
    except (OSError, KeyError, ValueError, TypeError, IndexError, AssertionError, NotImplementedError) as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        raise FileFormatError(f"{name} is cut off, damaged or not a Minari dataset: {error!r}") from error


def _fields(name: PathLike, source: Any, task: TaskSpec | None) -> dict[str, Any]:
    if not source.total_episodes:
        raise DataError(f"{name}: the dataset is empty")
    seen, taken = source.observation_space, source.action_space
    spec, metadata = stored_header(source.storage.metadata)
    keys = paired_keys(seen, taken)
    for space in _by_agent(seen, keys):
        check_observation_space(space, f"the observation in {name}")
    if keys:
        by_agent = infos["agents"]["rewards"] if _is_ours(infos := source[0].infos or {}) else source[0].rewards
        keys = keys if np.shape(by_agent)[1:] == (len(keys),) and len(keys) > 1 else []
    agents = keys if keys and isinstance(taken, spaces.Dict) else default_agents(len(keys) or 1)
    own_seen, own_taken = (_by_agent(space, keys) for space in (seen, taken))
    found = spec or TaskSpec(
        agents,
        dict(zip(agents, own_seen, strict=True)),
        dict(zip(agents, own_taken, strict=True)),
        joined_state_space(own_seen),
        horizon=1,
        name=source.env_spec.id if source.env_spec else source.id,
        state_is_observations=True,
    )
    check_fits_memory(name, int(source.total_steps) * found.frame_bytes, PEAK_WHILE_READING)
    limit = source.env_spec and limit_among([vars(source.env_spec), source.env_spec.kwargs])
    theirs = list(source.iterate_episodes())
    teams_limit = (limit or reading.piled_up_length(np.array(list(map(len, theirs))))) if keys else None
    episodes = [_episode(episode, found, keys, teams_limit) for episode in theirs]
    fields = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    fields.setdefault("blocks", np.arange(len(episodes)))
    if spec is None:
        found = _fitted(name, found, fields, limit)
        metadata = {"minari": source.id} | _without_ignored_masks(found, fields)
    fields.setdefault("states", found.join(fields["observations"]))
    fields["actions"] = fields["actions"].reshape(-1, *found.action_shape)
    task = task.without_state() if task and found.state_is_observations and not task.state_is_observations else task
    return fields | {"spec": reading.adopted(name, found, task, int(fields["lengths"].max())), "metadata": metadata}


def _is_ours(infos: Mapping[str, Any]) -> bool:
    """By its infos, since Minari drops our header when it combines datasets."""
    return {"agents", "logged", "block"} <= set(infos)


def _by_agent(value: Any, keys: list[Any]) -> list[Any]:
    return [value[key] for key in keys] or [value]


def _episode(episode: Any, spec: TaskSpec, keys: list[Any], teams_limit: int | None) -> dict[str, np.ndarray]:
    """Its rows of a Dataset's arrays, in float64."""
    steps, infos = len(episode.rewards), episode.infos or {}
    seen, actions = _by_agent(episode.observations, keys), []
    for index, (agent, given) in enumerate(zip(spec.agents, _by_agent(episode.actions, keys), strict=True)):
        values, code = flatten(spec.action_spaces[agent], given, np.float64, (steps,)), spec.action_codes[index]
        if code is not None and not code.holds(values).all():
            raise DataError(f"episode {episode.id}: an action of {agent} does not fit {code.source}")
        actions.append(values if code is None else code.encode(values))
    flat = [
        flatten(spec.observation_spaces[a], own, float, (steps + 1,)) for a, own in zip(spec.agents, seen, strict=True)
    ]
    arrays = {"observations": padded(flat), "lengths": np.array([steps]), "has_final": np.array([True])}
    if _is_ours(infos):
        arrays |= {ours: infos["agents"][theirs][1:] for theirs, ours in BY_AGENT.items()}
        arrays |= {key: infos["agents"][key] for key in ("alive", "masks") if key in infos["agents"]}
        arrays |= {mark: infos[mark][1:] for mark in MARKS if mark in infos}
        arrays |= {"has_final": infos["logged"][-1:], "blocks": infos["block"][:1]}
        arrays |= {"states": infos["state"].copy()} if "state" in infos else {}
        for key in {"observations", "states"} & set(arrays):
            arrays[key][~infos["logged"]] = 0
    else:
        arrays |= _outcomes(episode, spec.n_agents, steps == teams_limit)
    if "masks" not in arrays:
        arrays["masks"] = _masks(spec, seen, infos if not keys else {}, steps + 1)
    return arrays | {"actions": padded(actions) * arrays["alive"][:-1, :, None]}


def _outcomes(episode: Any, agents: int, is_teams_limit: bool) -> dict[str, np.ndarray]:
    """Flags that stop nobody are ignored, and an episode that stops without one was cut short."""
    steps = len(episode.rewards)
    rewards, ended, cut = (
        np.broadcast_to(np.reshape(getattr(episode, name), (steps, -1)), (steps, agents)) for name in BY_AGENT
    )
    ended, cut = ended != 0, cut != 0
    if is_teams_limit and not cut[-1].any():  # as in FromGymnasium
        ended[-1] = False
    leaves = (ended | cut) & ~(ended | cut).all(1, keepdims=True)
    leaves[-1] = True
    acting = np.arange(steps)[:, None] <= leaves.argmax(0)
    last = np.arange(steps)[:, None] == leaves.argmax(0)
    return {
        "alive": np.vstack([acting, acting[-1] & ~ended[-1]]),
        "rewards": np.where(acting, rewards, 0),
        "terminated": last & ended,
        "truncated": last & ~ended,
    }


def _masks(spec: TaskSpec, seen: list[Any], infos: Mapping[str, Any], frames: int) -> np.ndarray:
    """[frames, agents, actions]"""
    masks = np.tile(spec.full_masks, (frames, 1, 1))
    for index, (own, code) in enumerate(zip(seen, spec.action_codes, strict=True)):
        given = (own if isinstance(own, Mapping) and MASK_KEY in own else infos).get(MASK_KEY)
        if given is not None and code is not None:
            given = _with_tuples(given)
            given = np.array([code.joined_mask(rows_of(given, frame)) for frame in range(frames)])
            check_can_mask(code, given, spec.agents[index])
        if given is not None and (count := spec.action_counts[index]):
            masks[:, index, :count] = np.reshape(given, (frames, count)) if code is None else code.encode_masks(given)
    return masks


def _with_tuples(value: Any) -> Any:
    """Minari gives a tuple in the infos back as a dict."""
    if not isinstance(value, Mapping):
        return value
    own = {key: _with_tuples(part) for key, part in value.items()}
    return tuple(own[f"_index_{index}"] for index in range(len(own))) if "_index_0" in own else own


def _without_ignored_masks(spec: TaskSpec, fields: dict[str, np.ndarray]) -> dict[str, bool]:
    """Masks that the logged actions break are only advice. Gives a note for the metadata if it drops them."""
    now = np.delete(np.arange(len(fields["alive"])), np.cumsum(fields["lengths"] + 1) - 1)
    chosen = (fields["actions"][..., 0] - spec.action_starts)[..., None] == np.arange(spec.full_masks.shape[1])
    if not (chosen & spec.full_masks & ~fields["masks"][now] & fields["alive"][now, :, None]).any():
        return {}
    fields["masks"][:] = spec.full_masks
    return {"ignored_masks": True}


def _fitted(name: PathLike, spec: TaskSpec, fields: Mapping[str, np.ndarray], limit: int | None) -> TaskSpec:
    """With the precision, the bounds and the horizon that the values call for."""
    floats = [(key, [fields[key]]) for key in ("observations", "states", "rewards", "actions") if key in fields]
    spec = in_double_precision(spec) if reading.dtype_for(name, floats) is np.float64 else spec
    seen, taken = holding_spaces(spec, fields["observations"], fields["actions"])
    has_state = "states" in fields
    shows_limit = fields["truncated"][fields["lengths"].cumsum() - 1].any()
    return replace(
        spec,
        observation_spaces=dict(zip(spec.agents, seen, strict=True)),
        action_spaces={
            agent: own if isinstance(own, spaces.Box) else spec.action_spaces[agent]
            for agent, own in zip(spec.agents, taken, strict=True)
        },
        state_space=unbounded(fields["states"].shape[1], dtype=spec.dtype)
        if has_state
        else joined_state_space(seen, spec.dtype),
        state_is_observations=not has_state,
        horizon=max(int(fields["lengths"].max()), 1 if shows_limit else limit or 1),
    )


def holding_spaces(spec: TaskSpec, observations: np.ndarray, actions: np.ndarray) -> tuple[list[Any], list[Any]]:
    """Each agent's spaces, widened to hold these [rows, agents, ...]. A composite action's stays as it is."""

    def held(space: spaces.Space, values: np.ndarray) -> spaces.Space:
        values = np.nan_to_num(values.astype(spec.dtype), posinf=0, neginf=0)  # the Dataset names such values
        return holding(space, values.min(0), values.max(0))

    return [held(spec.observation_spaces[agent], observations[:, i]) for i, agent in enumerate(spec.agents)], [
        spec.action_spaces[agent] if spec.action_codes[i] else held(spec.action_spaces[agent], actions[:, i])
        for i, agent in enumerate(spec.agents)
    ]


def rows_of(value: Any, rows: int | slice) -> Any:
    """Of each array in it."""
    if isinstance(value, Mapping):
        return {key: rows_of(part, rows) for key, part in value.items()}
    return tuple(rows_of(part, rows) for part in value) if isinstance(value, tuple) else value[rows]
