"""Where a rare gain can be claimed, if the logs hardly ever show the claim failing.

A good team opens a door only when it stands there. Its logs then let a model pay for opening it from anywhere, and
the only evidence of the precondition is when the team chose that action. So the gain is paid where a clone would too.
"""

from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.layers import EnsembleLinear
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.frames import FrameFormat

RARE, FEWEST_GAINS = 0.25, 20  # a share of the steps, and a count
CLAIMED = 0.5  # the chance of a gain, given the joint action alone, from which its precondition is in doubt
# An action that the masks mostly forbid has its precondition in them, and the model learns those.
MOSTLY_LEGAL, MOST_COMPARED = 0.5, 1000
WIDTH, BATCH_SIZE, EPOCHS, MOST_UPDATES, LEARNING_RATE, LIMIT = 64, 256, 20, 1000, 5e-3, 8.0
# In nats beyond the surprise of the median logged gain: where a gain starts to fade, and where it is gone.
FADES, FADED = 0.7, 1.7


class Preconditions(Tables):
    """A clone of the logged team, one network for all agents. It is empty unless gains are claimed."""

    scale: Scaler
    first: Tensor  # [widest observation + agents + 1, width]; the last row of each is its bias
    second: Tensor  # [width + 1, width]
    last: Tensor  # [width + 1, action width]
    usual: Tensor  # the surprise of the median logged gain

    @classmethod
    def none(cls) -> Self:
        empty = np.zeros(0)
        return cls(
            scale=Scaler.fit(np.zeros((1, 0)), True, np.float32), first=empty, second=empty, last=empty, usual=0.0
        )

    @classmethod
    def fit(cls, format: FrameFormat, data: Dataset, rows: np.ndarray, most_updates: int, trainer: Trainer) -> Self:
        """From the steps `rows` of the logs, on the CPU."""
        spec, now, rewards = data.spec, data.step_frames[rows], data.team_rewards[rows]
        gains = rewards > rewards.mean(dtype=float)
        if not all(spec.action_counts) or not _is_claimed(data.actions[rows], gains):
            return cls.none()
        if _share_legal(data.masks[now], data.actions[rows[gains]] - np.array(spec.action_starts)) < MOSTLY_LEGAL:
            return cls.none()
        scale = Scaler.fit(data.observations[now], data.alive[now, :, None], spec.dtype, LIMIT)
        seen, acting = torch.from_numpy(data.observations[now]), torch.from_numpy(data.alive[now])
        taken = format.encode_actions(torch.from_numpy(data.actions[rows]), acting).float()
        sizes = seen.shape[2] + spec.n_agents, WIDTH, WIDTH, taken.shape[2]
        layers = [EnsembleLinear(1, *pair) for pair in pairwise(sizes)]

        def weights() -> list[Tensor]:
            return [torch.cat([layer.weight[0], layer.bias[0]]) for layer in layers]

        updates = min(EPOCHS * len(rows) // BATCH_SIZE + 1, MOST_UPDATES, most_updates)
        optimiser = Optimiser(network := nn.ModuleList(layers), LEARNING_RATE, updates)

        def step(index: int) -> dict[str, Any]:
            drawn = torch.randint(len(rows), (BATCH_SIZE,))
            optimiser.minimise(loss := _surprise(weights(), scale(seen[drawn]), taken[drawn]).mean())
            return {"loss": loss}

        trainer.train(
            Loop(name="preconditions", steps=updates, step=step, networks=network, state={"optimiser": optimiser})
        )
        first, second, last = found = [weight.detach() for weight in weights()]
        usual = _surprise(found, scale(seen[gains]), taken[gains]).median()
        return cls(scale=scale, first=first, second=second, last=last, usual=usual)

    @property
    def in_doubt(self) -> bool:
        """Whether the logs left the precondition of a gain to this clone."""
        return bool(len(self.first))

    def unmet(self, format: FrameFormat, frame: Tensor, actions: Tensor) -> Tensor | None:
        """[batch], from 0 to 1: the share of a gain that the encoded `actions` cannot claim at `frame`."""
        if not self.in_doubt:
            return None
        surprise = _surprise(
            [self.first, self.second, self.last], self.scale(format.observations(frame)), actions.float()
        )
        return ((surprise - self.usual - FADES) / (FADED - FADES)).clamp(0, 1)


def _is_claimed(actions: np.ndarray, gains: np.ndarray) -> bool:
    """Whether `gains` [rows] are rare, yet other steps with the same `actions` [rows, agents] mostly gain too."""
    if not FEWEST_GAINS <= gains.sum() <= RARE * len(gains):
        return False
    joint = np.unique(actions, axis=0, return_inverse=True)[1].ravel()
    others = (np.bincount(joint, gains) - 1) / np.maximum(np.bincount(joint) - 1, 1)
    return bool(others[joint[gains]].mean() > CLAIMED)


def _share_legal(masks: np.ndarray, actions: np.ndarray) -> float:
    """How often `masks` [rows, agents, actions] allow all of a joint action from `actions` [gains, agents]."""
    masks, actions = (np.random.default_rng(0).permutation(part)[:MOST_COMPARED] for part in (masks, actions))
    return float(masks[:, np.arange(actions.shape[1]), actions].all(2).mean())


def _surprise(weights: list[Tensor], scores: Tensor, taken: Tensor) -> Tensor:
    """[batch]: minus the log-likelihood of `taken` [batch, agents, width] at `scores` [batch, agents, features]."""
    names = torch.eye(scores.shape[1], device=scores.device).expand(len(scores), -1, -1)
    hidden = torch.cat([scores, names], 2)
    for layer in weights[:-1]:
        hidden = (hidden @ layer[:-1] + layer[-1]).relu()
    return -((hidden @ weights[-1][:-1] + weights[-1][-1]).log_softmax(2) * taken).sum((1, 2))
