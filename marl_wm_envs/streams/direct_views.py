"""Views of built-in tasks. They show the same as the general ones, without a detour through each task's own dicts."""

from typing import Any

import numpy as np

from marl_wm_envs.core.arrays import pack_actions
from marl_wm_envs.core.env import Infos, Observations, StepResult
from marl_wm_envs.streams.members import Member
from marl_wm_envs.streams.padding import Padding
from marl_wm_envs.streams.views import DUMMY_KEY, NativeView, PaddedView
from marl_wm_envs.tasks.base import TeamTask


def open_view(member: Member, blank_info: dict[str, Any], padding: Padding | None) -> NativeView:
    env = member.build()
    direct = type(env).step is TeamTask.step and not any(isinstance(v, np.ndarray) for v in blank_info.values())
    if padding is None:
        return (DirectNativeView if direct else NativeView)(env, member, blank_info)
    return (DirectPaddedView if direct else PaddedView)(env, member, blank_info, padding)


class DirectNativeView(NativeView):
    def step(self, actions: dict[str, Any], where: str) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.env.step_at(actions, where)
        self.agents = self.env.agents
        return observations, rewards, terminated, truncated, {a: self._blank | info for a, info in infos.items()}


class DirectPaddedView(PaddedView):
    def __init__(self, env: TeamTask, member: Member, blank_info: dict[str, Any], padding: Padding) -> None:
        super().__init__(env, member, blank_info, padding)
        self._shape = self._stream.n_agents, self._stream.observation_sizes[0]
        self._places = np.concatenate([i * self._shape[1] + c for i, c in enumerate(padding.observation_columns)])
        self._absent = list(enumerate(self._dummies, self.task.n_agents))

    def reset(self, seed: int, options: dict[str, Any] | None) -> tuple[Observations, Infos]:
        self._last_alive = self._last_masks = None
        return super().reset(seed, options)

    def step(self, actions: dict[str, Any], where: str) -> StepResult:
        env, names, dummies, n = self.env, self._stream.agents, self._dummies, self.task.n_agents
        acting, reward, ended, cut = env.play(
            self._own(pack_actions(self._stream, actions, self._acting, self._wide_masks, where)[:n])
        )
        rows, masks, alive = env.observed()
        if alive is not self._last_alive:  # a task replaces these arrays when they change
            self._acting[:n] = self._last_alive = alive
        if masks is not self._last_masks:
            self._wide_masks[:n, : masks.shape[1]] = self._last_masks = masks
        seen: np.ndarray = np.zeros(self._shape, self._stream.dtype)
        legal = self._wide_masks.astype(np.int8)
        seen.put(self._places, rows if isinstance(rows, np.ndarray) else np.concatenate(rows))

        observations, terminated, truncated, infos = {}, {}, {}, {}
        facts, key = self._blank | env.facts, self._mask_key
        for index, agent in acting:
            name = names[index]
            observations[name], terminated[name], truncated[name] = seen[index], ended[agent], cut[agent]
            infos[name] = {**facts, key: legal[index], DUMMY_KEY: False}
        all_ended, over = all(ended.values()), not env.agents
        for index, name in self._absent:
            observations[name], terminated[name], truncated[name] = seen[index], all_ended, over and not all_ended
            infos[name] = {**self._blank, key: legal[index], DUMMY_KEY: True}
        self.agents = [] if over else [self._names[agent] for agent in env.agents] + dummies
        return observations, dict.fromkeys(infos, reward), terminated, truncated, infos

    def _own(self, joint: np.ndarray) -> np.ndarray:
        """The stream's actions as the task's. A built-in task's are all discrete or all Boxes."""
        if joint.ndim == 1:
            return joint
        if self._discrete.size:
            return np.where(self._wide_masks[: len(joint)], joint, -np.inf).argmax(1) * self._acting[: len(joint)]
        low, high = self.task.action_bounds
        return np.minimum(np.maximum(joint[:, : low.shape[1]], low), high)
