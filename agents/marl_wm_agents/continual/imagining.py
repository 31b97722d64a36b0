"""SOLAR's part in a lesson: a world model's rollouts beside the logs, and shaping from the first plateau on."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from marl_wm_agents.config import SOLARConfig
from marl_wm_agents.continual.acting import SkillPolicy
from marl_wm_agents.continual.lesson import Lesson
from marl_wm_agents.continual.steps import Sample, Steps
from marl_wm_agents.replay import steps_with_outcome
from marl_wm_agents.solar.features import Features
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.shaping.gate import PlateauGate
from marl_wm_envs.training.state import Part
from marl_wm_envs.world_model.model import WorldModel

SOLAR = SOLARConfig()


class Imagining:
    def __init__(self, lesson: Lesson, model: WorldModel) -> None:
        self.lesson, self.model, self.config, self.seed = lesson, model, lesson.config, torch.initial_seed()
        self.raw_rewards = lesson.steps.replay.rewards
        self.rollouts = self._steps(lesson.data)  # until the first refresh
        self.gate = PlateauGate(hold=True, seed=self.seed)
        self.parts: dict[str, Part] = {"rollouts": self.rollouts, "gate": self.gate}
        if self.config.shaping != "none":
            self.features = Features(SOLAR, lesson.data, model, lesson.gamma)
            self.weights = np.array(
                [SOLAR.novelty_weight if n == "novelty" else SOLAR.weight for n in self.features.names]
            )
            leeway = float(self.weights.sum() * self.features.scale / lesson.scale.std)
            lesson.bounds = lesson.bounds[0] - leeway, lesson.bounds[1] + leeway

    @cached_property
    def policy(self) -> SkillPolicy:
        lesson = self.lesson
        return SkillPolicy(lesson.task, lesson.networks.encoder, lesson.head, self.config.history, 0, live=True)

    @property
    def shaping(self) -> bool:
        return self.config.shaping == "open" or self.gate.is_open

    def refresh(self) -> None:
        """Replace the rollouts."""
        config, model, lesson, policy = self.config, self.model, self.lesson, self.policy
        if config.shaping == "gated":
            self.gate.update(model.rollout(None, policy, None, SOLAR.gate_episodes, seed=self.seed).returns)
        seed = int(torch.randint(2**31, ()))
        imagined = model.branch(
            lesson.data, policy, episodes=config.rollout_episodes, horizon=config.rollout_horizon, seed=seed
        )
        self.rollouts.load_state_dict(self._steps(imagined).state_dict())
        if self.shaping:
            self.rollouts.replay.rewards = self.rollouts.replay.rewards + self._bonuses(imagined)

    def sample(self, size: int) -> Sample:
        """Logged steps are shaped too, or the critics would fit two different rewards."""
        logs, imagined = self.lesson.steps, min(size - 1, round(self.config.imagined_share * size))
        logs.replay.rewards = self._shaped_rewards if self.shaping else self.raw_rewards
        return logs.sample(size - imagined).joined(self.rollouts.sample(imagined))

    @cached_property
    def _shaped_rewards(self) -> Tensor:
        return self.raw_rewards + self._bonuses(self.lesson.data)

    def _steps(self, data: Dataset) -> Steps:
        return Steps(data, self.lesson.task.codes, self.lesson.scale, self.config.history)

    def _bonuses(self, data: Dataset) -> Tensor:
        """[steps that can be drawn], in the critics' units."""
        bonuses = self.features.bonuses(data)[steps_with_outcome(data)] @ self.weights
        return self.raw_rewards.new_tensor(bonuses / self.lesson.scale.std)
