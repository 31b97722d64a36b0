"""torch's operations in terms of the few that `tracing` knows. Each has ATen's name and arguments."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def _softmax(x: Tensor, dim: int, *_: object) -> Tensor:
    powers = (x - x.amax(dim, True)).exp()
    return powers / powers.sum(dim, True)


def _logsumexp(x: Tensor, dim: int | list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dim, True)
    return ((x - top).exp().sum(dim, True).log() + top).sum(dim, keepdim)


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    sums = x.sum(dim, keepdim)
    return sums * (sums.numel() / x.numel())


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    axes = list(range(-len(shape), 0))
    centred = x - x.mean(axes, True)
    x = centred * (1 / (centred.square().mean(axes, True) + eps).sqrt())
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _argmax(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where(x == x.amax(dim, True), places, x.shape[dim]).amin(dim, keepdim)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    one_hot = index.movedim(dim, -1)[..., None] == torch.arange(x.shape[dim])
    return (one_hot * x.movedim(dim, -1)[..., None, :]).sum(-1).movedim(-1, dim)


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    parts = [source.index_select(dim, (index == place).nonzero()[:, 0]).sum(dim) for place in range(x.shape[dim])]
    return x + torch.stack(parts, dim)


def _baddbmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if bias.shape != weight[:, :1].shape:
        return bias + x.bmm(weight)
    return torch.cat([x, x.new_ones(*x.shape[:2], 1)], 2).bmm(torch.cat([weight, bias], 1))


def _pow(x: Tensor, exponent: float) -> Tensor:
    if not isinstance(exponent, int | float) or exponent not in (1, 2):
        raise NotImplementedError("a power other than 1 and 2 cannot be fused")
    return x * x if exponent == 2 else x


REWRITES: dict[str, Callable[..., Any]] = {
    "_log_softmax": lambda x, dim, _: (shifted := x - x.amax(dim, True)) - shifted.exp().sum(dim, True).log(),
    "_safe_softmax": _softmax,
    "_softmax": _softmax,
    "addcmul": lambda x, a, b: x + a * b,
    "addmm": lambda bias, x, weight: _baddbmm(bias[None, None] if bias.ndim == 1 else bias, x[None], weight[None])[0],
    "any": lambda x, dim=(), keepdim=False: x.bool().float().amax(dim, keepdim),
    "argmax": _argmax,
    "argmin": lambda x, *where: _argmax(-x, *where),
    "baddbmm": _baddbmm,
    "bitwise_not": lambda x: x == 0,
    "cumsum": lambda x, dim, dtype=None: torch.stack(list(accumulate(x.unbind(dim))), dim),
    "gather": _gather,
    "index_add": _index_add,
    "logaddexp": lambda a, b: _logsumexp(torch.stack(torch.broadcast_tensors(a, b)), 0),
    "logical_and": lambda a, b: a.bool() * b.bool(),
    "logsumexp": _logsumexp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "mean": _mean,
    "mm": lambda a, b: a[None].bmm(b[None])[0],
    "native_layer_norm": _layer_norm,
    "ne": lambda a, b: (a == b) == 0,
    "neg": lambda x: x * -1,
    "pow": _pow,
    "reciprocal": lambda x: torch.div(x.new_ones(()), x),
    "relu": lambda x: x.clamp_min(0),
    "rsub": lambda x, other: -x + other,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
    "silu": lambda x: x / (1 + (-x).exp()),
    "tanh": lambda x: 2 * (2 * x).sigmoid() - 1,
}
