"""Predicts columns one after another, so that things which happen together are sampled together."""

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.layers import EnsembleLinear, KindLinear
from marl_wm_envs.world_model.dynamics.ensemble.distribution import COMPONENTS, REACH, ColumnDistribution, Support
from marl_wm_envs.world_model.dynamics.ensemble.targets import Targets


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
        feature, own = self.targets.feature, tokens.index_select(1, self.targets.token)
        hidden, penalties = self.read(own, feature), support.penalties
        if values is not None:
            penalties = torch.where(values[0, :, None] > 0.5, support.flagged_penalties, penalties)
        if values is not None and given is not None and len(values) > 1:
            embedded = self.embed(support.describe(values, given)[None], feature)
            if self.links is None:
                context = embedded.cumsum(1) - embedded
                hidden = hidden + context - context.index_select(1, self.first_of_token)
            else:  # an ensemble's few columns are summed much faster by a product with a mask
                keys, queries = (p.index_select(1, self.targets.token) for p in (1 + self.links(tokens)).chunk(2, -1))
                order, members = torch.arange(len(values), device=values.device), len(tokens)
                between = order < self.first_of_token[:, None]
                within = (order < order[:, None]) & ~between
                context = within.to(embedded).expand(members, -1, -1).bmm(embedded.flatten(2))
                sent = between.to(embedded).expand(members, -1, -1).bmm((keys * embedded).flatten(2))
                hidden = hidden + context.view_as(embedded) + queries * sent.view_as(embedded)
        return self._distribution(hidden, feature, support, penalties, self.has_continuous)

    def sample(
        self, tokens: Tensor, support: Support, given: Tensor, generator: torch.Generator | None, certain: bool = False
    ) -> Tensor:
        """Values [columns, batch], each drawn from what `forward` would give it."""
        targets = self.targets
        marginal = self.read(tokens.index_select(1, targets.token), targets.feature)
        links = None if self.links is None else 1 + self.links(tokens)
        context, sent = torch.zeros_like(tokens), torch.zeros_like(tokens[:, :1])
        values = torch.zeros_like(support.constraint)
        for columns, continuous in zip(self.rounds.split(self.round_sizes), self.continuous_rounds, strict=True):
            token, feature, chosen = targets.token[columns], targets.feature[columns], support.take(columns)
            own = context.index_select(1, token)
            hidden = marginal.index_select(1, columns) + own
            if links is not None:
                keys, queries = links.index_select(1, token).chunk(2, -1)
                hidden += queries * (sent - keys * own)
            penalties = torch.where(values[0, :, None] > 0.5, chosen.flagged_penalties, chosen.penalties)
            drawn = self._distribution(hidden, feature, chosen, penalties, continuous).sample(generator, certain)
            values[columns] = drawn
            embedded = self.embed(chosen.describe(drawn, given[columns])[None], feature)
            context.index_add_(1, token, embedded)
            if links is not None:
                sent += keys * embedded
        return values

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
