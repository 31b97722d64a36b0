"""The quadratic penalty that holds weights where earlier tasks left them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from marl_wm_agents.networks.population.team import TeamNetworks


def named_weights(networks: TeamNetworks, modules: Iterable[nn.Module]) -> dict[str, Tensor]:
    chosen = {id(weight) for module in modules for weight in module.parameters()}
    return {name: weight for name, weight in sorted(networks.named_parameters()) if id(weight) in chosen}


def anchor(networks: TeamNetworks, importances: Mapping[str, Tensor]) -> None:
    """Add a penalty around the present weights. The sum of two such quadratics is again one."""
    store, weights = networks.anchors, dict(networks.named_parameters())
    for name, importance in importances.items():
        importance, weight = importance.cpu(), weights[name].detach().cpu()
        mean, before = (store.tensors.get(f"{part}.{name}", 0 * weight) for part in ("mean", "importance"))
        store.put(f"mean.{name}", weight + (mean - weight) * before / (before + importance).clamp(min=1e-30))
        store.put(f"importance.{name}", before + importance)


class AnchorPenalty:
    """Draws those of `weights` that have an anchor towards it."""

    def __init__(self, networks: TeamNetworks, weights: Mapping[str, Tensor], penalty: float) -> None:
        held = networks.anchors.tensors
        self.parts = [
            (weight, held[f"mean.{name}"].to(weight), penalty * held[f"importance.{name}"].to(weight))
            for name, weight in weights.items()
            if f"mean.{name}" in held
        ]

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        for weight, mean, stiffness in self.parts:
            weight.lerp_(mean, pulled_share(rate, stiffness))


def pulled_share(rate: Tensor, stiffness: Tensor) -> Tensor:
    """How far towards its anchor the penalty stiffness * (weight - anchor)^2 takes a weight, in one implicit step.

    Apart from the loss, as AdamW's decay is, it holds equally hard whatever the loss's scale.
    """
    return 1 - 1 / (1 + 2 * rate * stiffness)
