"""Early stopping by held-out loss, without stopping early."""

from copy import deepcopy

from torch import nn

CHECKS = 8


def is_checked(index: int, updates: int) -> bool:
    """Whether the held-out loss is measured after the update with that index. It is after the last."""
    return (updates - 1 - index) % max(1, updates // CHECKS) == 0


class BestWeights:
    """Keeps the weights with the lowest held-out loss so far."""

    def __init__(self, network: nn.Module) -> None:
        self.network, self.kept = network, deepcopy(network)
        self.lowest: float | None = None
        self.latest: float | None = None

    def offer(self, loss: float) -> None:
        self.latest = loss
        if self.lowest is None or loss < self.lowest:
            self.lowest = loss
            self.kept.load_state_dict(self.network.state_dict())

    def restore_if_overfitted(self) -> None:
        """Small logs overfit. A slight rise is noise, though, and the last weights have had their rate lowered."""
        if self.lowest is not None and (self.latest or 0) > self.lowest + 0.05 + 0.1 * abs(self.lowest):
            self.network.load_state_dict(self.kept.state_dict())
