"""A Transformer over entities, shared by the world model and the agents."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.entities import Entity
from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.nn.devices import halved_precision
from marl_wm_envs.nn.features import Features, Token, share_units
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, KindLinear, SelfAttention
from marl_wm_envs.nn.tables import SparseLinear, Tables


@dataclass(frozen=True)
class EncoderSize:
    members: int
    width: int
    layers: int
    heads: int
    feedforward: int
    pair_width: int

    def check_trainable(self, batch_size: int, tokens: int, device: torch.device) -> None:
        """Refuse sizes that the host cannot hold. A GPU says so by itself."""
        members, width, layers, _, hidden, pair_width = map(int, astuple(self))
        weights = members * width * (2 * (layers + 1) * hidden + 4 * layers * width + 3 * pair_width)
        kept = members * tokens * ((layers + 1) * (2 * width + hidden) + 6 * layers * width + tokens * pair_width)
        # Each weight has a gradient and a momentum, and the backward pass needs what each row has kept.
        floats = 3 * weights + int(batch_size) * kept if device.type == "cpu" else weights
        sizes = {name: size for name, size in asdict(self).items() if size > 1}
        check_memory(4 * floats, "training", batch_size=batch_size, **sizes)


class EntityInputs(Tables):
    """What an encoder reads from a vector of columns."""

    features: Features
    geometry: Geometry
    aims: SparseLinear  # to [entities * entities], who acts on whom; or to nothing
    named: Tensor  # whether entities of one kind may differ, as they must unless a Layout says that they do not

    @classmethod
    def fit(
        cls,
        tokens: Sequence[Token],
        entities: Sequence[Entity],
        rows: np.ndarray,
        has_layout: bool,
        aims: Sequence[Mapping[int, float]] = (),
        open_ended: bool = False,
        rounding: np.ndarray | None = None,
    ) -> Self:
        """Choose the scales from examples [rows, columns]. The encoder then takes columns of their dtype."""
        alike = has_layout and share_units(tokens, rows)
        return cls(
            features=Features.fit(tokens, rows, alike, open_ended, rounding),
            geometry=Geometry.fit(entities, rows),
            aims=SparseLinear.of(aims),
            named=not alike,
        )


class EntityEncoder(nn.Module):
    """Embeds each entity by its kind, sums a small network over its pairs, and then attends across entities."""

    def __init__(self, inputs: EntityInputs, size: EncoderSize) -> None:
        super().__init__()
        members, width, features = size.members, size.width, inputs.features
        self.inputs = inputs
        self.n_entities, self.aimed = len(features.kinds), len(inputs.aims.bias) > 0
        self.embed = KindLinear(members, features.n_kinds, features.size, width)
        self.kinds = nn.Parameter(0.5 * torch.randn(members, features.n_kinds, 1, width))
        self.names = nn.Parameter(0.5 * torch.randn(members, self.n_entities, 1, width)) if inputs.named else None
        relation_size = inputs.geometry.size + 2 * self.aimed
        self.relation = EnsembleLinear(members, relation_size, size.pair_width, gain=1.5) if relation_size else None
        self.pair = EnsembleLinear(members, width, 2 * size.pair_width, gain=0.5)
        self.gather = EnsembleLinear(members, size.pair_width, width)
        blocks: list[nn.Module] = [FeedForward(members, width, size.feedforward)]
        for _ in range(size.layers):
            blocks += [SelfAttention(members, width, size.heads), FeedForward(members, width, size.feedforward)]
        self.blocks = nn.Sequential(*blocks)

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], prefix: str, size: EncoderSize) -> "EntityEncoder":
        return cls(EntityInputs.read(tensors, f"{prefix}.inputs"), size)

    def forward(self, columns: Tensor) -> Tensor:
        """[columns, batch] to [members, entities + 1, batch, width]. The last token is the sum of the others."""
        kinds = self.inputs.features.kinds
        tokens = self.embed(self.inputs.features(columns), kinds) + self.kinds.index_select(1, kinds)
        if self.names is not None:
            tokens = tokens + self.names
        own, other = self.pair(tokens).chunk(2, -1)
        tokens = tokens + self.gather(self.sum_over_pairs(own, other, columns) / self.n_entities**0.5)
        # Only what the blocks add is rounded: the tokens themselves, their inputs and all heads stay in float32.
        with halved_precision(tokens.device, tokens.shape[-1]):
            tokens = self.blocks(tokens)
        return torch.cat([tokens, tokens.sum(1, keepdim=True) / self.n_entities**0.5], 1)

    def sum_over_pairs(self, own: Tensor, other: Tensor, columns: Tensor) -> Tensor:
        """Each entity's hidden units, summed over its partners. All are [members, entities, batch, pair width]."""
        pairs = own[:, :, None] + other[:, None]
        if self.relation is not None:
            pairs += self.relation(self._relations(columns))
        return pairs.relu_().sum(2)

    def _relations(self, columns: Tensor) -> Tensor:
        """[1, entities, entities, batch, relations]"""
        relations = self.inputs.geometry(columns)
        if self.aimed:
            aims = 3 * self.inputs.aims(columns).float().view(self.n_entities, self.n_entities, 1, -1)
            relations = torch.cat([relations, aims, aims.transpose(0, 1)], 2)
        return relations.transpose(2, 3)[None]
