"""Decentralised actors: each agent chooses from its own observation alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.equations import bounded_log_std, gaussian_log_density
from marl_wm_agents.networks.inputs import (
    MOST_EXAMPLES,
    acting_rows,
    aim_table,
    are_alike,
    fit_inputs,
    seen_by,
    shares_scales,
    without_bounds,
)
from marl_wm_envs.core.entities import Entity, aimed_entities, observed_entities
from marl_wm_envs.core.scaling import ENOUGH_ROWS
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.encoder import EncoderSize, EntityEncoder, EntityInputs
from marl_wm_envs.nn.features import CLIP, Features, Token
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.layers import EnsembleLinear, normalised
from marl_wm_envs.nn.tables import SparseLinear

ILLEGAL = -1e9


class Choices(NamedTuple):
    """Each agent's distribution over action codes. All are [agents, batch, width]."""

    log_probabilities: Tensor
    """Of discrete actions."""
    mean: Tensor
    """Of a Box, as is `log_std`."""
    log_std: Tensor


def sharing_groups(spec: TaskSpec) -> list[list[int]]:
    """The agents' indices, grouped where their spaces and the structure of what they see are the same."""
    groups = defaultdict(list)
    spaces = [(spec.observation_spaces[agent], spec.action_spaces[agent]) for agent in spec.agents]
    for index, agent in enumerate(spec.agents):
        entities = observed_entities(spec, agent)
        structure = [replace(entity, name=None) for entity in entities], aimed_entities(spec, agent, entities)
        groups[spaces.index(spaces[index]), repr(structure)].append(index)
    return list(groups.values())


def groups_in_same_units(data: Episodes) -> list[list[int]]:
    """Who shares an actor. Where a group would share its scales too, an agent in other units leaves it."""
    groups = sharing_groups(without_bounds(data.spec))
    if not shares_scales(data):
        return groups
    parted: list[list[int]] = []
    for group in groups:
        first, seen = len(parted), {agent: seen_by(data, agent) for agent in group}
        for agent in group:
            if (own := next((p for p in parted[first:] if are_alike([seen[p[0]], seen[agent]])), None)) is None:
                parted.append(own := [])
            own.append(agent)
    return parted


class SharedActor(nn.Module):
    """One network for a group of agents. Each reads its observation, and then which of the group it is.

    With `own_scales`, whose tokens are the agents, each observation passes through its agent's own ramps first.
    """

    agents: Tensor
    aims: Tensor

    def __init__(
        self,
        spec: TaskSpec,
        group: list[int],
        inputs: EntityInputs,
        own_scales: Features | None,
        size: EncoderSize,
        width: int,
    ) -> None:
        super().__init__()
        first = spec.agents[group[0]]
        aims = aim_table(spec, first, observed_entities(spec, first), width)
        self.register_buffer("agents", torch.tensor(group))
        self.register_buffer("aims", torch.from_numpy(aims), persistent=False)
        self.own_scales, self.encoder = own_scales, EntityEncoder(inputs, size)
        self.head = EnsembleLinear(1, 2 * size.width, 2 * width, gain=0.1)
        self.aim_head = EnsembleLinear(1, size.width, width, gain=0.1) if aims.any() else None

    @staticmethod
    def fit_inputs(data: Episodes, group: list[int]) -> tuple[EntityInputs, Features | None]:
        spec, features = data.spec, data.observations.shape[-1]
        if not shares_scales(data):
            own_scales = _own_scales(data, group)
            return _as_they_are(own_scales.size, len(group)), own_scales
        own, *others = observed_entities(spec, spec.agents[group[0]])
        own = replace(own, columns=own.columns | {f"is agent {k}": features + k for k in range(len(group))})
        steps, members = acting_rows(data, group)
        observations = data.observations[data.step_frames[steps], np.array(group)[members]]
        examples = np.hstack([observations, np.eye(len(group), dtype="f")[members]])
        return fit_inputs(data, [own, *others], examples), None

    def forward(self, observations: Tensor) -> Tensor:
        """[batch, all agents, features] to [group, batch, 2 * width]: logits or means, and then spreads."""
        count, batch = len(self.agents), len(observations)
        identity = torch.eye(count, device=observations.device)[..., None].expand(-1, -1, batch)
        seen = observations.index_select(1, self.agents).permute(2, 1, 0)
        if self.own_scales is not None:
            seen = self.own_scales(seen.flatten(0, 1))[0].permute(2, 0, 1)
        columns = torch.cat([seen, identity])
        tokens = normalised(self.encoder(columns.flatten(1)))
        outputs = self.head(torch.cat([tokens[:, 0], tokens[:, -1]], -1))[0]
        if self.aim_head is not None:
            aimed = (self.aim_head(tokens[:, :-1])[0] * self.aims.T[:, None]).sum(0)
            outputs = outputs + nn.functional.pad(aimed, (0, len(self.aims)))
        return outputs.unflatten(0, (count, batch))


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


class Actors(nn.Module):
    """The whole team's actors."""

    order: Tensor

    def __init__(self, spec: TaskSpec, codes: ActionCodec, groups: Sequence[SharedActor]) -> None:
        super().__init__()
        self.spec, self.codes, self.groups = spec, codes, nn.ModuleList(groups)
        self.register_buffer("order", torch.cat([group.agents for group in groups]).argsort(), persistent=False)

    @classmethod
    def fit(cls, data: Episodes, size: EncoderSize, limits: np.ndarray | None = None) -> Self:
        """Untrained actors, with their scales taken from `data`. They act within `limits`, by default its bounds."""
        spec, groups = data.spec, groups_in_same_units(data)
        codes = ActionCodec.fit(data, groups, spec.action_bounds if limits is None else limits)
        width = codes.box.shape[1]
        return cls(spec, codes, [SharedActor(spec, g, *SharedActor.fit_inputs(data, g), size, width) for g in groups])

    @classmethod
    def read(cls, spec: TaskSpec, tensors: Mapping[str, Tensor], prefix: str, size: EncoderSize) -> Self:
        """Untrained actors, with their scales taken from a checkpoint."""
        codes, groups = ActionCodec.read(tensors, f"{prefix}.codes"), list[SharedActor]()
        while f"{(name := f'{prefix}.groups.{len(groups)}')}.agents" in tensors:
            inputs, scaled = EntityInputs.read(tensors, f"{name}.encoder.inputs"), f"{name}.own_scales"
            own_scales = Features.read(tensors, scaled) if f"{scaled}.kinds" in tensors else None
            agents = tensors[f"{name}.agents"].tolist()
            groups.append(SharedActor(spec, agents, inputs, own_scales, size, codes.box.shape[1]))
        return cls(spec, codes, groups)

    def forward(self, observations: Tensor, masks: Tensor) -> Choices:
        """From observations [batch, agents, features] and masks [batch, agents, actions]."""
        outputs = torch.cat([group(observations) for group in self.groups]).index_select(0, self.order)
        centres, spreads = outputs.chunk(2, -1)
        legal = nn.functional.pad(masks.transpose(0, 1), (0, centres.shape[-1] - masks.shape[-1]))
        return Choices(centres.masked_fill(~legal, ILLEGAL).log_softmax(-1), centres, bounded_log_std(spreads))

    def log_likelihood(self, choices: Choices, actions: Tensor) -> Tensor:
        """Codes [agents, batch or 1, candidates, width] to [agents, batch, candidates]."""
        terms = actions * choices.log_probabilities[:, :, None]
        if not all(self.spec.action_counts):
            densities = gaussian_log_density(actions, choices.mean[:, :, None], choices.log_std[:, :, None])
            terms = torch.where(self.codes.box[:, None, None], densities, terms)
        return terms.sum(-1)
