"""What a model or an agent hands to the Trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from marl_wm_envs.training.run import Row
from marl_wm_envs.training.state import Stateful

Metrics = Mapping[str, Tensor | float | None]
"""Single numbers, by name."""

LOG_EVERY = 100


@dataclass(kw_only=True)
class Loop:
    """One training loop. `networks` and `state` must together hold everything that its steps change."""

    name: str
    """Names the loop in its run's folder and in the progress bar."""
    steps: int
    """How many steps to take."""
    step: Callable[[int], Metrics | None]
    """Takes the step with this index."""
    networks: nn.Module
    """The networks that it trains. They are checkpointed, and a weight that becomes NaN stops the loop."""
    state: Mapping[str, Stateful] = field(default_factory=dict)
    """Optimisers, buffers and counters. A resumed run restores them in this order, after the networks."""
    counter: str = "update"
    """The name of the metrics' first column. It starts at `first`, and each step adds `stride` to it."""
    first: int = 0
    stride: int = 1
    log_every: int = LOG_EVERY
    """Steps whose metrics are averaged into one row. Checkpoints are written only at the end of a row."""
    on_row: Callable[[Row], None] | None = None
    after_step: Callable[[int], object] | None = None
    """Called with the number of steps so far. A true result at the end of a row finishes the loop."""
    on_checkpoint: Callable[[], None] | None = None
    evaluate: Callable[[], float] | None = None
    """Gives the score of the networks as they are now, for the run's learning curve."""
