"""MAPPO's settings."""

from dataclasses import dataclass

from marl_wm_envs.core.errors import check_counts, check_range


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig:
    """Settings of multi-agent PPO. None of them depends on the reward's units."""

    steps: int = 500_000
    """Environment steps of one call to `learn`."""
    episodes: int = 32
    """Episodes that are played side by side."""
    rollout_steps: int = 32
    """Steps of each episode in a round."""
    epochs: int = 4
    """Passes over a round's steps."""
    minibatches: int = 4
    """Gradient steps in a pass."""
    learning_rate: float = 1e-3
    """Held for half of the steps, and then lowered to zero."""
    gamma: float = 0.97
    """Discount."""
    trace: float = 0.9
    """The lambda of generalised advantage estimation."""
    clip: float = 0.2
    """How far a round may move an action's probability, as a share."""
    entropy: float = 0.01
    """Weight of the entropy bonus."""
    guidance: float = 3.0
    """With a teacher: the first weight of imitating it, which falls to zero."""
    width: int = 64
    """Units in each of the networks' two hidden layers."""

    def __post_init__(self) -> None:
        counts = ("steps", "episodes", "rollout_steps", "epochs", "minibatches", "width")
        check_counts(**{name: getattr(self, name) for name in counts})
        check_range(0, 1, learning_rate=self.learning_rate, gamma=self.gamma, trace=self.trace, clip=self.clip)
        check_range(0, entropy=self.entropy, guidance=self.guidance)
