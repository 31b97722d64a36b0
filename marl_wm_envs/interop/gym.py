"""A whole team as one Gymnasium agent."""

from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.adapters import AnyEnv
from marl_wm_envs.core.errors import ActionError, ConfigError
from marl_wm_envs.core.precision import box_dtype
from marl_wm_envs.core.spaces import MASK_KEY, flat_bounds
from marl_wm_envs.core.spec import TaskSpec, joined_state_space
from marl_wm_envs.interop.team import Team, TeamView

Observed = Literal["observations", "state"]


class GymView(TeamView, gymnasium.Env):
    """One learner chooses the joint action and earns the team's reward.

    The action is a MultiDiscrete, one Box, or a Tuple where the agents have both kinds.

    Args:
        env: Any that `as_parallel` takes.
        observe: The agents' "observations" joined, with zeros for those who have left, or the "state".
        replace_illegal: Play a random legal action for an illegal one, since Gymnasium's learners know no masks.

    >>> from marl_wm_envs import make
    >>> env = GymView(make("cn/2"))
    >>> env.reset(seed=0)[0].shape, env.action_space
    ((24,), MultiDiscrete([5 5]))
    """

    def __init__(self, env: AnyEnv, observe: Observed = "observations", *, replace_illegal: bool = True) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise ConfigError(f"expected a ParallelEnv, not a {type(env).__name__}: a batch has VectorGymView")
        self._team, self._sees_state = Team(env, replace_illegal), observe == "state"
        self.observation_space, self.action_space = team_spaces(self._team.spec, observe)
        self.metadata = {"render_modes": [], "render_fps": 5} | getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._team.reset(seed, options)
        return self._observe(self._team.team_info(self._team.alive))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turn = self._team.step(self._by_agent(action))
        reward, info = self._team.team_step(turn)
        observation, info = self._observe(info)
        return observation, reward, turn.over and not turn.timed_out, turn.timed_out, info

    def action_masks(self) -> np.ndarray:
        """The discrete agents' masks, joined, as sb3-contrib's MaskablePPO asks for them."""
        self._team.require_reset("action_masks")
        return self._team.masks[self._team.spec.full_masks]

    def render(self) -> Any:
        return self.env.render()

    def _observe(self, info: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        team = self._team
        info["alive"] = team.alive.copy()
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


def team_spaces(spec: TaskSpec, observe: Observed) -> tuple[spaces.Box, spaces.Space]:
    """The observation and action spaces of one learner that plays the whole team."""
    if observe not in ("observations", "state"):
        raise ConfigError(f"observe must be 'observations' or 'state', not {observe!r}")
    if observe == "state":
        return spaces.Box(*flat_bounds(spec.state_space, spec.dtype), dtype=spec.dtype), _joint_space(spec)
    return joined_state_space([spec.observation_spaces[agent] for agent in spec.agents], spec.dtype), _joint_space(spec)


def _joint_space(spec: TaskSpec) -> spaces.Space:
    if all(spec.action_counts):
        return spaces.MultiDiscrete(list(spec.action_counts))
    dtype = box_dtype(spec)
    bounds = [flat_bounds(space, dtype) for space in spec.flat_action_spaces]
    if not any(spec.action_counts):
        return spaces.Box(*np.concatenate(bounds, axis=1), dtype=dtype)
    parts = zip(spec.action_counts, bounds, strict=True)
    return spaces.Tuple(spaces.Discrete(count) if count else spaces.Box(*box, dtype=dtype) for count, box in parts)
