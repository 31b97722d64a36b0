"""What an agent's `act` may give, and how that becomes an array."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from marl_wm_envs.core.errors import ActionError


class Chooser(Protocol):
    def choose(self, rng: np.random.Generator | None) -> np.ndarray:
        """Encoded actions [batch, agents, width]: drawn from `rng`, or without one the likeliest."""


Choice = Tensor | Distribution | Chooser
"""What `Agent.act` gives: actions, or a distribution over them."""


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
