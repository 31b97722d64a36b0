"""Draws sequences of consecutive steps, so that every step is equally likely to be in one."""

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.episodes import ranges


class SequenceSampler:
    """`ages` [steps] counts the steps before each in its episode. No sequence crosses an episode's end.

    An episode of at most `length` steps is drawn whole. A longer one is covered by windows at every offset, which are
    cut at its ends, so that its first and last steps are drawn as often as the others.
    """

    def __init__(self, ages: Tensor, length: int) -> None:
        starts = np.flatnonzero(ages.cpu().numpy() == 0)
        sizes = np.diff(starts, append=len(ages))
        is_long = sizes > length
        counts = np.where(is_long, sizes + length - 1, 1)
        offsets, episodes = ranges(np.where(is_long, 1 - length, 0), counts), np.repeat(np.arange(len(sizes)), counts)
        first, last = offsets.clip(min=0), np.minimum(offsets + length, sizes[episodes]) - 1
        totals = np.cumsum(np.where(is_long, 1 / length, 1.0)[episodes])
        self.length = min(length, int(sizes.max()))
        self._first, self._last, self._totals = (
            torch.as_tensor(part, device=ages.device)
            for part in (starts[episodes] + first, starts[episodes] + last, totals)
        )

    def draw(self, size: int) -> tuple[Tensor, Tensor]:
        """The indices of steps [size, time], and which of them are no padding."""
        chosen = torch.searchsorted(self._totals, self._totals[-1] * self._totals.new_empty(size).uniform_())
        first, last = self._first[chosen, None], self._last[chosen, None]
        indices = first + torch.arange(self.length, device=first.device)
        return indices.minimum(last), indices <= last
