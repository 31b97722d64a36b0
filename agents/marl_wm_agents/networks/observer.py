"""An encoder for an agent that sees a crowd. Its cost grows with the entities, and not with their pairs."""

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.encoder import EncoderSize, EntityInputs
from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, KindLinear

POOLS = 4


class ObserverEncoder(nn.Module):
    """Relates each entity to the first, which is the observer, and pools them by attention. It has one member."""

    def __init__(self, inputs: EntityInputs, size: EncoderSize, keeps_entities: bool) -> None:
        super().__init__()
        width, features = size.width, inputs.features
        self.inputs, self.keeps_entities = inputs, keeps_entities
        self.embed = KindLinear(1, features.n_kinds, features.size, width)
        self.kinds = nn.Parameter(0.5 * torch.randn(1, features.n_kinds, 1, width))
        self.names = nn.Parameter(0.5 * torch.randn(1, len(features.kinds), 1, width)) if inputs.named else None
        self.relation = EnsembleLinear(1, inputs.geometry.size, width, gain=1.5) if inputs.geometry.size else None
        self.own = EnsembleLinear(1, width, width, gain=0.5)
        self.scores = EnsembleLinear(1, width, POOLS)
        self.gather = EnsembleLinear(1, POOLS * width, width)
        self.blocks = nn.Sequential(*(FeedForward(1, width, size.feedforward) for _ in range(1 + size.layers)))

    def forward(self, columns: Tensor) -> Tensor:
        """[columns, batch] to [1, tokens, batch, width]: the observer, the others if it keeps them, and the pool."""
        kinds = self.inputs.features.kinds
        tokens = self.embed(self.inputs.features(columns), kinds)
        labels = self.kinds.index_select(1, kinds) if self.names is None else self.kinds[:, kinds] + self.names
        observer = tokens[:, :1] + labels[:, :1]
        tokens = tokens + labels + self.own(observer)
        if self.relation is not None:
            tokens = tokens + self.relation(self.inputs.geometry(columns, first_only=True).transpose(2, 3))
        tokens = tokens.relu()
        weights = self.scores(tokens)[0].permute(1, 2, 0).softmax(2)
        pooled = self.gather((weights @ tokens[0].transpose(0, 1)).flatten(1)[None, None])
        observer, pooled = self.blocks(torch.cat([observer + pooled, pooled], 1)).chunk(2, 1)
        return torch.cat([observer, *[tokens[:, 1:]] * self.keeps_entities, pooled], 1)
