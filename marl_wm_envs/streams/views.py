"""One task's episodes as a stream shows them: in its own spaces, or padded to the stream's."""

from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl_wm_envs.core.arrays import mask_info, pack_actions, pack_observations, shown_mask, unpack_action
from marl_wm_envs.core.env import Infos, Observations, StepResult
from marl_wm_envs.core.evaluation import live_agents
from marl_wm_envs.core.spaces import MASK_KEY, flatten
from marl_wm_envs.core.state import HeldState
from marl_wm_envs.streams.members import Member
from marl_wm_envs.streams.padding import Padding

DUMMY_KEY = "dummy"
BOX_MASK_KEY = "box_mask"  # trainers pass an action_mask to their space's `sample`, and a Box takes none


class NativeView:
    """Adds only what a foreign task may lack: checked actions, masks in its infos, and a state."""

    def __init__(self, env: ParallelEnv, member: Member, blank_info: dict[str, Any]) -> None:
        self.env, self._state = env, HeldState(env)
        self.task, self._has_state, self._blank = member.spec, member.has_state, blank_info
        self._copied = [key for key, value in blank_info.items() if isinstance(value, np.ndarray)]
        self.agents: list[str] = []

    def reset(self, seed: int, options: dict[str, Any] | None) -> tuple[Observations, Infos]:
        observations, infos = self.env.reset(seed=seed, options=options)
        if self._has_state:
            self._state.begin()
        return self._show(observations, infos, list(self.env.agents), list(self.env.agents))

    def step(self, actions: dict[str, Any], where: str) -> StepResult:
        pack_actions(self.task, actions, self._alive, self._masks, where)
        return self._advance({agent: actions[agent] for agent in self._live})

    def state(self) -> Any:
        return self._state() if self._has_state else self.task.join(self._packed)

    def _advance(self, actions: dict[str, Any]) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        live = live_agents(self.env, terminated, truncated)
        shown = [agent for agent in self.task.agents if agent in actions or agent in live]
        observations, infos = self._show(observations, infos, shown, live)
        ended = {agent: bool(terminated.get(agent)) for agent in shown}
        cut = {agent: bool(truncated.get(agent)) for agent in shown}
        return observations, {agent: float(rewards.get(agent, 0)) for agent in shown}, ended, cut, infos

    def _show(self, observations: Observations, infos: Infos, shown: list[str], live: list[str]) -> tuple[Any, Any]:
        self._packed, self._masks = pack_observations(self.task, observations, infos)
        self._live, self._alive = live, np.array([agent in live for agent in self.task.agents])
        self.agents = list(live)
        filled = {}
        for index, agent in enumerate(self.task.agents):
            if agent in shown:
                filled[agent] = self._info(infos.get(agent, {}))
                filled[agent] |= mask_info(self.task, index, shown_mask(self.task, index, self._masks))
        return {agent: observations[agent] for agent in shown if agent in observations}, filled

    def _info(self, given: dict[str, Any]) -> dict[str, Any]:
        info = {key: given.get(key, blank) for key, blank in self._blank.items()}
        for key in self._copied:
            info[key] = np.array(info[key])
        return info


class PaddedView(NativeView):
    """An agent that the task lacks is a dummy: it sees zeros, is paid as the team is, and its action is ignored."""

    def __init__(self, env: ParallelEnv, member: Member, blank_info: dict[str, Any], padding: Padding) -> None:
        super().__init__(env, member, blank_info)
        self._padding, self._stream = padding, padding.stream
        self._names = dict(zip(self.task.agents, self._stream.agents, strict=False))
        self._dummies = list(self._stream.agents[self.task.n_agents :])
        used = [count or size for count, size in zip(self.task.action_counts, self.task.action_sizes, strict=True)]
        used += [1 if self._stream.action_counts[0] else 0] * len(self._dummies)
        self._used = np.arange(padding.width) < np.array(used)[:, None]
        self._mask_key = MASK_KEY if self._stream.action_counts[0] else BOX_MASK_KEY
        self._discrete = np.flatnonzero(self.task.action_counts)

    def step(self, actions: dict[str, Any], where: str) -> StepResult:
        joint = pack_actions(self._stream, actions, self._acting, self._wide_masks, where)
        own = {
            agent: self._own_action(index, joint[index])
            for index, agent in enumerate(self.task.agents)
            if self._alive[index]
        }
        observations, rewards, terminated, truncated, infos = self._advance(own)
        paid = [rewards[agent] for agent in own]
        team = paid[0] if len(set(paid)) == 1 else sum(paid) / len(paid)
        ended = not self._live and all(terminated.values())
        parts: list[Any] = [
            {self._names[agent]: value for agent, value in part.items()} | dict.fromkeys(self._dummies, theirs)
            for part, theirs in ((rewards, team), (terminated, ended), (truncated, not self._live and not ended))
        ]
        return observations, parts[0], parts[1], parts[2], infos

    def _own_action(self, index: int, action: np.ndarray) -> Any:
        own = self._padding.task_action(index, action, self._wide_masks[index])
        return unpack_action(self.task, index, np.ravel(own)) if self.task.action_codes[index] else own

    def state(self) -> np.ndarray:
        state = super().state()
        return self._padding.state(flatten(self.task.state_space, state, self.task.dtype))

    def _show(self, observations: Observations, infos: Infos, shown: list[str], live: list[str]) -> tuple[Any, Any]:
        task, stream = self.task, self._stream
        self._packed, masks = pack_observations(task, observations, infos)
        self._live, self._alive = live, np.array([agent in live for agent in task.agents])
        self._acting = np.concatenate([self._alive, np.zeros(len(self._dummies), bool)])
        self._wide_masks = self._used.copy()
        self._wide_masks[self._discrete, : masks.shape[1]] = masks[self._discrete]
        self.agents = [self._names[agent] for agent in live] + self._dummies * bool(live)
        padded: Observations = {}
        filled = {}
        for index, name in enumerate(stream.agents):
            if dummy := index >= task.n_agents:
                padded[name] = np.zeros(stream.observation_sizes[0], stream.dtype)
            elif task.agents[index] in shown:
                padded[name] = self._padding.observation(index, self._packed[index, : task.observation_sizes[index]])
            else:
                continue
            filled[name] = self._info({} if dummy else infos.get(task.agents[index], {}))
            filled[name] |= {self._mask_key: self._wide_masks[index].astype(np.int8), DUMMY_KEY: dummy}
        return padded, filled
