"""Reads OG-MARL's Vaults, with tensorstore and no JAX."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError, FileFormatError, MarlWmError
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import check_fits_memory
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents, joined_state_space
from marl_wm_envs.data import reading

MANIFEST = "manifest.ocdbt"
REQUIRED = ("observations", "actions", "rewards", "terminals", "truncations")
MASKS, STATE = "infos.legals", "infos.state"

Stores = dict[str, Any]
"""tensorstore's arrays, [steps, ...]."""


def find(path: Path) -> Path | None:
    """The folder of one quality's arrays, if `path` is such a folder or a Vault with only one."""
    if (path / MANIFEST).exists():
        return path
    qualities = sorted(manifest.parent for manifest in path.glob(f"*/{MANIFEST}"))
    if len(qualities) > 1:
        raise FileFormatError(f"{path} holds {[folder.name for folder in qualities]}: name one, as in {qualities[0]}")
    return qualities[0] if qualities else None


def read(folder: Path, task: TaskSpec | None) -> dict[str, Any]:
    """The fields of a Dataset. A Vault has no final observations, so every `has_final` is false."""
    try:
        return _episodes(folder, _open(folder), task)
    except MarlWmError:
        raise
    except (ValueError, IndexError) as error:  # tensorstore has no error class of its own
        raise FileFormatError(f"{folder} is cut off, damaged or not a Vault: {str(error)[:200]}") from error


def _open(folder: Path) -> Stores:
    tensorstore = require("tensorstore", "vault")
    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve().as_posix()}/"}}
    keys = {key.decode().partition("/")[0] for key in tensorstore.KvStore.open(base).result().list().result()}

    def opened(key: str) -> Any:
        # A chunk of zeros may be left out of the file. One of observations never is, unless the file is cut off.
        spec = {"driver": "zarr", "kvstore": base | {"path": key}, "fill_missing_data_reads": key != "observations."}
        return tensorstore.open(spec, read=True).result()

    if missing := [name for name in REQUIRED if f"{name}." not in keys]:
        raise FileFormatError(f"{folder} lacks OG-MARL's {missing}: it holds {sorted(keys)[:12]}")
    steps = int(opened("vault_index")[0].read().result())  # the time axis is declared 10^13 long
    if steps < 1:
        raise DataError(f"{folder}: the dataset is empty")
    stores = {name: opened(f"{name}.") for name in (*REQUIRED, MASKS, STATE) if f"{name}." in keys}
    if (runs := {store.shape[0] for store in stores.values()}) != {1}:
        raise DataError(f"{folder} holds {max(runs)} runs side by side, but OG-MARL's hold one")
    return {name: store[0, :steps] for name, store in stores.items()}


def _episodes(folder: Path, stores: Stores, task: TaskSpec | None) -> dict[str, Any]:
    _check_shapes(folder, stores)
    sizes = {
        name: reading.row_bytes(store.shape, bool if name == MASKS else np.float32) for name, store in stores.items()
    }
    check_fits_memory(
        folder, sum(sizes.values()) + sizes["observations"] * (STATE not in stores), reading.PEAK_WHILE_READING
    )
    actions, rewards, terminals, truncations = (stores[name].read().result() for name in REQUIRED[1:])

    over = ((terminals != 0) | (truncations != 0)).all(1)
    over[-1] = True
    last_steps = np.flatnonzero(over)
    lengths = np.diff(last_steps, prepend=-1)
    spec = _spec(folder, stores, actions, task, int(lengths.max()))
    frames = np.arange(len(over)) + np.cumsum(over) - over
    last_frames = frames[last_steps] + 1

    observations = _spread(stores["observations"], frames, np.float32)
    joined = observations.reshape(len(observations), -1)
    states = _spread(stores[STATE], frames, np.float32) if STATE in stores else joined
    masks = np.broadcast_to(spec.full_masks, (len(states), *spec.full_masks.shape))
    if MASKS in stores and masks.size:
        masks = _spread(stores[MASKS], frames, np.bool_)

    ended = (terminals[last_steps] != 0).all(1) & ~(truncations[last_steps] != 0).all(1)
    if task is not None and not truncations.any():  # then time-outs may be flagged as endings
        ended = reading.really_ended(ended, rewards.mean(1), lengths, spec.horizon)
    alive = reading.who_is_alive(observations, masks, lengths)
    alive[last_frames] = alive[last_frames - 1] & ~ended[:, None]
    return {
        "spec": replace(spec, state_is_observations=np.array_equal(states, joined)),
        "observations": observations,
        "states": states,
        "masks": masks,
        "actions": actions.reshape(len(actions), *spec.action_shape),
        "has_final": np.zeros(len(lengths), bool),
        **reading.ending_flags(alive, lengths, rewards),
    }


def _check_shapes(folder: Path, stores: Stores) -> None:
    team = stores["observations"].shape[:2]
    axes = {"observations": (3,), "actions": (2, 3), MASKS: (3,)}
    for name, store in stores.items():
        if store.ndim not in axes.get(name, (2,)) or (name != STATE and store.shape[:2] != team):
            raise DataError(f"{folder}: {name} has shape {store.shape}, which does not fit [steps, agents] = {team}")


def _spec(folder: Path, stores: Stores, actions: np.ndarray, task: TaskSpec | None, longest: int) -> TaskSpec:
    _, n_agents, features = stores["observations"].shape
    agents, finite = default_agents(n_agents), np.nan_to_num(actions, posinf=0, neginf=0)
    action_space: spaces.Space
    if actions.ndim == 3 and (actions.dtype.kind == "f" or actions.shape[2] > 1):
        action_space = spaces.Box(finite.min((0, 1)).astype(np.float32), finite.max((0, 1)).astype(np.float32))
    elif MASKS in stores:
        action_space = spaces.Discrete(stores[MASKS].shape[2])
    else:
        action_space = spaces.Discrete(max(int(finite.max()) + 1, *(task.action_counts if task else [1])))
    observation_spaces = dict.fromkeys(agents, unbounded(features))
    joined = joined_state_space(list(observation_spaces.values()))
    state_space = unbounded(stores[STATE].shape[1]) if STATE in stores else joined
    found = TaskSpec(agents, observation_spaces, dict.fromkeys(agents, action_space), state_space, longest)
    if task is not None and STATE not in stores and not task.state_is_observations:
        task = replace(task, state_space=joined, layout=task.layout and replace(task.layout, state=()))
    return reading.adopted(folder, found, task, longest)


def _spread(store: Any, frames: np.ndarray, dtype: type) -> np.ndarray:
    """[steps, ...] to [frames, ...], with zeros in each episode's final frame."""
    spread = np.zeros((frames[-1] + 2, *store.shape[1:]), dtype)
    at_once = reading.block_rows(reading.row_bytes(store.shape[1:], np.float32), store.chunk_layout.read_chunk.shape[0])
    for rows in reading.blocks(len(frames), at_once):
        with np.errstate(over="ignore"):  # the dataset's own checks name such values
            spread[frames[rows]] = store[rows].read().result()
    return spread
