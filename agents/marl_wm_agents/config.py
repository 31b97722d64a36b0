"""The agents' settings. One set of defaults serves all tasks."""

from dataclasses import dataclass

from marl_wm_envs.core.errors import ConfigError, check_counts, check_range
from marl_wm_envs.nn.encoder import EncoderSize


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """What all agents have. The defaults are sized for a CPU."""

    updates: int = 2000
    """Gradient steps of one call to `learn`."""
    batch_size: int = 128
    """Transitions in each update."""
    learning_rate: float = 3e-3
    """Peak learning rate."""
    weight_decay: float = 0.03
    """Decoupled weight decay."""
    width: int = 32
    """Features of a token."""
    layers: int = 1
    """Rounds of attention across entities."""
    heads: int = 1
    """Attention heads."""

    def __post_init__(self) -> None:
        check_counts(updates=self.updates, batch_size=self.batch_size, width=self.width, heads=self.heads)
        check_counts(0, layers=self.layers)
        check_range(0, 1, learning_rate=self.learning_rate, weight_decay=self.weight_decay)
        if self.width % self.heads:
            raise ConfigError(f"width must be a multiple of heads, but they are {self.width} and {self.heads}")

    def encoder_size(self, members: int) -> EncoderSize:
        return EncoderSize(members, self.width, self.layers, self.heads, 2 * self.width, self.width)


@dataclass(frozen=True, kw_only=True)
class BCConfig(AgentConfig):
    """Settings of behaviour cloning."""


@dataclass(frozen=True, kw_only=True)
class CQLConfig(AgentConfig):
    """Settings of conservative Q-learning. None of them depends on the reward's units."""

    updates: int = 5000
    """Gradient steps of one call to `learn`."""
    gamma: float | None = None
    """Discount. By default 1 - 2 / horizon, kept between 0.9 and 0.99."""
    alpha: float = 0.03
    """Weight of the conservative penalty, with values measured in their spread in the logs."""
    temperature: float = 0.1
    """Softness of the actors, as a share of the typical spread of value among an agent's actions.

    For a Box, the gain in value that offsets one unit of its anchor to the logs.
    """
    target_rate: float = 0.02
    """Share of the way that the target critic moves towards the critic at each update."""
    action_samples: int = 10
    """Joint actions drawn for the conservative penalty, and Box actions drawn to improve an actor."""
    imagined_share: float = 0.5
    """With a model: the share of each batch that comes from its rollouts."""
    rollout_every: int = 250
    """With a model: updates between two rounds of rollouts."""
    rollout_episodes: int = 1000
    """With a model: rollouts in each round."""
    rollout_horizon: int = 5
    """With a model: the most steps in a rollout."""
    pessimism: float | None = None
    """With a model: None for its plain rewards, or the weight of the uncertainty penalty on its pessimistic ones."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = ("action_samples", "rollout_every", "rollout_episodes", "rollout_horizon")
        check_counts(**{name: getattr(self, name) for name in counts})
        check_range(0, alpha=self.alpha)
        check_range(1e-6, temperature=self.temperature)
        check_range(1e-6, 1, target_rate=self.target_rate)
        check_range(0, 1, imagined_share=self.imagined_share)
        if self.gamma is not None:
            check_range(0, 0.9999, gamma=self.gamma)
        if self.pessimism is not None:
            check_range(0, pessimism=self.pessimism)

    def discount(self, horizon: int) -> float:
        """The discount for a task with episodes of at most `horizon` steps.

        >>> CQLConfig().discount(40)
        0.95
        """
        return min(max(1 - 2 / horizon, 0.9), 0.99) if self.gamma is None else self.gamma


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
