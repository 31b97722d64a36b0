"""All that the networks need to know of one task. It has no weights, and its spec and the scales rebuild it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.batch import Frames
from marl_wm_agents.networks.actions import ActionCodec
from marl_wm_agents.networks.distribution import ILLEGAL, bounded_log_std, gaussian_log_density
from marl_wm_agents.networks.inputs import sharing_groups
from marl_wm_agents.networks.population.growing import key_of
from marl_wm_agents.networks.population.reading import STATE, EntityReader, Scales, kind_key, scale_in, space_key
from marl_wm_envs.core.entities import aimed_entities, observed_entities, state_entities
from marl_wm_envs.core.spec import MAX_AGENTS, TaskSpec

IDENTITY_BITS = (MAX_AGENTS - 1).bit_length()
LIMITS = "limits"  # the key, among a task's scales, of limits on its actions that are narrower than its bounds


class ActionForm(NamedTuple):
    """A network gives one number for each discrete action, and two for each axis of a Box."""

    key: str
    """Equal wherever the actions mean the same, however many entities there are to aim at."""
    discrete: bool
    size: int
    fixed: int
    """The numbers that belong to no entity."""
    ranks: int
    """The most actions that aim at one entity."""
    targets: list[int]
    places: list[int]
    """Where each number lies in [fixed, then ranks for each of the targets]."""

    @classmethod
    def of(cls, spec: TaskSpec, index: int) -> "ActionForm":
        agent, count = spec.agents[index], spec.action_counts[index]
        entities, size = observed_entities(spec, agent), count or spec.action_sizes[index]
        aims = aimed_entities(spec, agent, entities)
        targets, ranks = sorted(set(aims.values())), max(Counter(aims.values()).values(), default=0)
        fixed, used, places = (count or 2 * size) - len(aims), Counter[int | None](), []
        for target in map(aims.get, range(count or 2 * size)):
            places.append(used[target] + (0 if target is None else fixed + ranks * targets.index(target)))
            used[target] += 1
        key = key_of("actions", kind_key(entities[0]), bool(count), fixed, ranks)
        return cls(key, bool(count), size, fixed, ranks, targets, places)


def _identities(agents: Sequence[int]) -> Tensor:
    """[agents, bits]: each one's index in binary, by which agents who see the same can act differently."""
    return torch.tensor(np.array(agents)[:, None] >> np.arange(IDENTITY_BITS) & 1).float()


class Group(nn.Module):
    """Agents who see and act alike. Its rows are each of them in turn, with the whole batch."""

    agents: Tensor
    identities: Tensor
    targets: Tensor
    places: Tensor

    def __init__(self, spec: TaskSpec, agents: list[int], scales: Scales) -> None:
        super().__init__()
        self.form = ActionForm.of(spec, agents[0])
        self.reader = EntityReader(observed_entities(spec, spec.agents[agents[0]]), scales, agents, spec.dtype)
        self.register_buffer("identities", _identities(agents))
        for name, table in {"agents": agents, "targets": self.form.targets, "places": self.form.places}.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.long))

    def rows(self, values: Tensor) -> Tensor:
        """[batch, agents, ...] to [rows, ...]."""
        return values.index_select(1, self.agents).transpose(0, 1).flatten(0, 1)

    def basis(self, actions: Tensor) -> Tensor:
        """Codes [batch, agents, width] to [rows, 1, numbers]: one-hot, or a Box's entries and their squares."""
        codes = self.rows(actions)[:, None, : self.form.size]
        return codes if self.form.discrete else torch.cat([codes, codes.square() / 2], -1)

    def distributions(self, numbers: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, skills, numbers] to a Box's means and log stds, or twice the log probabilities, of each skill."""
        if self.form.discrete:
            legal = self.rows(masks)[:, None, : self.form.size]
            return (logs := numbers.masked_fill(~legal, ILLEGAL).log_softmax(-1)), logs
        mean, widths = numbers.chunk(2, -1)
        return mean, bounded_log_std(widths)

    def likelihoods(self, numbers: Tensor, masks: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log likelihood of the logged actions, and that of the likeliest ones. Both are [rows, skills]."""
        codes, (outputs, log_std) = self.rows(actions)[:, None, : self.form.size], self.distributions(numbers, masks)
        if self.form.discrete:
            return (codes * outputs).sum(-1), outputs.amax(-1)
        logged, likeliest = (gaussian_log_density(points, outputs, log_std).sum(-1) for points in (codes, outputs))
        return logged, likeliest


def _by_unit(spec: TaskSpec, group: list[int], scales: Scales) -> list[list[int]]:
    key, parts = space_key(observed_entities(spec, spec.agents[group[0]])), defaultdict(list)
    for agent in group:
        parts[scale_in(scales, key, agent)[1, 0]].append(agent)
    return list(parts.values())


class TaskInputs(nn.Module):
    identities: Tensor
    order: Tensor
    observed: Tensor

    def __init__(self, spec: TaskSpec, kinds: TaskSpec, scales: Scales) -> None:
        """`kinds` is the spec that says which agents are of one kind."""
        super().__init__()
        members = [part for group in sharing_groups(kinds) for part in _by_unit(kinds, group, scales)]
        self.spec, self.world = spec, EntityReader(state_entities(kinds), scales, [STATE], spec.dtype)
        self.groups = [Group(kinds, agents, scales) for agents in members]
        self._movable = nn.ModuleList(self.groups)
        self.codec = self._codec(scales)
        observed = np.arange(max(spec.observation_sizes)) < np.array(spec.observation_sizes)[:, None]
        self.register_buffer("identities", _identities(range(spec.n_agents)))
        self.register_buffer("order", torch.tensor(np.concatenate(members).argsort()))
        self.register_buffer("observed", torch.tensor(np.flatnonzero(observed)))

    def _codec(self, scales: Scales) -> ActionCodec:
        spec, forms = self.spec, {agent: group.form for group in self.groups for agent in group.agents.tolist()}
        own = [None if form.discrete else scale_in(scales, form.key, agent) for agent, form in sorted(forms.items())]
        return ActionCodec.of(spec, own, np.reshape(scales.get(LIMITS, spec.action_bounds), spec.action_bounds.shape))

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """[rows, ...] of each group to [batch, agents, ...]."""
        teams = [part.unflatten(0, (len(group.agents), -1)) for group, part in zip(self.groups, parts, strict=True)]
        return torch.cat(teams).index_select(0, self.order).transpose(0, 1)

    def state_columns(self, frames: Frames) -> Tensor:
        """[columns, batch]"""
        return torch.cat([frames.states.T, frames.observations.flatten(1).T.index_select(0, self.observed)])
