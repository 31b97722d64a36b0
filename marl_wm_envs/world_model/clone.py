"""A small copy of the logged controller, which tells how usual an action is."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.policy import BatchPolicy, Memory
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.actions import ActionEncoder
from marl_wm_envs.nn.layers import EnsembleLinear
from marl_wm_envs.nn.optimiser import Optimiser
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.training.loop import Loop
from marl_wm_envs.training.trainer import Trainer

LAGS, WIDTH, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, LIMIT = 3, 64, 128, 1e-2, 0.5, 8.0
LOG_STDS, ILLEGAL, CHUNK = (-4.0, 1.0), -1e4, 4096


class Clone(BatchPolicy):
    """Two networks on the CPU, each fitted on half of the episodes, so that every logged step is new to one of them.

    All agents share them. They read the last LAGS observations and the last action. A Box is a Gaussian in standard
    scores. Only the actions that are `counted` [steps, agents] are copied.
    """

    def __init__(self, data: Dataset, updates: int, trainer: Trainer, counted: np.ndarray | bool = True) -> None:
        super().__init__(spec := data.spec)
        now, ages, steps = data.step_frames, data.step_ages, np.arange(data.n_transitions)
        self.encoder, self.acting = ActionEncoder(spec), torch.from_numpy(data.alive[now])
        self.box = self.encoder.used & ~self.encoder.discrete
        encoded = self.encoder(torch.from_numpy(data.actions), self.acting).numpy()
        self.action_scale = Scaler.fit(encoded, data.alive[now, :, None], spec.dtype, LIMIT)
        self.taken, masks = self.codes(data.actions, data.alive[now]), torch.from_numpy(data.masks[now])
        """[steps, agents, width]: one-hot, or a Box's standard scores."""
        frames = [data.observations[now - np.minimum(lag, ages)] for lag in range(LAGS)]
        self.scale = Scaler.fit(_changes(frames), data.alive[now, :, None], spec.dtype, LIMIT)
        inputs = self._inputs(frames, self.taken[steps - 1] * torch.from_numpy(ages > 0)[:, None, None])
        side = torch.from_numpy(data.step_episodes % 2 if data.n_episodes > 1 else 2 * steps // len(steps))
        halves, weights = [(side == half).nonzero()[:, 0] for half in (0, 1)], self.acting & torch.as_tensor(counted)
        outputs = self.taken.shape[2] * (1 + bool(self.box.any()))
        self.network = nn.Sequential(
            EnsembleLinear(2, inputs.shape[2], WIDTH), nn.SiLU(), EnsembleLinear(2, WIDTH, outputs)
        )
        optimiser = Optimiser(self.network, LEARNING_RATE, updates, WEIGHT_DECAY)

        def step(index: int) -> dict[str, Any]:
            rows = torch.stack([half[torch.randint(len(half), (BATCH_SIZE,))] for half in halves])
            law = self._law(self.network(inputs[rows]), masks[rows])
            optimiser.minimise(loss := -(self.log_likelihood(self.taken[rows], law) * weights[rows]).mean())
            return {"loss": loss}

        state = {"optimiser": optimiser}
        trainer.train(Loop(name="clone", steps=updates, step=step, networks=self.network, state=state))
        self.network.requires_grad_(False)
        both = torch.cat([self.network(part.expand(2, -1, -1, -1)) for part in inputs.split(CHUNK)], 1)
        self.law = self._law(both[1 - side, steps], masks)
        """[2, steps, agents, width]: the log chances or a Box's mean, and then its log deviations."""
        # It acts with the logged errors. A controller that now and then does something wild is far from a Gaussian.
        self.surprises = ((self.taken - self.law[0]) * (-self.law[1]).exp() * self.acting[..., None]).numpy()

    @property
    def means(self) -> Tensor:
        """[steps, agents, width]: what `taken` is expected to be."""
        return torch.where(self.encoder.discrete, self.law[0].exp(), self.law[0] * self.box)

    def codes(self, actions: np.ndarray, acting: np.ndarray) -> Tensor:
        """The task's `actions` [rows, agents, ...] of those `acting` [rows, agents], written as `taken` is."""
        encoded = self.encoder(torch.from_numpy(actions), present := torch.from_numpy(acting))
        return torch.where(self.box, self.action_scale(encoded) * present[..., None], encoded).float()

    def log_likelihood(self, codes: Tensor, law: Tensor) -> Tensor:
        """[..., agents], of `codes` [..., agents, width]."""
        gaussian = -((codes - law[0]) * (-law[1]).exp()).square() / 2 - law[1] - math.log(2 * math.pi) / 2
        return torch.where(self.encoder.discrete, codes * law[0], gaussian * self.box).sum(-1)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.act_with_memory(observations, masks, None)[0]

    def act_with_memory(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        spec, size = self.spec, observations.shape[2]
        if memory is None:
            memory = np.dstack([*[observations] * (LAGS - 1), np.zeros((len(masks), *self.box.shape), spec.dtype)])
        *earlier, last = np.split(memory, range(size, size * LAGS, size), 2)
        inputs = self._inputs(frames := [observations, *earlier], torch.from_numpy(last).float())
        law, log_std = self._law(self.network(inputs.expand(2, -1, -1, -1)).mean(0), torch.from_numpy(masks)).numpy()
        scores = self.surprises[self.rng.integers(len(self.surprises), size=len(masks))]
        drawn = self.action_scale.inverse(torch.from_numpy(law + np.exp(log_std) * scores)).numpy()
        chosen, (low, high) = (law + self.rng.gumbel(size=law.shape)).argmax(2)[..., None], spec.action_bounds
        actions = np.where(self.encoder.discrete.numpy(), chosen + low, drawn[..., : low.shape[1]]).clip(low, high)
        actions = actions.reshape(-1, *spec.action_shape).astype(spec.action_dtype)
        return actions, np.dstack([*frames[:-1], self.codes(actions, np.ones(masks.shape[:2], bool)).numpy()])

    def _inputs(self, frames: list[np.ndarray], last: Tensor) -> Tensor:
        names = torch.eye(self.spec.n_agents).expand(len(last), -1, -1)
        return torch.cat([self.scale(torch.from_numpy(_changes(frames))), last, names], 2)

    def _law(self, outputs: Tensor, masks: Tensor) -> Tensor:
        first, width = outputs[..., : self.box.shape[1]], self.box.shape[1]
        chances = first.masked_fill(~nn.functional.pad(masks, (0, width - masks.shape[-1])), ILLEGAL).log_softmax(-1)
        log_std = LOG_STDS[0] + (LOG_STDS[1] - LOG_STDS[0]) * (outputs[..., -width:] + 1.4).sigmoid()
        return torch.stack([torch.where(self.encoder.discrete, chances, first), log_std])


def _changes(frames: list[np.ndarray]) -> np.ndarray:
    """The latest of `frames`, each [rows, agents, features], and then the change over each earlier step."""
    return np.concatenate([frames[0], *(later - earlier for later, earlier in pairwise(frames))], 2)
