"""The order in which a latent model is fitted: its linear parts, the distances that matter, and then its networks."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.latent.block import Block
from marl_wm_envs.world_model.dynamics.latent.distances import Distance, Distances
from marl_wm_envs.world_model.dynamics.latent.hints import has_trial, hints_matter, identify_beside, logged_hints
from marl_wm_envs.world_model.dynamics.latent.identification import identify
from marl_wm_envs.world_model.dynamics.latent.learning import learn, surprises
from marl_wm_envs.world_model.dynamics.latent.logged import logged_outcomes
from marl_wm_envs.world_model.dynamics.latent.outcome import Logged, Outcome
from marl_wm_envs.world_model.dynamics.latent.recall import Recall
from marl_wm_envs.world_model.dynamics.latent.runs import Runs, Series
from marl_wm_envs.world_model.dynamics.latent.search import MOST_ROWS, Search
from marl_wm_envs.world_model.dynamics.latent.stores import Stores
from marl_wm_envs.world_model.dynamics.latent.system import System
from marl_wm_envs.world_model.dynamics.latent.tape import Tape
from marl_wm_envs.world_model.dynamics.latent.transition import Transition
from marl_wm_envs.world_model.dynamics.latent.wiring import wired

if TYPE_CHECKING:
    from marl_wm_envs.world_model.dynamics.latent.model import Latent

MOST_STEPS, MOST_CELLS = 200_000, 20_000_000
LINEAR_STEPS, FEWEST_LINEAR_STEPS, MOST_TESTED = 12_000, 2000, 20_000
UPDATES_PER_ITERATION, MOST_ITERATIONS = 50, 80
LEAST_CHANGE, JITTER = 0.05, 0.02  # in standard scores
FEWEST_EVENTS, MOST_PUSHED = 10, 128
# A reward that leans on the last one can drift. It may where the state leaves this share of its variance, and the last
# reward cuts that to this share.
POORLY_EXPLAINED, WORTH_RECALLING = 0.1, 0.7


class Sides(NamedTuple):
    training: Series
    held_out: Series
    linear: Series  # the fewer training runs that are enough for a linear model


def fit_parts(
    model: "Latent", data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer
) -> tuple[System, Outcome, Recall | None]:
    config, most = model.config, min(MOST_STEPS, MOST_CELLS // model.frame_size)
    system, groups = wired(model, data, runs := Runs.cut(data, training, False, most))
    hints, is_trial = logged_hints(data, config.updates, trainer), has_trial(data)
    if hints is not None:
        tested = system.series(data, Runs.cut(data, training, False, MOST_TESTED))
        rewards = torch.from_numpy(data.rewards / (data.rewards[training].std() or 1)) if is_trial else None
        if (matter := model.insists or hints_matter(tested, hints.columns, rewards, trainer)) or is_trial:
            system, groups = wired(model, data, runs, hints.columns.shape[1], matter and is_trial)
    columns, usual = hints if hints is not None and system.hints else (None, None)
    count = sum(map(len, groups))
    few = max(LINEAR_STEPS // max(count, 1 + 2 * system.has_gaps), FEWEST_LINEAR_STEPS)
    limits = (training, most), (held_out, most // 8), (training, few)
    sides = Sides(*(system.series(data, Runs.cut(data, rows, system.has_gaps, size), columns) for rows, size in limits))
    iterations = min(config.updates // UPDATES_PER_ITERATION, MOST_ITERATIONS // (1 if count < 3 else 4))

    states, causes = [list[Tensor]() for _ in sides], None
    for index, group in enumerate(groups):
        own = Sides(*(system.series_of(series, earlier) for series, earlier in zip(sides, states, strict=True)))
        is_acted_on = index > 0 or not system.has_exogenous
        blocks = [_block(system, *part, own, iterations, usual if is_acted_on else None) for part in group]
        is_seen = not system.has_gaps and all(block.is_direct for block in blocks)
        if is_acted_on and system.hints and is_seen and not is_trial:
            # Nothing is hidden that a logger could have seen, so the hints only stood in for a curved effect.
            for series in (*sides, *own):
                series.inputs[:, system.hint_columns(0)] = 0
            blocks = [_block(system, *part, own, iterations, None) for part in group]
        smoothed, *targets = surprises(blocks, own.training)
        inputs = torch.cat([smoothed, own.training.inputs], 1)[own.training.runs.before]
        # For now it only reads its sensors out, so that distances can be measured.
        stores, steps = Stores.none(inputs.shape[1]), own.training.runs
        system.add(Transition(blocks, _no_distances(inputs), stores, config.members))
        pushes, frames_of = list[Distance](), partial(_frames_before, system)
        if is_acted_on:
            causes = _causes(model, system, data, sides.training, torch.cat([*states[0], smoothed], 1))
            pushes = _pushes(system, inputs, targets, steps, causes)
            rows = _sample(len(inputs))
            stores = Stores.fit(inputs[rows], smoothed[steps.after[rows]], _fold(steps, rows))
        distances = (
            Distances.fit(pushes, inputs[_sample(len(inputs))], frames_of, True) if pushes else _no_distances(inputs)
        )
        system.parts[-1] = transition = Transition(blocks, distances, stores, config.members)
        if is_acted_on:
            system.restrict(transition)
        del inputs, targets, smoothed
        name = "dynamics" if is_acted_on else "exogenous"
        learn(name, transition, own.training, own.held_out, config, trainer)
        for earlier, series in zip(states, own, strict=True):
            earlier.append(states_in(transition, series, index + 1 == len(groups)))

    wholes = [torch.cat([series.readings[:, :0], *parts], 1) for series, parts in zip(sides, states, strict=True)]
    if causes is None:
        causes = _causes(model, system, data, sides.training, wholes[0])
    logged = [logged_outcomes(model, system, data, *pair) for pair in zip(sides[:2], wholes, strict=False)]

    if system.has_exogenous:
        system.tape = Tape.of(states[0][0], sides.training.runs, system.visible)
        outer = system.visible * (torch.arange(system.size) < system.transitions[0].size)
        where = torch.nn.functional.pad(outer.repeat(2), (0, logged[0].inputs.shape[1] - 2 * system.size))
        logged = [steps._replace(inputs=_jittered(steps.inputs, where)) for steps in logged]

    def outcome_of(name: str, steps: Logged, held: Logged) -> tuple[Outcome, float]:
        distances = Distances.fit(causes, steps.inputs[_sample(len(steps.inputs))], partial(_frames, system), False)
        outcome = Outcome.fit(name, steps, held, distances, config, trainer)
        return outcome, outcome.unexplained(held)

    outcome, error = outcome_of("rewards", *logged)
    if error > POORLY_EXPLAINED:
        recall = Recall.fit(data, training)
        logged = [recalling(recall, system, data, *pair) for pair in zip(logged, sides, strict=False)]
        with_recall, remaining = outcome_of("recalled-rewards", *logged)
        if remaining < WORTH_RECALLING * error:
            return system, with_recall, recall
    return system, outcome, None


def states_in(transition: Transition, series: Series, is_last: bool) -> Tensor:
    """[moments, state]. The next part reads filtered ones, as it will in a rollout, and the outcome smoothed ones."""
    filtered, offsets = transition.states(series)
    return surprises(transition.parts, series, offsets)[0] if is_last else filtered.float()


def recalling(recall: Recall, system: System, data: Dataset, steps: Logged, series: Series) -> Logged:
    recalled = recall.logged(system, data, series.runs.steps[series.runs.before])
    return steps._replace(inputs=torch.cat([steps.inputs, recalled], 1))


def _block(system: System, sensors: Tensor, owner: int, sides: Sides, iterations: int, usual: Tensor | None) -> Block:
    """One that an agent owns is moved linearly by that agent's actions alone. The network adds the rest."""
    inputs, (agents, width) = torch.arange(sides.training.inputs.shape[1]), system.wiring.actions.mean.shape
    if owner >= 0:
        inputs = inputs[(inputs // width % agents == owner) | (inputs >= agents * width * (1 + bool(system.hints)))]
    if outside := 2 * system.size * (len(inputs) > 0):
        scales = torch.cat([torch.zeros(sides.linear.inputs.shape[1] - outside), system.visible, system.visible])
        sides = sides._replace(linear=sides.linear._replace(inputs=_jittered(sides.linear.inputs, scales)))
    training, held_out, linear = (series.part(sensors, inputs) for series in sides)
    if usual is not None:
        found = identify_beside(usual[:, inputs[inputs < agents * width]], linear, held_out, iterations)
        return Block.fit(sensors, inputs, found, training, outside)
    # An exogenous reading is taken at its word, since what it drives, such as a bill, often follows it exactly.
    found = identify(linear, held_out, iterations, noisy=len(inputs) > 0)
    return Block.fit(sensors, inputs, found, training, outside)


def _jittered(inputs: Tensor, where: Tensor) -> Tensor:
    """It acts as a ridge. Exogenous features nearly repeat each other, and would get huge weights that cancel."""
    return inputs + JITTER * where * torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0))


def _causes(
    model: Dynamics[WorldModelConfig], system: System, data: Dataset, series: Series, states: Tensor
) -> list[Distance]:
    """The distances that rewards and endings depend on. It also sets the unit of a change of the state."""
    runs, rows = series.runs, _sample(len(series.runs.after))
    changes = states[runs.after] - states[runs.before]
    system.register_buffer("change_std", changes.square().mean(0).sqrt().clamp(min=LEAST_CHANGE))
    steps = logged_outcomes(model, system, data, series, states)
    steps = steps._replace(inputs=steps.inputs[rows])  # wide logs have no room for both
    search = Search(model.format, _frames(system, steps.inputs), steps.inputs, _fold(runs, rows))
    rewards = torch.from_numpy(steps.rewards[rows]).double()
    found = search.distances(((rewards - rewards.mean(0)) / rewards.std(0, correction=0).clamp(min=1e-300)).float())
    if model.agents_leave and (leaves := torch.from_numpy(steps.paid[rows, -1])).any(1).sum() >= FEWEST_EVENTS:
        found += search.distances(leaves.float())
    return list(dict.fromkeys(found))


def _pushes(
    system: System, inputs: Tensor, targets: Sequence[Tensor], runs: Runs, causes: list[Distance]
) -> list[Distance]:
    """The offsets along which the state is pushed, such as those between bodies that collide."""
    rows = _sample(len(inputs))
    surprised, scores = targets[0][rows], targets[1][rows] * targets[0][rows]
    if not scores.any():
        return []
    size = surprised.float() if not surprised.all() else scores.square().mean(1, keepdim=True).sqrt()
    scores = scores[:, _sample(scores.shape[1])[:MOST_PUSHED]] if scores.shape[1] > MOST_PUSHED else scores
    search = Search(system.format, _frames_before(system, inputs := inputs[rows]), inputs, _fold(runs, rows))
    return search.pushes(scores, [*search.distances(size), *causes])


def _frames(system: System, inputs: Tensor) -> np.ndarray:
    """Denoised frames [rows, columns] in float64, from `inputs` [rows, columns] that start with the whole state."""
    readings = system.wiring.readings
    frames = readings.usual.double().repeat(len(inputs), 1)
    frames[:, readings.column] = (
        readings.scale.mean + readings.scale.std * system.scores(inputs[:, : system.size]).double()
    )
    return frames.numpy()


def _frames_before(system: System, inputs: Tensor) -> np.ndarray:
    """The same from the last part's [its state, the step's inputs, the exogenous state before and after the step]."""
    own, other = system.transitions[-1].size, system.size - system.transitions[-1].size
    end = inputs.shape[1] - other
    return _frames(system, torch.cat([inputs[:, end - other : end], inputs[:, :own]], 1))


def _no_distances(inputs: Tensor) -> Distances:
    return Distances.fit([], inputs[:1], Tensor.numpy, True)


def _sample(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:MOST_ROWS]


def _fold(runs: Runs, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(runs.run[runs.after[rows]] % 2 == 0)
