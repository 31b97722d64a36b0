"""One imagined step: constraints and a predictor give the state, the readout shows it, and the outcome pays for it."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.memory import check_memory
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.base import ROUNDING, Dynamics, GivenOutcomes, Prediction
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions
from marl_wm_envs.world_model.dynamics.ensemble.outcome import (
    ENDED,
    FIRST_AGENT,
    TEAM_REWARD,
    OutcomeFacts,
    build_outcome,
    outcome_examples,
)
from marl_wm_envs.world_model.dynamics.ensemble.predictor import Predictor
from marl_wm_envs.world_model.dynamics.ensemble.readout import build_readout, read_readout, readout_examples
from marl_wm_envs.world_model.dynamics.ensemble.rules import Rules
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns
from marl_wm_envs.world_model.dynamics.ensemble.structure import Structure
from marl_wm_envs.world_model.dynamics.ensemble.training import CHUNK, PredictorTrainer
from marl_wm_envs.world_model.dynamics.ensemble.transition import build_transition
from marl_wm_envs.world_model.frames import ModelState

# Shares of the configured updates.
READOUT_SHARE, OUTCOME_SHARE, SIMPLE_OUTCOME_SHARE, ADAPTED_SHARE = 0.4, 0.75, 0.3, 0.25


class SampledOutcome(NamedTuple):
    rewards: Tensor  # [batch, agents]
    expected_rewards: Tensor  # [members, batch, agents]
    alive: Tensor  # [batch, agents]
    truncated: Tensor  # [batch, agents]
    disagreement: Tensor  # [batch]


class Ensemble(Dynamics[WorldModelConfig]):
    """Its memory is the last `history` frames and actions. Its predictors are fitted one after another."""

    config_type = WorldModelConfig
    accelerated = True

    def __init__(self, spec: TaskSpec, config: WorldModelConfig) -> None:
        super().__init__(spec, config)
        check_memory(8 * self.history * self.frame_size, "fitting", history=self.history)
        self.columns = StepColumns(self.format, self.history)

    def fit(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        columns, size, fitter = self.columns, self.config.encoder_size, PredictorTrainer(self.config, trainer)
        size.check_trainable(self.config.batch_size, self.spec.n_agents, trainer.device)
        check_memory(self.history * data.n_transitions * data.states[0].nbytes, "fitting", history=self.history)
        steps, held = (Transitions.of(data, self, columns, rows) for rows in (training, held_out))
        self.structure, slack = Structure.fit(columns, steps)
        rounding = columns.rounding(slack)

        self.transition = build_transition(columns, self.structure, steps, rounding, size)
        if self.transition:
            fitter.train("dynamics", self.transition, steps.next_frames, held.next_frames, marginal_share=0.25)
        self.readout = build_readout(columns, self.structure, steps, size)
        if self.readout:
            examples, checks = (readout_examples(columns, part) for part in (steps, held))
            fitter.train("observations", self.readout, examples, checks, READOUT_SHARE)
        self.outcome, self.rules, self.facts = build_outcome(columns, steps, held, rounding, size)
        examples, checks = (outcome_examples(part, self.facts.blind, self.rules) for part in (steps, held))
        share = OUTCOME_SHARE if self.facts.causes is None else SIMPLE_OUTCOME_SHARE
        flagged = None if self.rules is None else examples.inputs[:, columns.size :].max(1) > 0
        fitter.train("rewards", self.outcome, examples, checks, share, rare=flagged)

    def adapt(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        fitter = PredictorTrainer(self.config, trainer.within("adapted"))
        sides = [Transitions.of(data, self, self.columns, rows) for rows in (training, held_out)]
        parts: dict[str, tuple[Any, Callable[..., Any]]] = {
            "dynamics": (self.transition, lambda steps: steps.next_frames),
            "observations": (self.readout, partial(readout_examples, self.columns)),
            "rewards": (self.outcome, partial(outcome_examples, blind=self.facts.blind, rules=self.rules)),
        }
        for name, (predictor, examples_of) in parts.items():
            if predictor:
                fitter.train(name, predictor, examples_of(sides[0]), examples_of(sides[1]), ADAPTED_SHARE)

    def header(self) -> dict[str, Any]:
        return self.facts._asdict() | ({} if self.rules is None else {"rules": self.rules.header()})

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        facts = dict(header)
        self.rules = Rules.read(facts.pop("rules"), tensors, "rules") if "rules" in facts else None
        size, self.facts = self.config.encoder_size, OutcomeFacts(**facts)
        self.structure = Structure.read(tensors, "structure")
        self.transition = Predictor.read_ensemble(tensors, "transition", size)
        self.readout = read_readout(tensors, "readout", size)
        if (outcome := Predictor.read_ensemble(tensors, "outcome", size)) is None:
            raise KeyError("outcome")
        self.outcome = outcome

    def initial(self, frame: Tensor) -> Tensor:
        return self.columns.initial(frame)

    def observe(self, state: ModelState, actions: Tensor, frame: Tensor) -> Tensor:
        return self.columns.remembered(state, actions)

    def step(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        """With no `generator`, it takes what is likeliest."""
        columns, structure = self.columns, self.structure
        before, shown = columns.before(state, actions), columns.shown(state.alive | self.agents_join)

        after = structure.step(before)
        expected, disagreement = after.clone(), None
        if self.transition is not None:
            targets, (tokens, support) = self.transition.targets, self.transition(before)
            given = shown[targets.column]
            after[targets.column] = self.transition.head.sample(tokens, support, given, generator)
            limited, member_means = self.transition.head.marginal_means(tokens, support)
            expected[targets.column] = support.constraint + limited.mean(0)
            varies = given & (support.std > support.slack)
            disagreement = _disagreement(torch.where(varies, member_means / support.std, 0))
        after = self._read_out(before, after, shown, generator)
        after = torch.where(structure.static[:, None], before[: len(after)], after)
        after = structure.derive(after) * shown

        outcome = self._outcome(columns.whole(before, after), state.alive, generator)
        return Prediction(
            after.T,
            outcome.rewards,
            outcome.alive,
            columns.remembered(state, actions),
            # Where constraints give the whole state, the outcome is all there is to be unsure of.
            outcome.disagreement if disagreement is None else disagreement,
            outcome.truncated,
            (structure.derive(expected) * shown).T,
            outcome.expected_rewards,
            None if disagreement is None else outcome.disagreement,
        )

    @torch.no_grad()
    def show(self, frame: Tensor, alive: Tensor, generator: torch.Generator) -> Tensor:
        shown, frames = self.columns.shown(alive), frame.T
        before = frames.new_zeros(self.columns.known_before, len(alive))
        observed = self.structure.derive(self._read_out(before, frames, shown, generator)) * shown
        state_size = self.spec.state_size
        return torch.cat([frames[:state_size], observed[state_size:]]).T

    def given_next_frame(self, data: Dataset, rows: np.ndarray, generator: torch.Generator) -> GivenOutcomes | None:
        steps = Transitions.of(data, self, deepcopy(self.columns).cpu(), rows)
        if not (asked := steps.logged | self.facts.blind).any():
            return None
        inputs, acting = (torch.from_numpy(part[asked]).to(generator.device) for part in (steps.inputs, steps.acting))
        chunks = []
        for step, agents in zip(inputs.split(CHUNK), acting.split(CHUNK), strict=True):
            # A reward may hang on the sampled ending, so one sample is not its mean.
            found, again = (self._outcome(step.T.contiguous(), agents, generator) for _ in range(2))
            paid = torch.stack([outcome.expected_rewards.double().mean(0) for outcome in (found, again)], 1)
            alive = found.alive | (found.truncated & ~found.alive.any(1, keepdim=True))
            chunks.append((paid, alive, agents & ~found.alive & ~found.truncated))
        rewards, *flags = (torch.cat(parts).cpu().numpy() for parts in zip(*chunks, strict=True))
        return GivenOutcomes(asked, rewards.swapaxes(0, 1), *flags)

    @property
    def summary(self) -> str:
        return f"{self.config.members} members"

    @property
    def static_columns(self) -> np.ndarray:
        return self.structure.static.cpu().numpy()

    @property
    def terminates(self) -> bool:
        return self.facts.terminates

    @property
    def ignores_next_frame(self) -> bool:
        return self.facts.blind

    def _read_out(self, before: Tensor, after: Tensor, shown: Tensor, generator: torch.Generator | None) -> Tensor:
        after = self.structure.derive(after) * shown
        if self.readout is not None:
            wanted = self.readout.targets.column
            tokens, support = self.readout(self.columns.whole(before, after))
            after[wanted] = self.readout.head.sample(tokens, support, shown[wanted], generator)
        return after

    def _outcome(self, step: Tensor, acting: Tensor, generator: torch.Generator | None) -> SampledOutcome:
        """What the whole `step` [columns, batch] pays those `acting` [batch, agents], and who goes on after it."""
        step = step if self.rules is None else torch.cat([step, self.rules(step)])
        wanted, (tokens, support), n_agents = self.outcome.targets.column, self.outcome(step), acting.shape[1]
        always = torch.ones_like(acting.T)
        given = torch.cat([always[:1], always[:1], acting.T, always, ~always])[wanted]
        values = self.outcome.head.sample(tokens, support, given, generator, self.facts.certain)
        limited, member_means = self.outcome.head(tokens, support, values, given).expectations()
        # Row 0 is the sample and the others are the members. With no deaths in the logs, all stay as they are.
        outputs = step.new_zeros(1 + len(member_means), FIRST_AGENT + 3 * n_agents, len(acting))
        outputs[:, FIRST_AGENT + n_agents : -n_agents] = acting.T
        outputs[:, wanted] = torch.cat([values[None], support.constraint + limited])
        own, stays, cut = outputs[:, FIRST_AGENT:].transpose(1, 2).split(n_agents, 2)
        rewards = torch.where(acting, outputs[:, TEAM_REWARD, :, None] if self.facts.shared_reward else own, 0)
        alive = (stays[0] > 0.5) & (outputs[0, ENDED, :, None] < 0.5) & (acting | self.agents_join)
        truncated = acting & ~alive & ((cut[0] > 0.5) | (not self.facts.terminates))
        disagreement = _disagreement(torch.where(given & (support.std > support.slack), member_means / support.std, 0))
        return SampledOutcome(rewards[0], rewards[1:], alive, truncated, disagreement)


def _disagreement(member_means: Tensor) -> Tensor:
    """[members, columns, batch] to [batch]."""
    std = (member_means - member_means.mean(0)).square().mean((0, 1)).sqrt()
    return torch.where(std > ROUNDING, std, 0)
