"""Reads PyMARL's episode buffers, as ODIS, HiSSD, offpymarl and CFCQL store them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.files import PathLike, check_fits_memory
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, check_shapes, default_agents
from marl_wm_envs.data import cutting, reading, resets
from marl_wm_envs.data.hdf5 import open_arrays
from marl_wm_envs.data.jumps import LoggedFrames
from marl_wm_envs.data.precision import in_double_precision

PER_FRAME, PER_STEP = ("obs", "state", "avail_actions"), ("actions", "reward", "terminated")
FLOATS = ("obs", "state", "reward")
OTHER_TYPES = {"avail_actions": np.bool_, "actions": np.float32, "terminated": np.bool_}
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
    blurrable = [name for name in FLOATS if not all(np.can_cast(part[name].dtype, np.float32) for part in parts)]
    _checked_forms(path, parts, lengths, np.float32)
    dtype = reading.dtype_for(path, [(name, _filled_rows(name, parts, part_lengths)) for name in blurrable])
    found = max(specs, key=lambda spec: spec.horizon)
    spec = reading.adopted(path, in_double_precision(found) if dtype is np.float64 else found, task, int(lengths.max()))

    logs = {name: np.empty(*form) for name, form in _checked_forms(path, parts, lengths, spec.dtype).items()}
    for name, joined in logs.items():
        start = 0
        for used in _filled_rows(name, parts, part_lengths):
            with np.errstate(over="ignore"):  # the dataset's own checks name such values
                joined[start : start + len(used)] = used
            start += len(used)
    return _episodes(logs, lengths, spec)


def _episodes(logs: dict[str, np.ndarray], lengths: np.ndarray, spec: TaskSpec) -> dict[str, Any]:
    observations, rewards = logs["obs"], logs["reward"]
    frames = LoggedFrames(observations, logs["state"], lengths)
    ended = reading.really_ended(logs["terminated"][frames.last_steps, 0], rewards[:, 0], lengths, spec.horizon)
    overwritten, hidden = resets.overwritten_finals(frames, ended), resets.hidden_resets(frames)
    fields: dict[str, Any] = {
        "observations": observations,
        "states": logs["state"],
        "masks": logs["avail_actions"],
        "actions": logs["actions"][..., 0],
        "lengths": lengths,
        "has_final": np.ones(len(lengths), bool),
    }
    cutting.forget_finals(fields, overwritten)
    alive, finals = reading.who_is_alive(observations, fields["masks"], lengths), frames.starts + lengths
    alive[finals[overwritten]] = alive[finals[overwritten] - 1]
    alive[finals[ended]] = False
    joined = np.array_equal(logs["state"], observations.reshape(len(observations), -1))
    fields |= reading.ending_flags(alive, lengths, rewards) | {"spec": replace(spec, state_is_observations=joined)}
    fields = cutting.noted(fields, overwritten_finals=overwritten.sum())
    return cutting.part_at_resets(fields, hidden.steps) if hidden else fields


def _lengths(path: PathLike, part: Part) -> np.ndarray:
    """[episodes]. The last filled row of each holds its final frame and an action that never ran."""
    filled = part["filled"][()][..., 0] != 0
    lengths = filled.sum(1) - 1
    if (broken := (lengths < 1) | (filled[:, 1:] > filled[:, :-1]).any(1)).any():
        raise DataError(f"{path}: episode {broken.argmax()} has no step, or a gap in `filled`")
    flagged = (part["terminated"][()][..., 0] != 0) & filled
    if (misplaced := flagged.any(1) & (flagged.argmax(1) != lengths - 1)).any():
        episode = misplaced.argmax()
        raise DataError(
            f"{path}: episode {episode}, step {flagged[episode].argmax()}: `terminated` is set here, but `filled` says "
            f"that the last step is {lengths[episode] - 1}. It must cover an episode's steps and one row more"
        )
    return lengths


def _checked_forms(path: PathLike, parts: list[Part], lengths: np.ndarray, floats: type) -> dict[str, Any]:
    """The shape and type of each array without its padding, once it is known that they fit in memory."""
    rows = dict.fromkeys(PER_STEP, int(lengths.sum())) | dict.fromkeys(PER_FRAME, int(lengths.sum()) + len(lengths))
    forms = {name: ((rows[name], *parts[0][name].shape[2:]), OTHER_TYPES.get(name, floats)) for name in rows}
    block = max(array.nbytes // len(array) * min(_at_once(array), len(array)) for p in parts for array in p.values())
    kept = sum(reading.row_bytes(*form) for form in forms.values())
    check_fits_memory(path, max(kept, 2 * block), reading.PEAK_WHILE_READING)
    return forms


def _filled_rows(name: str, parts: list[Part], part_lengths: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Episodes end to end, in blocks. The padding, which is often most of a file, is never in memory all at once."""
    for part, lengths in zip(parts, part_lengths, strict=True):
        for rows in reading.blocks(len(lengths), _at_once(part[name])):
            counts = lengths[rows] + (name in PER_FRAME)
            yield part[name][rows, : counts.max()][np.arange(counts.max()) < counts[:, None]]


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
