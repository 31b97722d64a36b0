"""Any ParallelEnv in the form that SuperSuit's vector environments, and most trainers with one policy, need."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.adapters import AnyEnv
from marl_wm_envs.core.env import Infos, Observations, SpecEnv, StepResult
from marl_wm_envs.core.errors import ActionError
from marl_wm_envs.core.spaces import MASK_KEY, flat_bounds
from marl_wm_envs.core.spec import MAX_EPISODE_STEPS
from marl_wm_envs.interop.team import Team, TeamView, shared_spaces
from marl_wm_envs.shaping.rule import BONUS, RAW_REWARD

TIME_LIMIT_KEY = "TimeLimit.truncated"
FINAL_OBSERVATION_KEY = "terminal_observation"


class UniformTeam(TeamView, SpecEnv):
    """All agents have the same flat spaces, and stay until the episode is over.

    One that has left observes and earns zeros, its action is ignored, and `info["alive"]` is false. The last step
    tells how each one ended, and shows a truncated one its real last observation.

    Args:
        env: Its agents' actions are all discrete, or all in one Box.
        replace_illegal: Play a random legal action for an illegal one, for learners that cannot use masks.
        flag_time_limits: For Stable-Baselines3, which bootstraps by `TimeLimit.truncated` in the last step's infos.
            An agent that is truncated before the rest is then flagged at once, with its `terminal_observation`.

    >>> from marl_wm_envs import make
    >>> sorted(UniformTeam(make("grid-cn/2")).reset(seed=0)[1]["agent_0"])
    ['action_mask', 'alive']
    """

    keeps_absent_agents = True  # `evaluate` leaves them out of the team's mean

    def __init__(self, env: AnyEnv, *, replace_illegal: bool = False, flag_time_limits: bool = False) -> None:
        self._team, self._flag_time_limits = Team(env, replace_illegal), flag_time_limits
        inner = self._team.spec
        seen, actions = shared_spaces(inner)
        unpadded = len(set(inner.observation_sizes)) == 1
        spec = replace(
            inner,
            observation_spaces=dict.fromkeys(inner.agents, seen),
            action_spaces=dict.fromkeys(inner.agents, actions),
            state_space=spaces.Box(*flat_bounds(inner.state_space, inner.dtype), dtype=inner.dtype),
            horizon=inner.horizon if self._team.knows_horizon else MAX_EPISODE_STEPS,
            layout=inner.layout if unpadded else None,
            state_is_observations=False,
            masked_parts=False,
        )
        SpecEnv.__init__(self, spec, None)
        self.render_mode, self._lineage = getattr(env, "render_mode", None), self._team.lineage

    @property
    def unwrapped(self) -> ParallelEnv:
        return self.env.unwrapped

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Infos]:
        self.agents = []
        self._team.reset(seed, options)
        self.agents, self._episode, self._last_infos = list(self.possible_agents), self._team.episode, self._team.infos
        self._dead, self._cut = np.zeros((2, len(self.agents)), bool)
        self._final = np.zeros_like(self._team.observations)  # what the last step will show of those who were cut
        return self._observe(self._team.observations, self._team.alive)

    def step(self, actions: dict[str, Any]) -> StepResult:
        if self._steps_past_the_end(actions):
            return {}, {}, {}, {}, {}
        team, agents = self._team, self.possible_agents
        needed = [agent for agent, alive in zip(agents, team.alive, strict=True) if alive]
        if missing := [agent for agent in needed if actions.get(agent) is None]:
            raise ActionError(f"episode {team.episode}, step {team.steps}: the action of {missing[0]} is missing")
        idle = np.zeros(self.task_spec.action_sizes[0])
        turn = team.step([np.ravel(actions[agent]) if agent in needed else idle for agent in agents])
        self._cut = np.where(turn.acted, turn.cut, self._cut)
        self._dead = np.where(turn.acted, ~turn.cut & ~team.alive, self._dead)
        if turn.over:
            self.agents = []
            cut = self._cut | (turn.timed_out & ~self._dead)  # one that never joined ends as the team does
            seen = np.where(turn.acted[:, None], turn.seen, self._final)
        elif self._flag_time_limits:
            cut, seen = turn.cut, team.observations
        else:
            cut, seen = np.zeros_like(turn.cut), team.observations
            self._final[turn.acted] = np.where(turn.cut[:, None], turn.seen, 0)[turn.acted]
        observations, infos = self._observe(seen, turn.acted | team.alive)
        if self._flag_time_limits:  # only at an ending, since SuperSuit overwrites any key that a reset's info has too
            for index in np.flatnonzero(cut | turn.over):
                final = (seen if turn.over else turn.seen)[index].copy()
                infos[agents[index]] |= {TIME_LIMIT_KEY: bool(cut[index]), FINAL_OBSERVATION_KEY: final}
        rewards, terminated, truncated = (
            dict(zip(agents, part.tolist(), strict=True)) for part in (turn.rewards, turn.over & ~cut, cut)
        )
        return observations, rewards, terminated, truncated, infos

    def state(self) -> np.ndarray:
        return self._team.state()

    def render(self) -> Any:
        return self.env.render()

    def _observe(self, seen: np.ndarray, present: np.ndarray) -> tuple[Observations, Infos]:
        team, infos = self._team, {}
        self._last_infos = [team.infos[i] if present[i] else _unpaid(last) for i, last in enumerate(self._last_infos)]
        for index, (agent, info) in enumerate(zip(self.possible_agents, self._last_infos, strict=True)):
            mask = {MASK_KEY: team.masks[index].astype(np.int8)} if team.masks.size else {}
            infos[agent] = {**info, **mask, "alive": bool(team.alive[index])}
        return {agent: row.copy() for agent, row in zip(self.possible_agents, seen, strict=True)}, infos


def _unpaid(info: dict[str, Any]) -> dict[str, Any]:
    """An agent that has left keeps its keys, which some trainers need."""
    return deepcopy(info) | {key: 0.0 for key in (RAW_REWARD, BONUS) if key in info}
