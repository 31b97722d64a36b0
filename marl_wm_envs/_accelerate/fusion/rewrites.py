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


def _layer_norm(x: Tensor, shape: list[int], weight: object, bias: object, eps: float) -> tuple[Tensor, ...]:
    if len(shape) > 1 or weight is not None or bias is not None:
        raise NotImplementedError("a layer norm with weights, or over several axes, cannot be fused")
    centred = x - (mean := x.mean(-1, True))
    scale = 1 / (centred.square().mean(-1, True) + eps).sqrt()
    return centred * scale, mean, scale


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: object, mean: Tensor, scale: Tensor, *_: object) -> Any:
    normal = (x - mean) * scale
    return (grad - grad.mean(-1, True) - normal * (grad * normal).mean(-1, True)) * scale, None, None


def _argmax(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where(x == x.amax(dim, True), places, x.shape[dim]).amin(dim, keepdim)


def _one_hot(index: Tensor, dim: int, size: int) -> Tensor:
    """With `dim` moved to the end, and then an axis of `size`."""
    return index.movedim(dim, -1)[..., None] == torch.arange(size)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return (_one_hot(index, dim, x.shape[dim]) * x.movedim(dim, -1)[..., None, :]).sum(-1).movedim(-1, dim)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x + (_one_hot(index, dim, x.shape[dim]) * source.movedim(dim, -1)[..., None]).sum(-2).movedim(-1, dim)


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
    "_log_softmax_backward_data": lambda grad, y, dim, _: grad - y.exp() * grad.sum(dim, True),
    "_safe_softmax": _softmax,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda grad, y, dim, _: y * (grad - (grad * y).sum(dim, True)),
    "any": lambda x, dim=(), keepdim=False: x.bool().float().amax(dim, keepdim),
    "argmax": _argmax,
    "argmin": lambda x, *where: _argmax(-x, *where),
    "baddbmm": _baddbmm,
    "bitwise_not": lambda x: x == 0,
    "cumsum": lambda x, dim, dtype=None: torch.stack(list(accumulate(x.unbind(dim))), dim),
    "gather": _gather,
    "index_add": _index_add,
    "lerp": lambda start, end, share: start + share * (end - start),
    "logaddexp": lambda a, b: _logsumexp(torch.stack(torch.broadcast_tensors(a, b)), 0),
    "logical_and": lambda a, b: a.bool() * b.bool(),
    "logsumexp": _logsumexp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "mean": _mean,
    "mm": lambda a, b: a[None].bmm(b[None])[0],
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "ne": lambda a, b: (a == b) == 0,
    "neg": lambda x: x * -1,
    "pow": _pow,
    "reciprocal": lambda x: torch.div(x.new_ones(()), x),
    "rsub": lambda x, other: -x + other,
    "scatter_add": _scatter_add,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
}
