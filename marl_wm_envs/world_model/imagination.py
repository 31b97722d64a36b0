"""Starts and steps batches of imagined episodes. Both environments and all rollouts run on this."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from marl_wm_envs._accelerate import Fused
from marl_wm_envs.core.entities import state_entities
from marl_wm_envs.core.errors import ConfigError, check_counts, check_range
from marl_wm_envs.core.rendering import Renderer
from marl_wm_envs.core.spaces import flatten
from marl_wm_envs.core.spec import TaskSpec, check_horizon, check_shapes
from marl_wm_envs.data.dataset import Dataset, LoggedStep
from marl_wm_envs.data.recoding import recoded
from marl_wm_envs.nn.settings import own_settings
from marl_wm_envs.world_model.dynamics.base import Dynamics, Prediction
from marl_wm_envs.world_model.frames import ModelState
from marl_wm_envs.world_model.provenance import Provenance

Start = LoggedStep | ArrayLike | None
"""A logged step, a state, or None for a random logged start."""
StepFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], ArrayLike]
"""Called with a state, the joint action and the next state."""


@dataclass(frozen=True, kw_only=True)
class StepRules:
    """The options of the environments. The two functions take batches."""

    pessimism: float | None = None
    max_uncertainty: float | None = None
    reward_fn: StepFunction | None = None
    termination_fn: StepFunction | None = None
    horizon: int | None = None

    def __post_init__(self) -> None:
        if self.pessimism is not None:
            check_range(0, pessimism=self.pessimism)
        if self.max_uncertainty is not None:
            check_range(0, 1, max_uncertainty=self.max_uncertainty)
        check_horizon(horizon=self.horizon)
        for name in ("reward_fn", "termination_fn"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ConfigError(f"{name} must be a function of (state, actions, next_state)")


class Step(NamedTuple):
    state: ModelState
    rewards: Tensor  # [batch, agents]
    terminated: Tensor  # [batch, agents]
    left: Tensor  # [batch, agents]: truncated on its own, whether or not the others go on
    cut: Tensor  # [batch]: the episode would go on, but time is up or the model is too unsure
    uncertainty: Tensor  # [batch]

    @property
    def truncated(self) -> Tensor:
        """[batch, agents]"""
        return self.left | (self.cut[:, None] & self.state.alive)

    @property
    def over(self) -> Tensor:
        """[batch]"""
        return self.cut | ~self.state.alive.any(1)


class Stepper:
    """The part of a step that no option changes. A model has one, which all its environments share."""

    def __init__(self, dynamics: Dynamics, provenance: Provenance) -> None:
        self.dynamics, self.provenance, self.has_trips = dynamics, provenance, provenance.trips.exist
        self.step: Callable[..., tuple[Step, Tensor]] = Fused(self._step) if dynamics.accelerated else self._step
        self.uncertainty: Callable[..., Tensor] = (
            Fused(self._uncertainty) if dynamics.accelerated else self._uncertainty
        )

    def _uncertainty(self, state: ModelState, actions: Tensor) -> Tensor:
        """[batch]: that of a step with no chance in it."""
        encoded = self.dynamics.format.encode_actions(actions, state.alive)
        return self.provenance.uncertainty(*self._predict(state, encoded, None))

    def _predict(
        self, state: ModelState, encoded: Tensor, generator: torch.Generator | None
    ) -> tuple[Prediction, Tensor]:
        """With how far the episode has then strayed, [batch]."""
        excess = self.provenance.support.excess(self.dynamics.format, state.frame, state.alive, encoded)
        found = self.dynamics.predict_encoded(state, encoded, generator)
        return found, self.provenance.strayed(state, excess, found)

    def _step(self, state: ModelState, actions: Tensor, generator: torch.Generator) -> tuple[Step, Tensor]:
        """The step with no time limit, and the lowest rewards [batch, agents] that a member expects."""
        encoded = self.dynamics.format.encode_actions(actions, state.alive)
        found, strayed = self._predict(state, encoded, generator)
        if self.has_trips:
            found = self.provenance.trips.applied(self.dynamics.format, state.alive, found)
        unmet = self.provenance.preconditions.unmet(self.dynamics.format, state.frame, encoded)
        assert found.truncated is not None
        after = ModelState(found.frame, found.alive, state.steps + 1, found.memory, strayed)
        lowest = rewards = self.provenance.supported(found.rewards, state.steps, strayed, unmet) * state.alive
        terminated, cut = state.alive & ~found.alive & ~found.truncated, (found.truncated & found.alive).any(1)
        if found.member_rewards is not None:
            relative = (found.member_rewards - found.member_rewards[0]) * state.alive
            lowest = lowest + relative.amin(0) - relative.mean(0)
        uncertainty = self.provenance.uncertainty(found, strayed)
        return Step(after, rewards, terminated, found.truncated, cut, uncertainty), lowest


class Imagination:
    def __init__(self, stepper: Stepper, rules: StepRules, seed: int | None) -> None:
        self.dynamics, self.provenance, self.rules = stepper.dynamics, stepper.provenance, rules
        self.format, self.spec, self._stepper = self.dynamics.format, self.dynamics.spec, stepper
        self.horizon = rules.horizon or self.spec.horizon
        self.device = self.provenance.start_frames.device
        self.generator = torch.Generator(self.device)
        self.seed(seed)

    @property
    def served_spec(self) -> TaskSpec:
        return replace(self.spec, horizon=self.horizon)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.spec, self.provenance.typical_frames.cpu().numpy())

    def seed(self, seed: int | None) -> None:
        check_counts(0, seed=0 if seed is None else seed)
        self.generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]))

    @own_settings()
    def start(self, start: Start, count: int) -> ModelState:
        """`count` episodes about to begin. A state may also be one for each, [count, features]."""
        if isinstance(start, LoggedStep):
            return self.logged(start.dataset, np.full(count, start.dataset.first_steps[start.episode] + start.step))
        known = self.provenance
        picks = torch.randint(len(known.start_frames), (count,), generator=self.generator, device=self.device)
        frames, alive = known.start_frames[picks], known.start_alive[picks]
        if start is not None:
            frames[:, : self.spec.state_size] = self._states(start, count)
            alive = self._present(frames, alive)
            frames = self.dynamics.show(frames, alive, self.generator)
        return self.dynamics.start(frames, alive, self.generator)

    @own_settings()
    def logged(self, data: Dataset, rows: np.ndarray) -> ModelState:
        """The model states before the steps `rows` of the logs."""
        self.check_fits(data := recoded(data, self.spec))
        return self.dynamics.logged_states(data, rows, self.generator)

    def check_fits(self, data: Dataset) -> None:
        check_shapes(data.spec, "the dataset", self.spec, "the model")

    def step(self, state: ModelState, actions: Tensor, timed: bool = True) -> Step:
        """Take checked `actions` [batch, agents, ...]. Unless `timed`, there is no time limit."""
        rules, acting = self.rules, state.alive
        step, lowest = self._stepper.step(self.dynamics.prepared(state), actions, generator=self.generator)
        after, rewards, ended, left, cut, uncertainty = step
        if rules.reward_fn is not None:
            rewards = torch.where(acting, self._ask("reward_fn", state, actions, after), 0)
        elif rules.pessimism is not None:
            rewards = lowest
        if rules.pessimism:
            rewards = rewards - rules.pessimism * self.provenance.reward_std * uncertainty[:, None] * acting
        if rules.termination_fn is not None:
            # The function decides the team's ending. Single deaths that the model sampled still stand.
            alive = torch.where(after.alive.any(1, keepdim=True), after.alive, acting)
            goes_on = self._ask("termination_fn", state, actions, after) == 0
            left, alive = left & goes_on, alive & goes_on
            after = after._replace(alive=alive | (left & ~alive.any(1, keepdim=True)))
            ended, cut = acting & ~after.alive & ~left, (left & after.alive).any(1)

        cut = cut | (after.steps >= (self.horizon if timed else math.inf))
        if rules.max_uncertainty is not None:
            cut |= uncertainty > rules.max_uncertainty
        return Step(after, rewards, ended, left, cut, uncertainty)

    def _ask(self, name: str, state: ModelState, actions: Tensor, after: ModelState) -> Tensor:
        """[batch, agents], from a user's function that answers for the team or for each agent."""
        states, next_states = (self.format.states(s.frame).cpu().numpy() for s in (state, after))
        given = getattr(self.rules, name)(states, actions.cpu().numpy().copy(), next_states)
        try:
            answer = np.asarray(given, self.spec.dtype)
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"{name} must give numbers, the team's or one for each agent in order: {error}"
            ) from error
        if answer.shape not in (state.alive.shape, state.alive.shape[:1]):
            raise ConfigError(
                f"{name} must give one value for the team, or one for each of the {self.spec.n_agents} agents, "
                f"but gave shape {answer.shape} for a batch of {len(states)}"
            )
        if not np.isfinite(answer).all():
            raise ConfigError(f"{name} gave NaN or an infinite value")
        return torch.tensor(answer, device=self.device).reshape(len(states), -1).expand_as(state.alive)

    def _states(self, given: Any, count: int) -> Tensor:
        """[1 or count, features]"""
        spec, given = self.spec, given.cpu().numpy() if isinstance(given, Tensor) else given
        try:
            many = np.shape(given) == (count, spec.state_size)
            rows = np.array(given, spec.dtype) if many else flatten(spec.state_space, given, spec.dtype)[None]
            states = torch.tensor(rows)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise ConfigError(
                f"a start must be None, a logged step from Dataset.at, or a state of {spec.state_size} numbers: {error}"
            ) from error
        low, high = self.format.limits[:, : spec.state_size].cpu()
        if (outside := ~(states.isfinite() & (states >= low) & (states <= high))).any():
            row, column = outside.nonzero()[0].tolist()
            allowed = f"a finite number from {low[column]:g} to {high[column]:g}"
            raise ConfigError(f"state[{column}] is {states[row, column]:g}, not {allowed}")
        return states.to(self.device)

    def _present(self, frames: Tensor, alive: Tensor) -> Tensor:
        """[batch, agents]: who is alive in given states, as far as the Layout's presence tells."""
        for index, entity in enumerate(state_entities(self.spec)[: self.spec.n_agents]):
            if entity.presence is not None and entity.presence < self.spec.state_size:
                alive[:, index] = frames[:, entity.presence] != 0
        if not alive.any(1).all():
            raise ConfigError("no agent is present in the given state")
        return alive
