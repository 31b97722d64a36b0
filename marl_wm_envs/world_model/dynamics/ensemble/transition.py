"""Wires the first predictor: from the model state and the actions to the next state."""

from collections.abc import Hashable

import numpy as np

from marl_wm_envs.nn.encoder import EncoderSize, EntityInputs
from marl_wm_envs.nn.features import Token
from marl_wm_envs.world_model.dynamics.ensemble.logged_steps import Transitions, sampled
from marl_wm_envs.world_model.dynamics.ensemble.predictor import Predictor
from marl_wm_envs.world_model.dynamics.ensemble.step_columns import StepColumns
from marl_wm_envs.world_model.dynamics.ensemble.structure import Structure
from marl_wm_envs.world_model.dynamics.ensemble.targets import Target, Targets


def build_transition(
    columns: StepColumns, structure: Structure, steps: Transitions, rounding: np.ndarray, size: EncoderSize
) -> Predictor | None:
    """None if constraints give the whole state."""
    spec, learned = columns.format.spec, structure.learned
    tokens, targets = [], []
    for index, entity in enumerate(columns.entities):
        inputs: dict[Hashable, int] = {
            (feature, lag): frame[column]
            for lag, frame in enumerate(columns.frames)
            for feature, column in entity.columns.items()
        }
        inputs |= columns.action_inputs(index)
        # The state of a task with no Layout belongs to nobody, and anyone's action may move it.
        regressors = [*inputs.values(), *(columns.actions.ravel() if entity.name is None else ())]
        if index < spec.n_agents:
            inputs["alive"] = columns.alive[index]
        tokens.append(Token(entity.kind, inputs))
        targets += [
            Target(column, index, (entity.kind, feature), column, columns.lately_aimed_at[index], regressors)
            for feature, column in entity.columns.items()
            if column < spec.state_size and learned[column]
        ]
    if not targets:
        return None
    sample = steps.inputs[sampled(steps.logged)]
    reads = EntityInputs.fit(
        tokens, columns.entities, sample, spec.layout is not None, columns.aim_sums(), rounding=rounding
    )
    described = Targets.fit(targets, steps.next_frames, structure.reach.numpy(), alike=not reads.named)
    return Predictor.ensemble(reads, described, size)
