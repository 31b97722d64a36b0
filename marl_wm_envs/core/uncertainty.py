"""A model's uncertainty about a state, as opposed to a step."""

from typing import Any, Protocol

import numpy as np

from marl_wm_envs.core.spec import TaskSpec

PROBES = 3


class UncertaintyModel(Protocol):
    """What shaping uses of a WorldModel."""

    @property
    def spec(self) -> TaskSpec: ...

    def uncertainty(
        self, states: np.ndarray, observations: np.ndarray, masks: np.ndarray, alive: np.ndarray, actions: np.ndarray
    ) -> np.ndarray: ...


def probe_actions(spec: TaskSpec, masks: np.ndarray, bounds: np.ndarray | None = None) -> np.ndarray:
    """[probes, rows, agents, ...]: legal joint actions that depend on nothing but `masks` [rows, agents, actions].

    `bounds` [2, agents, widest action] replace the spec's.
    """
    # Spread evenly over each agent's actions, and shifted by the golden ratio from one agent or axis to the next.
    shifts = np.arange(spec.action_bounds[0].size).reshape(spec.action_bounds[0].shape) * 0.618 % 1
    shares = (np.arange(PROBES)[:, None, None, None] / PROBES + shifts + 0.5 / PROBES) % 1
    low, high = spec.action_bounds if bounds is None else bounds
    low = np.where(np.isfinite(low), low, np.minimum(high - 2, -1))
    high = np.where(np.isfinite(high), high, np.maximum(low + 2, 1))
    actions = np.repeat(low + shares * (high - low), len(masks), 1)
    if masks.shape[-1]:
        counts = masks.cumsum(-1)
        chosen = (counts > shares[..., :1] * counts[..., -1:]).argmax(-1) + low[:, 0]
        actions[..., 0] = np.where(spec.action_counts, chosen, actions[..., 0])
    return actions.reshape(PROBES, len(masks), *spec.action_shape).astype(spec.action_dtype)


def state_uncertainty(
    model: UncertaintyModel, states: np.ndarray, observations: np.ndarray, masks: np.ndarray, alive: np.ndarray
) -> np.ndarray:
    """[rows]: the mean over the probe actions. One that depended on the action taken would change the best policy."""
    actions = np.concatenate(probe_actions(model.spec, masks, getattr(model, "_logged_action_bounds", None)))
    states, observations, masks, alive = (np.concatenate([a] * PROBES) for a in (states, observations, masks, alive))
    return model.uncertainty(states, observations, masks, alive, actions).reshape(PROBES, -1).mean(0)


def is_imagined(env: Any) -> bool:
    """Whether it is a world model, or a stream that has one."""
    return bool(getattr(getattr(env, "unwrapped", env), "imagined", False))
