"""Muon for the hidden matrices and Adam for the rest, on one schedule."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import EnsembleLinear

MOMENTUM = 0.9
SMALLEST_MATRIX = 8
FADED = 1e-15


def orthogonalised(matrices: Tensor) -> Tensor:
    """[count, rows, columns] with singular values pushed towards one, by the Newton-Schulz steps of Jordan et al."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimiser:
    """Warms up, holds the rate for half of `updates`, and then lowers it to zero."""

    def __init__(self, module: nn.Module, rate: float, updates: int, weight_decay: float = 0.0) -> None:
        self.rate, self.updates, self.weight_decay, self.done = rate, updates, weight_decay, 0
        self.parameters = list(module.parameters())
        # torch's own Muon takes single matrices. Members are a batch, and so are layers of one shape.
        by_shape = defaultdict(list)
        for layer in module.modules():
            if isinstance(layer, EnsembleLinear) and min(layer.weight.shape[1:]) >= SMALLEST_MATRIX:
                by_shape[layer.weight.shape].append(layer.weight)
        self.matrices = [(weights, torch.zeros_like(torch.cat(list(weights)))) for weights in by_shape.values()]
        taken = {id(weight) for weights in by_shape.values() for weight in weights}
        rest = [parameter for parameter in self.parameters if id(parameter) not in taken]
        self.adam = torch.optim.AdamW(rest, rate, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)

    def minimise(self, loss: Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 5.0, foreach=True)
        self.done += 1
        rate = self.rate * min(1, self.done / 20, max(0.01, 2 * (1 - self.done / self.updates)))
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        with torch.no_grad():
            for weights, momentum in self.matrices:
                gradient = torch.cat([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
                # An unused unit's momentum would fade to subnormal numbers, which Intel processors multiply slowly.
                momentum.copy_(nn.functional.hardshrink(momentum.lerp(gradient, 1 - MOMENTUM), FADED))
                directions = orthogonalised(gradient.lerp_(momentum, MOMENTUM)).chunk(len(weights))
                for weight, direction in zip(weights, directions, strict=True):
                    step = 0.3 * rate * max(weight.shape[1:]) ** 0.5  # about as long as Adam's
                    weight.mul_(1 - rate * self.weight_decay).sub_(direction, alpha=step)
