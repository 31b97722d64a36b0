"""Stable-Baselines3's vector environments, in which one policy plays every agent."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from inspect import signature
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from marl_wm_envs.core.adapters import AnyEnv, adapted
from marl_wm_envs.core.env import UNCERTAINTY, holder_of_training, pass_on_training
from marl_wm_envs.core.errors import ActionError, ConfigError, ResetNeededError, check_counts
from marl_wm_envs.core.extras import missing_extra
from marl_wm_envs.core.files import PathLike
from marl_wm_envs.core.policy import BatchPolicy, episode_seeds
from marl_wm_envs.core.spaces import MASK_KEY
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.interop.team import made_legal, shared_spaces
from marl_wm_envs.interop.uniform import FINAL_OBSERVATION_KEY, TIME_LIMIT_KEY, UniformTeam
from marl_wm_envs.nn.devices import Device, seeded
from marl_wm_envs.shaping.rule import INFO_KEYS
from marl_wm_envs.world_model.model import WorldModel
from marl_wm_envs.world_model.vector_env import VectorWorldModelEnv

try:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecEnv
except ImportError as error:
    raise missing_extra("Stable-Baselines3", "sb3") from error

__all__ = ["ParallelVecEnv", "SB3Policy", "WorldModelVecEnv"]

Stepped = tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]


class AgentsAsEnvs(VecEnv):
    """Each agent of each episode is one of Stable-Baselines3's environments, episode by episode.

    One that is truncated before its team is done at once, so that the learner bootstraps from the right step. Its wait
    for the others is then an episode of zeros, which is truncated too.
    """

    def __init__(self, spec: TaskSpec, episodes: int, played: Sequence[Any]) -> None:
        self.task_spec, self.render_mode, self._played = spec, played[0].render_mode, played
        self._masks: np.ndarray | None = None
        super().__init__(episodes * spec.n_agents, *shared_spaces(spec))

    @property
    def training(self) -> bool:
        """That of a wrapped stream or shaping. Set it to False for raw rewards in evaluation episodes."""
        return getattr(holder_of_training(self._played[0]), "training", True)

    @training.setter
    def training(self, value: bool) -> None:
        for env in self._played:
            pass_on_training(env, bool(value))

    def close(self) -> None:
        for env in self._played:
            env.close()

    @abstractmethod
    def _restart(self, seed: int | None, options: dict[str, Any]) -> np.ndarray:
        """Observations [episodes, agents, features]. This and `_advance` set `_masks`."""

    @abstractmethod
    def _advance(self, actions: np.ndarray) -> Stepped:
        """Takes [episodes, agents, ...]."""

    def reset(self) -> np.ndarray:
        observations = self._restart(self._seeds[0], self._options[0])
        self._reset_seeds()
        self._reset_options()
        return observations.reshape(self.num_envs, -1)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> Stepped:
        if self._masks is None:
            raise ResetNeededError("the environment was used before reset()")
        if self._actions.size != self.num_envs * self.task_spec.action_sizes[0]:
            raise ActionError(f"got actions of shape {self._actions.shape} for {self.num_envs} environments")
        return self._advance(self._actions.reshape(-1, *self.task_spec.action_shape))

    def action_masks(self) -> np.ndarray:
        """[num_envs, actions], as sb3-contrib's MaskablePPO asks for them."""
        if self._masks is None:
            raise ResetNeededError("the environment was used before reset()")
        return self._masks.reshape(self.num_envs, self._masks.shape[-1]) != 0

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


class ParallelVecEnv(AgentsAsEnvs):
    """Copies of any ParallelEnv, stepped in turn. An agent that dies observes and earns zeros until its episode ends.

    Args:
        env: It is copied, and the copies of a shaped one share its gate. Or a function that makes one.
        episodes: How many run at once. `num_envs` is this times the number of agents.
        replace_illegal: Play a random legal action for an illegal one, for learners that cannot use masks.
    """

    def __init__(self, env: AnyEnv | Callable[[], AnyEnv], episodes: int = 8, *, replace_illegal: bool = False) -> None:
        check_counts(episodes=episodes)
        self.envs = [
            UniformTeam(
                env() if callable(env) else deepcopy(env), replace_illegal=replace_illegal, flag_time_limits=True
            )
            for _ in range(episodes)
        ]
        if len({id(adapted(copy.env)) for copy in self.envs}) < episodes:
            raise ConfigError("the function gave the same environment twice: it must make a new one on each call")
        super().__init__(self.envs[0]._team.spec, episodes, self.envs)

    def _restart(self, seed: int | None, options: dict[str, Any]) -> np.ndarray:
        seeding = seed is not None or self._masks is None  # copies of a foreign environment share its random state
        seeds = [pair[0] if seeding else None for pair in episode_seeds(seed, len(self.envs))]
        return self._shown([env.reset(own, options or None) for env, own in zip(self.envs, seeds, strict=True)])

    def _advance(self, actions: np.ndarray) -> Stepped:
        views, rewards, dones, notes = [], [], [], []
        for env, joint in zip(self.envs, actions, strict=True):
            observations, paid, _, cut, infos = env.step(dict(zip(env.possible_agents, joint, strict=True)))
            over = not env.agents
            views.append(env.reset() if over else (observations, infos))
            for agent, info in infos.items():
                rewards.append(paid[agent])
                dones.append(over or cut[agent])
                notes.append({**info, TIME_LIMIT_KEY: cut[agent]})
        seen = self._shown(views).reshape(self.num_envs, -1)
        return seen, np.array(rewards, self.task_spec.dtype), np.array(dones), notes

    def _shown(self, views: list[tuple[dict[str, Any], dict[str, Any]]]) -> np.ndarray:
        self._masks = np.array([[info.get(MASK_KEY, ()) for info in infos.values()] for _, infos in views])
        return np.array([list(observations.values()) for observations, _ in views])

    def get_images(self) -> list[np.ndarray | None]:
        return [picture for env in self.envs for picture in [env.render()] * self.task_spec.n_agents]


class WorldModelVecEnv(AgentsAsEnvs):
    """The same for a world model, whose episodes are stepped as one batch, which is many times faster.

    Args:
        model: A fitted model. Or a `VectorWorldModelEnv` in same-step mode, which may be inside `VectorShaping`.
        episodes: For a model, the episodes in the batch.
        replace_illegal: Play a random legal action for an illegal one, for learners that cannot use masks.
        options: For a model, as for `VectorWorldModelEnv`.
    """

    def __init__(
        self, model: WorldModel | VectorEnv, episodes: int = 64, *, replace_illegal: bool = False, **options: Any
    ) -> None:
        if not isinstance(model, VectorEnv):
            model = VectorWorldModelEnv(model, episodes, autoreset_mode="same-step", tensors=False, **options)
        elif options:
            raise ConfigError(f"give {' and '.join(options)} to the VectorWorldModelEnv itself")
        bare = model.unwrapped
        same_step = model.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
        if not isinstance(bare, VectorWorldModelEnv) or bare._tensors or not same_step:
            raise ConfigError("expected a VectorWorldModelEnv with autoreset_mode='same-step' and without tensors")
        self.batch, self._replace_illegal = model, replace_illegal
        super().__init__(bare.task_spec, model.num_envs, [model])

    @classmethod
    def from_checkpoint(cls, path: PathLike, episodes: int = 64, *, device: Device = None, **options: Any) -> Self:
        """Takes the constructor's options."""
        return cls(WorldModel.load(path, device), episodes, **options)

    def _restart(self, seed: int | None, options: dict[str, Any]) -> np.ndarray:
        observations, info = self.batch.reset(seed=seed, options=options)
        self._masks, self._waiting = info[MASK_KEY], np.zeros_like(info["alive"])
        return observations

    def _advance(self, actions: np.ndarray) -> Stepped:
        spec = self.task_spec
        if isinstance(self.action_space, spaces.Discrete):
            if self._replace_illegal:
                actions = made_legal(actions, self.action_masks(), self.batch.np_random).reshape(actions.shape)
            actions = actions + spec.action_starts
        observations, rewards, terminated, truncated, info = self.batch.step(actions)
        self._masks, over = info[MASK_KEY], info["episode_over"][:, None]
        observations[truncated & ~over] = 0
        waiting = (self._waiting & ~info["final_info"]["alive"] & ~terminated) | truncated
        truncated, self._waiting = np.where(over, waiting, truncated), waiting & ~over

        def by_agent(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values.reshape(len(values), -1), rewards.shape).ravel()

        columns = {key: info[key] for key in (UNCERTAINTY, *INFO_KEYS) if key in info} | {TIME_LIMIT_KEY: truncated}
        rows = zip(*(by_agent(values).tolist() for values in columns.values()), strict=True)
        infos, dones = [dict(zip(columns, row, strict=True)) for row in rows], (over | truncated).ravel()
        finals = info["final_obs"].reshape(self.num_envs, -1)
        for index in np.flatnonzero(dones):
            infos[index][FINAL_OBSERVATION_KEY] = finals[index]
        return observations.reshape(self.num_envs, -1), rewards.ravel(), dones, infos

    def get_images(self) -> list[np.ndarray | None]:
        pictures: Any = self.batch.render() or [None] * self.batch.num_envs
        return [picture for picture in pictures for _ in self.task_spec.agents]


class SB3Policy(BatchPolicy):
    """A Stable-Baselines3 learner as a policy for every agent, for `evaluate`, `report` and `rollout`.

    Args:
        learner: It was trained to play each agent of `spec`, inside `VecNormalize` or not.
        spec: The task.
        deterministic: Take the likeliest action. Sampling is the default, since greedy teams can deadlock.
    """

    def __init__(self, learner: BaseAlgorithm, spec: TaskSpec, *, deterministic: bool = False) -> None:
        super().__init__(spec)
        self.learner, self.deterministic = learner, deterministic
        self._takes_masks = "action_masks" in signature(learner.predict).parameters

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """An illegal choice becomes a random legal one, as under `replace_illegal`."""
        flat = observations.reshape(-1, observations.shape[-1])
        legal = masks.reshape(len(flat), masks.shape[-1]) != 0
        if (normaliser := self.learner.get_vec_normalize_env()) is not None:
            flat = np.asarray(normaliser.normalize_obs(flat))
        options: dict[str, Any] = {"action_masks": legal} if self._takes_masks else {}
        with seeded(int(self.rng.integers(2**32)), self.learner.device):
            actions = self.learner.predict(flat, deterministic=self.deterministic, **options)[0]
        if isinstance(self.learner.action_space, spaces.Discrete):
            actions = made_legal(actions, legal, self.rng).reshape(-1, self.spec.n_agents) + self.spec.action_starts
        return actions.reshape(-1, *self.spec.action_shape).astype(self.spec.action_dtype)
