"""The central critic. It reads the state once, after which any number of joint actions is cheap to value."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_agents.equations import value_moments
from marl_wm_agents.networks.inputs import aim_table, fit_inputs, thinned, without_bounds
from marl_wm_agents.replay import Frames
from marl_wm_envs.core.entities import state_entities
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.actions import ActionEncoder
from marl_wm_envs.nn.encoder import EncoderSize, EntityEncoder, EntityInputs
from marl_wm_envs.nn.layers import EnsembleLinear, KindLinear


class Appraisal(NamedTuple):
    """A batch of states with each agent's candidate actions. A joint action adds one effect per agent to the base."""

    base: Tensor
    """[members, batch, 1, features]"""
    effects: Tensor
    """[members, agents, batch, candidates, features], zero for an absent agent."""


def agent_kinds(spec: TaskSpec) -> Tensor:
    """[agents]: one number for those that are entities of one kind and have one action space."""
    roles = [(e.kind, spec.action_spaces[agent]) for agent, e in zip(spec.agents, state_entities(spec), strict=False)]
    return torch.tensor(np.unique([roles.index(role) for role in roles], return_inverse=True)[1])


class Critic(nn.Module):
    """Q(s, a) of each member, in standard units: a return is `centre + spread * Q`."""

    centre: Tensor
    spread: Tensor
    kinds: Tensor
    aims: Tensor
    observed: Tensor

    def __init__(
        self, spec: TaskSpec, inputs: EntityInputs, kinds: Tensor, size: EncoderSize, moments: tuple[float, float]
    ) -> None:
        """Agents with one number in `kinds` [agents] share the weights that read their actions."""
        super().__init__()
        members, width, code_width = size.members, size.width, ActionEncoder(spec).width
        entities = state_entities(spec)
        aims = np.stack([aim_table(spec, agent, entities, code_width) for agent in spec.agents])
        observed = np.arange(max(spec.observation_sizes)) < np.array(spec.observation_sizes)[:, None]
        for name, table in {"aims": aims, "observed": np.flatnonzero(observed)}.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)
        self.register_buffer("kinds", kinds)
        self.register_buffer("centre", torch.tensor(moments[0], dtype=torch.float64))
        self.register_buffer("spread", torch.tensor(moments[1], dtype=torch.float64))
        self.encoder = EntityEncoder(inputs, size)
        self.base = EnsembleLinear(members, width, width)
        self.own = EnsembleLinear(members, width, 2 * width)
        self.action = KindLinear(members, int(kinds.max()) + 1, code_width, 2 * width)
        self.aim = EnsembleLinear(members, width, 2 * width) if aims.any() else None
        self.effect = EnsembleLinear(members, 2 * width, width, gain=0.5 / spec.n_agents**0.5)
        self.bent = EnsembleLinear(members, width, 1, gain=0.1)
        self.straight = EnsembleLinear(members, width, 1, gain=0.1)

    @classmethod
    def fit(cls, data: Episodes, size: EncoderSize, gamma: float) -> Self:
        """An untrained critic, with its scales taken from `data`."""
        rows = thinned(np.flatnonzero(data.logged_frames & data.alive.any(1)))
        examples = np.hstack([data.states[rows], data.spec.join(data.observations[rows])])
        shapes, moments = without_bounds(data.spec), value_moments(data.team_rewards, data.team_ended, gamma)
        return cls(data.spec, fit_inputs(data, state_entities(shapes), examples), agent_kinds(shapes), size, moments)

    @classmethod
    def read(cls, spec: TaskSpec, tensors: Mapping[str, Tensor], prefix: str, size: EncoderSize) -> Self:
        """An untrained critic, with its scales taken from a checkpoint."""
        moments = float(tensors[f"{prefix}.centre"]), float(tensors[f"{prefix}.spread"])
        inputs = EntityInputs.read(tensors, f"{prefix}.encoder.inputs")
        return cls(spec, inputs, tensors[f"{prefix}.kinds"], size, moments)

    def forward(self, frames: Frames, actions: Tensor) -> Appraisal:
        """`actions` are the candidates' codes, [agents, batch or 1, candidates, width]."""
        columns = torch.cat([frames.states.T, frames.observations.flatten(1).T.index_select(0, self.observed)])
        tokens = self.encoder(columns)
        coded = self.action(actions.flatten(1, 2)[None], self.kinds).unflatten(2, actions.shape[1:3])
        hidden = self.own(tokens[:, : len(actions)])[:, :, :, None] + coded
        if self.aim is not None:
            aimed_at = (actions @ self.aims[:, None]).expand(-1, columns.shape[1], -1, -1)
            hidden = hidden + torch.einsum("abce,mebf->mabcf", aimed_at, self.aim(tokens[:, :-1]))
        effects = self.effect(hidden.relu_()) * frames.alive.T[..., None, None]
        return Appraisal(self.base(tokens[:, -1])[:, :, None], effects)

    def values(self, appraisal: Appraisal, joint: Tensor) -> Tensor:
        """One-hot [agents, batch, samples, candidates] to [members, batch, samples]."""
        return self._read_out(appraisal.base + torch.einsum("absc,mabcf->mbsf", joint, appraisal.effects))

    def counterfactual_values(self, appraisal: Appraisal, joint: Tensor) -> Tensor:
        """[members, agents, batch, candidates]: each candidate's mean value while the others play as in `joint`."""
        picked = joint @ appraisal.effects
        others = (appraisal.base + picked.sum(1))[:, None] - picked
        values = [self._read_out(rest[:, :, :, None] + appraisal.effects) for rest in others.unbind(3)]
        return torch.stack(values).mean(0)

    def _read_out(self, sums: Tensor) -> Tensor:
        # The straight part holds what agents add on their own, and the bent part what they achieve only together.
        return (self.straight(sums) + self.bent(sums.relu()))[..., 0]
