"""The agents' settings. One set of defaults serves all tasks."""

import math
from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

import torch

from marl_wm_envs.core.errors import ConfigError, check_counts, check_range
from marl_wm_envs.core.memory import check_memory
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

    def check_trainable(self, agents: int, device: torch.device) -> None:
        self.encoder_size(1).check_trainable(self.batch_size, agents, device)


@dataclass(frozen=True, kw_only=True)
class BCConfig(AgentConfig):
    """Settings of behaviour cloning."""


@dataclass(frozen=True, kw_only=True)
class DiscountedConfig(AgentConfig):
    """What the agents with critics have."""

    gamma: float | None = None
    """Discount. By default 1 - 2 / horizon, kept between 0.9 and 0.99."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma is not None:
            check_range(0, 0.9999, gamma=self.gamma)

    def discount(self, horizon: int) -> float:
        """The discount for a task with episodes of at most `horizon` steps.

        >>> CQLConfig().discount(40)
        0.95
        """
        return min(max(1 - 2 / horizon, 0.9), 0.99) if self.gamma is None else self.gamma


@dataclass(frozen=True, kw_only=True)
class CQLConfig(DiscountedConfig):
    """Settings of conservative Q-learning. None of them depends on the reward's units."""

    updates: int = 5000
    """Gradient steps of one call to `learn`."""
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
        if self.pessimism is not None:
            check_range(0, pessimism=self.pessimism)

    def check_trainable(self, agents: int, device: torch.device) -> None:
        super().check_trainable(agents, device)
        sizes = {"batch_size": self.batch_size, "action_samples": self.action_samples}
        if device.type == "cpu":  # the critic values each sample
            check_memory(4 * agents * math.prod(map(int, sizes.values())), "training", **sizes)


@dataclass(frozen=True, kw_only=True)
class SOLARConfig(CQLConfig):
    """Settings of SOLAR: CQL's, and the shaping's. `updates` includes those of the probes."""

    mode: Literal["invariant", "paper"] = "invariant"
    """invariant shapes logged and imagined steps alike. paper is eq. 11, on imagined steps only."""
    gate: Literal["statistical", "threshold", "open"] = "statistical"
    """When to shape. It is fed by episodes in the model."""
    gate_every: int = 50
    """Updates between two of the gate's checkpoints."""
    hold: bool = True
    """Keep the gate open once it has opened. Each closing would make the critic unlearn the potential."""
    gate_episodes: int = 32
    """Episodes that feed the gate at each checkpoint."""
    threshold: float = 0.01
    """For the threshold gate: the gain that counts, as a share of the range of the logs' discounted returns."""
    throttle: Literal["exponential", "cutoff", "none"] = "exponential"
    """How the model's uncertainty weakens the shaping."""
    features: tuple[Literal["coordination", "proximity", "novelty", "value"], ...] = (
        "coordination",
        "proximity",
        "novelty",
    )
    """Of the potential. value is learned from the logs, and replaces the first two if the Layout has no positions."""
    weight: float = 0.5
    """Each feature's first weight, as a share of the range of the logs' discounted returns."""
    novelty_weight: float = 0.1
    """That of novelty, which leads away from the logs."""
    search_after: int = 10
    """Checkpoints in a row on a plateau, after which the search takes a step: these weights have had their turn."""
    probe_updates: int = 25
    """Updates of each of the eight probes in a step of the search. 0 keeps the weights fixed."""
    probe_episodes: int = 128
    """Episodes in the model that score a probe."""
    probe_share: float = 0.25
    """The most of all updates that probes may take."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "features", (self.features,) if isinstance(self.features, str) else tuple(self.features)
        )
        check_counts(2, gate_episodes=self.gate_episodes, probe_episodes=self.probe_episodes)
        check_counts(gate_every=self.gate_every, search_after=self.search_after)
        check_counts(0, probe_updates=self.probe_updates)
        check_range(0, 1, threshold=self.threshold, weight=self.weight, novelty_weight=self.novelty_weight)
        check_range(0, 0.25, probe_share=self.probe_share)
        kinds = get_type_hints(SOLARConfig)
        chosen = [(name, getattr(self, name), kinds[name]) for name in ("mode", "gate", "throttle")]
        chosen += [("features", name, get_args(kinds["features"])[0]) for name in self.features or [None]]
        for name, value, kind in chosen:
            if value not in get_args(kind):
                raise ConfigError(f"{name} must be from {', '.join(get_args(kind))}, not {value!r}")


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
