"""Trained actors as a policy."""

from typing import Any

import numpy as np
import torch

from marl_wm_agents.actors import Actors
from marl_wm_envs.core.errors import DataError
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spec import TaskSpec

ROWS_AT_ONCE = 512  # bounds the memory, and keeps a CPU's work in its cache


def checked_batch(spec: TaskSpec, observations: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[batch, agents, ...] arrays that a network can read."""
    observations, masks = np.asarray(observations, np.float32), np.asarray(masks, bool)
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
    return observations, masks


def act(actors: Actors, observations: np.ndarray, masks: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Joint actions for [batch, agents, ...] arrays, drawn with `rng`, or the likeliest if there is none."""
    spec, device = actors.spec, actors.codes.box.device
    observations, masks = checked_batch(spec, observations, masks)
    parts = np.zeros((3, *observations.shape[:2], actors.codes.box.shape[1]), np.float32)
    with torch.no_grad():
        for start in range(0, len(observations), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            choices = actors(torch.tensor(observations[rows], device=device), torch.tensor(masks[rows], device=device))
            parts[:, rows] = torch.stack(choices).transpose(1, 2).cpu().numpy()
    scores, boxes, log_std = parts
    if rng is not None:
        scores, boxes = scores + rng.gumbel(size=scores.shape), rng.normal(boxes, np.exp(log_std))
    return actors.codes.decode(spec, np.where(np.array(spec.action_counts)[:, None] > 0, scores, boxes))


class TeamPolicy(BatchPolicy):
    """Refuses another task's agents, which would otherwise get no actions and no explanation."""

    def __call__(self, observations: dict[str, Any], infos: dict[str, Any] | None = None) -> dict[str, Any]:
        agents = self.spec.agents
        if unknown := [agent for agent in observations if agent not in agents]:
            raise DataError(f"this policy does not know the agents {unknown}: it learned to play {list(agents)}")
        return super().__call__(observations, infos)


class ActorPolicy(TeamPolicy):
    """Samples each agent's action, or with `greedy` takes the likeliest."""

    def __init__(self, actors: Actors, seed: int, greedy: bool = False) -> None:
        super().__init__(actors.spec)
        self.actors, self.greedy = actors, greedy
        self.reset(seed)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return act(self.actors, observations, masks, None if self.greedy else self.rng)
