"""Reads PyMARL's episode buffers, as ODIS, HiSSD, offpymarl and CFCQL store them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.data.hdf5 import adopted, open_arrays

REQUIRED = ("obs", "state", "actions", "avail_actions", "reward", "terminated", "filled")


def read(path: PathLike, files: Sequence[h5py.File], task: TaskSpec | None) -> dict[str, Any]:
    """The fields of a Dataset, from the parts of one buffer."""
    opened = open_arrays(path, files, REQUIRED)
    specs = [_spec(file.filename, arrays) for file, arrays in zip(files, opened, strict=True)]
    for file, found in zip(files, specs, strict=True):
        if found.describe_shapes() != (expected := specs[0].describe_shapes()):
            raise DataError(f"{file.filename} has {found.describe_shapes()}, but {files[0].filename} has {expected}")
    parts = [_unpadded(file.filename, arrays) for file, arrays in zip(files, opened, strict=True)]
    logs = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    lengths, observations, masks = logs["lengths"], logs["obs"], logs["avail_actions"] != 0
    spec = adopted(path, max(specs, key=lambda found: found.horizon), task, int(lengths.max()))
    joined = np.array_equal(logs["state"], observations.reshape(len(observations), -1))

    rewards, early = logs["reward"], lengths < spec.horizon
    last_steps = np.cumsum(lengths) - 1
    last_frames = last_steps + np.arange(len(lengths)) + 1
    flagged = logs["terminated"][last_steps, 0] != 0
    ended = flagged & (early | _paid_only_at_endings(rewards[:, 0], last_steps, early))

    alive = _alive(observations, masks, np.arange(lengths.max() + 1) <= lengths[:, None])
    alive[last_frames[ended]] = False
    frames = np.delete(np.arange(len(alive)), last_frames)
    truncated = np.zeros((len(frames), spec.n_agents), bool)
    truncated[last_steps] = alive[last_frames]
    return {
        "spec": replace(spec, state_is_observations=joined),
        "observations": observations,
        "states": logs["state"],
        "masks": masks,
        "alive": alive,
        "actions": logs["actions"][..., 0],
        "rewards": np.where(alive[frames], rewards, 0),
        "terminated": alive[frames] & ~alive[frames + 1],
        "truncated": truncated,
        "lengths": lengths,
        "has_final": np.ones(len(lengths), bool),
        "blocks": np.arange(len(lengths)),
    }


def _unpadded(path: PathLike, arrays: dict[str, h5py.Dataset]) -> dict[str, np.ndarray]:
    """Episodes end to end. The last filled row of each holds its final frame and an action that never ran."""
    filled = arrays["filled"][()][..., 0] != 0
    lengths = filled.sum(1) - 1
    if (broken := (lengths < 1) | (filled[:, 1:] > filled[:, :-1]).any(1)).any():
        raise DataError(f"{path}: episode {broken.argmax()} has no step, or a gap in `filled`")
    stepped = np.arange(filled.shape[1]) < lengths[:, None]
    rows = {name: arrays[name][()][filled] for name in ("obs", "state", "avail_actions")}
    rows |= {name: arrays[name][()][stepped] for name in ("actions", "reward", "terminated")}
    return rows | {"lengths": lengths}


def _spec(path: PathLike, arrays: dict[str, h5py.Dataset]) -> TaskSpec:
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


def _paid_only_at_endings(rewards: np.ndarray, last_steps: np.ndarray, early: np.ndarray) -> np.ndarray:
    """[episodes]. Time-outs are flagged like endings. A last reward that only endings pay tells them apart."""
    last = rewards[last_steps]
    return np.isin(last, last[early]) & ~np.isin(last, np.delete(rewards, last_steps))


def _alive(observations: np.ndarray, masks: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """[frames, agents]. An agent is dead once it sees zeros and can only do nothing for the rest of the episode."""
    active = np.zeros((*filled.shape, observations.shape[1]), bool)
    active[filled] = observations.any(-1) | masks[..., 1:].any(-1)
    alive = np.logical_or.accumulate(active[:, ::-1], axis=1)[:, ::-1]
    # Some logs run on for a step after the last death. Whoever died last sees it out, so that no reward is lost.
    for row in range(1, filled.shape[1] - 1):
        deserted = filled[:, row + 1] & ~alive[:, row].any(1)
        alive[deserted, row] = alive[deserted, row - 1]
    return alive[filled]
