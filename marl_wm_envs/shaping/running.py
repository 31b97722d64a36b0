"""What the wrappers of Gymnasium's environments share."""

from typing import Any

import numpy as np
from gymnasium.spaces import Space

from marl_wm_envs.core.describing import is_plain
from marl_wm_envs.core.env import UNCERTAINTY, pass_on_training
from marl_wm_envs.core.errors import ResetNeededError
from marl_wm_envs.core.spaces import MASK_KEY, flatten, unbounded
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.core.uncertainty import state_uncertainty
from marl_wm_envs.core.unshaped import is_unshaped
from marl_wm_envs.shaping.equations import keeps_potential
from marl_wm_envs.shaping.potential import Potential, joined
from marl_wm_envs.shaping.rule import ShapingRule, potentials_of, reads_observations, refuse_throttle

View = tuple[Any, dict[str, Any]]
"""Observations and infos, each [episodes, ...]. A team's infos have its state. One agent's is its observation."""


class RunningEpisodes(ShapingRule):
    """The shaping of a batch of episodes, each of which may be at another step."""

    env: Any

    @property
    def training(self) -> bool:
        """While false, rewards are raw and the gate counts nothing. Inner streams and wrappers follow it."""
        return self._training

    @training.setter
    def training(self, value: bool) -> None:
        self._training = bool(value)
        pass_on_training(self.env, self._training)

    def _prepare(self, count: int, team_spec: Any, own_model: Any, seen: Space, action: Space) -> None:
        self._training = True
        self._team_spec, self._watcher, self._space = team_spec, self.model or own_model, seen
        self._reads_actions, self._feeds = team_spec is not None or is_plain(action), self._feeds_gate(self.env)
        if self.model is not None:
            actions = {"agent": action if self._reads_actions else unbounded(1)}
            spec = team_spec or TaskSpec(["agent"], {"agent": seen}, actions, seen, 1)
            self._check_model_fits(spec, self._reads_actions)
        if self.throttle is not None and self._watcher is None and self.mode == "invariant":
            refuse_throttle("this environment")
        self._phis = np.full(count, None)
        self._weights, self._values, self._returns = np.zeros((3, count))
        self._open, self._counted = np.zeros((2, count), bool)
        self._view: View | None = None

    def _begin(self, rows: np.ndarray, view: View) -> np.ndarray:
        """New episodes in `rows` [episodes]. Gives their throttles."""
        self._view, kept = view, np.ones(len(rows))
        if is_unshaped():
            self._open[rows] = self._counted[rows] = False
        elif rows.any():
            self._phis[rows], self._weights[rows], self._returns[rows] = [self.potential], self.weight, 0
            self._open[rows], self._counted[rows] = self.training and self._is_open(), self.training
            self._values[rows], kept[rows] = self._measure(rows, view)
        return kept

    def _advance(
        self, going: np.ndarray, view: View, actions: Any, rewards: np.ndarray, flags: np.ndarray
    ) -> list[np.ndarray]:
        """The four infos of a step of the episodes `going`. Raw `rewards` are [episodes, agents], `flags` two such."""
        assert self._view is not None
        (terminated, truncated), paper = flags, self.mode == "paper"
        acting, alive = going[:, None] & self._alive(self._view), ~terminated & self._alive(view)
        self._counted &= self.training
        is_open = going & self._counted & (self._is_open() if paper else self._open)
        before, kept, measured = self._values.copy(), np.ones(len(going)), going & self._counted if paper else is_open
        if measured.any():
            self._values[measured], kept[measured] = self._measure(measured, view)
        if paper and self.throttle is not None and is_open.any():
            kept[is_open] = self._throttled(self._step_uncertainty(is_open, view[1], actions))
        valued, factors = keeps_potential(alive, truncated & ~terminated, self.learner_bootstraps), self._weights * kept
        bonuses = self._bonus(
            before[:, None], self._values[:, None], valued, np.any(valued, 1, keepdims=True), factors[:, None]
        )

        self._returns += (rewards * acting).sum(1) / acting.sum(1).clip(1)
        if self.gate is not None and self._feeds:
            for total in self._returns[going & self._counted & ~(alive & ~truncated).any(1)]:
                self.gate._note_episode(total, None)
        self._view = view
        return [rewards.copy(), np.where(acting & is_open[:, None], bonuses, 0), 1.0 * is_open, kept]

    def _measure(self, rows: np.ndarray, view: View) -> tuple[np.ndarray, Any]:
        """P with an open gate, and the throttle in it. In paper mode, the bare potential."""
        states = (view[0] if self._team_spec is None else view[1]["state"])[rows]
        phis, values = self._phis[rows], np.zeros(len(states))
        for phi in {id(phi): phi for phi in phis}.values():
            own = np.array([other is phi for other in phis])
            seen = view[0][rows][own] if reads_observations(phi) and self._team_spec else None
            if isinstance(phi, Potential) and self._team_spec is None:
                values[own] = potentials_of(phi, self._flat(states[own], np.float64))
            else:
                values[own] = potentials_of(phi, joined(self._team_spec, states[own], seen))
        if self.mode == "paper":
            return values, 1.0
        kept = (
            1.0
            if self.throttle is None
            else self._throttled(state_uncertainty(self._watcher, *self._moment(view, rows)))
        )
        return self._weights[rows] * kept * values, kept

    def _alive(self, view: View) -> np.ndarray:
        return np.ones((len(self._open), 1), bool) if self._team_spec is None else view[1]["alive"]

    def _moment(self, view: View, rows: np.ndarray) -> Any:
        """States, observations, masks and who is alive in `rows`."""
        (observations, info), alive = view, self._alive(view)
        if self._team_spec is not None:
            return info["state"][rows], observations[rows], info[MASK_KEY][rows] > 0, alive[rows]
        spec = self._watcher.spec
        flat = self._flat(observations[rows], spec.dtype)
        return flat, flat[:, None], np.repeat(spec.full_masks[None], len(flat), 0), alive[rows]

    def _flat(self, observations: np.ndarray, dtype: type) -> np.ndarray:
        """[rows, features], of one agent."""
        return np.array([flatten(self._space, observation, dtype) for observation in observations])

    def _step_uncertainty(self, rows: np.ndarray, info: dict[str, Any], actions: Any) -> np.ndarray:
        if self.model is not None:
            assert self._view is not None
            if not self._reads_actions:
                return state_uncertainty(self.model, *self._moment(self._view, rows))
            joint = as_array(actions)[rows].reshape(-1, *self.model.spec.action_shape)
            return self.model.uncertainty(*self._moment(self._view, rows), joint)  # type: ignore[call-arg]
        if UNCERTAINTY not in info:
            refuse_throttle("this environment's info")
        return np.reshape(info[UNCERTAINTY], -1)[rows]

    def _require_reset(self) -> None:
        if self._view is None:
            raise ResetNeededError("step() was called before reset()")


def as_array(values: Any) -> np.ndarray:
    """A copy, since an environment may write into what it has handed out."""
    return np.array(values.detach().cpu().numpy() if hasattr(values, "detach") else values)
