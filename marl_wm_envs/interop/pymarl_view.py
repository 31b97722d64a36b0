"""Any ParallelEnv with the MultiAgentEnv interface of PyMARL and its descendants."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np

from marl_wm_envs.core.adapters import AnyEnv
from marl_wm_envs.core.errors import ConfigError, SpaceError, check_counts
from marl_wm_envs.interop.team import Team, TeamStep, TeamView
from marl_wm_envs.shaping.rule import BONUS, RAW_REWARD

LIMIT_KEY = "episode_limit"


class PyMARLView(TeamView):
    """Any ParallelEnv as PyMARL's MultiAgentEnv, whose `step` gives (the team's reward, over, info).

    A dead agent observes zeros and has only action 0. Info holds `episode_limit`, `raw_return`, which is the episode's
    so far without shaping, and the single numbers of the agents' infos.

    Args:
        env: Its agents' actions are all discrete, or all in Boxes.
        seed: Fixes the episodes.
        episode_limit: Longer episodes are cut. By default it is the task's horizon, which our environments know.

    >>> from marl_wm_envs import make
    >>> PyMARLView(make("cn/2")).get_env_info()
    {'state_shape': 12, 'obs_shape': 12, 'n_actions': 5, 'n_agents': 2, 'episode_limit': 25}
    """

    def __init__(self, env: AnyEnv, seed: int | None = None, episode_limit: int | None = None) -> None:
        self._team = Team(env, replace_illegal=False)
        spec = self._team.spec
        if any(spec.action_counts) and not all(spec.action_counts):
            raise SpaceError(f"PyMARL needs actions that are all discrete or all Boxes: {dict(spec.action_spaces)}")
        if episode_limit is None and not self._team.knows_horizon:
            raise ConfigError(f"{spec.name} does not tell its time limit: pass episode_limit")
        self.n_agents, self.episode_limit = spec.n_agents, spec.horizon if episode_limit is None else episode_limit
        check_counts(episode_limit=self.episode_limit)
        self.seed(seed)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[list[np.ndarray], Any]:
        self._team.reset(seed, options)
        self._raw_return = 0.0
        return self.get_obs(), self.get_state()

    def step(self, actions: Any) -> tuple[Any, ...]:
        turn, reward, info = self._advance(actions)
        return reward, turn.over, info

    def _advance(self, actions: Any) -> tuple[TeamStep, float, dict[str, Any]]:
        turn = (team := self._team).step(actions)
        reward, info = team.team_step(turn)
        if not turn.over and team.steps >= self.episode_limit:
            if BONUS in info:
                message = "episode_limit has cut a shaped episode, whose end the gate and the potential never see"
                warnings.warn(f"{message}: put the time limit inside the shaping", stacklevel=3)
            turn, team.alive = turn._replace(over=True, cut=team.alive), np.zeros_like(team.alive)
        self._raw_return += info.get(RAW_REWARD, reward)
        return turn, reward, info | {LIMIT_KEY: turn.timed_out, "raw_return": self._raw_return}

    def get_obs(self) -> list[np.ndarray]:
        self._team.require_reset("get_obs")
        return list(self._team.observations.copy())

    def get_obs_agent(self, agent_id: int) -> np.ndarray:
        return self.get_obs()[agent_id]

    def get_obs_size(self) -> int:
        return max(self._team.spec.observation_sizes)

    def get_state(self) -> np.ndarray:
        return self._team.state()

    def get_state_size(self) -> int:
        return self._team.spec.state_size

    def get_avail_actions(self) -> list[list[int]]:
        """For Boxes, the axes that each agent has."""
        self._team.require_reset("get_avail_actions")
        axes = np.arange(self.get_total_actions()) < np.array(self._team.spec.action_sizes)[:, None]
        return (self._team.masks if self._team.masks.size else axes).astype(int).tolist()

    def get_avail_agent_actions(self, agent_id: int) -> list[int]:
        return self.get_avail_actions()[agent_id]

    def get_total_actions(self) -> int:
        return max(self._team.spec.action_counts) or max(self._team.spec.action_sizes)

    def get_env_info(self) -> dict[str, Any]:
        spec = self._team.spec
        info: dict[str, Any] = {"state_shape": spec.state_size, "obs_shape": self.get_obs_size()}
        info |= {"n_actions": self.get_total_actions(), "n_agents": self.n_agents, LIMIT_KEY: self.episode_limit}
        if not any(spec.action_counts):
            info["action_spaces"] = tuple(map(deepcopy, spec.flat_action_spaces))
        return info

    def seed(self, seed: int | None = None) -> None:
        """Fixes all later episodes. It ends the present one."""
        if seed is not None:
            self.reset(seed)

    def render(self) -> Any:
        return self.env.render()

    def save_replay(self) -> None:
        raise ConfigError("only StarCraft II has replays: keep episodes with marl_wm_envs.record")

    def get_stats(self) -> dict[str, Any]:
        """PyMARL's runners ask for these, and log only the infos."""
        return {}


class EPyMARLView(PyMARLView):
    """The same for EPyMARL, whose `step` gives (observations, reward, terminated, truncated, info).

    With `common_reward=False`, the reward is a list with each agent's own.
    """

    def __init__(
        self, env: AnyEnv, seed: int | None = None, episode_limit: int | None = None, *, common_reward: bool = True
    ) -> None:
        super().__init__(env, seed, episode_limit)
        self._common_reward = common_reward

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[list[np.ndarray], Any]:
        return super().reset(seed, options)[0], self._team.team_info(self._team.alive)

    def step(self, actions: Any) -> tuple[Any, ...]:
        turn, shared, info = self._advance(actions)
        reward = shared if self._common_reward else turn.rewards.tolist()
        return self.get_obs(), reward, turn.over and not info[LIMIT_KEY], info[LIMIT_KEY], info
