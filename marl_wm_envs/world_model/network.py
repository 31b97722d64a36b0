"""One imagined step: laws and dynamics give the state, the readout shows it, and the outcome pays for it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.encoder import EncoderSize
from marl_wm_envs.world_model.frames import Situation
from marl_wm_envs.world_model.logged_range import LoggedRange
from marl_wm_envs.world_model.outcome import ENDED, FIRST_AGENT, TEAM_REWARD, OutcomeFacts
from marl_wm_envs.world_model.readout import read_readout
from marl_wm_envs.world_model.stage import Stage
from marl_wm_envs.world_model.step_columns import StepColumns
from marl_wm_envs.world_model.structure import Structure

# In standard deviations of the logs: an error or a disagreement this small is float32's, not the model's.
ROUNDING = 1e-5


class Prediction(NamedTuple):
    """One sampled step, with what the ensemble expected of it."""

    situation: Situation
    rewards: Tensor  # [batch, agents]
    expected_rewards: Tensor  # [members, batch, agents], given the sampled state and ending
    terminated: Tensor  # [batch, agents]
    truncated: Tensor  # [batch, agents]: left without having ended, as at a time limit of its own
    expected_state: Tensor  # [batch, features]
    state_doubt: Tensor  # [batch]: the members' disagreement, in standard deviations of the logs
    outcome_doubt: Tensor  # [batch]: likewise, about the ending, the rewards and the deaths
    excess: Tensor  # [batch]: how far the step starts outside the range of the logs, in their standard deviations


class Outcome(NamedTuple):
    rewards: Tensor  # [batch, agents]
    expected_rewards: Tensor  # [members, batch, agents]
    alive: Tensor  # [batch, agents]
    truncated: Tensor  # [batch, agents]
    disagreement: Tensor  # [batch]


class Network(nn.Module):
    def __init__(
        self,
        columns: StepColumns,
        structure: Structure,
        logged: LoggedRange,
        dynamics: Stage | None,
        readout: Stage | None,
        outcome: Stage,
        facts: OutcomeFacts,
        agents_join: bool,
    ) -> None:
        super().__init__()
        self.columns, self.structure, self.logged = columns, structure, logged
        self.dynamics, self.readout, self.outcome = dynamics, readout, outcome
        self.facts, self.agents_join = facts, agents_join

    @classmethod
    def read(
        cls, tensors: Mapping[str, Tensor], columns: StepColumns, size: EncoderSize, facts: OutcomeFacts, joins: bool
    ) -> "Network":
        dynamics, outcome = (Stage.read_ensemble(tensors, name, size) for name in ("dynamics", "outcome"))
        if outcome is None:
            raise KeyError("outcome")
        readout = read_readout(tensors, "readout", size)
        structure, logged = Structure.read(tensors, "structure"), LoggedRange.read(tensors, "logged")
        network = cls(columns, structure, logged, dynamics, readout, outcome, facts, joins)
        network.load_state_dict(tensors)
        return network

    @torch.no_grad()
    def forward(self, situation: Situation, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        """Sample what follows `actions` [batch, agents, ...]. With no `generator`, take what is likeliest."""
        columns, structure = self.columns, self.structure
        codes = columns.format.encode_actions(actions, situation.alive)
        before, shown = columns.before(situation, codes), columns.shown(situation.alive | self.agents_join)

        after = structure.step(before)
        expected, state_doubt = after.clone(), after.new_zeros(len(actions))
        if self.dynamics is not None:
            targets, (tokens, choices) = self.dynamics.targets, self.dynamics(before)
            told = shown[targets.column]
            after[targets.column] = self.dynamics.head.sample(tokens, choices, told, generator)
            limited, opinions = self.dynamics.head(tokens, choices).expectations()
            expected[targets.column] = choices.law + limited.mean(0)
            state_doubt = _disagreement(
                torch.where(told & (choices.spread > choices.slack), opinions / choices.spread, 0)
            )
        after = self._observe(before, after, shown, generator)
        after = torch.where(structure.static[:, None], before[: len(after)], after)
        after = structure.derive(after) * shown

        outcome = self.settle(columns.whole(before, after), situation.alive, generator)
        frame = (after * columns.shown(situation.alive | outcome.alive)).T
        return Prediction(
            situation.advanced(codes, frame, outcome.alive),
            outcome.rewards,
            outcome.expected_rewards,
            situation.alive & ~outcome.alive & ~outcome.truncated,
            outcome.truncated,
            columns.format.states((structure.derive(expected) * shown).T),
            state_doubt,
            outcome.disagreement,
            self.logged.excess(before, situation.alive),
        )

    @torch.no_grad()
    def show(self, frames: Tensor, alive: Tensor, generator: torch.Generator) -> Tensor:
        """`frames` [batch, columns] with the observations and masks that their states give, with no past to go by."""
        shown, frames = self.columns.shown(alive), frames.T
        before = frames.new_zeros(self.columns.known_before, len(alive))
        observed = self.structure.derive(self._observe(before, frames, shown, generator)) * shown
        state_size = self.columns.format.spec.state_size
        return torch.cat([frames[:state_size], observed[state_size:]]).T

    def _observe(self, before: Tensor, after: Tensor, shown: Tensor, generator: torch.Generator | None) -> Tensor:
        after = self.structure.derive(after) * shown
        if self.readout is not None:
            wanted = self.readout.targets.column
            tokens, choices = self.readout(self.columns.whole(before, after))
            after[wanted] = self.readout.head.sample(tokens, choices, shown[wanted], generator)
        return after

    def settle(self, step: Tensor, acting: Tensor, generator: torch.Generator | None) -> Outcome:
        """What the whole `step` [columns, batch] pays those `acting` [batch, agents], and who goes on after it."""
        wanted, (tokens, choices), n_agents = self.outcome.targets.column, self.outcome(step), acting.shape[1]
        always = torch.ones_like(acting.T)
        told = torch.cat([always[:1], always[:1], acting.T, always, ~always])[wanted]
        values = self.outcome.head.sample(tokens, choices, told, generator, self.facts.certain)
        limited, opinions = self.outcome.head(tokens, choices, values, told).expectations()
        # Row 0 is the sample and the others are the members. With no deaths in the logs, all stay as they are.
        outputs = step.new_zeros(1 + len(opinions), FIRST_AGENT + 3 * n_agents, len(acting))
        outputs[:, FIRST_AGENT + n_agents : -n_agents] = acting.T
        outputs[:, wanted] = torch.cat([values[None], choices.law + limited])
        own, stays, cut = outputs[:, FIRST_AGENT:].transpose(1, 2).split(n_agents, 2)
        rewards = torch.where(acting, outputs[:, TEAM_REWARD, :, None] if self.facts.shared_reward else own, 0)
        alive = (stays[0] > 0.5) & (outputs[0, ENDED, :, None] < 0.5) & (acting | self.agents_join)
        truncated = acting & ~alive & ((cut[0] > 0.5) | (not self.facts.terminates))
        disagreement = _disagreement(torch.where(told & (choices.spread > choices.slack), opinions / choices.spread, 0))
        # Where the truncated are the last to go, the episode is cut short, and they would have gone on.
        alive = alive | (truncated & ~alive.any(1, keepdim=True))
        return Outcome(rewards[0], rewards[1:], alive, truncated, disagreement)


def _disagreement(opinions: Tensor) -> Tensor:
    """[members, columns, batch] to [batch]."""
    spread = (opinions - opinions.mean(0)).square().mean((0, 1)).sqrt()
    return torch.where(spread > ROUNDING, spread, 0)
