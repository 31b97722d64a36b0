"""The logged course of the exogenous state, which imagined episodes play again.

Real weather and demand have spikes and dark nights that a fitted model smooths over, and a learner exploits that.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.latent.runs import Runs

MOST_CELLS, MOST_MOMENTS, CHUNK = 4_000_000, 100_000, 256
SAME, TIED, HIDDEN_WEIGHT = 2e-3, 1e-5, 1e-3  # the first two are in standard scores


class Tape(Tables):
    """Place 0 is off the tape. An episode that is there follows the fitted model."""

    states: Tensor  # [places, exogenous state]
    following: Tensor  # [places]

    @classmethod
    def of(cls, states: Tensor, runs: Runs, visible: Tensor, earlier: "Tape | None" = None) -> Self:
        """From the `states` [moments, exogenous state] of `runs`, and then an `earlier` tape if there is room."""
        order, following = np.lexsort((runs.ages, runs.run)), np.zeros(len(states) + 1, int)
        places = 1 + order.argsort()
        following[places[runs.before]] = places[runs.after]
        rows = [0 * states[:1], states[order]]
        if earlier is not None:
            rows.append(earlier.states[1:])
            following = np.append(following, np.where(later := earlier.following[1:].numpy(), later + len(states), 0))
        most = min(MOST_MOMENTS, MOST_CELLS // states.shape[1])
        tape = cls(states=torch.cat(rows)[:most], following=np.where(following < most, following, 0)[:most])
        # The last moment of one day is the first of the next.
        ends = (tape.following == 0).nonzero()[1:, 0]
        tape.following[ends] = tape.following[tape.find(tape.states[ends], visible, torch.Generator().manual_seed(0))]
        return tape

    def find(self, states: Tensor, visible: Tensor, generator: torch.Generator) -> Tensor:
        """[batch]: a place that goes on and shows the same as `states` [batch, exogenous state], or else 0.

        Of several, it is the one with the likest past, as the hidden axes tell it, and then one at random.
        """
        shown, found = visible[: states.shape[1]].double(), []
        own = self.states * (shown + HIDDEN_WEIGHT)
        for chunk in states.split(CHUNK):
            gaps = torch.cdist(chunk * (shown + HIDDEN_WEIGHT), own).masked_fill(self.following == 0, torch.inf)
            counts = (gaps <= gaps.amin(1, keepdim=True) + TIED).cumsum(1, dtype=torch.int32)
            dice = torch.rand(len(chunk), 1, generator=generator, device=chunk.device)
            picked = torch.searchsorted(counts, (dice * counts[:, -1:]).int(), right=True)[:, 0].clamp(max=len(own) - 1)
            found.append(picked * (((self.states[picked] - chunk) * shown).norm(dim=1) < SAME))
        return torch.cat(found)
