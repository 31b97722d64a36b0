"""A Transformer in which each token reads only those before it."""

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, normalised

Cache = list[Tensor]
"""Each layer's keys and values so far, [2, rows, heads, tokens, width of a head]."""


class CausalTransformer(nn.Module):
    """A token reads itself and the `reach` - 1 before it. It knows how far back each lies, so a window may slide."""

    def __init__(self, width: int, layers: int, heads: int, reach: int) -> None:
        super().__init__()
        self.heads, self.reach = heads, reach
        self.project = nn.ModuleList(EnsembleLinear(1, width, 3 * width) for _ in range(layers))
        self.merge = nn.ModuleList(EnsembleLinear(1, width, width, gain=0.5) for _ in range(layers))
        self.feed = nn.ModuleList(FeedForward(1, width, 2 * width) for _ in range(layers))
        self.by_lag = nn.Parameter(torch.zeros(layers, heads, reach))

    def forward(self, tokens: Tensor, present: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """`tokens` [..., count, width] to the same shape. Only those that are `present` [..., all so far] are read.

        With a `cache`, they follow the tokens of earlier calls, and are added to it.
        """
        hidden, count = tokens.reshape(1, -1, *tokens.shape[-2:]), tokens.shape[-2]
        places = torch.arange(count + (cache[0].shape[3] if cache else 0), device=tokens.device)
        lags = places[-count:, None] - places
        hides = (lags < 0) | (lags >= self.reach)
        if present is not None:
            hides = hides | ~present.reshape(-1, 1, 1, len(places))
        for layer, (project, merge, feed) in enumerate(zip(self.project, self.merge, self.feed, strict=True)):
            parts = project(normalised(hidden))[0].unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            known = parts[1:]
            if cache is not None:
                cache[layer : layer + 1] = [known := torch.cat([*cache[layer : layer + 1], known], 3)]
            bias = self.by_lag[layer][:, lags.clamp(0, self.reach - 1)].where(~hides, -1e9)
            weights = (parts[0] @ known[0].mT / parts.shape[-1] ** 0.5 + bias).softmax(-1)
            hidden = feed(hidden + merge((weights @ known[1]).transpose(1, 2).flatten(2)[None]))
        return normalised(hidden).reshape(tokens.shape)
