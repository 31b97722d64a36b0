"""One imagined step: laws and dynamics give the state, the readout shows it, and the outcome pays for it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl_wm_envs.nn.encoder import EncoderSize
from marl_wm_envs.world_model.frames import Situation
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
    expected_state: Tensor  # [batch, features]
    state_doubt: Tensor  # [batch]: the members' disagreement, in standard deviations of the logs
    outcome_doubt: Tensor  # [batch]: likewise, about the ending, the rewards and the deaths


class Network(nn.Module):
    def __init__(
        self,
        columns: StepColumns,
        structure: Structure,
        dynamics: Stage | None,
        readout: Stage | None,
        outcome: Stage,
        facts: OutcomeFacts,
        agents_join: bool,
    ) -> None:
        super().__init__()
        self.columns, self.structure = columns, structure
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
        network = cls(columns, Structure.read(tensors, "structure"), dynamics, readout, outcome, facts, joins)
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
            opinions = self.dynamics.head(tokens, choices).expectations()
            expected[targets.column] = opinions.mean(0)
            state_doubt = _disagreement(opinions / choices.spread * told)
        after = self._observe(before, after, shown, generator)
        after = torch.where(structure.static[:, None], before[: len(after)], after)
        after = structure.derive(after) * shown

        rewards, expected_rewards, alive, doubt = self.settle(columns.whole(before, after), situation.alive, generator)
        frame = (after * columns.shown(situation.alive | alive)).T
        return Prediction(
            situation.advanced(codes, frame, alive),
            rewards,
            expected_rewards,
            columns.format.states((structure.derive(expected) * shown).T),
            state_doubt,
            doubt,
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

    def settle(
        self, step: Tensor, acting: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Rewards, the members' expectations of them, who is alive, and disagreement, from `step` [columns, batch]."""
        wanted, (tokens, choices), n_agents = self.outcome.targets.column, self.outcome(step), acting.shape[1]
        always = torch.ones_like(acting.T)
        told = torch.cat([always[:1], always[:1], acting.T, always])[wanted]
        values = self.outcome.head.sample(tokens, choices, told, generator, self.facts.certain)
        opinions = self.outcome.head(tokens, choices, values, told).expectations()

        # Row 0 is the sample and the others are the members. With no deaths in the logs, all stay as they are.
        outputs = step.new_zeros(1 + len(opinions), FIRST_AGENT + 2 * n_agents, len(acting))
        outputs[:, -n_agents:] = acting.T
        outputs[:, wanted] = torch.cat([values[None], opinions])
        paid = outputs[:, TEAM_REWARD, None] if self.facts.shared_reward else outputs[:, FIRST_AGENT:-n_agents]
        rewards = torch.where(acting, paid.transpose(1, 2), 0)
        alive = (outputs[0, -n_agents:] > 0.5).T & (outputs[0, ENDED, :, None] < 0.5) & (acting | self.agents_join)
        doubt = _disagreement(opinions / choices.spread * (told & (choices.spread > choices.slack)))
        return rewards[0], rewards[1:], alive, doubt


def _disagreement(opinions: Tensor) -> Tensor:
    """[members, columns, batch] to [batch]."""
    spread = (opinions - opinions.mean(0)).square().mean((0, 1)).sqrt()
    return torch.where(spread > ROUNDING, spread, 0)
