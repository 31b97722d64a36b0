"""SOLAR's eq. 13: how much of the shaping is kept at an uncertainty from 0 to 1."""

from dataclasses import dataclass

import numpy as np

from marl_wm_envs.core.errors import check_range
from marl_wm_envs.shaping.equations import Numbers


@dataclass(frozen=True)
class ExponentialThrottle:
    """exp(-kappa u).

    >>> ExponentialThrottle(kappa=2.0)(np.array([0.0, 0.5])).round(3).tolist()
    [1.0, 0.368]
    """

    kappa: float = 1.0

    def __post_init__(self) -> None:
        check_range(0, kappa=self.kappa)

    def __call__(self, uncertainty: Numbers) -> Numbers:
        return np.exp(-self.kappa * uncertainty)


@dataclass(frozen=True)
class CutoffThrottle:
    """All of it up to `max_uncertainty`, and none above.

    >>> CutoffThrottle()(np.array([0.5, 0.51])).tolist()
    [1.0, 0.0]
    """

    max_uncertainty: float = 0.5

    def __post_init__(self) -> None:
        check_range(0, 1, max_uncertainty=self.max_uncertainty)

    def __call__(self, uncertainty: Numbers) -> Numbers:
        return 1.0 * (uncertainty <= self.max_uncertainty)
