"""The arrays of a dataset, and the checks that they pass."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace

import numpy as np

from marl_wm_envs.core.arrays import check_actions
from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.scaling import FAR
from marl_wm_envs.core.spaces import flat_bounds, widened
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.reading import block_rows, blocks

PER_FRAME = ("observations", "states", "masks", "alive")
PER_STEP = ("actions", "rewards", "terminated", "truncated")
MARKS = ("randomised", "filled")  # of steps. Most logs have none.
PER_EPISODE = ("lengths", "has_final", "blocks")


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Episodes laid end to end. One of T steps has T + 1 frames. Agents that differ are padded with zeros."""

    spec: TaskSpec
    observations: np.ndarray
    """[frames, agents, features]"""
    states: np.ndarray
    """[frames, features]"""
    masks: np.ndarray
    """[frames, agents, actions]: which discrete actions are legal."""
    alive: np.ndarray
    """[frames, agents]: who acts from this frame, or would if the episode went on."""
    actions: np.ndarray
    """[steps, agents] if all are discrete, else [steps, agents, width]"""
    rewards: np.ndarray
    """[steps, agents]"""
    terminated: np.ndarray
    """[steps, agents]"""
    truncated: np.ndarray
    """[steps, agents]"""
    lengths: np.ndarray
    """[episodes]: steps in each."""
    has_final: np.ndarray
    """[episodes]: false where the last frame was not logged. Its observations are zeros; nothing learns from it."""
    blocks: np.ndarray
    """[episodes]: episodes with one number are held out together."""
    _: KW_ONLY
    randomised: np.ndarray | None = None
    """[steps, agents]: true where the action was drawn at random, if the logs say so."""
    filled: np.ndarray | None = None
    """[steps]: true where an action or a reward was not logged, and was filled in. Nothing learns from such a step."""

    def __post_init__(self) -> None:
        lengths = np.asarray(self.lengths)
        if lengths.size == 0:
            raise DataError("the dataset is empty: it has no episodes")
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.min() < 1:
            raise DataError("every episode needs a whole number of steps, at least one")
        object.__setattr__(self, "lengths", lengths.astype(np.int64))
        forms = self._forms()
        for name, (shape, _) in forms.items():
            if np.shape(getattr(self, name)) != shape:
                raise DataError(f"{name} has shape {np.shape(getattr(self, name))}, but {self.spec.name} needs {shape}")
        logged_actions = np.asarray(self.actions)
        for name, (_, dtype) in forms.items():
            with np.errstate(invalid="ignore", over="ignore"):  # the checks below name such values
                object.__setattr__(self, name, np.ascontiguousarray(getattr(self, name), dtype))
        self._check_values(logged_actions)
        coded = [code is not None for code in self.spec.action_codes]
        if any(coded) and (self.spec.full_masks & ~self.masks)[self.alive & coded & self.logged_frames[:, None]].any():
            object.__setattr__(self, "spec", replace(self.spec, masked_parts=True))

    def _forms(self) -> dict[str, tuple[tuple[int, ...], type]]:
        spec, steps, agents = self.spec, self.n_transitions, self.spec.n_agents
        frames = steps + self.n_episodes
        marks = {"randomised": (steps, agents), "filled": (steps,)}
        return {
            **{name: (shape, bool) for name, shape in marks.items() if getattr(self, name) is not None},
            "observations": ((frames, agents, max(spec.observation_sizes)), spec.dtype),
            "states": ((frames, spec.state_size), spec.dtype),
            "masks": ((frames, *spec.full_masks.shape), bool),
            "alive": ((frames, agents), bool),
            "actions": ((steps, *spec.action_shape), spec.action_dtype),
            "rewards": ((steps, agents), spec.dtype),
            "terminated": ((steps, agents), bool),
            "truncated": ((steps, agents), bool),
            "has_final": ((self.n_episodes,), bool),
            "blocks": ((self.n_episodes,), np.int64),
        }

    def _check_values(self, actions: np.ndarray) -> None:
        for name in ("observations", "states", "rewards"):
            if found := _first(getattr(self, name), lambda values, _: ~np.isfinite(values)):
                where = self._locate(found[0], per_frame=name in PER_FRAME)
                raise DataError(f"{where}: {name} hold NaN or an infinite value ({self._cell(name, found[1:])})")
        acting = self.alive[self.step_frames]
        if not acting.any(1).all():
            raise DataError(f"{self._locate(int(acting.any(1).argmin()))}: no agent is alive")
        # The readers have checked that wild actions are few. In a selection of episodes they need not be.
        tame = without_far_actions(self.spec, actions)
        check_actions(self.spec, tame, acting, self.masks[self.step_frames], self._locate, DataError)
        self._check_bounds("observations", self.spec.observation_bounds, self.alive[..., None])
        self._check_bounds(
            "states", flat_bounds(self.spec.state_space, self.spec.dtype), np.any(self.alive, axis=1, keepdims=True)
        )

    def _check_bounds(self, name: str, bounds: np.ndarray, relevant: np.ndarray) -> None:
        array, (lowest, highest) = getattr(self, name), widened(bounds, 1e-4)
        if np.isinf(bounds).all():
            return
        relevant = (relevant.T & self.logged_frames).T
        if found := _first(array, lambda values, rows: ((values < lowest) | (values > highest)) & relevant[rows]):
            row, *column = found
            low, high = (limits[tuple(column)] for limits in bounds)
            raise DataError(
                f"{self._locate(row, per_frame=True)}: {name}{column} is "
                f"{array[row, *column]:g}, outside its space's bounds of {low:g} to {high:g} "
                f"({self._cell(name, column)})"
            )

    def _cell(self, name: str, index: list[int]) -> str:
        if name == "states":
            return f"column {index[0]}"
        return ", column ".join(map(str, [self.spec.agents[index[0]], *index[1:]]))

    def _locate(self, row: int, per_frame: bool = False) -> str:
        return locate(self.first_frames if per_frame else self.first_steps, row)

    @property
    def n_episodes(self) -> int:
        return len(self.lengths)

    @property
    def n_transitions(self) -> int:
        return int(self.lengths.sum())

    @property
    def first_steps(self) -> np.ndarray:
        """[episodes]: each one's first row in the per-step arrays."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def first_frames(self) -> np.ndarray:
        """[episodes]: each one's first row in the per-frame arrays."""
        return self.first_steps + np.arange(self.n_episodes)

    @property
    def step_ages(self) -> np.ndarray:
        """[steps]: how many steps come before each in its episode."""
        return np.arange(self.n_transitions) - self.first_steps[self.step_episodes]

    @property
    def step_episodes(self) -> np.ndarray:
        """[steps]: each step's episode."""
        return np.repeat(np.arange(self.n_episodes), self.lengths)

    @property
    def step_frames(self) -> np.ndarray:
        """[steps]: the frame from which each step starts. It leads to the next frame."""
        return np.arange(self.n_transitions) + self.step_episodes

    @property
    def logged_frames(self) -> np.ndarray:
        """[frames]: false for a final frame that the logs lack."""
        logged = np.ones(len(self.states), bool)
        logged[self.first_frames + self.lengths] = self.has_final
        return logged

    @property
    def team_ended(self) -> np.ndarray:
        """[steps]: whether the task itself ended, as opposed to going on or timing out."""
        return ~(self.alive[self.step_frames + 1] | (self.truncated & ~self.terminated)).any(1)

    @property
    def team_rewards(self) -> np.ndarray:
        """[steps]: the mean over the agents that acted."""
        acting = self.alive[self.step_frames]
        return (self.rewards * acting).sum(1, dtype=np.float64) / acting.sum(1)

    @property
    def returns(self) -> np.ndarray:
        """[episodes]: the team's undiscounted return."""
        return np.add.reduceat(self.team_rewards, self.first_steps)

    def arrays(self) -> dict[str, np.ndarray]:
        found = {field.name: getattr(self, field.name) for field in fields(Episodes) if field.name != "spec"}
        return {name: array for name, array in found.items() if array is not None}

    def _rows_of(self, episodes: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        chosen = np.asarray(episodes, np.int64)
        rows = dict.fromkeys(PER_EPISODE, chosen)
        rows |= dict.fromkeys(PER_STEP + MARKS, ranges(self.first_steps[chosen], self.lengths[chosen]))
        rows |= dict.fromkeys(PER_FRAME, ranges(self.first_frames[chosen], self.lengths[chosen] + 1))
        return {name: array[rows[name]] for name, array in self.arrays().items()}


def without_far_actions(spec: TaskSpec, actions: np.ndarray) -> np.ndarray:
    """`actions` [steps, agents, ...] with a legal value in place of each that lies far outside its Box."""
    if all(spec.action_counts):
        return actions
    values, (low, high) = actions.reshape(len(actions), spec.n_agents, -1), spec.action_bounds
    far = far_outside(values, low, high) & (np.array(spec.action_counts) == 0)[:, None]
    return np.where(far, low, values).reshape(actions.shape) if far.any() else actions


def far_outside(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether finite `values` [rows, ...] miss the bounds by too much to be a slip in clipping them."""
    span = np.where(high > low, high.astype(float) - low, np.inf)
    return ((values < low - FAR * span) | (values > high + FAR * span)) & (abs(values) <= np.finfo(np.float32).max)


def _first(array: np.ndarray, is_bad: Callable[[np.ndarray, slice], np.ndarray]) -> list[int] | None:
    """The index of the first bad entry. `is_bad(values, rows)` sees a block at a time, which bounds the memory."""
    for rows in blocks(len(array), block_rows(array[0].nbytes)):
        if (bad := is_bad(array[rows], rows)).any():
            row, *rest = map(int, np.unravel_index(bad.argmax(), bad.shape))
            return [rows.start + row, *rest]
    return None


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """range(start, start + count) for each pair, joined."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def locate(first_rows: np.ndarray, row: int) -> str:
    episode = np.searchsorted(first_rows, row, "right") - 1
    return f"episode {episode}, step {row - first_rows[episode]}"
