"""The settings that all kinds of model have."""

from dataclasses import dataclass

from marl_wm_envs.core.errors import check_counts, check_range


@dataclass(frozen=True, kw_only=True)
class DynamicsConfig:
    """The settings of a model of your own. Subclass it, as a frozen dataclass, to add some or to change defaults."""

    updates: int = 2000
    """Gradient steps."""
    batch_size: int = 32
    """Sequences in each update."""
    history: int | None = 16
    """The most steps in a sequence, which is how far back the model can learn to remember."""
    learning_rate: float = 3e-3
    """Peak learning rate."""
    weight_decay: float = 0.03
    """Decoupled weight decay."""
    held_out: float = 0.1
    """Share of the episodes that is kept out of fitting, for calibration and for the trust report."""

    def __post_init__(self) -> None:
        check_counts(
            updates=self.updates, batch_size=self.batch_size, history=1 if self.history is None else self.history
        )
        check_range(0, 1, learning_rate=self.learning_rate, weight_decay=self.weight_decay)
        check_range(0.001, 0.9, held_out=self.held_out)
