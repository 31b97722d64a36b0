"""A batched world model as a Stable-Baselines3 VecEnv, in which one policy plays every agent."""

from copy import deepcopy
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import ActionError, ConfigError, ResetNeededError, SpaceError
from marl_wm_envs.core.extras import missing_extra
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.policy import BatchPolicy
from marl_wm_envs.core.spaces import MASK_KEY
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.nn.devices import Device, seeded
from marl_wm_envs.world_model.model import WorldModel
from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv

try:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecEnv
except ImportError as error:
    raise missing_extra("Stable-Baselines3", "sb3") from error

__all__ = ["SB3Policy", "WorldModelVecEnv"]


class WorldModelVecEnv(VecEnv):
    """Each agent of each episode is one of Stable-Baselines3's environments, episode by episode.

    An agent that dies stays on, observing zeros, until its episode ends. It earns nothing meanwhile.

    Args:
        model: A fitted model whose agents share one action space.
        episodes: Episodes in the batch. `num_envs` is this times the number of agents.
        replace_illegal: Play a random legal action for an illegal one, for learners that cannot use masks.
        options: As for `VectorWorldModelEnv`.
    """

    def __init__(self, model: WorldModel, episodes: int = 64, *, replace_illegal: bool = False, **options: Any) -> None:
        self.batch = VectorWorldModelEnv(model, episodes, autoreset_mode="same-step", tensors=False, **options)
        spec = self.batch.task_spec
        action_space = spec.action_spaces[spec.agents[0]]
        if any(spec.action_spaces[agent] != action_space for agent in spec.agents):
            raise SpaceError(f"one policy cannot play agents whose action spaces differ: {dict(spec.action_spaces)}")
        low, high = spec.observation_bounds
        observation_space = spaces.Box(low.min(0).clip(max=0), high.max(0).clip(min=0), dtype=np.float32)
        self.render_mode, self._replace_illegal = self.batch.render_mode, replace_illegal
        self._masks: np.ndarray | None = None
        super().__init__(episodes * spec.n_agents, observation_space, deepcopy(action_space))

    @classmethod
    def from_checkpoint(cls, path: PathLike, episodes: int = 64, *, device: Device = None, **options: Any) -> Self:
        """Takes the constructor's options."""
        return cls(WorldModel.load(path, device), episodes, **options)

    def reset(self) -> np.ndarray:
        observations, info = self.batch.reset(seed=self._seeds[0], options=self._options[0])
        self._reset_seeds()
        self._reset_options()
        self._masks = info[MASK_KEY]
        return observations.reshape(self.num_envs, -1)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        spec, masks, actions = self.batch.task_spec, self.action_masks(), self._actions
        if actions.size != self.num_envs * spec.action_sizes[0]:
            raise ActionError(f"got actions of shape {actions.shape} for {self.num_envs} environments")
        if self._replace_illegal and isinstance(self.action_space, spaces.Discrete):
            actions = _made_legal(actions, masks, self.action_space, self.batch.np_random)
        observations, rewards, _, truncated, info = self.batch.step(actions.reshape(-1, *spec.action_shape))
        self._masks = info[MASK_KEY]

        dones, cut = np.repeat(info["episode_over"], spec.n_agents), truncated.ravel().tolist()
        uncertainty = np.repeat(info["uncertainty"], spec.n_agents).tolist()
        infos: list[dict[str, Any]] = [
            {"uncertainty": doubt, "TimeLimit.truncated": flag} for doubt, flag in zip(uncertainty, cut, strict=True)
        ]
        finals = info["final_obs"].reshape(self.num_envs, -1)
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = finals[index]
        return observations.reshape(self.num_envs, -1), rewards.ravel(), dones, infos

    def action_masks(self) -> np.ndarray:
        """[num_envs, actions], as sb3-contrib's MaskablePPO asks for them."""
        if self._masks is None:
            raise ResetNeededError("the environment was used before reset()")
        return self._masks.reshape(self.num_envs, self._masks.shape[-1]) != 0

    def get_images(self) -> list[np.ndarray | None]:
        pictures = self.batch.render() or [None] * self.batch.num_envs
        return [picture for picture in pictures for _ in self.batch.task_spec.agents]

    def close(self) -> None:
        self.batch.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if indices is not None:
            raise ConfigError("the environments are one batch, so an attribute cannot be set for only some of them")
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        if method_name != "action_masks":
            raise ConfigError(f"the environments are one batch, and offer only action_masks, not {method_name}")
        return list(self.action_masks()[list(self._get_indices(indices))])

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class SB3Policy(BatchPolicy):
    """A Stable-Baselines3 learner as a policy for every agent, for `evaluate`, `report` and `rollout`.

    Args:
        learner: It was trained on a `WorldModelVecEnv` for `spec`, inside `VecNormalize` or not.
        spec: The task.
        deterministic: Take the likeliest action. Sampling is the default, since greedy teams can deadlock.
    """

    def __init__(self, learner: BaseAlgorithm, spec: TaskSpec, *, deterministic: bool = False) -> None:
        super().__init__(spec)
        self.learner, self.deterministic = learner, deterministic

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """An illegal choice becomes a random legal one, as under `replace_illegal`."""
        flat = observations.reshape(-1, observations.shape[-1])
        if (normaliser := self.learner.get_vec_normalize_env()) is not None:
            flat = np.asarray(normaliser.normalize_obs(flat))
        with seeded(int(self.rng.integers(2**32)), self.learner.device):
            actions = self.learner.predict(flat, deterministic=self.deterministic)[0]
        if isinstance(self.learner.action_space, spaces.Discrete):
            actions = _made_legal(actions, masks.reshape(len(flat), -1) != 0, self.learner.action_space, self.rng)
        return actions.reshape(-1, *self.spec.action_shape).astype(self.spec.action_dtype)


def _made_legal(actions: np.ndarray, masks: np.ndarray, space: spaces.Discrete, rng: np.random.Generator) -> np.ndarray:
    """`actions` [rows], with a random legal one for each that `masks` [rows, actions] forbid."""
    chosen = actions.reshape(-1, 1) - space.start == np.arange(masks.shape[1])
    legal = (rng.random(masks.shape) * masks).argmax(1) + space.start
    return np.where((chosen & ~masks).any(1), legal, actions.ravel())
