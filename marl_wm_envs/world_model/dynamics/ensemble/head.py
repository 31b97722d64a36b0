"""Predicts columns one after another, so that things which happen together are sampled together."""

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import EnsembleLinear, KindLinear
from marl_wm_envs.world_model.dynamics.ensemble.blocks import Blocks
from marl_wm_envs.world_model.dynamics.ensemble.distribution import COMPONENTS, REACH, ColumnDistribution, Support
from marl_wm_envs.world_model.dynamics.ensemble.targets import Targets

WIDE = 256  # an ensemble with more columns than this never holds the hidden units of them all
FEW = 16  # columns whose hidden units fit in a processor's cache


class ColumnHead(nn.Module):
    """Each column is conditioned on the earlier columns of its token and, if `across`, on earlier tokens.

    Given none of them, it gives the column's marginal distribution.
    """

    first_of_token: Tensor
    rounds: Tensor

    def __init__(self, targets: Targets, members: int, width: int, across: bool) -> None:
        super().__init__()
        self.targets = targets
        features, self.classes = int(targets.feature.max()) + 1, targets.values.shape[1]
        self.has_few_valued, self.has_continuous = not targets.continuous.all(), bool(targets.continuous.any())
        outputs = self.classes + (2 * REACH + 2) * self.has_few_valued + 3 * COMPONENTS * self.has_continuous
        self.read = KindLinear(members, features, width, width)
        self.embed = KindLinear(members, features, 6, width, gain=0.3)
        self.write = KindLinear(members, features, width, outputs, gain=0.2)
        tokens = targets.token.tolist()
        self.links = EnsembleLinear(members, width, 2 * width, gain=0.3) if across and len(set(tokens)) > 1 else None
        self.blocks = Blocks(tokens) if across and len(tokens) > WIDE else None

        first = torch.tensor([tokens.index(token) for token in tokens])
        turn = torch.arange(len(tokens)) - (0 if across else first)  # columns of one turn are sampled at once
        self.register_buffer("first_of_token", first, persistent=False)
        self.register_buffer("rounds", turn.argsort(stable=True), persistent=False)
        self.round_sizes = turn.bincount().tolist()
        self.continuous_rounds = [bool(targets.continuous[r].any()) for r in self.rounds.split(self.round_sizes)]

    def forward(
        self, tokens: Tensor, support: Support, values: Tensor | None = None, given: Tensor | None = None
    ) -> ColumnDistribution:
        """All columns at once, from `tokens` [members, tokens, batch, width].

        Each is conditioned on the earlier of `values` [columns, batch], wherever `given` [columns, batch] allows.
        """
        feature, token = self.targets.feature, self.targets.token
        hidden = self.read(tokens.index_select(1, token), feature)
        if values is not None and given is not None and len(values) > 1:
            embedded = self._embedded(support, values, given, feature)
            hidden = self._conditioned(hidden, tokens, embedded, token, self.first_of_token)
        penalties = support.penalties if values is None else support.penalties_after(values[0])
        return self._distribution(hidden, feature, support, penalties, self.has_continuous)

    def of_turn(
        self, tokens: Tensor, support: Support, values: Tensor, given: Tensor, turn: Tensor
    ) -> ColumnDistribution:
        """What `forward` gives the columns that `turn` picks from the blocks, at a fraction of its cost."""
        assert self.blocks is not None
        blocks, picked = self.blocks, self.blocks.picked(turn)
        whole, earlier = blocks.sums(self.embed, support.describe(values, given), self.targets.feature, turn)
        feature, support = self.targets.feature[picked], support.take(picked)
        hidden = self.read(tokens.index_select(1, blocks.token), feature) + earlier
        hidden = self._conditioned(hidden, tokens, whole.contiguous(), blocks.token, blocks.first_of_token)
        return self._distribution(hidden, feature, support, support.penalties_after(values[0]), self.has_continuous)

    def marginal_means(self, tokens: Tensor, support: Support) -> tuple[Tensor, Tensor]:
        """The `expectations` of `forward` with no values."""
        if self.blocks is None:
            return self(tokens, support).expectations()
        parts = []
        for start in range(0, len(self.rounds), FEW):
            columns = slice(start, start + FEW)
            feature, chosen = self.targets.feature[columns], support.take(columns)
            hidden = self.read(tokens.index_select(1, self.targets.token[columns]), feature)
            found = self._distribution(hidden, feature, chosen, chosen.penalties, self.has_continuous)
            parts.append(found.expectations())
        limited, free = (torch.cat(means, 1) for means in zip(*parts, strict=True))
        return limited, free

    def sample(
        self, tokens: Tensor, support: Support, given: Tensor, generator: torch.Generator | None, certain: bool = False
    ) -> Tensor:
        """Values [columns, batch], each drawn from what `forward` would give it."""
        targets = self.targets
        marginal = None if self.blocks else self.read(tokens.index_select(1, targets.token), targets.feature)
        links = None if self.links is None else 1 + self.links(tokens)
        context, sent = torch.zeros_like(tokens), torch.zeros_like(tokens[:, :1])
        values = torch.zeros_like(support.constraint)
        for columns, continuous in zip(self.rounds.split(self.round_sizes), self.continuous_rounds, strict=True):
            token, feature, chosen = targets.token[columns], targets.feature[columns], support.take(columns)
            own = context.index_select(1, token)
            if marginal is None:
                hidden = self.read(tokens.index_select(1, token), feature) + own
            else:
                hidden = marginal.index_select(1, columns) + own
            if links is not None:
                keys, queries = links.index_select(1, token).chunk(2, -1)
                hidden += queries * (sent - keys * own)
            penalties = chosen.penalties_after(values[0])
            drawn = self._distribution(hidden, feature, chosen, penalties, continuous).sample(generator, certain)
            values[columns] = drawn
            embedded = self._embedded(chosen, drawn, given[columns], feature)
            context.index_add_(1, token, embedded)
            if links is not None:
                sent += keys * embedded
        return values

    def _embedded(self, support: Support, values: Tensor, given: Tensor, feature: Tensor) -> Tensor:
        """What later columns read of `values` [columns, batch], as [members, columns, batch, width]."""
        embedded = self.embed(support.describe(values, given)[None], feature)
        return embedded if self.blocks is None else embedded * self.blocks.scale

    def _conditioned(self, hidden: Tensor, tokens: Tensor, embedded: Tensor, token: Tensor, first: Tensor) -> Tensor:
        """`hidden` [members, parts, batch, width] plus what each part reads of the earlier ones, which are `embedded`.

        A part is a column or a block. `token` [parts] is its token, and `first` [parts] that token's first part.
        """
        if self.links is None:
            context = embedded.cumsum(1) - embedded
            return hidden + context - context.index_select(1, first)
        # An ensemble's few parts are summed much faster by a product with a mask.
        keys, queries = (part.index_select(1, token) for part in (1 + self.links(tokens)).chunk(2, -1))
        order, members = torch.arange(len(token), device=token.device), len(tokens)
        between = order < first[:, None]
        within = (order < order[:, None]) & ~between
        context = within.to(embedded).expand(members, -1, -1).bmm(embedded.flatten(2))
        sent = between.to(embedded).expand(members, -1, -1).bmm((keys * embedded).flatten(2))
        return hidden + context.view_as(embedded) + queries * sent.view_as(embedded)

    def _distribution(
        self, hidden: Tensor, feature: Tensor, support: Support, penalties: Tensor, continuous: bool
    ) -> ColumnDistribution:
        outputs = self.write(hidden.relu(), feature)
        logits = outputs[..., : self.classes] + penalties
        if self.has_few_valued:
            # A class is likely for what it is, for how far it lies from the last one, or for obeying the constraint.
            changes = outputs[..., self.classes : self.classes + 2 * REACH + 2]
            logits = (
                logits + changes.gather(-1, support.shifts.expand_as(logits)) + changes[..., -1:] * support.constrained
            )
        return ColumnDistribution(support, logits, outputs[..., -3 * COMPONENTS :] if continuous else None)
