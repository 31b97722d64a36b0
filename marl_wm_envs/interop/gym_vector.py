"""A batch of imagined teams as a Gymnasium VectorEnv with one agent in each episode."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from marl_wm_envs.core.errors import ActionError, ConfigError, ResetNeededError
from marl_wm_envs.core.spaces import MASK_KEY
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.interop.gym import Observed, team_spaces
from marl_wm_envs.interop.team import SwitchedView, last_to_leave, made_legal
from marl_wm_envs.shaping.rule import BONUS, RAW_REWARD


class VectorGymView(SwitchedView, VectorWrapper):
    """`GymView` for a batch: rewards and ending flags are the team's, [envs], as Gymnasium's vector wrappers need.

    Args:
        env: A `VectorWorldModelEnv` in either autoreset mode, which may be inside `VectorShaping`.
        observe: The agents' "observations" joined, with zeros for those who have left, or the "state".
        replace_illegal: Play a random legal action for an illegal one, since Gymnasium's learners know no masks.
    """

    joins_team = True  # shaping around it sees one agent

    def __init__(self, env: VectorEnv, observe: Observed = "observations", *, replace_illegal: bool = True) -> None:
        spec = getattr(env.unwrapped, "task_spec", None) if isinstance(env, VectorEnv) else None
        if not isinstance(spec, TaskSpec):
            raise ConfigError(f"expected a VectorWorldModelEnv, not a {type(env).__name__}: a ParallelEnv has GymView")
        VectorWrapper.__init__(self, env)
        self._spec, self._sees_state, self._replace_illegal = spec, observe == "state", replace_illegal
        self.single_observation_space, self.single_action_space = team_spaces(spec, observe)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.action_space = batch_space(self.single_action_space, env.num_envs)
        self._alive: np.ndarray | None = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observations, info = on_host(self.env.reset(seed=seed, options=options))
        self._alive = info["alive"].copy()
        info |= {key: info[key][:, 0] for key in (RAW_REWARD, BONUS) if key in info}
        observations, self._masks = self._show(observations, info, info["alive"])
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        acted = self._running("step")
        observations, rewards, _, cut, info = on_host(self.env.step(self._by_agent(actions)))
        over, after = info["episode_over"], info.get("final_info", info)
        timed_out, self._alive = over & cut.any(1), info["alive"].copy()

        def mean(values: np.ndarray) -> np.ndarray:
            return (values * acted).sum(1, dtype=np.float64) / acted.sum(1).clip(1)

        rewards = mean(rewards)
        if BONUS in info:
            bonus = info[BONUS][np.arange(self.num_envs), last_to_leave(acted, cut, after["alive"] & ~over[:, None])]
            rewards += bonus - mean(info[BONUS])
            info |= {BONUS: bonus.astype(np.float64), RAW_REWARD: mean(info[RAW_REWARD])}

        shown = np.where(over[:, None], np.where(timed_out[:, None], cut, acted), after["alive"])
        if after is not info:
            info["final_obs"], shown = self._show(info["final_obs"], after, shown)[0], info["alive"]
        observations, self._masks = self._show(observations, info, shown)
        after["alive"] = after["alive"] & ~over[:, None]
        return observations, rewards, over & ~timed_out, timed_out, info

    def action_masks(self) -> np.ndarray:
        """[envs, the discrete agents' actions joined]"""
        self._running("action_masks")
        return self._masks[:, self._spec.full_masks]

    def _running(self, call: str) -> np.ndarray:
        if self._alive is None:
            raise ResetNeededError(f"{call}() was called before reset()")
        return self._alive

    def _show(self, observations: np.ndarray, info: dict[str, Any], shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The team's observations, and masks [envs, agents, actions], which it also joins in `info`."""
        spec, masks = self._spec, info.pop(MASK_KEY) != 0
        masks = np.where(shown[..., None], masks, spec.full_masks & (np.arange(masks.shape[-1]) == 0))
        if masks.size:
            info[MASK_KEY] = masks[:, spec.full_masks].astype(np.int8)
        return info["state"].copy() if self._sees_state else spec.join(observations * shown[..., None]), masks

    def _by_agent(self, actions: Any) -> np.ndarray:
        """[envs, agents, ...], as the batch takes them."""
        spec, joint = self._spec, self._joint(actions)
        if self._replace_illegal and self._masks.size:
            legal = made_legal(joint[..., 0], self._masks.reshape(-1, self._masks.shape[-1]), self.np_random)
            joint[..., 0] = np.where(spec.action_counts, legal.reshape(self.num_envs, -1), joint[..., 0])
        joint[..., 0] += spec.action_starts
        return joint.reshape(self.num_envs, *spec.action_shape)

    def _joint(self, actions: Any) -> np.ndarray:
        """[envs, agents, widest action], with discrete actions counted from zero."""
        sizes = np.array(self._spec.action_sizes)
        joint, used = np.zeros((self.num_envs, len(sizes), sizes.max())), np.arange(sizes.max()) < sizes[:, None]
        try:
            parts = on_host(actions)
            flat = np.column_stack(parts) if self.single_action_space.shape is None else np.asarray(parts, float)
            if flat.shape != (shape := (self.num_envs, int(sizes.sum()))):
                raise ValueError(f"joined, they have shape {flat.shape}, not {shape}")
            joint[:, used] = flat
        except (ValueError, TypeError) as error:
            raise ActionError(f"the actions do not fit a batch of {self.single_action_space}: {error}") from error
        return joint


def on_host(value: Any) -> Any:
    """With arrays for the tensors in it, since Gymnasium's wrappers compute in NumPy."""
    if isinstance(value, dict):
        return {key: on_host(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value
