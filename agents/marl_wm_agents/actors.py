"""Decentralised actors: each agent chooses from its own observation alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.action_codes import ActionCodes
from marl_wm_agents.equations import bounded_log_std, gaussian_log_density
from marl_wm_agents.inputs import acting_rows, aim_table, fit_inputs
from marl_wm_envs.core.entities import aimed_entities, observed_entities
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.encoder import EncoderSize, EntityEncoder, EntityInputs
from marl_wm_envs.nn.layers import EnsembleLinear, normalised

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


class SharedActor(nn.Module):
    """One network for a group of agents. Each reads its observation, and then which of the group it is."""

    agents: Tensor
    aims: Tensor

    def __init__(self, spec: TaskSpec, group: list[int], inputs: EntityInputs, size: EncoderSize, width: int) -> None:
        super().__init__()
        first = spec.agents[group[0]]
        aims = aim_table(spec, first, observed_entities(spec, first), width)
        self.register_buffer("agents", torch.tensor(group), persistent=False)
        self.register_buffer("aims", torch.from_numpy(aims), persistent=False)
        self.encoder = EntityEncoder(inputs, size)
        self.head = EnsembleLinear(1, 2 * size.width, 2 * width, gain=0.1)
        self.aim_head = EnsembleLinear(1, size.width, width, gain=0.1) if aims.any() else None

    @staticmethod
    def fit_inputs(data: Episodes, group: list[int]) -> EntityInputs:
        spec, features = data.spec, data.observations.shape[-1]
        own, *others = observed_entities(spec, spec.agents[group[0]])
        own = replace(own, columns=own.columns | {f"is agent {k}": features + k for k in range(len(group))})
        steps, members = acting_rows(data, group)
        observations = data.observations[data.step_frames[steps], np.array(group)[members]]
        return fit_inputs(data, [own, *others], np.hstack([observations, np.eye(len(group), dtype="f")[members]]))

    def forward(self, observations: Tensor) -> Tensor:
        """[batch, all agents, features] to [group, batch, 2 * width]: logits or means, and then spreads."""
        count, batch = len(self.agents), len(observations)
        identity = torch.eye(count, device=observations.device)[..., None].expand(-1, -1, batch)
        columns = torch.cat([observations.index_select(1, self.agents).permute(2, 1, 0), identity])
        tokens = normalised(self.encoder(columns.flatten(1)))
        outputs = self.head(torch.cat([tokens[:, 0], tokens[:, -1]], -1))[0]
        if self.aim_head is not None:
            aimed = (self.aim_head(tokens[:, :-1])[0] * self.aims.T[:, None]).sum(0)
            outputs = outputs + nn.functional.pad(aimed, (0, len(self.aims)))
        return outputs.unflatten(0, (count, batch))


class Actors(nn.Module):
    """The whole team's actors."""

    order: Tensor

    def __init__(self, spec: TaskSpec, codes: ActionCodes, inputs: Sequence[EntityInputs], size: EncoderSize) -> None:
        super().__init__()
        groups, width = sharing_groups(spec), codes.box.shape[1]
        self.spec, self.codes = spec, codes
        self.groups = nn.ModuleList(
            SharedActor(spec, group, read, size, width) for group, read in zip(groups, inputs, strict=True)
        )
        self.register_buffer("order", torch.tensor(np.concatenate(groups).argsort()), persistent=False)

    @classmethod
    def fit(cls, data: Episodes, size: EncoderSize) -> Self:
        """Untrained actors, with their scales taken from `data`."""
        inputs = [SharedActor.fit_inputs(data, group) for group in sharing_groups(data.spec)]
        return cls(data.spec, ActionCodes.fit(data), inputs, size)

    @classmethod
    def read(cls, spec: TaskSpec, tensors: Mapping[str, Tensor], prefix: str, size: EncoderSize) -> Self:
        """Untrained actors, with their scales taken from a checkpoint."""
        count = len(sharing_groups(spec))
        inputs = [EntityInputs.read(tensors, f"{prefix}.groups.{k}.encoder.inputs") for k in range(count)]
        return cls(spec, ActionCodes.read(tensors, f"{prefix}.codes"), inputs, size)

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
