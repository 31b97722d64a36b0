"""The continual learners' settings. One set of defaults serves all streams."""

from dataclasses import dataclass
from typing import Literal

from marl_wm_agents.config import DiscountedConfig
from marl_wm_envs.core.errors import ConfigError, check_counts, check_range

MOST_HISTORY, MOST_SKILLS = 16, 64


@dataclass(frozen=True, kw_only=True)
class OMIGAConfig(DiscountedConfig):
    """Settings of OMIGA, and of the baselines that are built on it. None of them depends on the reward's units."""

    updates: int = 1000
    """Gradient steps of one call to `learn`."""
    batch_size: int = 64
    """Transitions in each update."""
    beta: float = 0.1
    """The advantage, in the spread of the logs' values, that makes an action count e times as much."""
    target_rate: float = 0.02
    """Share of the way that the target critics move towards the critics at each update."""
    history: int = 1
    """Earlier observations that an agent reads beside its present one."""
    penalty: float = 100.0
    """How hard EWC, OWL and COMAD hold weights where earlier tasks left them."""
    rehearsal_share: float = 0.3
    """Share of the updates that go to earlier tasks, where their episodes or models are at hand."""
    rehearsal_episodes: int = 200
    """Episodes of each earlier task that are kept, or imagined."""
    imagined_share: float = 0.5
    """With a model: the share of each batch that comes from its rollouts."""
    rollout_every: int = 100
    """With a model: updates between two rounds of rollouts, and between two checkpoints of the gate."""
    rollout_episodes: int = 500
    """With a model: rollouts in each round."""
    rollout_horizon: int = 5
    """With a model: the most steps in a rollout."""
    shaping: Literal["gated", "open", "none"] = "gated"
    """With a model: when SOLAR's potential shapes the rewards. gated is from the first plateau on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = ("rehearsal_episodes", "rollout_every", "rollout_episodes", "rollout_horizon")
        check_counts(**{name: getattr(self, name) for name in counts})
        check_counts(0, history=self.history)
        check_range(0, MOST_HISTORY, history=self.history)
        check_range(1e-6, beta=self.beta)
        check_range(1e-6, 1, target_rate=self.target_rate)
        check_range(0, penalty=self.penalty)
        check_range(0, 0.9, rehearsal_share=self.rehearsal_share, imagined_share=self.imagined_share)
        if self.shaping not in ("gated", "open", "none"):
            raise ConfigError(f"shaping must be gated, open or none, not {self.shaping!r}")


@dataclass(frozen=True, kw_only=True)
class COMADConfig(OMIGAConfig):
    """Settings of COMAD: OMIGA's, and those of its skills and heads."""

    skills: int = 4
    """Skills in each head. 1 is the ablation without skills."""
    expand: bool = True
    """Give a task with new states a new head. False is the ablation without expansion."""
    reusability_gate: bool = True
    """Weigh the heads' advice by their densities. False is the ablation in which all count alike."""
    threshold: float = 0.45
    """d_0: the mean confidence, from 0 to 1, above which a task reuses a head."""
    noise: float = 0.5
    """sigma_s: of the states that the estimators contrast with the logs', in half of a feature's logged range."""
    first_stage: float = 0.1
    """Share of a later task's updates that have neither the heads' advice nor the penalty."""
    guidance: float = 1.0
    """Weight of the other heads' advice in the advantage."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(skills=self.skills)
        check_range(1, MOST_SKILLS, skills=self.skills)
        check_range(0, 1, threshold=self.threshold, first_stage=self.first_stage, guidance=self.guidance)
        check_range(0, noise=self.noise)
        for name in ("expand", "reusability_gate"):
            if getattr(self, name) not in (True, False):
                raise ConfigError(f"{name} must be True or False, not {getattr(self, name)!r}")
