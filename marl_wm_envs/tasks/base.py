"""The episode loop of the built-in tasks."""

from typing import Any, NamedTuple

import numpy as np

from marl_wm_envs.core.arrays import pack_actions
from marl_wm_envs.core.env import Infos, Observations, SpecEnv, StepResult
from marl_wm_envs.core.rendering import Renderer
from marl_wm_envs.core.spaces import MASK_KEY
from marl_wm_envs.core.spec import TaskSpec


class Outcome(NamedTuple):
    reward: float
    """The team's."""
    ended: bool
    """Whether the task itself has ended."""
    cut: bool = False
    """Whether the simulator cannot go on for another reason."""


class TeamTask(SpecEnv):
    """A simulator whose agents share one reward. `view` [2, state] spans what is drawn.

    A subclass keeps `_alive` [agents], `_masks` [agents, actions] and `facts` up to date, by replacing the arrays.
    """

    def __init__(self, spec: TaskSpec, view: np.ndarray, render_mode: str | None, *facts: str) -> None:
        super().__init__(spec, render_mode)
        self.facts = dict.fromkeys(facts, 0.0)
        """What every agent's info holds beside its mask."""
        self._renderer = Renderer(spec, view)
        self._alive, self._masks = np.ones(spec.n_agents, bool), spec.full_masks
        self._step = 0

    def _restart(self, seed: int | None) -> None:
        raise NotImplementedError

    def _advance(self, actions: np.ndarray) -> Outcome:
        """`actions` is the joint action, with zeros for the dead."""
        raise NotImplementedError

    def _observations(self) -> np.ndarray | list[np.ndarray]:
        """One vector per agent."""
        raise NotImplementedError

    def _state(self) -> np.ndarray:
        raise NotImplementedError

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        self.agents, self.facts = [], dict.fromkeys(self.facts, 0.0)
        self._restart(self._lineage.seed_for(None if seed is None else int(seed)))
        self.agents = list(self.possible_agents)
        self._episode += 1
        self._step = 0
        return self._observe(list(enumerate(self.agents)))

    def step(self, actions: dict[str, Any]) -> StepResult:
        if self._steps_past_the_end(actions):
            return {}, {}, {}, {}, {}
        return self.step_at(actions, f"episode {self._episode}, step {self._step}")

    def step_at(self, actions: dict[str, Any], where: str) -> StepResult:
        """`step`, for a stream, which counts episodes in its own way."""
        acting, reward, terminated, truncated = self.play(
            pack_actions(self.task_spec, actions, self._alive, self._masks, where)
        )
        observations, infos = self._observe(acting)
        return observations, dict.fromkeys(terminated, reward), terminated, truncated, infos

    def play(self, joint: np.ndarray) -> tuple[list[tuple[int, str]], float, dict[str, bool], dict[str, bool]]:
        """Take a checked joint action. Gives those who acted, with their indices, the reward, and their two flags."""
        spec = self.task_spec
        acting = [(index, spec.agents[index]) for index, alive in enumerate(self._alive.tolist()) if alive]
        reward, ended, cut = self._advance(joint)
        self._step += 1
        cut, alive = cut or self._step >= spec.horizon, self._alive.tolist()
        terminated = {agent: ended or not alive[index] for index, agent in acting}
        truncated = {agent: cut and not gone for agent, gone in terminated.items()}
        self.agents = [] if cut else [agent for agent, gone in terminated.items() if not gone]
        return acting, reward, terminated, truncated

    def observed(self) -> tuple[np.ndarray | list[np.ndarray], np.ndarray, np.ndarray]:
        """Observations, masks and who is alive, by agent's index. Not copies."""
        return self._observations(), self._masks, self._alive

    def state(self) -> np.ndarray:
        self._require_reset("state")
        return self._state()

    def _observe(self, shown: list[tuple[int, str]]) -> tuple[Observations, Infos]:
        rows = self._observations()
        observations = {agent: rows[index].astype(np.float32) for index, agent in shown}
        if not self._masks.size:
            return observations, {agent: dict(self.facts) for _, agent in shown}
        return observations, {agent: {MASK_KEY: self._masks[i].astype(np.int8), **self.facts} for i, agent in shown}

    def _draw(self) -> np.ndarray:
        return self._renderer.draw(self._state())
