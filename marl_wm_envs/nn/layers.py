"""Layers with an explicit ensemble axis. Activations are [members, tokens, batch, features]."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Rows that a kernel takes at once. CUDA's attention puts the batch and the heads on grid axes of at most 65,535, and
# pads each row to a size whose index overflows soon after.
GPU_CHUNK = 2**14


class EnsembleLinear(nn.Module):
    """One affine map per member, shared by all tokens."""

    def __init__(self, members: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * gain / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        """[members or 1, ..., inputs] to [members, ..., outputs]."""
        members = len(self.weight)
        flat = x.reshape(len(x), -1, x.shape[-1]).expand(members, -1, -1)
        return torch.baddbmm(self.bias, flat, self.weight).view(members, *x.shape[1:-1], -1)


class KindLinear(nn.Module):
    """One affine map per member and kind of token."""

    def __init__(self, members: int, kinds: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, kinds, inputs, outputs) * gain / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, kinds, 1, outputs))

    def forward(self, x: Tensor, kinds: Tensor) -> Tensor:
        """[members or 1, tokens, batch, inputs] and `kinds` [tokens] to [members, tokens, batch, outputs]."""
        members = len(self.weight)
        weight, bias = (part.index_select(1, kinds).flatten(0, 1) for part in (self.weight, self.bias))
        return torch.baddbmm(bias, x.expand(members, -1, -1, -1).flatten(0, 1), weight).unflatten(0, (members, -1))


def normalised(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


class FeedForward(nn.Module):
    def __init__(self, members: int, width: int, hidden: int) -> None:
        super().__init__()
        self.up = EnsembleLinear(members, width, hidden)
        self.down = EnsembleLinear(members, hidden, width, gain=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(normalised(x)).relu())


class SelfAttention(nn.Module):
    def __init__(self, members: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = EnsembleLinear(members, width, 3 * width)
        self.merge = EnsembleLinear(members, width, width, gain=0.5)

    def forward(self, x: Tensor) -> Tensor:
        members, tokens, batch, width = x.shape
        parts = self.project(normalised(x)).view(members, tokens, batch, self.heads, 3, width // self.heads)
        rows = parts.permute(0, 2, 3, 1, 4, 5).flatten(0, 1)  # [members * batch, heads, tokens, 3, width of a head]
        chunks = [functional.scaled_dot_product_attention(*chunk.unbind(3)) for chunk in rows.split(GPU_CHUNK)]
        mixed = (torch.cat(chunks) if len(chunks) > 1 else chunks[0]).unflatten(0, (members, batch))
        return x + self.merge(mixed.permute(0, 3, 1, 2, 4).reshape(x.shape))
