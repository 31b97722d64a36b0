"""The whole hidden state: an exogenous part that reads nothing else, and a part that the actions move."""

from collections.abc import Mapping, Sequence
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.nn.tables import Tables
from marl_wm_envs.world_model.dynamics.latent.readings import Readings
from marl_wm_envs.world_model.dynamics.latent.runs import Runs, Series
from marl_wm_envs.world_model.dynamics.latent.tape import Tape
from marl_wm_envs.world_model.dynamics.latent.transition import Moved, Transition, joined
from marl_wm_envs.world_model.frames import FrameFormat


class Wiring(Tables):
    """Between frames and standard scores. The sensors are ordered as the blocks read them."""

    readings: Readings
    actions: Scaler
    masks: Tensor  # the columns of a frame's masks that vary
    sources: Tensor  # [frame columns]: each one's place in [the frame before, the sensors, the masks that vary]
    changing: Tensor  # whether agents leave or join
    joining: Tensor
    hints: Tensor  # how many inputs follow the actions, which are zero except in fitting
    confounded: Tensor  # whether randomised actions had other results than deliberate ones


class System(nn.Module):
    """The exogenous part has no inputs. The other's are the step's own, and the exogenous state before and after it."""

    change_std: Tensor  # [state]
    visible: Tensor  # [state]: zero for the hidden exogenous axes, which only serve to forecast the others

    def __init__(self, format: FrameFormat, wiring: Wiring, exogenous: bool) -> None:
        super().__init__()
        self.format, self.wiring, self.parts = format, wiring, nn.ModuleList()
        self.tape: Tape | None = None
        self.register_buffer("visible", torch.ones(0), persistent=False)
        self.changing, self.joining = bool(wiring.changing), bool(wiring.joining)
        self.has_gaps, self.has_exogenous = self.changing or len(wiring.readings.coded) > 0, exogenous
        self.hints = int(wiring.hints)
        self.has_boxes = not all(format.spec.action_counts)

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], prefix: str, format: FrameFormat, members: int) -> Self:
        parts = [name.removesuffix(".gain") for name in sorted(tensors) if name.endswith(".gain")]
        transitions = [Transition.read(tensors, name, members) for name in parts]
        exogenous = bool(transitions) and len(transitions[0].distances.projection) == transitions[0].size
        self = cls(format, Wiring.read(tensors, f"{prefix}.wiring"), exogenous)
        for transition in transitions:
            self.add(transition)
        self.tape = Tape.read(tensors, f"{prefix}.tape") if exogenous else None
        self.register_buffer("change_std", tensors[f"{prefix}.change_std"].clone())
        return self

    def add(self, transition: Transition) -> None:
        hides = self.has_exogenous and not len(self.parts)
        sizes = [(block.model.size, hides * block.hidden) for block in transition.parts]
        self.visible = torch.cat([self.visible, *(torch.arange(size) < size - hidden for size, hidden in sizes)])
        self.parts.append(transition)

    def shown(self, state: Tensor) -> Tensor:
        """`state` [batch, the first axes or all], as the other part and the outcome read it."""
        return state * self.visible[: state.shape[1]] if self.has_exogenous else state

    @property
    def transitions(self) -> list[Transition]:
        return list(cast(Sequence[Transition], self.parts))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.transitions)

    @property
    def is_trial(self) -> bool:
        """Marked rows add a hint for each agent, beside those of the actions."""
        return self.hints > self.wiring.actions.mean.numel()

    def hint_columns(self, first: int) -> slice:
        """Among columns whose inputs start at `first`. They act linearly: a network would take them for actions."""
        return slice(start := first + self.wiring.actions.mean.numel(), start + self.hints)

    def restrict(self, transition: Transition) -> None:
        """Before the part that the actions move is trained. Hints, if there are any, have settled linear effects."""
        transition.network.muted = self.hint_columns(transition.size)
        transition.network.settled = slice(transition.size, self.hint_columns(transition.size).stop * bool(self.hints))

    @property
    def needs_past(self) -> bool:
        return self.has_gaps or not all(block.is_direct for part in self.transitions for block in part.parts)

    def inputs(self, frame: Tensor, alive: Tensor, actions: Tensor) -> Tensor:
        """[batch, inputs]: the encoded `actions`, any hints, who is `alive` if that changes, and `frame`'s gaps."""
        scores = self.wiring.actions(actions)
        parts = [(scores * alive[..., None]).flatten(1), alive.float()] if self.changing else [scores.flatten(1)]
        parts[0] = nn.functional.pad(parts[0], (0, self.hints)) if self.hints else parts[0]
        return joined([*parts, self.wiring.readings.gaps(frame).float()] if len(self.wiring.readings.coded) else parts)

    def forward(self, state: Tensor, inputs: Tensor, generator: torch.Generator | None, told: Tensor) -> Moved:
        """`told` [batch, none or exogenous state + 1] may hold the next exogenous state, and whether to take that."""
        parts = self.transitions
        if not self.has_exogenous:
            return parts[0](state, inputs, generator) if parts else Moved(state, state, state.sum(1), state.sum(1))
        outside, inside = state[:, : parts[0].size], state[:, parts[0].size :]
        first = parts[0](outside, inputs[:, :0], generator)
        first = first._replace(excess=0 * first.excess)  # no policy can have led it astray
        if told.shape[1]:
            after, modelled = torch.where(told[:, -1:] > 0, told[:, :-1], first.state), 1 - told[:, -1]
            first = Moved(after, after, modelled * first.disagreement, first.excess)
        if len(parts) < 2:
            return first
        second = parts[1](inside, torch.cat([inputs, self.shown(outside), self.shown(first.state)], 1), generator)
        states, means, *worst = zip(first, second, strict=True)
        return Moved(joined(states), joined(means), *(torch.maximum(*pair) for pair in worst))

    def whole_step(self, frame: Tensor, steps: Tensor, before: Tensor, after: Tensor, inputs: Tensor) -> Tensor:
        """[batch, columns] for an outcome, starting with the state `after`. Box actions often cost their square."""
        parts = [
            self.shown(after),
            self.shown(after - before) / self.change_std,
            inputs,
            (steps == self.format.spec.horizon - 1).float()[:, None],
        ]
        if self.has_boxes:
            parts.append(inputs[:, : self.wiring.actions.mean.numel()].square())
        return torch.cat([*parts, frame[:, self.wiring.masks].float()] if len(self.wiring.masks) else parts, 1)

    def scores(self, state: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """[batch, sensors], with their noise if there is a `generator`."""
        parts = self.transitions
        states = state.split([part.size for part in parts], 1) if len(parts) > 1 else [state]
        return joined([part.readings(own, generator) for part, own in zip(parts, states, strict=False)] or [state])

    def frame(self, before: Tensor, state: Tensor, shown: Tensor, generator: torch.Generator | None) -> Tensor:
        """The frame that follows `before` [batch, columns], given the flags `shown` [batch, gaps + masks that vary]."""
        wiring, gaps = self.wiring, len(self.wiring.readings.witnesses)
        kept = wiring.readings.usual.expand_as(before) if self.joining else before
        parts = [kept, wiring.readings.written(self.scores(state, generator), shown)]
        return torch.cat([*parts, shown[:, gaps:].to(before)] if len(wiring.masks) else parts, 1)[:, wiring.sources]

    def moved(self, frame: Tensor, change: Tensor) -> Tensor:
        """`frame` [batch, columns] after a `change` [batch, state]. Categories and missing readings stay."""
        readings, frame = self.wiring.readings, frame.clone()
        scores, seen = readings(frame, torch.ones_like(frame).bool())
        scores = scores + self.scores(change) - self.scores(torch.zeros_like(change[:1]))
        seen[:, readings.few_valued] = False
        values = readings.written(scores, readings.gaps(frame))
        frame[:, readings.column] = torch.where(seen, values, frame[:, readings.column])
        return frame

    def series(self, data: Dataset, runs: Runs, hints: Tensor | None = None) -> Series:
        """With the `hints` [steps of the logs, columns], if it is for fitting."""
        format, at, device = self.format, runs.frames, self.format.limits.device
        alive = data.alive[at]
        arrays = (
            format.logged(data, at),
            alive,
            alive | alive[runs.previous],
            data.logged_frames[at, None],
            data.actions[runs.steps],
        )
        frame, acting, present, logged, actions = (torch.from_numpy(array).to(device) for array in arrays)
        scores, seen = self.wiring.readings(frame, format.shown(present) & logged)
        runs = runs._replace(has_gaps=bool((logged & ~seen).any()))
        inputs = self.inputs(frame, acting, format.encode_actions(actions, acting))
        if hints is not None:
            inputs[:, self.hint_columns(0)] = hints[runs.steps]
        return Series(runs, scores, seen, inputs)

    def series_of(self, series: Series, earlier: list[Tensor]) -> Series:
        """As the next part sees it, given the states [moments, their size] of the `earlier` ones."""
        if not earlier:
            return series._replace(inputs=series.inputs[:, :0]) if self.has_exogenous else series
        later = (now := self.shown(earlier[0].float())).clone()
        later[series.runs.before] = now[series.runs.after]
        return series._replace(inputs=torch.cat([series.inputs, now, later], 1))

    def drawn(self, series: Series, moments: np.ndarray, from_start: bool, generator: torch.Generator | None) -> Tensor:
        """[moments, state], from the filter's belief at each. With no `generator`, its mean."""
        means, states = list[Tensor](), [series.readings[moments, :0]]
        for part in self.transitions:
            mean, state = part.drawn(self.series_of(series, means), moments, from_start, generator)
            means, states = [*means, mean], [*states, state]
        return torch.cat(states, 1)

    def first_states(self, frame: Tensor, shown: Tensor, generator: torch.Generator | None) -> Tensor:
        """[batch, state] at the start of an episode, from what is `shown` of `frame` [batch, columns]."""
        (scores, seen), each = self.wiring.readings(frame, shown), np.arange(len(frame))
        runs = Runs(each, each, each, 0 * each, each, [[len(each)]], not seen.all())
        return self.drawn(Series(runs, scores, seen, scores[:, :0]), each, True, generator)
