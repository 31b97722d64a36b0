"""The penalty that holds weights where earlier tasks left them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from marl_wm_agents.continual.equations import pulled_share
from marl_wm_agents.continual.lesson import Lesson
from marl_wm_agents.continual.networks import Networks

FISHER_BATCHES, FISHER_ROWS = 48, 8


def named_weights(networks: Networks, modules: Iterable[nn.Module]) -> dict[str, Tensor]:
    chosen = {id(weight) for module in modules for weight in module.parameters()}
    return {name: weight for name, weight in sorted(networks.named_parameters()) if id(weight) in chosen}


def anchor(networks: Networks, importances: Mapping[str, Tensor]) -> None:
    """Add a penalty around the present weights. The sum of two such quadratics is again one."""
    store, weights = networks.anchors, dict(networks.named_parameters())
    for name, importance in importances.items():
        importance, weight = importance.cpu(), weights[name].detach().cpu()
        centre, before = (store.tensors.get(f"{part}.{name}", 0 * weight) for part in ("centre", "importance"))
        store.put(f"centre.{name}", weight + (centre - weight) * before / (before + importance).clamp(min=1e-30))
        store.put(f"importance.{name}", before + importance)


def fisher_information(lesson: Lesson, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The diagonal of the policy's, from small batches. Its mean is one, so that a penalty means the same anywhere."""
    sums: dict[str, Tensor] = {}
    for _ in range(FISHER_BATCHES):
        likelihood = lesson.log_likelihood(lesson.steps.sample(FISHER_ROWS))
        gradients = torch.autograd.grad(likelihood, list(weights.values()), allow_unused=True)
        for name, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                sums[name] = sums.get(name, 0) + gradient.square()
    mean = torch.cat([total.flatten() for total in sums.values()]).mean().clamp(min=1e-30)
    return {name: total / mean for name, total in sums.items()}


class Pull:
    """Draws those of `weights` that have an anchor towards it."""

    def __init__(self, networks: Networks, weights: Mapping[str, Tensor], penalty: float) -> None:
        held = networks.anchors.tensors
        self.parts = [
            (weight, held[f"centre.{name}"].to(weight), penalty * held[f"importance.{name}"].to(weight))
            for name, weight in weights.items()
            if f"centre.{name}" in held
        ]

    @torch.no_grad()
    def __call__(self, rate: Tensor) -> None:
        for weight, centre, stiffness in self.parts:
            weight.lerp_(centre, pulled_share(rate, stiffness))
