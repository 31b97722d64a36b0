"""Shapes Gymnasium's environments, single and vector."""

from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from marl_wm_envs.core.env import UNCERTAINTY, layers
from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.spaces import MASK_KEY
from marl_wm_envs.core.uncertainty import is_imagined
from marl_wm_envs.shaping.rule import BONUS, INFO_KEYS, RAW_REWARD, ShapingRule, raw_and_bonus
from marl_wm_envs.shaping.running import RunningEpisodes, View, as_array


class GymShaping(RunningEpisodes, gymnasium.Wrapper, RecordConstructorArgs):
    """PotentialShaping, with the same options and infos, for a Gymnasium environment. Its state is its observation.

    >>> env = GymShaping(gymnasium.make("CartPole-v1"), lambda state: -abs(state[2]), weight=1.0)
    >>> _ = env.reset(seed=0)
    >>> _, reward, _, _, info = env.step(0)
    >>> reward == info["raw_reward"] + info["bonus"]
    True
    """

    def __init__(self, env: gymnasium.Env, potential: Callable[[Any], Any], **options: Any) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ConfigError(f"expected a Gymnasium Env, not a {type(env).__name__}: see PotentialShaping")
        RecordConstructorArgs.__init__(self, potential=potential, **options, _disable_deepcopy=True)
        gymnasium.Wrapper.__init__(self, env)
        ShapingRule.__init__(self, potential, **options)
        self._prepare(1, None, None, env.observation_space, env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        kept = self._begin(np.ones(1, bool), (_objects([observation]), info))
        return observation, info | dict(zip(INFO_KEYS, (0.0, 0.0, float(self._open[0]), float(kept[0])), strict=True))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._require_reset()
        observation, reward, terminated, truncated, info = self.env.step(action)
        if isinstance(reward, Mapping) or (isinstance(reward, list | tuple | np.ndarray) and np.size(reward) > 1):
            raise ConfigError("this reward is a team's, and GymShaping shapes one agent: use PotentialShaping")
        view, flags = (_objects([observation]), info), np.array([[[terminated]], [[truncated]]], bool)
        raw, earlier = raw_and_bonus(reward, info)
        notes = self._advance(np.ones(1, bool), view, [action], np.array([[raw]]), flags)
        _, bonus, is_open, kept = (note.item() for note in notes)
        info = info | dict(zip(INFO_KEYS, (raw, earlier + bonus, is_open, kept), strict=True))
        return observation, float(reward) + bonus if is_open else reward, terminated, truncated, info


class VectorShaping(RunningEpisodes, VectorWrapper):
    """PotentialShaping, with the same options, for a VectorWorldModelEnv or any of Gymnasium's vector environments.

    Infos gain `raw_reward` and `bonus`, shaped as the rewards, and `gate` and `throttle` [envs]. The bundled potentials
    take all states at once. Any other function is called with one at a time.
    """

    def __init__(self, env: VectorEnv, potential: Callable[[Any], Any], **options: Any) -> None:
        if not isinstance(env, VectorEnv):
            raise ConfigError(f"expected a Gymnasium VectorEnv, not a {type(env).__name__}: see PotentialShaping")
        VectorWrapper.__init__(self, env)
        ShapingRule.__init__(self, potential, **options)
        by_agent = is_imagined(env) and not any(hasattr(type(layer), "joins_team") for layer in layers(env))
        imagined = [getattr(env.unwrapped, name, None) if by_agent else None for name in ("task_spec", "model")]
        self._prepare(env.num_envs, imagined[0], imagined[1], env.single_observation_space, env.single_action_space)
        self._autoreset = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resetting = np.zeros(env.num_envs, bool)

    def __getattr__(self, name: str) -> Any:
        if name not in ("state", "state_space", "single_state_space", "task_spec"):
            raise AttributeError(f"VectorShaping has no attribute {name!r}")
        return getattr(self.env.unwrapped, name)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        rows = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        observations, info = self.env.reset(seed=seed, options=options)
        self._resetting &= ~rows
        kept = self._begin(rows, self._viewed(observations, info))
        zeros = np.zeros(self.num_envs if self._team_spec is None else (self.num_envs, self._team_spec.n_agents))
        notes = [_like(note, observations) for note in (zeros, zeros, 1.0 * self._open, kept)]
        return observations, info | dict(zip(INFO_KEYS, notes, strict=True))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._require_reset()
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        paid, *flags = (as_array(part).reshape(self.num_envs, -1) for part in (rewards, terminated, truncated))
        over = as_array(info["episode_over"]) if self._team_spec else np.any(flags, (0, 2))
        view = after = self._viewed(observations, info)
        if same_step := self._autoreset == AutoresetMode.SAME_STEP and over.any():
            after = self._final(view, info, over)
        raw, earlier = _raw_and_bonuses(paid, info, over & same_step)
        raw, bonuses, *rest = self._advance(~self._resetting, after, actions, raw, np.array(flags, bool))
        self._begin(over if same_step else self._resetting, view)
        self._resetting = over & (self._autoreset == AutoresetMode.NEXT_STEP)

        shaped = np.where(rest[0][:, None] > 0, paid + bonuses, paid) if bonuses.any() else None
        parts = (part.reshape(rewards.shape) for part in (raw, earlier + bonuses))
        notes = [_like(note, rewards) for note in (*parts, *rest)]
        rewards = rewards if shaped is None else _like(shaped.reshape(rewards.shape), rewards)
        return observations, rewards, terminated, truncated, info | dict(zip(INFO_KEYS, notes, strict=True))

    def _viewed(self, observations: Any, info: dict[str, Any]) -> View:
        if self._team_spec is not None:
            return as_array(observations), {
                key: as_array(info[key]) for key in ("state", MASK_KEY, "alive", UNCERTAINTY)
            }
        if isinstance(observations, dict | tuple):
            return _objects(list(iterate(self.observation_space, observations))), info
        return as_array(observations), info

    def _final(self, view: View, info: dict[str, Any], over: np.ndarray) -> Any:
        """The view before those episodes that are `over` were reset."""
        if self._team_spec is not None:
            return self._viewed(info["final_obs"], info["final_info"])
        observations, final = view[0].copy(), info.get("final_info", {})
        for row in np.flatnonzero(over):
            observations[row] = info["final_obs"][row]
        uncertainties = (
            {UNCERTAINTY: np.where(over, final[UNCERTAINTY], info.get(UNCERTAINTY, 0))} if UNCERTAINTY in final else {}
        )
        return observations, info | uncertainties


def _raw_and_bonuses(paid: np.ndarray, info: dict[str, Any], restarted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both as `paid` [envs, agents]. Of the `restarted` [envs], Gymnasium has moved the step's info to `final_info`."""
    raw, bonuses = paid.copy(), np.zeros(paid.shape)
    for source, rows in ((info, np.ones_like(restarted)), (info.get("final_info", {}), restarted)):
        if all(key in source for key in INFO_KEYS):
            rows = rows & source.get(f"_{BONUS}", True)
            raw = np.where(rows[:, None], as_array(source[RAW_REWARD]).reshape(paid.shape), raw)
            bonuses = np.where(rows[:, None], as_array(source[BONUS]).reshape(paid.shape), bonuses)
    return raw, bonuses


def _objects(items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _like(values: np.ndarray, example: Any) -> Any:
    """As a tensor if `example` is one, and of its type if that is a float."""
    if hasattr(example, "detach"):
        return example.new_tensor(values, dtype=example.dtype if example.is_floating_point() else None)
    return values.astype(example.dtype if getattr(example, "dtype", np.dtype(int)).kind == "f" else float)
