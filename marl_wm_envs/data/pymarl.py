"""Reads PyMARL's episode buffers, as ODIS, HiSSD, offpymarl and CFCQL store them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.files import PathLike, check_fits_memory
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, check_shapes, default_agents
from marl_wm_envs.data import reading
from marl_wm_envs.data.hdf5 import open_arrays

PER_FRAME = {"obs": np.float32, "state": np.float32, "avail_actions": np.bool_}
PER_STEP = {"actions": np.float32, "reward": np.float32, "terminated": np.bool_}
REQUIRED = ("obs", "state", "actions", "avail_actions", "reward", "terminated", "filled")

Part = dict[str, h5py.Dataset]


def read(path: PathLike, files: Sequence[h5py.File], task: TaskSpec | None) -> dict[str, Any]:
    """The fields of a Dataset, from the parts of one buffer."""
    parts = [open_arrays(file, REQUIRED) for file in files]
    specs = [_spec(file.filename, part) for file, part in zip(files, parts, strict=True)]
    for file, found in zip(files, specs, strict=True):
        check_shapes(found, file.filename, specs[0], files[0].filename)
    check_fits_memory(path, sum(part["filled"].nbytes for part in parts), reading.PEAK_WHILE_READING)
    part_lengths = [_lengths(file.filename, part) for file, part in zip(files, parts, strict=True)]
    lengths = np.concatenate(part_lengths)
    spec = reading.adopted(path, max(specs, key=lambda found: found.horizon), task, int(lengths.max()))

    logs = _unpadded(path, parts, part_lengths)
    observations, masks, rewards = logs["obs"], logs["avail_actions"], logs["reward"]
    ended = reading.really_ended(logs["terminated"][np.cumsum(lengths) - 1, 0], rewards[:, 0], lengths, spec.horizon)
    alive = reading.who_is_alive(observations, masks, lengths)
    alive[(np.cumsum(lengths + 1) - 1)[ended]] = False
    joined = np.array_equal(logs["state"], observations.reshape(len(observations), -1))
    return {
        "spec": replace(spec, state_is_observations=joined),
        "observations": observations,
        "states": logs["state"],
        "masks": masks,
        "actions": logs["actions"][..., 0],
        "has_final": np.ones(len(lengths), bool),
        **reading.ending_flags(alive, lengths, rewards),
    }


def _lengths(path: PathLike, part: Part) -> np.ndarray:
    """[episodes]. The last filled row of each holds its final frame and an action that never ran."""
    filled = part["filled"][()][..., 0] != 0
    lengths = filled.sum(1) - 1
    if (broken := (lengths < 1) | (filled[:, 1:] > filled[:, :-1]).any(1)).any():
        raise DataError(f"{path}: episode {broken.argmax()} has no step, or a gap in `filled`")
    return lengths


def _unpadded(path: PathLike, parts: list[Part], part_lengths: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Episodes end to end. The padding, which is often most of a file, is never in memory all at once."""
    steps, episodes = int(sum(lengths.sum() for lengths in part_lengths)), sum(map(len, part_lengths))
    forms = {
        name: ((steps + episodes * (name in PER_FRAME), *parts[0][name].shape[2:]), dtype)
        for name, dtype in (PER_FRAME | PER_STEP).items()
    }
    block = max(array.nbytes // len(array) * min(_at_once(array), len(array)) for p in parts for array in p.values())
    kept = sum(reading.row_bytes(*form) for form in forms.values())
    check_fits_memory(path, max(kept, 2 * block), reading.PEAK_WHILE_READING)

    logs = {name: np.empty(*form) for name, form in forms.items()}
    for name, joined in logs.items():
        start = 0
        for part, lengths in zip(parts, part_lengths, strict=True):
            for rows in reading.blocks(len(lengths), _at_once(part[name])):
                counts = lengths[rows] + (name in PER_FRAME)
                used = part[name][rows, : counts.max()][np.arange(counts.max()) < counts[:, None]]
                with np.errstate(over="ignore"):  # the dataset's own checks name such values
                    joined[start : start + len(used)] = used
                start += len(used)
    return logs


def _at_once(array: h5py.Dataset) -> int:
    return reading.block_rows(array.nbytes // len(array), array.chunks[0] if array.chunks else 1)


def _spec(path: PathLike, arrays: Part) -> TaskSpec:
    shapes = {name: array.shape for name, array in arrays.items()}
    if len(shapes["obs"]) != 4:
        raise DataError(f"{path}: obs has shape {shapes['obs']}, not [episodes, steps, agents, features]")
    episodes, rows, n_agents, n_features = shapes["obs"]
    if episodes == 0 or rows < 2:
        raise DataError(f"{path}: the dataset is empty")
    n_actions, state_size = shapes["avail_actions"][-1], shapes["state"][-1]
    tails = {"state": (state_size,), "actions": (n_agents, 1), "avail_actions": (n_agents, n_actions)}
    for name in REQUIRED[1:]:
        if shapes[name] != (expected := (episodes, rows, *tails.get(name, (1,)))):
            raise DataError(f"{path}: {name} has shape {shapes[name]}, but obs implies {expected}")
    agents = default_agents(n_agents)
    return TaskSpec(
        agents,
        dict.fromkeys(agents, unbounded(n_features)),
        dict.fromkeys(agents, spaces.Discrete(n_actions)),
        unbounded(state_size),
        horizon=rows - 1,
    )
