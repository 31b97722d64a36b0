"""The central critic. It reads the state once, after which any number of joint actions is cheap to value."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.config import NetworkConfig
from marl_wm_agents.networks.inputs import aim_table, fit_inputs, thinned, without_bounds
from marl_wm_agents.networks.layers import Recurrence
from marl_wm_agents.networks.scaling import Scaling
from marl_wm_envs.core.entities import state_entities
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.encoder import EntityEncoder, EntityInputs
from marl_wm_envs.nn.layers import EnsembleLinear, KindLinear, normalised
from marl_wm_envs.nn.tables import Tables


class ActionEffects(NamedTuple):
    """A batch of states with each agent's candidate actions. A joint action adds one effect per agent to the base."""

    base: Tensor
    """[members, rows, 1, features]"""
    effects: Tensor
    """[members, agents, rows, candidates, features], zero for an absent agent."""


class CriticInputs(Tables):
    entities: EntityInputs
    kinds: Tensor  # [agents]. Those of one kind share the weights that read their actions.

    @classmethod
    def fit(cls, data: Episodes) -> Self:
        rows, shapes = thinned(np.flatnonzero(data.logged_frames & data.alive.any(1))), without_bounds(data.spec)
        examples = np.hstack([data.states[rows], data.spec.join(data.observations[rows])])
        return cls(entities=fit_inputs(data, state_entities(shapes), examples), kinds=agent_kinds(shapes))


def agent_kinds(spec: TaskSpec) -> np.ndarray:
    """[agents]: one number for those that are entities of one kind and have one action space."""
    roles = [(e.kind, spec.action_spaces[agent]) for agent, e in zip(spec.agents, state_entities(spec), strict=False)]
    return np.unique([roles.index(role) for role in roles], return_inverse=True)[1]


def previous_actions(actions: Tensor) -> Tensor | None:
    """Sequences [batch, time, agents, width], one step later and starting with zeros. Single steps have none."""
    return nn.functional.pad(actions[:, :-1], (0, 0, 0, 0, 1, 0)) if actions.ndim == 4 else None


class StateEncoder(nn.Module):
    """A Transformer over the entities of the state, for a network that sees all of it."""

    observed: Tensor

    def __init__(self, scaling: Scaling, config: NetworkConfig, members: int) -> None:
        super().__init__()
        sizes = scaling.spec.observation_sizes
        observed = np.flatnonzero(np.arange(max(sizes)) < np.array(sizes)[:, None])
        self.register_buffer("observed", torch.tensor(observed), persistent=False)
        inputs = scaling.table("critic", CriticInputs, CriticInputs.fit)
        self.encoder = EntityEncoder(inputs.entities, config.encoder_size(members))

    def tokens(self, states: Tensor, observations: Tensor) -> Tensor:
        """[members, entities + 1, rows, width], where a row is one step. The agents come first, and their sum last."""
        seen = observations.flatten(-2).flatten(0, -2).T.index_select(0, self.observed)
        return self.encoder(torch.cat([states.flatten(0, -2).T, seen]))


class Critic(StateEncoder):
    """Q(s, a) of each of several `members`, in the units of a batch's rewards. It has a GRU if `config.recurrent`."""

    kinds: Tensor
    aims: Tensor

    def __init__(self, scaling: Scaling, config: NetworkConfig, members: int = 2) -> None:
        super().__init__(scaling, config, members)
        spec, inputs = scaling.spec, scaling.table("critic", CriticInputs, CriticInputs.fit)
        width, action_width, entities = config.width, scaling.actions().box.shape[1], state_entities(spec)
        aims = np.stack([aim_table(spec, agent, entities, action_width) for agent in spec.agents])
        for name, table in {"aims": aims, "kinds": inputs.kinds.tolist()}.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)
        self.base = EnsembleLinear(members, width, width)
        self.own = EnsembleLinear(members, width, 2 * width)
        self.action = KindLinear(members, int(self.kinds.max()) + 1, action_width, 2 * width)
        self.aim = EnsembleLinear(members, width, 2 * width) if aims.any() else None
        self.effect = EnsembleLinear(members, 2 * width, width, gain=0.5 / spec.n_agents**0.5)
        self.nonlinear = EnsembleLinear(members, width, 1, gain=0.1)
        self.linear = EnsembleLinear(members, width, 1, gain=0.1)
        self.recurrence = Recurrence(width) if getattr(config, "recurrent", False) else None
        if self.recurrence is not None:
            self.recalled = nn.Parameter(torch.randn(*self.action.weight.shape[:3], width) / action_width**0.5)

    def encode(
        self, states: Tensor, observations: Tensor, memory: Tensor | None = None, causes: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Raw `states` [batch, features] and `observations`, with or without time as a second axis, to tokens.

        Those are [members, entities + 1, rows, width], where a row is one step. The memory is as for `Actors`. It also
        keeps the encoded actions `causes` [..., agents, width] that led to each step, since an action whose effect
        shows only later could not be valued otherwise.
        """
        tokens = self.tokens(states, observations)
        if self.recurrence is None:
            return tokens, None
        if causes is not None:  # zeros add nothing
            own = causes.flatten(0, -3).transpose(0, 1) @ self.recalled.index_select(1, self.kinds)
            team = own.sum(1, keepdim=True) / len(self.kinds) ** 0.5
            tokens = tokens + torch.cat([own, 0 * tokens[:, len(self.kinds) : -1], team], 1)
        by_step = tokens.unflatten(2, (len(states), -1)).permute(2, 3, 0, 1, 4)  # each entity has its own memory
        remembered, memory = self.recurrence(scaled := normalised(by_step), memory)
        return (by_step + remembered - scaled).permute(2, 3, 0, 1, 4).flatten(2, 3), memory

    def forward(self, states: Tensor, observations: Tensor, alive: Tensor, actions: Tensor) -> Tensor:
        """Each member's value [members, ...] of the encoded joint `actions` [..., agents, width]."""
        return self.value_of(self.encode(states, observations, None, previous_actions(actions))[0], alive, actions)

    def value_of(self, tokens: Tensor, alive: Tensor, actions: Tensor) -> Tensor:
        """As `forward`, from the `tokens` that `encode` gave."""
        candidates = actions.flatten(0, -3).transpose(0, 1)[:, :, None]
        found = self.effects(tokens, alive.flatten(0, -2), candidates)
        return self._read_out(found.base + found.effects.sum(1)).reshape(-1, *alive.shape[:-1])

    def effects(self, tokens: Tensor, alive: Tensor, candidates: Tensor) -> ActionEffects:
        """`alive` is [rows, agents], and `candidates` are encoded actions [agents, rows or 1, candidates, width]."""
        coded = self.action(candidates.flatten(1, 2)[None], self.kinds).unflatten(2, candidates.shape[1:3])
        hidden = self.own(tokens[:, : len(candidates)])[:, :, :, None] + coded
        if self.aim is not None:
            aimed_at = (candidates @ self.aims[:, None]).expand(-1, len(alive), -1, -1)
            hidden = hidden + torch.einsum("abce,mebf->mabcf", aimed_at, self.aim(tokens[:, :-1]))
        effects = self.effect(hidden.relu_()) * alive.T[..., None, None]
        return ActionEffects(self.base(tokens[:, -1])[:, :, None], effects)

    def values(self, found: ActionEffects, joint: Tensor) -> Tensor:
        """One-hot [agents, rows, samples, candidates] to [members, rows, samples]."""
        return self._read_out(found.base + torch.einsum("absc,mabcf->mbsf", joint, found.effects))

    def counterfactual_values(self, found: ActionEffects, joint: Tensor) -> Tensor:
        """[members, agents, rows, candidates]: each candidate's mean value while the others play as in `joint`."""
        picked = joint @ found.effects
        others = (found.base + picked.sum(1))[:, None] - picked
        return torch.stack([self._read_out(rest[:, :, :, None] + found.effects) for rest in others.unbind(3)]).mean(0)

    def _read_out(self, sums: Tensor) -> Tensor:
        # The linear part holds what agents add on their own, and the other what they achieve only together.
        return (self.linear(sums) + self.nonlinear(sums.relu()))[..., 0]
