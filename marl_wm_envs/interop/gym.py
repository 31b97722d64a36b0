"""A whole team as one Gymnasium agent."""

from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl_wm_envs.core.errors import ActionError, ConfigError
from marl_wm_envs.core.spaces import MASK_KEY, flat_bounds
from marl_wm_envs.core.spec import TaskSpec, joined_state_space
from marl_wm_envs.interop.team import Team, TeamView


class GymView(TeamView, gymnasium.Env):
    """One learner chooses the joint action and earns the team's reward.

    The action is a MultiDiscrete, one Box, or a Tuple where the agents have both kinds.

    Args:
        env: Any ParallelEnv.
        observe: The agents' "observations" joined, with zeros for those who have left, or the "state".
        replace_illegal: Play a random legal action for an illegal one, since Gymnasium's learners know no masks.

    >>> from marl_wm_envs import make
    >>> env = GymView(make("cn/2"))
    >>> env.reset(seed=0)[0].shape, env.action_space
    ((24,), MultiDiscrete([5 5]))
    """

    def __init__(
        self,
        env: ParallelEnv,
        observe: Literal["observations", "state"] = "observations",
        *,
        replace_illegal: bool = True,
    ) -> None:
        if observe not in ("observations", "state"):
            raise ConfigError(f"observe must be 'observations' or 'state', not {observe!r}")
        self._team, self._sees_state = Team(env, replace_illegal), observe == "state"
        spec = self._team.spec
        self.observation_space = (
            spaces.Box(*flat_bounds(spec.state_space), dtype=np.float32)
            if self._sees_state
            else joined_state_space([spec.observation_spaces[agent] for agent in spec.agents])
        )
        self.action_space = _joint_space(spec)
        self.metadata = {"render_modes": [], "render_fps": 5} | getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._team.reset(seed, options)
        return self._observe(self._team.alive)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = self._team.step(self._by_agent(action))
        observation, info = self._observe(turn.acted)
        cut = bool(turn.cut.any())
        return observation, self._team.team_reward(turn), turn.over and not cut, cut, info

    def action_masks(self) -> np.ndarray:
        """The discrete agents' masks, joined, as sb3-contrib's MaskablePPO asks for them."""
        self._team.require_reset("action_masks")
        return self._team.masks[self._team.spec.full_masks]

    def render(self) -> Any:
        return self.env.render()

    def _observe(self, agents: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        team = self._team
        info = team.team_info(agents) | {"alive": team.alive.copy()}
        if team.masks.size:
            info[MASK_KEY] = self.action_masks().astype(np.int8)
        return team.state() if self._sees_state else team.spec.join(team.observations), info

    def _by_agent(self, action: Any) -> np.ndarray:
        """[agents, widest action]"""
        sizes = np.array(self._team.spec.action_sizes)
        joint, used = np.zeros((len(sizes), sizes.max())), np.arange(sizes.max()) < sizes[:, None]
        try:
            joint[used] = np.concatenate([np.ravel(part) for part in action]).reshape(sizes.sum())
        except (ValueError, TypeError) as error:
            raise ActionError(f"the action {action!r} does not fit {self.action_space}") from error
        return joint


def _joint_space(spec: TaskSpec) -> spaces.Space:
    if all(spec.action_counts):
        return spaces.MultiDiscrete(list(spec.action_counts))
    bounds = [flat_bounds(spec.action_spaces[agent]) for agent in spec.agents]
    if not any(spec.action_counts):
        return spaces.Box(*np.concatenate(bounds, axis=1), dtype=np.float32)
    parts = zip(spec.action_counts, bounds, strict=True)
    return spaces.Tuple(spaces.Discrete(count) if count else spaces.Box(low, high) for count, (low, high) in parts)
