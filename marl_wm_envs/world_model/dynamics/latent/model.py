"""One imagined step: the hidden state moves, the outcome pays for it, and the sensors read it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.core.errors import DivergenceError
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.base import Dynamics, GivenOutcomes, Prediction
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.latent.adapting import adapt_parts
from marl_wm_envs.world_model.dynamics.latent.calibration import calibrate
from marl_wm_envs.world_model.dynamics.latent.fitting import fit_parts
from marl_wm_envs.world_model.dynamics.latent.outcome import Outcome
from marl_wm_envs.world_model.dynamics.latent.recall import Recall
from marl_wm_envs.world_model.dynamics.latent.runs import Runs
from marl_wm_envs.world_model.dynamics.latent.starts import start_moves
from marl_wm_envs.world_model.dynamics.latent.system import System
from marl_wm_envs.world_model.dynamics.latent.transition import joined
from marl_wm_envs.world_model.frames import ModelState

# The filter starts at a multiple of this many steps, at least as many before a logged step, so that steps share it.
WINDOW = 64
CHUNK = 4096
NOISY = 1e-3  # in standard scores


class SampledOutcome(NamedTuple):
    rewards: Tensor  # [batch, agents]
    member_rewards: Tensor  # [members, batch, agents]
    alive: Tensor  # [batch, agents]
    truncated: Tensor | None  # [batch, agents]
    shown: Tensor  # [batch, gaps + masks that vary]
    disagreement: Tensor  # [batch]


class Latent(Dynamics[WorldModelConfig]):
    """Its memory is the hidden state, drawn at first from a Kalman filter's belief.

    After that come what `Recall` keeps and the place on the `Tape`, if it has those.
    """

    config_type = WorldModelConfig
    accelerated = True
    insists = False  # that hints matter, without a test

    def fit(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        checked = held_out if len(held_out) else training
        try:
            self.system, self.outcome, self.recall = fit_parts(self, data, training, checked, trainer.within("latent"))
        except torch.linalg.LinAlgError as error:
            raise DivergenceError("the latent model's filter diverged: pass dynamics='ensemble'") from error
        calibrate(self, self.system, data, checked)

    def adapt(self, data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
        checked = held_out if len(held_out) else training
        adapt_parts(self, data, training, checked, trainer.within("adapted"))
        # The networks have learned the new noise. Bands on a few drifted episodes would inflate it.
        calibrate(self, self.system, data, checked, noise=False)

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.system = System.read(tensors, "system", self.format, self.config.members)
        self.outcome = Outcome.read(tensors, "outcome", self.config.members)
        self.recall = Recall.read(tensors, "recall") if "recall.scale.mean" in tensors else None

    def initial(self, frame: Tensor) -> Tensor:
        return self.start(frame, torch.ones(len(frame), self.spec.n_agents, device=frame.device) > 0).memory

    @torch.no_grad()
    def start(self, frame: Tensor, alive: Tensor, generator: torch.Generator | None = None) -> ModelState:
        return self._first(frame, alive, self.format.shown(alive), generator)

    def _first(self, frame: Tensor, alive: Tensor, shown: Tensor, generator: torch.Generator | None) -> ModelState:
        memory = (believed := partial(self.system.first_states, frame, shown))(generator)
        if self.recall is not None:
            memory = nn.functional.pad(memory, (0, self.recall.size))
        return ModelState.of(
            frame, alive, alive.new_zeros(len(alive)).long(), self._placed(memory, believed, generator)
        )

    def _placed(self, memory: Tensor, believed: Callable[..., Tensor], generator: torch.Generator | None) -> Tensor:
        """The tape holds the filter's means, which `believed` gives without a generator."""
        if (tape := self.system.tape) is None:
            return memory
        places = memory.new_zeros(len(memory))
        if generator is not None:
            places = tape.find(believed(None)[:, : tape.states.shape[1]], self.system.visible, generator)
        return torch.cat([memory, places[:, None].float()], 1)

    @torch.no_grad()
    def logged_states(self, data: Dataset, rows: np.ndarray, generator: torch.Generator | None = None) -> ModelState:
        now, ages, device = data.step_frames[rows], data.step_ages[rows], self.format.limits.device
        arrays = self.format.logged(data, now), data.alive[now], ages
        frame, alive, steps = (torch.from_numpy(array).to(device) for array in arrays)
        memory = (believed := partial(self._believed, data, rows, 0))(generator)
        if self.recall is not None:
            memory = torch.cat([memory, self.recall.logged(self.system, data, rows)], 1)
        return ModelState.of(frame, alive, steps, self._placed(memory, believed, generator))

    def step(self, state: ModelState, actions: Tensor, generator: torch.Generator | None) -> Prediction:
        """With no `generator`, it takes what is likeliest."""
        system, inputs = self.system, self.system.inputs(state.frame, state.alive, actions)
        size, told = self._remembered, self._remembered + system.has_exogenous
        moved = system(state.memory[:, : system.size], inputs, generator, state.memory[:, told:])
        found = self._outcome(state, moved.state, inputs, generator)
        recalled = [] if self.recall is None else [self.recall(system, found.rewards, state.alive, actions)]
        memory = joined([moved.state, *recalled, *[state.memory[:, size:told]] * system.has_exogenous])
        return Prediction(
            system.frame(state.frame, moved.state, found.shown, generator),
            found.rewards,
            found.alive,
            memory,
            moved.disagreement,
            found.truncated,
            None if generator is None else system.frame(state.frame, moved.expected, found.shown, None),
            found.member_rewards,
            found.disagreement,
            moved.excess,
        )

    @torch.no_grad()
    def show(self, frame: Tensor, alive: Tensor, generator: torch.Generator) -> Tensor:
        is_state = torch.arange(self.frame_size, device=frame.device) < self.spec.state_size
        shown, system = self.format.shown(alive), self.system
        state = self._first(frame, alive, shown & is_state, generator)
        hidden = state.memory[:, : system.size]
        idle = system.inputs(frame, alive, frame.new_zeros(*alive.shape, self.action_width))
        flags = self._outcome(state, hidden, idle, generator).shown
        return torch.where(
            is_state, frame, self.format.within_spaces(system.frame(frame, hidden, flags, generator)) * shown
        )

    @torch.no_grad()
    def given_next_frame(self, data: Dataset, rows: np.ndarray, generator: torch.Generator) -> GivenOutcomes | None:
        if not (asked := data.logged_frames[data.step_frames[rows] + 1]).any():
            return None
        chunks = []
        for chunk in np.split(rows[asked], range(CHUNK, asked.sum(), CHUNK)):
            state, after = self.logged_states(data, chunk), self._believed(data, chunk, 1, None)
            actions = self.format.encode_actions(torch.from_numpy(data.actions[chunk]).to(after.device), state.alive)
            inputs = self.system.inputs(state.frame, state.alive, actions)
            # A reward may hang on the sampled ending, so one sample is not its mean.
            found, again = (self._outcome(state, after, inputs, generator) for _ in range(2))
            paid = torch.stack([outcome.member_rewards.double().mean(0) for outcome in (found, again)], 1)
            cut = torch.zeros_like(found.alive) if found.truncated is None else found.truncated
            alive = found.alive | (cut & ~found.alive.any(1, keepdim=True))
            chunks.append((paid, alive, state.alive & ~found.alive & ~cut))
        rewards, *flags = (torch.cat(parts).cpu().numpy() for parts in zip(*chunks, strict=True))
        return GivenOutcomes(asked, rewards.swapaxes(0, 1), *flags)

    @torch.no_grad()
    def varied_starts(self, frames: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        if (moves := start_moves(self.system.first_states(frames, self.format.shown(alive), None).cpu())) is None:
            return frames, alive
        if self.system.tape is not None:
            moves[..., : self.system.tape.states.shape[1]] = 0
        frames, alive = frames.repeat(len(moves), 1), alive.repeat(len(moves), 1)
        moved = self.system.moved(frames, moves.flatten(0, 1).to(frames.device))
        return self.format.within_spaces(moved) * self.format.shown(alive), alive

    @torch.no_grad()
    def exogenous_states(self, data: Dataset) -> Tensor | None:
        if not self.system.has_exogenous:
            return None
        return self._believed(data, np.arange(data.n_transitions), 1, None)[:, : self.system.transitions[0].size]

    def told_exogenous(self, state: ModelState, known: Tensor, where: Tensor) -> ModelState:
        return self._told(state, torch.zeros_like(where), known, where)

    def prepared(self, state: ModelState) -> ModelState:
        if (tape := self.system.tape) is None or state.memory.shape[1] > self._remembered + 1:
            return state
        places = tape.following[state.memory[:, -1].long()]
        return self._told(state, places, tape.states[places], places > 0)

    def _told(self, state: ModelState, places: Tensor, known: Tensor, where: Tensor) -> ModelState:
        parts = [state.memory[:, :-1], places[:, None].float(), known, where[:, None].float()]
        return state._replace(memory=torch.cat(parts, 1))

    @property
    def _remembered(self) -> int:
        return self.system.size + (0 if self.recall is None else self.recall.size)

    @property
    def exogenous_columns(self) -> np.ndarray:
        count = sum(
            len(block.sensors) for part in self.system.transitions[: self.system.has_exogenous] for block in part.parts
        )
        return self.system.wiring.readings.column[:count].cpu().numpy()

    @property
    def uses_hints(self) -> bool:
        return bool(self.system.hints and (self.system.is_trial or self.system.needs_past))

    @property
    def refit_type(self) -> type[Dynamics]:
        return Hinted if (self.confounded if self.system.is_trial else self.uses_hints) else type(self)

    @property
    def confounded(self) -> bool:
        return bool(self.system.wiring.confounded)

    @property
    def summary(self) -> str:
        return f"{self.config.members} members"

    @property
    def description(self) -> str:
        blocks = [block for part in self.system.transitions for block in part.parts]
        noisy = sum(int((block.sensor_std > NOISY).sum()) for block in blocks)
        hidden = sum(block.hidden for block in blocks)
        hints = ", effects taken from exploratory actions" if self.uses_hints else ""
        return f"Latent, {self.system.size} states ({hidden} hidden), {noisy} noisy features{hints}"

    @property
    def sensor_noise(self) -> np.ndarray:
        """[frame_size]: the standard deviation of each feature's noise, in its own units."""
        readings, found = self.system.wiring.readings, np.zeros(self.frame_size)
        scores = [block.sensor_std for part in self.system.transitions for block in part.parts]
        found[readings.column.cpu().numpy()] = (torch.cat([readings.scale.std[:0], *scores]) * readings.scale.std).cpu()
        return found

    @property
    def static_columns(self) -> np.ndarray:
        return (self.system.wiring.sources < self.frame_size).cpu().numpy()

    def _believed(self, data: Dataset, rows: np.ndarray, ahead: int, generator: torch.Generator | None) -> Tensor:
        """[rows, state], from the past of each of the steps `rows`, which takes in `ahead` frames more."""
        ages = data.step_ages[rows]
        back = ages - (ages // WINDOW - 1).clip(0) * WINDOW if self.system.needs_past else np.zeros_like(ages)
        states = torch.zeros(len(rows), self.system.size, device=self.format.limits.device)
        for from_start in np.unique(back == ages):
            asked = np.flatnonzero((back == ages) == from_start)
            first, run = np.unique((rows - back)[asked], return_inverse=True)
            np.maximum.at(lengths := np.zeros(len(first), int), run, back[asked] + ahead)
            runs = Runs.of(data, first, lengths, self.system.has_gaps)
            moments = np.lexsort((runs.ages, runs.run))[
                (np.cumsum(lengths + 1) - lengths - 1)[run] + back[asked] + ahead
            ]
            states[asked] = self.system.drawn(self.system.series(data, runs), moments, from_start, generator)
        return states

    def _outcome(
        self, state: ModelState, after: Tensor, inputs: Tensor, generator: torch.Generator | None
    ) -> SampledOutcome:
        """The flags are the team's ending, who is absent and who was truncated, if any leave, then what is shown."""
        acting, agents, outcome = state.alive, self.spec.n_agents, self.outcome
        step = self.system.whole_step(state.frame, state.steps, state.memory[:, : after.shape[1]], after, inputs)
        recalled = state.memory[:, after.shape[1] : self._remembered]
        outputs = outcome(step if self.recall is None else torch.cat([step, recalled], 1))
        flags, alive, truncated, last, variance = acting[:, :0], acting, None, None, None
        if outcome.flags:
            chances = outputs[..., : outcome.flags].sigmoid()
            mean = outputs[..., : outcome.flags].mean(0).sigmoid()
            flags = mean > (
                0.5 if generator is None else torch.rand(mean.shape, generator=generator, device=mean.device)
            )
            variance = (chances - mean).square().mean((0, 2))
        if self.agents_leave or self.agents_join:
            ended, absent, cut, flags = flags.split([1, agents, agents, flags.shape[1] - 1 - 2 * agents], 1)
            alive = ~ended & ~absent & (acting | self.agents_join)
            truncated, last = acting & ~alive & cut, ~alive
            if outcome.shape[1] < agents:
                last = ~alive.any(1, keepdim=True)
        rewards, members = outcome.pay(outputs, last, generator)
        spread = ((members - members.mean(0)) / outcome.rewards.std).square().mean((0, 2)).float()
        disagreement = (spread if variance is None else spread + variance).sqrt()
        return SampledOutcome(
            rewards.expand(-1, agents), members.expand(-1, -1, agents), alive, truncated, flags, disagreement
        )


class Hinted(Latent):
    """For a part of some logs, in which the hints that all of them showed may be too faint to find."""

    insists = True
