"""Trained actors as a policy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.networks.actor import Actors
from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs._accelerate.fusion.fused import Fused

LARGEST = 1e37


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


class TeamPolicy(BatchPolicy):
    """Refuses another task's agents, which would otherwise get no actions and no explanation."""

    def __call__(self, observations: dict[str, Any], infos: dict[str, Any] | None = None) -> dict[str, Any]:
        agents = self.spec.agents
        if unknown := [agent for agent in observations if agent not in agents]:
            raise DataError(f"this policy does not know the agents {unknown}: it learned to play {list(agents)}")
        return super().__call__(observations, infos)


class ActorPolicy(TeamPolicy):
    """Samples each agent's action, or with `greedy` takes the likeliest. Only `live` actors may change meanwhile."""

    def __init__(self, actors: Actors, seed: int, greedy: bool = False, live: bool = False) -> None:
        super().__init__(actors.spec)
        self.actors, self.greedy = actors, greedy
        self._choices = Fused(self._by_row, actors.parameters() if live else ())
        self.reset(seed)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        spec, codes = self.spec, self.actors.codes
        given = [torch.tensor(part, device=codes.box.device) for part in checked_batch(spec, observations, masks)]
        if not len(observations):
            return np.zeros((0, *spec.action_shape), spec.action_dtype)
        scores, boxes, log_std = (part.numpy() for part in self._choices(*given).cpu().unbind(1))
        return codes.choose(spec, scores, boxes, log_std, None if self.greedy else self.rng)

    @torch.no_grad()
    def _by_row(self, observations: Tensor, masks: Tensor) -> Tensor:
        """The three parts of Choices, as [batch, 3, agents, width]."""
        return torch.stack(self.actors(observations, masks)).permute(2, 0, 1, 3)
