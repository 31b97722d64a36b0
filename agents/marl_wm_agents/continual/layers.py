"""Layers in which no weight depends on how many entities a task has. Tokens are [1, entities, rows, width]."""

import torch
from torch import Tensor, nn

from marl_wm_agents.config import AgentConfig
from marl_wm_agents.continual.growing import KeyedLinear
from marl_wm_agents.continual.reading import Reading
from marl_wm_agents.continual.task import IDENTITY_BITS, Group
from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, SelfAttention, normalised


class PopulationEncoder(nn.Module):
    """Embeds each entity with its recent changes, pools a small network over its pairs, and attends across entities."""

    def __init__(self, config: AgentConfig) -> None:
        super().__init__()
        self.width = width = config.width
        self.embed, self.relation = KeyedLinear(), KeyedLinear(gain=1.5)
        self.identity = EnsembleLinear(1, IDENTITY_BITS, width, gain=0.5)
        self.pair = EnsembleLinear(1, width, 2 * width, gain=0.5)
        self.gather = EnsembleLinear(1, 2 * width, width)
        blocks: list[nn.Module] = []
        for _ in range(config.layers):
            blocks += [FeedForward(1, width, 2 * width), SelfAttention(1, width, config.heads)]
        self.blocks = nn.Sequential(*blocks)

    def forward(self, reading: Reading, frames: Tensor, identities: Tensor) -> Tensor:
        """`frames` [moments, columns, rows] run back from the present. `identities` [agents, rows or 1, bits] are
        those of the first entities."""
        embedded = []
        for key, kind in reading.kinds.items():
            now, *earlier = map(kind, frames.unbind())
            embedded.append(self.embed(key, torch.cat([now, *(now - then for then in earlier)], -1), self.width))
        tokens = torch.cat(embedded, 1).index_select(1, reading.order)
        others = len(reading.order) - len(identities)
        tokens = tokens + nn.functional.pad(self.identity(identities[None]), (0, 0, 0, 0, 0, others))
        own, other = self.pair(tokens).chunk(2, -1)
        pairs = own[:, :, None] + other[:, None]
        if reading.geometry.size:
            pairs = pairs + self.relation(reading.space, reading.geometry(frames[0]).transpose(2, 3)[None], self.width)
        pairs = pairs.relu()
        # Unlike a sum, the mean and the maximum keep their scale when the population grows.
        return self.blocks(tokens + self.gather(torch.cat([pairs.mean(2), pairs.amax(2)], -1)))

    def views(self, group: Group, observations: Tensor) -> Tensor:
        """The tokens of what each agent of `group` sees, from [batch, agents, moments, features]."""
        identities = group.identities[:, None].expand(-1, len(observations), -1).flatten(0, 1)
        return self(group.reading, group.rows(observations).permute(1, 2, 0), identities[None])


class Summary(nn.Module):
    """What one agent makes of its tokens, of which its own is the first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = FeedForward(1, width, 2 * width)
        self.query = EnsembleLinear(1, width, width, gain=0.5)
        self.mix = EnsembleLinear(1, 3 * width, 2 * width, gain=1.4)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens refined, and the context [1, rows, 2 * width]."""
        tokens = normalised(self.block(tokens))
        scores = (self.query(tokens[:, :1]) * tokens).sum(-1, keepdim=True) / tokens.shape[-1] ** 0.5
        pooled = torch.cat([tokens[:, 0], (scores.softmax(1) * tokens).sum(1), tokens.mean(1)], -1)
        return tokens, self.mix(pooled).relu()


class ActionOutput(nn.Module):
    """An aimed action is read from its target's token, so that any number of them share their weights."""

    def __init__(self, channels: int, gain: float = 0.1) -> None:
        super().__init__()
        self.channels = channels
        self.fixed, self.aimed = KeyedLinear(gain), KeyedLinear(gain)
        self.target, self.intent = KeyedLinear(), KeyedLinear()

    def knows(self, group: Group) -> bool:
        return group.form.key in self.fixed or group.form.key in self.aimed

    def forward(self, group: Group, tokens: Tensor, context: Tensor) -> Tensor:
        """[rows, channels, numbers]"""
        form, width, parts = group.form, tokens.shape[-1], []
        if form.fixed:
            parts.append(self.fixed(form.key, context, self.channels * form.fixed)[0].unflatten(1, (self.channels, -1)))
        if form.ranks:
            hidden = self.target(form.key, tokens.index_select(1, group.targets), width)
            hidden = (hidden + self.intent(form.key, context, width)[:, None]).relu()
            aimed = self.aimed(form.key, hidden, self.channels * form.ranks)[0].unflatten(2, (self.channels, -1))
            parts.append(aimed.permute(1, 2, 0, 3).flatten(2))
        return torch.cat(parts, -1).index_select(2, group.places)
