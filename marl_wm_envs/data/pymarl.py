"""Reads PyMARL's episode buffers, as ODIS, HiSSD, offpymarl and CFCQL store them."""

from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec, default_agents
from marl_wm_envs.data.hdf5 import open_arrays

REQUIRED = ("obs", "state", "actions", "avail_actions", "reward", "terminated", "filled")


def read(path: PathLike, file: h5py.File, task: TaskSpec | None) -> dict[str, Any]:
    """The fields of a Dataset. An episode's last filled row holds its final frame and an action that never ran."""
    arrays = open_arrays(path, file, REQUIRED)
    spec = _spec(path, arrays, task)
    filled = arrays["filled"][()][..., 0] != 0
    lengths = filled.sum(1) - 1
    if (broken := (lengths < 1) | (filled[:, 1:] > filled[:, :-1]).any(1)).any():
        raise DataError(f"{path}: episode {broken.argmax()} has no step, or a gap in `filled`")
    stepped = np.arange(filled.shape[1]) < lengths[:, None]
    observations, masks = arrays["obs"][()][filled], arrays["avail_actions"][()][filled] != 0
    rewards = arrays["reward"][()][stepped]

    last_steps = np.cumsum(lengths) - 1
    last_frames = last_steps + np.arange(len(lengths)) + 1
    flagged = arrays["terminated"][()][stepped][last_steps, 0] != 0
    ended = flagged & ((lengths < spec.horizon) | _paid_only_at_endings(rewards[:, 0], last_steps, lengths < spec.horizon))

    alive = _alive(observations, masks, filled)
    alive[last_frames[ended]] = False
    frames = np.delete(np.arange(len(alive)), last_frames)
    truncated = np.zeros((len(frames), spec.n_agents), bool)
    truncated[last_steps] = alive[last_frames]
    return {
        "spec": spec,
        "observations": observations,
        "states": arrays["state"][()][filled],
        "masks": masks,
        "alive": alive,
        "actions": arrays["actions"][()][stepped][..., 0],
        "rewards": np.where(alive[frames], rewards, 0),
        "terminated": alive[frames] & ~alive[frames + 1],
        "truncated": truncated,
        "lengths": lengths,
        "has_final": np.ones(len(lengths), bool),
        "blocks": np.arange(len(lengths)),
    }


def _spec(path: PathLike, arrays: dict[str, h5py.Dataset], task: TaskSpec | None) -> TaskSpec:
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
    found = TaskSpec(
        agents,
        dict.fromkeys(agents, unbounded(n_features)),
        dict.fromkeys(agents, spaces.Discrete(n_actions)),
        unbounded(state_size),
        horizon=rows - 1,
    )
    if task is not None and task.describe_shapes() != found.describe_shapes():
        raise DataError(f"{path} has {found.describe_shapes()}, but {task.name} has {task.describe_shapes()}")
    return task or found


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
