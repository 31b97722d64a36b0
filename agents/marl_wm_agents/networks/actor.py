"""Decentralised actors: each agent chooses from its own observations alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.config import NetworkConfig
from marl_wm_agents.networks.distribution import ActionDistribution, bounded_log_std
from marl_wm_agents.networks.inputs import MOST_EXAMPLES, acting_rows, aim_table, fit_inputs, seen_by
from marl_wm_agents.networks.layers import Recurrence
from marl_wm_agents.networks.observer import ObserverEncoder
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_envs.core.entities import Entity, observed_entities
from marl_wm_envs.core.scaling import ENOUGH_ROWS
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.encoder import EntityEncoder, EntityInputs
from marl_wm_envs.nn.features import CLIP, Features, Token
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.layers import EnsembleLinear, FeedForward, normalised
from marl_wm_envs.nn.tables import SparseLinear


class Encoding(NamedTuple):
    """What each agent makes of its own observations."""

    scores: Tensor
    """[..., agents, width]: a number for each discrete action, which reads the entity at which the action aims."""
    features: Tensor
    """[..., agents, 2 * config.width]"""
    memory: Tensor | None


class Actors(nn.Module):
    """The team's actors: a Transformer over the entities that each agent sees, and a GRU if `config.recurrent`.

    Each may also be told a vector of size `conditions`, such as a skill.
    """

    order: Tensor

    def __init__(self, scaling: Scaling, config: NetworkConfig, conditions: int = 0) -> None:
        super().__init__()
        self.has_boxes, members = not all(scaling.spec.action_counts), scaling.groups().members
        self.box: Tensor = nn.Buffer(scaling.actions().box.clone(), persistent=False)
        self.groups = nn.ModuleList(SharedActor(scaling, index, config, conditions) for index in range(len(members)))
        self.register_buffer("order", torch.tensor(np.concatenate(members).argsort()), persistent=False)

    def forward(
        self, observations: Tensor, masks: Tensor, memory: Tensor | None = None, conditions: Tensor | None = None
    ) -> tuple[ActionDistribution, Tensor | None]:
        """From raw `observations` [batch, agents, features] and their `masks`, with or without time as a second axis.

        The `memory` [batch, agents, features] is None at an episode's start, and for actors that are not recurrent.
        """
        outputs, _, memory = self._by_group(observations, memory, conditions)
        scores, widths = self._joined(outputs, observations).chunk(2, -1)
        log_std = bounded_log_std(widths) if self.has_boxes else None
        return ActionDistribution.of(scores, masks, log_std, self.box), memory

    def encode(self, observations: Tensor, memory: Tensor | None = None) -> Encoding:
        """For a network that needs more than a distribution. The arguments are as for `forward`."""
        outputs, features, memory = self._by_group(observations, memory, None)
        scores = self._joined(outputs, observations).chunk(2, -1)[0]
        return Encoding(scores, self._joined(features, observations), memory)

    def _by_group(
        self, observations: Tensor, memory: Tensor | None, conditions: Tensor | None
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Tensor | None]:
        sequences = observations.reshape(len(observations), -1, *observations.shape[-2:])
        found = (group(sequences, memory, conditions) for group in self.groups)
        outputs, features, memories = zip(*found, strict=True)
        return outputs, features, None if memories[0] is None else torch.cat(memories, 1).index_select(1, self.order)

    def _joined(self, parts: Sequence[Tensor], observations: Tensor) -> Tensor:
        return torch.cat(list(parts), 2).index_select(2, self.order).reshape(*observations.shape[:-1], -1)


class SharedActor(nn.Module):
    """One network for a group of agents. Each reads its observation, and then which of the group it is."""

    agents: Tensor
    aims: Tensor

    def __init__(self, scaling: Scaling, index: int, config: NetworkConfig, conditions: int) -> None:
        super().__init__()
        spec, group, width = scaling.spec, scaling.groups().members[index], scaling.actions().box.shape[1]
        first, size = spec.agents[group[0]], config.encoder_size(1)
        aims = aim_table(spec, first, observed_entities(spec, first), width)
        self.register_buffer("agents", torch.tensor(group), persistent=False)
        self.register_buffer("aims", torch.from_numpy(aims), persistent=False)
        self.own_scales: Features | None = None
        if scaling.groups().share_scales:
            inputs = scaling.table(f"actor_{index}", EntityInputs, partial(_entity_inputs, group=group))
        else:
            self.own_scales = scaling.table(f"actor_{index}", Features, partial(_own_scales, group=group))
            inputs = _as_they_are(self.own_scales.size, len(group))
        is_crowd = len(inputs.features.kinds) > getattr(config, "paired_entities", np.inf)
        self.encoder = ObserverEncoder(inputs, size, bool(aims.any())) if is_crowd else EntityEncoder(inputs, size)
        self.head = EnsembleLinear(1, 2 * size.width, 2 * width, gain=0.1)
        self.aim_head = EnsembleLinear(1, size.width, width, gain=0.1) if aims.any() else None
        self.recurrence = Recurrence(2 * size.width) if getattr(config, "recurrent", False) else None
        if conditions:
            self.told = EnsembleLinear(1, conditions, 2 * size.width)
            self.heeding = FeedForward(1, 2 * size.width, 4 * size.width)

    def forward(
        self, observations: Tensor, memory: Tensor | None, conditions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """[batch, time, all agents, features] to logits or means and then widths, [batch, time, group, 2 * width].

        It also gives the features from which those were read, and the memory.
        """
        count, steps = len(self.agents), observations.shape[:2]
        identity = torch.eye(count, device=observations.device)[..., None].expand(-1, -1, steps.numel())
        seen = observations.flatten(0, 1).index_select(1, self.agents).permute(2, 1, 0)
        if self.own_scales is not None:
            seen = self.own_scales(seen.flatten(0, 1))[0].permute(2, 0, 1)
        tokens = normalised(self.encoder(torch.cat([seen, identity]).flatten(1)))
        features = torch.cat([tokens[:, 0], tokens[:, -1]], -1)
        if self.recurrence is not None:
            own = None if memory is None else memory.index_select(1, self.agents)
            remembered, memory = self.recurrence(features.view(count, *steps, -1).movedim(0, 2), own)
            features = remembered.movedim(2, 0).reshape(features.shape)
        if conditions is not None:
            told = self.told(conditions.flatten(0, -3).index_select(1, self.agents).transpose(0, 1).flatten(0, 1)[None])
            features, tokens = self.heeding(features + told), tokens * (1 + told[:, None, :, : tokens.shape[3]])
        outputs = self.head(features)[0]
        if self.aim_head is not None:
            aimed = (self.aim_head(tokens[:, :-1])[0] * self.aims.T[:, None]).sum(0)
            outputs = outputs + nn.functional.pad(aimed, (0, len(self.aims)))
        return outputs.view(count, *steps, -1).movedim(0, 2), features.view(count, *steps, -1).movedim(0, 2), memory


def _entity_inputs(data: Episodes, group: list[int]) -> EntityInputs:
    spec, features = data.spec, data.observations.shape[-1]
    own, *others = observed_entities(spec, spec.agents[group[0]])
    own = replace(own, columns=own.columns | {f"is agent {k}": features + k for k in range(len(group))})
    steps, members = acting_rows(data, group)
    observations = data.observations[data.step_frames[steps], np.array(group)[members]]
    return fit_inputs(data, [own, *others], np.hstack([observations, np.eye(len(group), dtype="f")[members]]))


def _own_scales(data: Episodes, group: list[int]) -> Features:
    """They read columns [features * group]."""
    seen, count = [seen_by(data, agent) for agent in group], len(group)
    rows = min(max(map(len, seen)), max(ENOUGH_ROWS, MOST_EXAMPLES // count))
    examples = np.stack([np.resize(own, (rows, own.shape[1])) for own in seen], 2)
    tokens = [Token(None, {k: k * count + member for k in range(examples.shape[1])}) for member in range(count)]
    return Features.fit(tokens, examples.reshape(rows, -1), alike=False)


def _as_they_are(scaled: int, flags: int) -> EntityInputs:
    """One token of columns that are `scaled` already, and then of `flags` that are 0 or 1."""
    shift, scale, limit = np.repeat([[0, 1, CLIP], [0.5, 2 * (flags > 1), 1]], [scaled, flags], 0).T[:, None]
    return EntityInputs(
        features=Features(kinds=[0], column=[np.arange(scaled + flags)], shift=shift, scale=scale, limit=limit),
        geometry=Geometry.fit([Entity(None, "agent")], np.zeros((1, 1), np.float32)),
        aims=SparseLinear.of([]),
        named=True,
    )
