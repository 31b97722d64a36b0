"""The settings that the bundled models share, and the size of the Transformers."""

from dataclasses import dataclass, replace
from typing import Any

from marl_wm_envs.core.errors import ConfigError, check_counts
from marl_wm_envs.nn.encoder import EncoderSize
from marl_wm_envs.world_model.dynamics.config import DynamicsConfig

TRANSFORMER_SIZES = ("width", "layers", "heads", "feedforward", "pair_width")
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "width": 128,
        "layers": 4,
        "heads": 4,
        "feedforward": 512,
        "pair_width": 64,
        "batch_size": 256,
        "updates": 20_000,
        "learning_rate": 1e-3,
    },
}


@dataclass(frozen=True, kw_only=True)
class WorldModelConfig(DynamicsConfig):
    """The settings of the two bundled models, sized for a CPU. Changing a size of the Transformers asks for those."""

    members: int = 5
    """Networks in the ensemble. Their disagreement is the uncertainty."""
    width: int = 32
    """Features of a token."""
    layers: int = 1
    """Rounds of attention across entities."""
    heads: int = 1
    """Attention heads."""
    feedforward: int = 64
    """Hidden units of each feed-forward block."""
    pair_width: int = 32
    """Hidden units for each pair of entities."""
    history: int | None = None
    """Frames that the Transformers see, the present one included. By default it is chosen on held-out episodes."""
    exogenous: tuple[int, ...] = ()
    """Features of the state that no action can move, such as the weather, by their index."""
    updates: int = 4000
    """Gradient steps for the next state. Observations and rewards take a share of this, and small logs take fewer."""
    batch_size: int = 128
    """Transitions in each update."""
    learning_rate: float = 5e-3
    """Peak learning rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(2, members=self.members)
        if not isinstance(self.exogenous, tuple | list):
            raise ConfigError(f"exogenous must be a sequence of indices, not {self.exogenous!r}")
        check_counts(0, **{f"exogenous[{place}]": index for place, index in enumerate(self.exogenous)})
        object.__setattr__(self, "exogenous", tuple(map(int, self.exogenous)))
        check_counts(**{name: getattr(self, name) for name in TRANSFORMER_SIZES})
        if self.width % self.heads:
            raise ConfigError(f"width must be a multiple of heads, but they are {self.width} and {self.heads}")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "WorldModelConfig":
        """`default`, or `paper` for the sizes of SOLAR's table 5.

        >>> WorldModelConfig.preset("paper", history=4).width
        128
        """
        if name not in PRESETS:
            raise ConfigError(f"unknown preset {name!r}: choose from {list(PRESETS)}")
        return replace(cls(**PRESETS[name]), **changes)

    @property
    def sizes_transformers(self) -> bool:
        """Whether a size that only the Transformers have was changed, which asks for them."""
        return any(getattr(self, name) != getattr(WorldModelConfig, name) for name in TRANSFORMER_SIZES)

    @property
    def encoder_size(self) -> EncoderSize:
        return EncoderSize(self.members, self.width, self.layers, self.heads, self.feedforward, self.pair_width)
