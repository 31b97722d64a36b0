"""Adapts a fitted latent model to newer logs. Its state and its linear part stay, and its networks go on learning."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.training.trainer import Trainer
from marl_wm_envs.world_model.dynamics.latent.fitting import MOST_CELLS, MOST_STEPS, recalling, states_in
from marl_wm_envs.world_model.dynamics.latent.hints import logged_hints
from marl_wm_envs.world_model.dynamics.latent.learning import learn
from marl_wm_envs.world_model.dynamics.latent.logged import logged_outcomes
from marl_wm_envs.world_model.dynamics.latent.runs import Runs
from marl_wm_envs.world_model.dynamics.latent.tape import Tape

if TYPE_CHECKING:
    from marl_wm_envs.world_model.dynamics.latent.model import Latent


def adapt_parts(model: "Latent", data: Dataset, training: np.ndarray, held_out: np.ndarray, trainer: Trainer) -> None:
    system, config, most = model.system, model.config, min(MOST_STEPS, MOST_CELLS // model.frame_size)
    runs = [Runs.cut(data, rows, True, most) for rows in (training, held_out)]
    shown = model.format.shown(torch.from_numpy(data.alive[runs[0].frames])).numpy()
    system.wiring.readings.widen(
        model.format.logged(data, runs[0].frames), shown & data.logged_frames[runs[0].frames, None]
    )
    found = logged_hints(data, config.updates, trainer) if model.uses_hints else None
    hints = (
        None if found is None else torch.nn.functional.pad(found.columns, (0, system.hints - found.columns.shape[1]))
    )
    sides, states = [system.series(data, part, hints) for part in runs], [list[Tensor](), list[Tensor]()]
    for index, transition in enumerate(system.transitions):
        own = [system.series_of(series, earlier) for series, earlier in zip(sides, states, strict=True)]
        for block, part in zip(transition.parts, transition.states(own[0])[0].split(transition.sizes, 1), strict=True):
            block.widen(part, own[0])
        network = transition.network
        network.earlier = network.bounds.clone()
        if index or not system.has_exogenous:
            system.restrict(transition)
        transition.gain.fill_(1)
        learn(f"dynamics-{index}", transition, own[0], own[1], config, trainer)
        for earlier, series in zip(states, own, strict=True):
            earlier.append(states_in(transition, series, index + 1 == len(system.transitions)))
    if system.tape is not None:
        system.tape = Tape.of(states[0][0], runs[0], system.visible, system.tape)
    wholes = [torch.cat([series.readings[:, :0], *parts], 1) for series, parts in zip(sides, states, strict=True)]
    logged = [
        logged_outcomes(model, system, data, *pair, model.outcome.shape[1] == 1)
        for pair in zip(sides, wholes, strict=True)
    ]
    if model.recall is not None:
        logged = [recalling(model.recall, system, data, *pair) for pair in zip(logged, sides, strict=True)]
    model.outcome.network.earlier = model.outcome.network.bounds.clone()
    model.outcome.adapt("rewards", logged[0], logged[1], config, trainer)
