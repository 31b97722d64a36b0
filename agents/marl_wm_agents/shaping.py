"""The bonus that each feature of the potential gives each step. A step's whole bonus is their weighted sum."""

from typing import Any

import numpy as np

from marl_wm_agents.config import ShapingConfig
from marl_wm_envs.core.uncertainty import UncertaintyModel
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.shaping import cooperative
from marl_wm_envs.shaping.batches import logged_bonuses
from marl_wm_envs.shaping.learned import LearnedPotential
from marl_wm_envs.shaping.potential import Experience
from marl_wm_envs.shaping.rule import ShapingRule
from marl_wm_envs.shaping.solar import nothing
from marl_wm_envs.shaping.throttles import CutoffThrottle, ExponentialThrottle

THROTTLES: dict[str, Any] = {"exponential": ExponentialThrottle(), "cutoff": CutoffThrottle(), "none": None}


class PotentialFeatures:
    """Of usable steps. In the reward's units, and shifted so that an ending is not paid or charged on average."""

    def __init__(self, config: ShapingConfig, data: Dataset, model: UncertaintyModel, gamma: float) -> None:
        placed, spatial = cooperative.has_places(data.spec), cooperative.FEATURES[:2]
        self.names = list(
            dict.fromkeys("value" if name in spatial and not placed else name for name in config.features)
        )
        throttle = THROTTLES[config.throttle]
        self.rule = ShapingRule(nothing, gamma, throttle=throttle, model=model, mode=config.mode, central_critic=True)
        self._cooperative = cooperative.CooperativePotential(data) if placed else None
        self._learned = LearnedPotential.fit(data, gamma) if "value" in self.names else None
        logs = Experience.of(data, reads_observations=False)._replace(is_usable=True)
        self.scale = logs.reward_scale(gamma)
        self._novelty = cooperative.novelty_arrays(logs.sample())
        self._mean = self._values(data)[:, logs.neutral_frames()].mean(1, keepdims=True)

    def bonuses(self, data: Dataset) -> np.ndarray:
        """[steps, features], for the team."""
        return logged_bonuses(data, self._values(data) - self._mean, self.rule)[..., 0].T

    def _values(self, data: Dataset) -> np.ndarray:
        """[features, frames]"""
        states, found = Experience.of(data, reads_observations=False).vectors, dict[str, np.ndarray]()
        if self._cooperative is not None:
            vectors = Experience.of(data, self._cooperative.reads_observations).vectors
            found |= dict(zip(cooperative.FEATURES, self.scale * self._cooperative.features(vectors).T, strict=True))
        else:
            found["novelty"] = self.scale * cooperative.novelty(self._novelty, states)
        if self._learned is not None:
            found["value"] = self._learned.values(states)
        return np.stack([found[name] for name in self.names])
