"""Reads OG-MARL's Vaults, with tensorstore and no JAX."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from marl_wm_envs.core.errors import DataError, FileFormatError, MarlWmError, is_out_of_memory
from marl_wm_envs.core.extras import require
from marl_wm_envs.core.files import check_fits_memory, read_json
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data import cutting, reading, resets
from marl_wm_envs.data.action_bounds import with_tame_bounds
from marl_wm_envs.data.episodes import MARKS
from marl_wm_envs.data.headers import stored_header
from marl_wm_envs.data.jumps import LoggedFrames
from marl_wm_envs.data.presence import first_real_observation, follow_agents, own_rewards
from marl_wm_envs.data.vault_spaces import Shapes, check_padding, vault_spec

MANIFEST, METADATA = "manifest.ocdbt", "metadata.json"
REQUIRED = ("observations", "actions", "rewards", "terminals", "truncations")
MASKS, STATE, ALIVE = "infos.legals", "infos.state", "infos.alive"
MARK_KEYS = {name: f"infos.{name}" for name in MARKS}

Stores = dict[str, Any]
"""tensorstore's arrays, [runs, steps, ...]."""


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
        spec, metadata = stored_header(read_json(folder / METADATA) if (folder / METADATA).exists() else {})
        stores = _open(folder, () if spec is None else (ALIVE, *MARK_KEYS.values()))
        marks = {name: stores.pop(key).read().result()[0] for name, key in MARK_KEYS.items() if key in stores}
        fields = _episodes(folder, stores, task or spec, is_ours=spec is not None)
        return fields if spec is None else fields | marks | {"metadata": metadata | fields.get("metadata", {})}
    except MarlWmError:
        raise
    except (ValueError, IndexError, KeyError, TypeError) as error:  # tensorstore has no error class of its own
        if is_out_of_memory(error):
            raise MemoryError from error
        raise FileFormatError(f"{folder} is cut off, damaged or not a Vault: {str(error)[:200]}") from error


def key_value_store(folder: Path) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve().as_posix()}/"}}


def _open(folder: Path, extras: tuple[str, ...]) -> Stores:
    tensorstore, base = require("tensorstore", "vault"), key_value_store(folder)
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
    stores = {name: opened(f"{name}.") for name in (*REQUIRED, MASKS, STATE, *extras) if f"{name}." in keys}
    return {name: store[:, :steps] for name, store in stores.items()}


def _episodes(folder: Path, stores: Stores, task: TaskSpec | None, is_ours: bool) -> dict[str, Any]:
    """The flags of one that `is_ours` are exact, and nothing is inferred against them."""
    _check_shapes(folder, stores)
    _check_fits(folder, stores, np.float32)
    if STATE in stores and stores[STATE].ndim == 4 and all((s == s[:, :1]).all() for s in _blocks(stores[STATE])):
        stores[STATE] = stores[STATE][:, :, 0]  # one copy for each agent
    floats = [name for name in ("observations", STATE, "rewards", "actions") if name in stores]
    wide = [name for name in floats if not np.can_cast(stores[name].dtype.numpy_dtype, np.float32)]
    dtype = reading.dtype_for(folder, [(name, _blocks(stores[name])) for name in wide])
    logs = {name: np.concatenate(stores[name].read().result()) for name in REQUIRED[1:]}
    optional = [stores[name].shape[2:] if name in stores else None for name in (STATE, MASKS)]
    spec = vault_spec(folder, Shapes(stores["observations"].shape[2:], *optional), logs["actions"], task, dtype)
    _check_fits(folder, stores, spec.dtype)

    fields = _fields(folder, stores, logs, spec, task is not None, is_ours=is_ours)
    frames = LoggedFrames(fields["observations"], fields["states"], fields["lengths"])
    if not is_ours and (misplaced := resets.misplaced_ends(frames, logs["terminals"][frames.last_steps].all(1))):
        for name in ("terminals", "truncations"):
            _move_flags(logs[name], misplaced, stores[name].shape[1])
        del fields, frames
        fields = cutting.noted(_fields(folder, stores, logs, spec, task is not None), moved_ends=len(misplaced.steps))
        frames = LoggedFrames(fields["observations"], fields["states"], fields["lengths"])
    if not is_ours and (hidden := resets.hidden_resets(frames)):
        fields = cutting.part_at_resets(fields, hidden.steps)
    horizon = max(spec.horizon, int(fields["lengths"].max()))
    joined = np.array_equal(fields["states"], _joined(spec, fields["observations"]))
    fields["spec"] = replace(spec, horizon=horizon, state_is_observations=joined)
    return fields if task else with_tame_bounds(fields)


def _move_flags(flags: np.ndarray, found: resets.Resets, run_length: int) -> None:
    """Move `flags` [steps, agents] to the resets in place, as well as those that miss the end of a run."""
    targets = np.union1d(found.steps, np.arange(-1, len(flags), run_length))
    sources = targets + found.lateness
    targets, sources = (rows[(sources >= 0) & (sources < len(flags))] for rows in (targets, sources))
    moved = flags[sources]
    flags[sources] = 0
    flags[targets] = np.maximum(flags[targets], moved)


def _fields(
    folder: Path,
    stores: Stores,
    logs: dict[str, np.ndarray],
    spec: TaskSpec,
    knows_limit: bool,
    team: bool = False,
    is_ours: bool = False,
) -> dict[str, Any]:
    """With `team`, only the flags that all agents have at once count."""
    terminals, truncations, rewards = logs["terminals"] != 0, logs["truncations"] != 0, logs["rewards"]
    done, runs = terminals | truncations, np.arange(0, len(rewards), stores["rewards"].shape[1])
    starts, acting, _ = follow_agents(done & done.all(1, keepdims=True) if team else done, runs)
    lengths = np.diff(starts, append=len(done))
    last_steps, frames = starts + lengths - 1, np.arange(len(done)) + np.repeat(np.arange(len(starts)), lengths)
    last_frames = frames[last_steps] + 1

    observations = _scattered(stores["observations"], frames, spec.dtype)
    if not acting.all() and _absent_agents_go_on(observations, frames, acting, rewards):
        del observations
        return _fields(folder, stores, logs, spec, knows_limit, team=True)
    check_padding(folder, observations, frames, spec)
    masks = np.broadcast_to(spec.full_masks, (len(observations), *spec.full_masks.shape))
    if MASKS in stores and masks.size:
        masks = _scattered(stores[MASKS], frames, np.bool_)
        masks &= spec.full_masks

    alive = reading.who_is_alive(observations, masks, lengths)
    if is_ours:
        alive[frames] = stores[ALIVE].read().result()[0]
    alive[frames] &= acting
    if (unpaid := own_rewards(rewards, alive[frames])).any():  # an agent stays for as long as it earns
        last_paid = np.maximum.reduceat(np.where(unpaid, np.arange(len(done))[:, None], -1), starts)
        alive[frames] |= np.arange(len(done))[:, None] <= np.repeat(last_paid, lengths, axis=0)
    if (deserted := ~alive[frames].any(1)).any():
        alive[frames[deserted]] = acting[deserted]
    # OG-MARL sets both flags at a time limit.
    died = (terminals & ~truncations)[last_steps]
    ended = (died | ~acting[last_steps]).all(1)
    limit = (
        max(spec.horizon, int(lengths.max()))
        if knows_limit
        else reading.piled_up_length(lengths[done[last_steps].any(1)])
    )
    if not is_ours and not truncations[last_steps[lengths == limit]].any():  # time-outs may be flagged as endings
        died[ended & ~reading.really_ended(ended, rewards.mean(1), lengths, limit)] = False
    alive[last_frames] = alive[last_frames - 1] & ~died
    flags = reading.ending_flags(alive, lengths, rewards)
    stopped = flags["terminated"] & truncations
    flags["terminated"] &= ~stopped
    flags["truncated"] |= stopped
    if not acting.all():  # an agent shows in the frame after its last action, and then no more
        gone = ~alive & ~np.roll(alive, 1, axis=0)
        observations[gone] = 0

    states = _scattered(stores[STATE], frames, spec.dtype) if STATE in stores else _joined(spec, observations)
    used = np.arange(max(spec.action_sizes)) < np.array(spec.action_sizes)[:, None]
    actions = logs["actions"].reshape(len(done), *used.shape)
    return {
        "observations": observations,
        "states": states.reshape(len(states), -1),
        "masks": masks,
        "actions": (actions if used.all() else np.where(used, actions, 0)).reshape(len(done), *spec.action_shape),
        "has_final": np.zeros(len(lengths), bool),
        **flags,
    }


def _joined(spec: TaskSpec, observations: np.ndarray) -> np.ndarray:
    """A view of `observations` [frames, agents, features] unless they are padded."""
    return (
        spec.join(observations) if len(set(spec.observation_sizes)) > 1 else observations.reshape(len(observations), -1)
    )


def _absent_agents_go_on(observations: np.ndarray, frames: np.ndarray, acting: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether agents see or earn something after their own flags."""
    everything = float(observations.min()), float(observations.max())
    return bool(own_rewards(rewards, acting).any()) or any(
        first_real_observation(observations[frames, agent], acts, everything) for agent, acts in enumerate(acting.T)
    )


def _check_fits(folder: Path, stores: Stores, dtype: type) -> None:
    sizes = {name: reading.row_bytes(store.shape, bool if name == MASKS else dtype) for name, store in stores.items()}
    joined = sizes["observations"] * (STATE not in stores)
    check_fits_memory(folder, sum(sizes.values()) + joined, reading.PEAK_WHILE_READING)


def _check_shapes(folder: Path, stores: Stores) -> None:
    team = stores["observations"].shape[:3]
    axes = {"observations": (4,), "actions": (3, 4), MASKS: (4,), STATE: (3, 4)}
    for name, store in stores.items():
        shared = 2 if name == STATE else 3
        if store.ndim not in axes.get(name, (3,)) or store.shape[:shared] != team[:shared]:
            raise DataError(
                f"{folder}: {name} has shape {store.shape[1:]} in {store.shape[0]} runs, which does not fit "
                f"[runs, steps, agents] = {team}"
            )


def _blocks(store: Any) -> Iterator[np.ndarray]:
    """One run after another, in blocks of [rows, ...]."""
    at_once = reading.block_rows(reading.row_bytes(store.shape[2:], np.float32), store.chunk_layout.read_chunk.shape[1])
    for run in range(store.shape[0]):
        for rows in reading.blocks(store.shape[1], at_once):
            yield store[run, rows].read().result()


def _scattered(store: Any, frames: np.ndarray, dtype: type) -> np.ndarray:
    """[runs, steps, ...] to [frames, ...], with zeros in each episode's final frame."""
    rows, start = np.zeros((frames[-1] + 2, *store.shape[2:]), dtype), 0
    for values in _blocks(store):
        with np.errstate(over="ignore"):  # the dataset's own checks name such values
            rows[frames[start : start + len(values)]] = values
        start += len(values)
    return rows
