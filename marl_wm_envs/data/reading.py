"""What the readers of all formats share: the memory budget, the named task, and what peers' files leave unsaid."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.scaling import needs_double
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS, TaskSpec, check_shapes
from marl_wm_envs.data.precision import MERGED, MERGED_CURE, in_double_precision, merged_integers

PEAK_WHILE_READING = 1.5  # times the arrays' size
BLOCK_BYTES = 2**24


def block_rows(row_bytes: int, chunk: int = 1) -> int:
    """Rows to handle at once. Whole chunks, since a file decompresses all of one to give any of it."""
    return chunk * max(1, BLOCK_BYTES // max(1, chunk * row_bytes))


def blocks(rows: int, at_once: int) -> Iterator[slice]:
    return (slice(start, min(start + at_once, rows)) for start in range(0, rows, at_once))


def row_bytes(shape: tuple[int, ...], dtype: np.dtype | type) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def adopted(path: PathLike, found: TaskSpec, task: TaskSpec | None, longest: int) -> TaskSpec:
    """The `task` that the caller named in place of the spec `found` in the file, keeping what only the file knows."""
    if task is None:
        return found
    check_shapes(found, path, task)
    if found.agents != task.agents and set(found.agents) == set(task.agents):
        raise DataError(f"{path} has its agents in the order {found.agents}, but {task.name} has {task.agents}")
    return replace(
        in_double_precision(task) if found.double_precision else task,
        layout=task.layout or (found.layout if found.agents == task.agents else None),
        horizon=max(task.horizon, longest),
        state_is_observations=found.state_is_observations,
        simulator_version=found.simulator_version if found.simulator == task.simulator else None,
    )


def dtype_for(path: PathLike, arrays: Iterable[tuple[str, Iterable[np.ndarray]]]) -> type:
    """float64 if float32 would blur any of the named `arrays`, each of which comes in blocks of [rows, ...]."""
    found: type = np.float32
    for name, parts in arrays:
        for values in parts:
            if merged := merged_integers(values.reshape(len(values), -1)):
                column = list(map(int, np.unravel_index(merged[1], values.shape[1:])))
                value = values[merged[0], *column]
                raise DataError(f"{path}: {name}{column} holds {MERGED}, such as {value}. {MERGED_CURE}")
            if found is np.float32 and needs_double(values):
                found = np.float64
    return found


def piled_up_length(lengths: np.ndarray) -> int:
    """The length at which flagged episodes pile up because none can be longer, or else one that none reaches."""
    longest = int(lengths.max(initial=0))
    piled_up = longest > 1 and (lengths == longest).sum() > max(1, (lengths == longest - 1).sum())
    return longest if piled_up else MAX_EPISODE_STEPS + 1


def really_ended(flagged: np.ndarray, rewards: np.ndarray, lengths: np.ndarray, horizon: int) -> np.ndarray:
    """[episodes], where time-outs are `flagged` like endings. A last reward that only endings pay tells them apart."""
    last_steps, early = np.cumsum(lengths) - 1, lengths < horizon
    last = rewards[last_steps]
    return flagged & (early | (np.isin(last, last[early]) & ~np.isin(last, np.delete(rewards, last_steps))))


def who_is_alive(observations: np.ndarray, masks: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[frames, agents]. An agent is dead once it sees zeros and can only do nothing for the rest of the episode."""
    active = observations.any(-1) | (masks[..., 1:].any(-1) if masks.shape[-1] > 1 else True)
    frames, first = np.arange(len(masks), dtype=np.int32)[:, None], np.cumsum(lengths + 1) - lengths - 1
    last_active = np.maximum.reduceat(np.where(active, frames, -1), first)
    # Some logs run on for a step after the last death. Whoever died last sees it out, so that no reward is lost.
    died_last = (last_active == last_active.max(1, keepdims=True)) & (last_active >= 0)
    last_active = np.maximum(last_active, np.where(died_last, (first + lengths - 1)[:, None], -1))
    return frames <= np.repeat(last_active.astype(np.int32), lengths + 1, axis=0)


def ending_flags(alive: np.ndarray, lengths: np.ndarray, rewards: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of a Dataset that follow from `alive` [frames, agents]. `rewards` is [steps, agents or 1]."""
    last_frames = np.cumsum(lengths + 1) - 1
    frames = np.delete(np.arange(len(alive)), last_frames)
    truncated = np.zeros((len(frames), alive.shape[1]), bool)
    truncated[np.cumsum(lengths) - 1] = alive[last_frames]
    return {
        "alive": alive,
        "rewards": np.where(alive[frames], rewards, 0),
        "terminated": alive[frames] & ~alive[frames + 1],
        "truncated": truncated,
        "lengths": lengths,
        "blocks": np.arange(len(lengths)),
    }
