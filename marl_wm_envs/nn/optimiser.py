"""Muon for the hidden matrices and Adam for the rest, on one schedule."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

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
    """Warms up, holds the rate for half of `updates`, and then lowers it to zero.

    All its state is in tensors on the device, the schedule included, so that `step` can be captured.
    """

    def __init__(self, module: nn.Module, rate: float, updates: int, weight_decay: float = 0.0) -> None:
        self.peak, self.updates, self.weight_decay = rate, updates, weight_decay
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.rate = rate_on(self.parameters[0].device)
        self.done = torch.zeros_like(self.rate)
        # torch's own Muon takes single matrices. Members are a batch, and so are layers of one shape.
        by_shape = defaultdict(list)
        for weight in (layer.weight for layer in module.modules() if isinstance(layer, EnsembleLinear)):
            if weight.requires_grad and min(weight.shape[1:]) >= SMALLEST_MATRIX:
                by_shape[weight.shape].append(weight)
        self.matrices = [(weights, torch.zeros_like(torch.cat(list(weights)))) for weights in by_shape.values()]
        taken = {id(weight) for weights in by_shape.values() for weight in weights}
        rest = [parameter for parameter in self.parameters if id(parameter) not in taken]
        self.adam = Adam(rest, self.rate, betas=(0.9, 0.99), weight_decay=weight_decay)

    def minimise(self, loss: Tensor) -> None:
        """Take one step down the gradient of `loss`."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        self.step()

    def step(self) -> None:
        """Follow the parameters' `grad`."""
        nn.utils.clip_grad_norm_(self.parameters, 5.0)
        self.done += 1
        share = torch.minimum(self.done / 20, (2 * (1 - self.done / self.updates)).clamp(0.01, 1))
        self.rate.copy_(self.peak * share)
        self.adam.step()
        with torch.no_grad():
            kept = 1 - self.rate * self.weight_decay
            for weights, momentum in self.matrices:
                gradient = torch.cat([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
                # An unused unit's momentum would fade to subnormal numbers, which Intel processors multiply slowly.
                momentum.copy_(nn.functional.hardshrink(momentum.lerp(gradient, 1 - MOMENTUM), FADED))
                directions = orthogonalised(gradient.lerp_(momentum, MOMENTUM)).chunk(len(weights))
                step = -0.3 * self.rate * max(momentum.shape[1:]) ** 0.5  # about as long as Adam's
                for weight, direction in zip(weights, directions, strict=True):
                    weight.mul_(kept).addcmul_(direction, step)

    def state_dict(self) -> dict[str, Tensor]:
        momenta = {f"momentum.{index}": momentum for index, (_, momentum) in enumerate(self.matrices)}
        return {"done": self.done, **momenta, **self.adam.state_dict()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        copy_into(self.state_dict(), state)


# The arithmetic is torch's. Its AdamW class would not serve a captured step: it makes its state at the first step and
# replaces it on loading, and where there is a GPU it warns of any step that is capturable but runs outside a graph.
class Adam:
    """torch's fused AdamW, with its moments made at once and `rate` read from a tensor at each step."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        rate: Tensor,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters, self.rate = list(parameters), rate
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p), p.new_zeros(())) for p in self.parameters]

    @torch.no_grad()
    def step(self) -> None:
        used = [(p, p.grad, *m) for p, m in zip(self.parameters, self.moments, strict=True) if p.grad is not None]
        if not used:
            return
        parameters, gradients, means, squares, counts = map(list, zip(*used, strict=True))
        adamw(
            *(parameters, gradients, means, squares, [], counts),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=self.rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            eps=self.eps,
            weight_decay=self.weight_decay,
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"adam.{index}.{name}": tensor
            for index, moments in enumerate(self.moments)
            for name, tensor in zip(("mean", "square", "count"), moments, strict=True)
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        copy_into(self.state_dict(), state)


def rate_on(device: torch.device) -> Tensor:
    """A zero of the precision in which the device's fused Adam reads its rate."""
    return torch.zeros((), dtype=torch.float64 if device.type == "cpu" else torch.float32, device=device)


def copy_into(held: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    for name, tensor in held.items():
        tensor.copy_(state[name])
