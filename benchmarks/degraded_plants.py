"""The tasks of degraded.py with all their damage, as tables."""

from copy import copy
from typing import ClassVar

import numpy as np
import pandas as pd

from degraded import WORST
from degraded_tasks import AntTask, BlindGait, ForagingTask, NavigationTask, OnParticles, TagTask, Task
from marl_wm_envs import BatchPolicy, TaskSpec, scripted_policy
from marl_wm_envs.core.policy import Memory, NoisyPolicy
from particles import TEAM
from plants import Plant

NOISES = (0.15, WORST.random, 0.5, 0.75, 1.0)


class Degraded(Plant):
    """The logger sees the true state, so no policy can be it. Its rule on the logged readings stands in."""

    kind: ClassVar[type[Task]]
    episodes: ClassVar[int]

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.task = self.kind(WORST, False)
        self.actions = [f"action {index}" for index in range(self.task.spec.action_sizes[0])]
        self.arguments = {  # type: ignore[misc]
            "agent": "agent",
            "time": "step",
            "episode": "episode",
            "action": self.actions,
            "reward": "reward",
            "terminated": "ended",
        }

    def table(self) -> pd.DataFrame:
        data, team = self.task.logs(self.seed), self.task.n_agents
        rows = team * data.n_transitions
        table = pd.DataFrame(data.observations[data.step_frames].reshape(rows, -1)).add_prefix("sensor ")
        table[self.actions] = data.actions.reshape(rows, -1)
        return table.assign(
            episode=data.step_episodes.repeat(team),
            step=data.step_ages.repeat(team),
            agent=list(data.spec.agents) * data.n_transitions,
            reward=data.rewards.ravel(),
            ended=data.terminated.ravel(),
        )

    def rules(self) -> dict[str, BatchPolicy]:
        """The first is the logger's."""
        raise NotImplementedError

    def policies(self, spec: TaskSpec) -> dict[str, BatchPolicy]:
        rules = self.rules()
        for rule in rules.values():
            rule.spec = spec
        first = next(iter(rules.values()))
        return rules | {f"{share:.0%} random": NoisyPolicy(copy(first), share) for share in NOISES}

    def true_return(self, policy: BatchPolicy | None) -> float:
        if policy is not None:
            policy.reset(self.seed)
        return float(self.task.play(policy or WORST.random, self.episodes, self.seed + 1000).returns.mean())


class BlindTeam(BatchPolicy):
    """The scripted team on the logged readings. It takes speeds from the last two, unless it is `forgetful`."""

    def __init__(self, task: OnParticles, forgetful: bool = False) -> None:
        super().__init__(task.spec)
        self.order, self.world, self.forgetful = task.columns.argsort(), copy(task.world), forgetful

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.act_with_memory(observations, masks, None)[0]

    def act_with_memory(self, observations: np.ndarray, masks: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        world, moving = self.world, len(self.world.forces)
        points = observations[..., self.order].reshape(len(masks), TEAM, -1, 2)
        seen = (points[:, :, :1] + points[:, :, 1:]).mean(1)
        marks, others = seen[:, : world.landmarks], seen[:, world.landmarks + TEAM - 1 :][:, : moving - TEAM]
        world.places = np.concatenate([points[:, :, 0], others, marks], 1)
        moved = world.places[:, :moving] - (world.places if memory is None or self.forgetful else memory)[:, :moving]
        world.speeds = 7.5 * moved
        return world.scripted(), world.places


class Navigation(Degraded):
    kind, episodes = NavigationTask, 4000

    def rules(self) -> dict[str, BatchPolicy]:
        return {"rule": BlindTeam(self.task), "rule without speeds": BlindTeam(self.task, forgetful=True)}


class Tag(Navigation):
    kind = TagTask


class Ant(Degraded):
    kind, episodes = AntTask, 60

    def rules(self) -> dict[str, BatchPolicy]:
        return {"rule": BlindGait(self.task)}


class ShortSighted(BatchPolicy):
    """The scripted foragers on the logged readings."""

    def __init__(self, task: ForagingTask) -> None:
        super().__init__(task.spec)
        self.order, self.expert = task.columns.argsort(), scripted_policy(task.name)

    def reset(self, seed: int | None = None) -> None:
        self.expert.reset(seed)

    def act_batch(self, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self.expert.act_batch(observations[..., self.order].round(), masks)


class Foraging(Degraded):
    kind, episodes = ForagingTask, 500

    def rules(self) -> dict[str, BatchPolicy]:
        return {"rule": ShortSighted(self.task)}
