"""Tasks as a poor logger sees them. Each plays many episodes at once, for its logs, its learners and their scores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from marl_wm_envs import Dataset, Layout, Slot, TaskSpec, make, scripted_policy
from marl_wm_envs.core.policy import BatchPolicy, Memory
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import default_agents, joined_state_space
from particles import HORIZON, TEAM, Navigation, Particles, Tag

FORAGING, ANT = "lbf/6x6-2p-1f-coop-sight2", "mamujoco/ant-4x2"
ANT_STEPS = 100


@dataclass(frozen=True)
class Logging:
    """How the logs were made. The logger sees the true state, and takes a random action with the chance `random`."""

    episodes: int = 2000
    random: float = 0.55
    noise: float = 0.0
    hidden: bool = False


@dataclass
class Task(ABC):
    """Without a Layout, the features of each observation are shuffled, so that no axis lies beside its twin."""

    logging: Logging
    has_layout: bool

    horizon = HORIZON
    n_agents = TEAM
    action_space = spaces.Discrete(5)

    @abstractmethod
    def slots(self, agent: int) -> list[Slot]:
        """Of the true observation."""

    @abstractmethod
    def restart(self, rows: np.ndarray) -> None:
        """Begin the episodes that are true in `rows` [episodes]."""

    @abstractmethod
    def advance(self, actions: np.ndarray, going: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewards [episodes, agents], and whether each episode has ended. Only those `going` need move."""

    @abstractmethod
    def truth(self) -> np.ndarray:
        """The true observations, [episodes, agents, features]."""

    @abstractmethod
    def scripted(self) -> np.ndarray: ...

    def is_kept(self, feature: str) -> bool:
        return not (self.logging.hidden and feature.startswith("v"))

    def layout(self) -> Layout:
        views = [
            [replace(s, features=list(filter(self.is_kept, s.features))) for s in self.slots(i)]
            for i in range(self.n_agents)
        ]
        return Layout(
            {a: [s for s in view if s.features] for a, view in zip(default_agents(self.n_agents), views, strict=True)}
        )

    @cached_property
    def columns(self) -> np.ndarray:
        kept = np.flatnonzero([self.is_kept(feature) for slot in self.slots(0) for feature in slot.features])
        return kept if self.has_layout else np.random.default_rng(0).permutation(kept)

    @cached_property
    def spec(self) -> TaskSpec:
        agents, space = default_agents(self.n_agents), unbounded(len(self.columns))
        return TaskSpec(
            agents,
            dict.fromkeys(agents, space),
            dict.fromkeys(agents, self.action_space),
            joined_state_space([space] * self.n_agents),
            self.horizon,
            self.layout() if self.has_layout else None,
            state_is_observations=True,
        )

    def reset(self, episodes: int, seed: int) -> None:
        self.rng, self.episodes = np.random.default_rng(seed), episodes
        self.restart(np.ones(episodes, bool))

    def corrupted(self, truth: np.ndarray) -> np.ndarray:
        return truth + self.rng.normal(0, self.logging.noise, truth.shape)

    def observations(self) -> np.ndarray:
        return self.corrupted(self.truth())[..., self.columns].astype(np.float32)

    def random(self) -> np.ndarray:
        shape, space = (self.episodes, *self.spec.action_shape), self.action_space
        return (
            self.rng.integers(space.n, size=shape)
            if isinstance(space, spaces.Discrete)
            else self.rng.uniform(-1, 1, shape)
        )

    def logger(self, random: float) -> np.ndarray:
        scripted = self.scripted()
        replaced = self.rng.random(scripted.shape[:2] + (1,) * (scripted.ndim - 2)) < random
        return np.where(replaced, self.random(), scripted)

    def play(self, policy: BatchPolicy | float, episodes: int, seed: int) -> Dataset:
        """A number plays the logger with that share of random actions."""
        self.reset(episodes, seed)
        seen, going, memory, rows = self.observations(), np.ones(episodes, bool), None, []
        masks = np.tile(self.spec.full_masks, (episodes, 1, 1))
        for _ in range(self.horizon):
            if isinstance(policy, float):
                actions = self.logger(policy)
            else:
                actions, memory = policy.act_with_memory(seen, masks, memory)
            rewards, ended = self.advance(actions, going)
            rows.append((going, seen, actions, rewards, ended, seen := self.observations()))
            going = going & ~ended
        taken, *arrays = (np.stack(part, 1) for part in zip(*rows, strict=True))
        names = "observations", "actions", "rewards", "terminated", "next_observations"
        logs = {name: array[taken] for name, array in zip(names, arrays, strict=True)}
        return Dataset.from_arrays(**logs, episode_ids=np.nonzero(taken)[0], task=self.spec)

    def logs(self, seed: int) -> Dataset:
        return self.play(self.logging.random, self.logging.episodes, seed)


class OnParticles(Task):
    world: Particles

    def restart(self, rows: np.ndarray) -> None:
        self.world.reset(self.episodes, self.rng)  # all episodes end together

    def advance(self, actions: np.ndarray, going: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.world.step(actions)[1], np.zeros(self.episodes, bool)

    def truth(self) -> np.ndarray:
        return self.world.observations()

    def scripted(self) -> np.ndarray:
        return self.world.scripted()

    def slots(self, agent: int) -> list[Slot]:
        marks = [Slot(f"landmark_{index}", "landmark", "x y", True) for index in range(self.world.landmarks)]
        mates = [Slot(f"agent_{index}", "agent", "x y", True) for index in range(TEAM) if index != agent]
        return [Slot(f"agent_{agent}", "agent", "vx vy x y"), *marks, *mates]


class NavigationTask(OnParticles):
    world = Navigation()

    def slots(self, agent: int) -> list[Slot]:
        words = [Slot(f"agent_{index}", "agent", "word_0 word_1") for index in range(TEAM) if index != agent]
        return [*super().slots(agent), *words]


class TagTask(OnParticles):
    world = Tag()

    def slots(self, agent: int) -> list[Slot]:
        return [*super().slots(agent), Slot("prey", "prey", "x y", True), Slot("prey", "prey", "vx vy")]


class OnSimulator(Task):
    """Copies of a bundled task, stepped in turn."""

    name: str

    @cached_property
    def true_spec(self) -> TaskSpec:
        return make(self.name).task_spec

    def reset(self, episodes: int, seed: int) -> None:
        self.envs = getattr(self, "envs", [])[:episodes]
        self.envs += [make(self.name) for _ in range(episodes - len(self.envs))]
        self.expert, self.seen = (
            scripted_policy(self.name),
            np.zeros((episodes, *self.true_spec.observation_bounds.shape[1:])),
        )
        self.expert.reset(seed)
        self.masks = np.tile(self.true_spec.full_masks, (episodes, 1, 1))
        super().reset(episodes, seed)

    def restart(self, rows: np.ndarray) -> None:
        for row in np.flatnonzero(rows):
            self.seen[row] = list(self.envs[row].reset(seed=int(self.rng.integers(2**31)))[0].values())

    def advance(self, actions: np.ndarray, going: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = np.zeros((self.episodes, self.n_agents)), np.zeros(self.episodes, bool)
        for row in np.flatnonzero(going):
            env = self.envs[row]
            seen, paid, over, _, _ = env.step(
                dict(zip(env.agents, actions[row].astype(self.spec.action_dtype), strict=True))
            )
            self.seen[row], rewards[row], ended[row] = list(seen.values()), list(paid.values()), all(over.values())
        return rewards, ended

    def truth(self) -> np.ndarray:
        return self.seen.copy()

    def scripted(self) -> np.ndarray:
        return self.expert.act_batch(self.seen, self.masks)

    def slots(self, agent: int) -> list[Slot]:
        return list(self.true_spec.layout.observations[self.true_spec.agents[agent]])


class ForagingTask(OnSimulator):
    """Where there is noise, the sight of another thing is dropped in 10% of the steps, and is a wrong cell in 2%."""

    name, n_agents, action_space = FORAGING, 2, spaces.Discrete(6)

    def layout(self) -> Layout:
        return replace(super().layout(), position="column row", presence="level")

    def corrupted(self, truth: np.ndarray) -> np.ndarray:
        things = truth.reshape(*truth.shape[:2], -1, 3)
        dice = np.where([1, 0, 1], self.rng.random(things.shape[:3]), 1) if self.logging.noise else 1 + things[..., 2]
        wrong = (dice < 0.02) & (things[..., 2] > 0)
        things[wrong, :2] = self.rng.integers(5, size=(wrong.sum(), 2))
        things[(dice >= 0.02) & (dice < 0.12)] = -1, -1, 0
        return things.reshape(truth.shape)

    def reset(self, episodes: int, seed: int) -> None:
        super().reset(episodes, seed)
        self.expert = scripted_policy(FORAGING.partition("-sight")[0])
        self.expert.reset(seed)

    def scripted(self) -> np.ndarray:
        things = np.array([env.state() for env in self.envs]).reshape(self.episodes, 3, 3)
        return self.expert.act_batch(things[:, [[0, 1, 2], [0, 2, 1]]].reshape(self.seen.shape), self.masks)


class AntTask(OnSimulator):
    name, n_agents, horizon, action_space = ANT, 4, ANT_STEPS, spaces.Box(-1, 1, (2,))

    def is_kept(self, feature: str) -> bool:
        return not (self.logging.hidden and feature.startswith(("speed", "qvel")))


class BlindGait(BatchPolicy):
    """The scripted gait on the logged features. It takes each joint's speed from its last two angles."""

    ANGLES, SECONDS = (0, 2), 0.05

    def __init__(self, task: AntTask) -> None:
        super().__init__(task.spec)
        self.columns, self.gait = task.columns, scripted_policy(ANT)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.act_with_memory(observations, masks, None)[0]

    def act_with_memory(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        whole = np.zeros((len(observations), *self.gait.spec.observation_bounds.shape[1:]))
        whole[..., self.columns] = observations
        for angle in self.ANGLES if memory is not None else ():
            whole[..., angle + 1] = (whole[..., angle] - memory[..., angle]) / self.SECONDS
        whole[..., self.columns] = observations
        return self.gait.act_batch(whole, masks), whole


class TrueVecEnv(VecEnv):
    """The task itself, with the interface and the observations that `WorldModelVecEnv` has."""

    render_mode = None

    def __init__(self, task: Task, episodes: int, seed: int) -> None:
        super().__init__(episodes * task.n_agents, task.spec.observation_spaces["agent_0"], task.action_space)
        self.task, self.ages = task, np.zeros(episodes, int)
        task.reset(episodes, seed)

    def reset(self) -> np.ndarray:
        return self.task.observations().reshape(self.num_envs, -1)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions.reshape(len(self.ages), -1)

    def step_wait(self) -> tuple:
        task, team = self.task, self.task.n_agents
        rewards, ended = task.advance(self.actions, np.ones(len(self.ages), bool))
        over = ended | (self.ages + 1 >= task.horizon)
        self.ages, seen, infos = np.where(over, 0, self.ages + 1), self.reset(), [{} for _ in range(self.num_envs)]
        if over.any():
            task.restart(over)
            final, seen = seen, np.where(over.repeat(team)[:, None], self.reset(), seen)
            for row in np.flatnonzero(over.repeat(team)):
                infos[row] = {"terminal_observation": final[row], "TimeLimit.truncated": not ended[row // team]}
        return seen, rewards.ravel(), over.repeat(team), infos

    def get_attr(self, attr_name: str, indices: object = None) -> list:
        return [getattr(self, attr_name)] * self.num_envs

    def _unused(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError

    close = set_attr = env_method = env_is_wrapped = _unused
