"""The settings that agents share. One set of defaults serves all tasks."""

from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

import torch

from marl_wm_envs.core.errors import ConfigError, check_counts, check_range
from marl_wm_envs.nn.encoder import EncoderSize


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """What all offline agents have. The defaults are sized for a CPU."""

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

    def batch_shape(self) -> tuple[int, int | None]:
        """The rows of a batch, and the most steps in each if they are sequences."""
        return self.batch_size, None

    def check_trainable(self, agents: int, device: torch.device) -> None:
        self.encoder_size(1).check_trainable(self.batch_shape()[0], agents, device)


@dataclass(frozen=True, kw_only=True)
class MemoryConfig(NetworkConfig):
    """Of an agent that can learn from sequences."""

    recurrent: bool = False
    """Learn from sequences, and remember the episode so far. It helps where one observation hides part of the state."""
    sequences: int = 16
    """If recurrent: the sequences in each update, in place of batch_size."""
    sequence_length: int = 32
    """If recurrent: the most steps in a sequence, which is how far back the agent can learn to remember."""
    paired_entities: int = 16
    """The most entities whose every pair an actor relates. In a larger crowd, it relates each only to the observer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(**{name: getattr(self, name) for name in ("sequences", "sequence_length", "paired_entities")})
        check_choice("recurrent", self.recurrent, (True, False))

    def batch_shape(self) -> tuple[int, int | None]:
        return (self.sequences, self.sequence_length) if self.recurrent else super().batch_shape()


@dataclass(frozen=True, kw_only=True)
class ShapingConfig:
    """How SOLAR's potential shapes an offline agent's rewards."""

    mode: Literal["invariant", "paper"] = "invariant"
    """invariant shapes logged and imagined steps alike. paper is eq. 11, on imagined steps only."""
    gate: Literal["statistical", "threshold", "open"] = "statistical"
    """When to shape. It is fed by episodes in the model."""
    gate_every: int = 50
    """Updates between two of the gate's checkpoints."""
    hold: bool = True
    """Keep the gate open once it has opened. Each closing would make the critic unlearn the potential."""
    fade: float = 0.0
    """With sparse rewards: how far each checkpoint weakens the steps to go while the agent beats the logs."""
    gate_episodes: int = 32
    """Episodes that feed the gate at each checkpoint."""
    threshold: float = 0.01
    """For the threshold gate: the gain that counts, as a share of the range of the logs' discounted returns."""
    throttle: Literal["exponential", "cutoff", "none"] = "none"
    """How the model's uncertainty weakens the potential."""
    doubt: float = 0.0
    """An imagined step counts with the weight exp(-doubt u), for the highest uncertainty u of its rollout so far."""
    features: tuple[Literal["steps", "coordination", "proximity", "novelty", "value"], ...] = ("steps",)
    """The features of the potential. Logs with no goal get the next two for steps, and with no positions, value."""
    weight: float = 1.0
    """Each feature's first weight, as a share of the range of the logs' discounted returns."""
    novelty_weight: float = 0.1
    """The first weight of novelty, which is lower because it leads away from the logs."""

    def __post_init__(self) -> None:
        features = (self.features,) if isinstance(self.features, str) else tuple(self.features)
        object.__setattr__(self, "features", features)
        check_counts(2, gate_episodes=self.gate_episodes)
        check_range(0, doubt=self.doubt)
        check_counts(gate_every=self.gate_every)
        check_range(0, 1, threshold=self.threshold, weight=self.weight, novelty_weight=self.novelty_weight)
        check_range(0, 1, fade=self.fade)
        kinds = get_type_hints(ShapingConfig)
        for name in ("mode", "gate", "throttle"):
            check_choice(name, getattr(self, name), get_args(kinds[name]))
        for feature in features or [None]:
            check_choice("features", feature, get_args(get_args(kinds["features"])[0]))


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(NetworkConfig):
    """Of an agent that learns from rewards, and so can learn from a world model's rollouts too."""

    gamma: float | None = None
    """Discount. By default 1 - 2 / horizon, kept between 0.9 and 0.99."""
    imagined_share: float = 0.5
    """With a model: the share of each batch's steps that comes from its rollouts."""
    rollout_every: int = 250
    """With a model: updates between two rounds of rollouts."""
    rollout_episodes: int = 1000
    """With a model: rollouts in each round."""
    rollout_horizon: int | None = None
    """With a model: the most steps in a rollout. By default 5, or 12 for an agent that learns from sequences."""
    pessimism: float | None = None
    """With a model: None for its plain rewards, or the weight of the uncertainty penalty on its pessimistic ones."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(rollout_every=self.rollout_every, rollout_episodes=self.rollout_episodes)
        check_counts(rollout_horizon=self.rollout_steps())
        check_range(0, 1, imagined_share=self.imagined_share)
        check_range(0, 0.9999, gamma=0 if self.gamma is None else self.gamma)
        check_range(0, pessimism=0 if self.pessimism is None else self.pessimism)

    def rollout_steps(self) -> int:
        """The most steps in a rollout. A sequence costs the same however few of its steps are imagined."""
        usual = 5 if self.batch_shape()[1] is None else 12
        return usual if self.rollout_horizon is None else self.rollout_horizon

    def discount(self, horizon: int) -> float:
        """The discount for a task with episodes of at most `horizon` steps.

        >>> AgentConfig().discount(40)
        0.95
        """
        return min(max(1 - 2 / horizon, 0.9), 0.99) if self.gamma is None else self.gamma

    def shaping_config(self) -> ShapingConfig | None:
        """How rewards are shaped when there is a model, if they are."""
        return None


@dataclass(frozen=True, kw_only=True)
class ShapedConfig(RolloutConfig):
    """Of an agent that can also have its rewards shaped."""

    shaping: Literal["gated", "open", "none"] = "none"
    """With a model: when SOLAR's potential shapes the rewards. gated is from the first plateau of the return on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("shaping", self.shaping, ("gated", "open", "none"))

    def shaping_config(self) -> ShapingConfig | None:
        if self.shaping == "none":
            return None
        return ShapingConfig(gate="open" if self.shaping == "open" else "statistical", gate_every=self.rollout_every)


@dataclass(frozen=True, kw_only=True)
class AgentConfig(ShapedConfig, MemoryConfig):
    """The settings of an agent of your own. Subclass it, as a frozen dataclass, to add some or to change defaults."""


@dataclass(frozen=True, kw_only=True)
class BaselineConfig(AgentConfig):
    """What the baselines of the papers share."""

    target_rate: float = 0.1
    """Share of the way that a target network moves towards its online one at each update."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1e-6, 1, target_rate=self.target_rate)


@dataclass(frozen=True, kw_only=True)
class SequenceConfig(AgentConfig):
    """Of an agent that learns from sequences even if it has no memory, as one with returns over several steps does."""

    sequences: int = 16
    """The sequences in each update, in place of batch_size."""
    sequence_length: int = 12
    """The most steps in a sequence."""

    def batch_shape(self) -> tuple[int, int | None]:
        return self.sequences, self.sequence_length


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be from {', '.join(map(str, choices))}, not {value!r}")
