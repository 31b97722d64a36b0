"""Between an environment's arrays and an agent's `act`."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from marl_wm_envs.core.errors import ActionError, DataError
from marl_wm_envs.core.spec import TaskSpec

LARGEST = 1e37


class Chooser(Protocol):
    def choose(self, rng: np.random.Generator | None) -> np.ndarray:
        """Encoded actions [batch, agents, width]: drawn from `rng`, or without one the likeliest."""


Choice = Tensor | Distribution | Chooser
"""What `Agent.act` gives: actions, or a distribution over them."""


def checked_batch(spec: TaskSpec, observations: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[batch, agents, ...] arrays that a network can read. The observations have the task's precision."""
    observations, masks = np.asarray(observations, float), np.asarray(masks, bool)
    needed = (spec.n_agents, max(spec.observation_sizes))
    if observations.shape[1:] != needed or masks.shape != (len(observations), *spec.full_masks.shape):
        raise DataError(
            f"observations of shape {observations.shape} and masks of shape {masks.shape} do not fit this agent, "
            f"which needs a batch of {needed} and of {spec.full_masks.shape}"
        )
    if not (finite := np.isfinite(observations).all((0, 2))).all():
        raise DataError(f"the observation of {spec.agents[finite.argmin()]} holds NaN or an infinite value")
    masks = masks & spec.full_masks
    masks |= spec.full_masks & ~masks.any(-1, keepdims=True)  # an agent that has left may have no legal action
    return readable(spec, observations), masks


def readable(spec: TaskSpec, observations: np.ndarray) -> np.ndarray:
    """In the task's precision. However wild a reading is, no sum of a few overflows."""
    return observations.clip(-LARGEST, LARGEST).astype(spec.dtype)


def encoded_actions(choice: Any, shape: tuple[int, ...], rng: np.random.Generator | None) -> np.ndarray:
    """`choice` as an array of `shape` [batch, agents, width]. Without `rng`, a distribution gives its mode."""
    if hasattr(choice, "choose"):
        return choice.choose(rng)
    if isinstance(choice, Distribution):
        choice = choice.mode if rng is None else choice.sample()
    if isinstance(choice, Tensor):
        if choice.shape == shape[:2] and not choice.is_floating_point() and ((choice >= 0) & (choice < shape[2])).all():
            choice = torch.nn.functional.one_hot(choice.long(), shape[2])
        if choice.shape == shape and choice.isnan().any():
            raise ActionError("act gave NaN")
        if choice.shape == shape:
            return choice.cpu().numpy()
    found = f"a {choice.dtype} tensor of shape {tuple(choice.shape)}" if isinstance(choice, Tensor) else repr(choice)
    raise ActionError(
        f"act must give indices from 0 to {shape[2] - 1} of shape {shape[:2]}, encoded actions of shape {shape}, "
        f"or a distribution over either, but gave {found}"
    )
