"""An environment of one agent in Gymnasium's form, with the agent's own spaces."""

from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from marl_wm_envs.core.adapters import AnyEnv, as_parallel
from marl_wm_envs.core.arrays import shown_mask
from marl_wm_envs.core.errors import ActionError, ConfigError
from marl_wm_envs.core.legality import fault_of
from marl_wm_envs.core.spaces import MASK_KEY, flatten, unflatten
from marl_wm_envs.interop.gym_vector import VectorGymView, on_host
from marl_wm_envs.interop.team import SwitchedView


class SingleAgentView(SwitchedView, gymnasium.Env):
    """Passes observations, actions and infos on as they are, so a learner can move between it and the real task.

    Args:
        env: Any that `as_parallel` takes.
        replace_illegal: Play a random legal action for a masked one that `env` refuses, as a world model does.

    >>> from marl_wm_envs import SolarShaping
    >>> SingleAgentView(SolarShaping(gymnasium.make("CartPole-v1"))).action_space
    Discrete(2)
    """

    def __init__(self, env: AnyEnv, *, replace_illegal: bool = True) -> None:
        self.env, self._replace_illegal, self._mask = as_parallel(env), replace_illegal, None
        _check_alone(agents := list(self.env.possible_agents), "GymView")
        self._agent = agents[0]
        self.observation_space = self.env.observation_space(self._agent)
        self.action_space = self.env.action_space(self._agent)
        self.metadata = {"render_modes": [], "render_fps": 5} | getattr(self.env, "metadata", {})
        self.render_mode = getattr(self.env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, infos = self.env.reset(seed=seed, options=options)
        self._mask = (info := infos.get(self._agent, {})).get(MASK_KEY)
        return observations[self._agent], info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            result = self.env.step({self._agent: action})
        except ActionError:  # which leaves the episode as it was
            if not self._replace_illegal or self._mask is None or fault_of(self.action_space, action, None):
                raise
            (space := deepcopy(self.action_space)).seed(int(self.np_random.integers(2**31)))
            result = self.env.step({self._agent: space.sample(self._mask)})
        observation, reward, ended, cut, info = (part[self._agent] for part in result)
        self._mask = info.get(MASK_KEY)
        return observation, reward, ended, cut, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class VectorSingleAgentView(VectorGymView):
    """`VectorGymView` of a model of one agent, with that agent's own spaces."""

    def __init__(self, env: VectorEnv, *, replace_illegal: bool = True) -> None:
        super().__init__(env, replace_illegal=replace_illegal)
        _check_alone(list(self._spec.agents), "VectorGymView")
        own = type(self._spec).from_dict(self._spec.to_dict())  # a space holds a random generator
        (self.single_observation_space,) = own.observation_spaces.values()
        (self.single_action_space,) = own.action_spaces.values()
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    def _show(self, observations: np.ndarray, info: dict[str, Any], shown: np.ndarray) -> tuple[Any, np.ndarray]:
        flat, masks = super()._show(observations, info, shown)
        if self._spec.action_codes[0] and info.pop(MASK_KEY, None) is not None and self._spec.masked_parts:
            info[MASK_KEY] = np.array([shown_mask(self._spec, 0, own) for own in masks])
        return unflatten(self.single_observation_space, flat, info.get(MASK_KEY)), masks

    def _joint(self, actions: Any) -> np.ndarray:
        code = self._spec.action_codes[0]
        try:
            values = flatten(self.single_action_space, on_host(actions), np.float64, (self.num_envs,))
            if code is not None and not code.holds(values).all():
                raise ValueError("a part is none of its options")
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise ActionError(f"the actions do not fit a batch of {self.single_action_space}: {error}") from error
        return (values - self._spec.action_starts if code is None else code.encode(values))[:, None].astype(float)


def _check_alone(agents: list[str], for_teams: str) -> None:
    if len(agents) != 1:
        raise ConfigError(f"this view is of one agent, and not of {agents}: a team has {for_teams}")
