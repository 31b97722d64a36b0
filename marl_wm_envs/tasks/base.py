"""The episode loop of the built-in tasks."""

from typing import Any

import numpy as np

from marl_wm_envs.core.arrays import pack_actions, unpack_observations
from marl_wm_envs.core.env import Infos, Observations, SpecEnv, StepResult
from marl_wm_envs.core.rendering import Renderer
from marl_wm_envs.core.spec import TaskSpec


class TeamTask(SpecEnv):
    """A simulator whose agents share one reward and end together. `view` [2, state] spans what is drawn."""

    def __init__(self, spec: TaskSpec, view: np.ndarray, render_mode: str | None) -> None:
        super().__init__(spec, render_mode)
        self._renderer = Renderer(spec, view)
        self._everyone = np.ones(spec.n_agents, bool)
        self._step = 0

    def _restart(self, seed: int | None) -> None:
        raise NotImplementedError

    def _advance(self, actions: list[int]) -> tuple[float, bool]:
        """The team's reward, and whether the task itself has ended."""
        raise NotImplementedError

    def _observations(self) -> np.ndarray:
        """[agents, features]"""
        raise NotImplementedError

    def _state(self) -> np.ndarray:
        raise NotImplementedError

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        self._restart(None if seed is None else int(seed))
        self.agents = list(self.possible_agents)
        self._episode += 1
        self._step = 0
        return self._observe()

    def step(self, actions: dict[str, Any]) -> StepResult:
        self._require_running()
        spec, where = self.task_spec, f"episode {self._episode}, step {self._step}"
        reward, ended = self._advance(pack_actions(spec, actions, self._everyone, spec.full_masks, where).tolist())
        self._step += 1
        timed_out = not ended and self._step >= spec.horizon
        if ended or timed_out:
            self.agents = []
        observations, infos = self._observe()
        return (
            observations,
            dict.fromkeys(spec.agents, reward),
            dict.fromkeys(spec.agents, ended),
            dict.fromkeys(spec.agents, timed_out),
            infos,
        )

    def state(self) -> np.ndarray:
        self._require_reset("state")
        return self._state()

    def _observe(self) -> tuple[Observations, Infos]:
        return unpack_observations(self.task_spec, self._observations(), self.task_spec.full_masks, self._everyone)

    def _draw(self) -> np.ndarray:
        return self._renderer.draw(self._state())
