"""How far the logs reach. A model can be sure of itself beyond them, so this is measured apart from any model."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.scaling import scale_of, tolerance
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.frames import FrameFormat

LARGEST_EXCESS = 100.0
MOST_ROWS, ROWS_PER_FEATURE = 20_000, 20
# In standard deviations of an action: the unit of a departure from a controller that never varied.
LEAST_DEPARTURE = 0.2


class Support(Tables):
    """The logged range of each feature, of each encoded action, and of each departure from the logged controller.

    A departure is a Box action less its linear fit on the agent's observation. One controller can cover the whole
    range of an action, and still never show what another action does in the same state.
    """

    low: Tensor  # [features + 2 * agents * action width]
    high: Tensor
    std: Tensor
    centres: Tensor  # [agents, widest observation]
    gains: Tensor  # [agents, widest observation, action width], or empty if no action is a Box

    @classmethod
    def fit(cls, format: FrameFormat, data: Dataset, rows: np.ndarray) -> Self:
        """From the steps `rows` of the logs. The `format` is on the CPU."""
        spec, now = format.spec, data.step_frames[rows]
        acting, goes_on = data.alive[now], data.logged_frames[now + 1]
        actions = format.encode_actions(torch.from_numpy(data.actions[rows]), torch.from_numpy(acting)).numpy()
        states = np.union1d(now, now[goes_on] + 1)
        ranges = [_range(data.states[states, c]) for c in range(0 if spec.state_is_observations else spec.state_size)]
        centres = np.zeros((spec.n_agents, max(spec.observation_sizes)))
        gains, of_actions, of_departures = np.zeros((*centres.shape, actions.shape[2])), [], []
        for agent, (size, present) in enumerate(zip(spec.observation_sizes, acting.T, strict=True)):
            frames = np.union1d(now[present], now[present & goes_on] + 1)
            ranges += [_range(column) for column in data.observations[frames, agent, :size].T]
            seen, taken = data.observations[now[present], agent], actions[present, agent]
            if not spec.action_counts[agent] and len(seen) >= ROWS_PER_FEATURE * size:
                centres[agent], gains[agent] = _controller(seen, taken)
            own = [_range(column) for column in taken.T]
            departures = taken - (seen - centres[agent]) @ gains[agent]
            of_departures += [_range(c, LEAST_DEPARTURE * std) for c, (*_, std) in zip(departures.T, own, strict=True)]
            of_actions += own
        if not gains.any():
            gains, of_departures = gains[:0], []
        low, high, std = np.transpose(ranges + of_actions + of_departures)
        return cls(spec.dtype, low=low, high=high, std=std, centres=centres, gains=gains)

    @classmethod
    def unknown(cls, format: FrameFormat) -> Self:
        """One that nothing lies outside."""
        ones = np.ones(format.observation_offsets[-1] + format.spec.n_agents * format.encode_actions.width)
        empty = np.zeros(0)
        return cls(format.spec.dtype, low=-np.inf * ones, high=np.inf * ones, std=ones, centres=empty, gains=empty)

    def joined(self, format: FrameFormat, other: "Support") -> "Support":
        """Of both logs. They may have had two controllers, so no departure from one counts."""
        size = format.observation_offsets[-1] + format.spec.n_agents * format.encode_actions.width
        low, high = self.low[:size].minimum(other.low[:size]), self.high[:size].maximum(other.high[:size])
        std, empty = self.std[:size].maximum(other.std[:size]), np.zeros(0)
        return Support(format.spec.dtype, low=low, high=high, std=std, centres=empty, gains=empty)

    def excess(self, format: FrameFormat, frame: Tensor, alive: Tensor, actions: Tensor) -> Tensor:
        """[batch]: the furthest that a step lies outside, in standard deviations. The `actions` are encoded."""
        features, acting = format.observation_offsets[-1], alive[..., None].expand_as(actions).flatten(1)
        values, present = [frame[:, :features], actions.flatten(1)], [format.shown(alive)[:, :features], acting]
        if len(self.gains):
            usual = (format.observations(frame) - self.centres).transpose(0, 1).bmm(self.gains).transpose(0, 1)
            values, present = [*values, (actions - usual).flatten(1)], [*present, acting]
        joined = torch.cat(values, 1)
        outside = (joined - joined.clamp(self.low, self.high)).abs() / self.std
        return torch.where(torch.cat(present, 1), outside, 0).amax(1).clamp(max=LARGEST_EXCESS).float()

    def action_bounds(self, format: FrameFormat) -> np.ndarray:
        """The spec's, [2, agents, widest action], with each Box narrowed to the logged actions."""
        spec, first, width = format.spec, format.observation_offsets[-1], format.encode_actions.width
        limits = torch.stack([self.low, self.high])[:, first : first + spec.n_agents * width].cpu().numpy()
        narrowed = limits.reshape(2, spec.n_agents, width)[..., : max(spec.action_sizes)].clip(*spec.action_bounds)
        return np.where(np.array(spec.action_counts)[:, None] > 0, spec.action_bounds, narrowed)


def _range(values: np.ndarray, least_std: float = 0.0) -> tuple[float, float, float]:
    if not len(values):
        return -np.inf, np.inf, 1.0
    slack = max(float(tolerance(values)), 1e-6 * float(abs(values).max()) * (not np.ptp(values)))
    return values.min() - slack, values.max() + slack, max(float(scale_of(values).std), slack, least_std)


def _controller(seen: np.ndarray, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of `seen` [rows, features], and the gains [features, width] that give `taken` [rows, width]."""
    rows = np.random.default_rng(0).permutation(len(seen))[:MOST_ROWS]
    mean, std = seen[rows].mean(0, dtype=float), np.where(np.ptp(seen[rows], axis=0), seen[rows].std(0, float), np.inf)
    centred = taken[rows] - taken[rows].mean(0, dtype=float)
    return mean, np.linalg.lstsq((seen[rows] - mean) / std, centred, rcond=1e-3)[0] / std[:, None]
