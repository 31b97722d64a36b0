"""Logged steps as an outcome learns from them."""

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.latent.outcome import Blinding, Logged
from marl_wm_envs.world_model.dynamics.latent.runs import Series
from marl_wm_envs.world_model.dynamics.latent.system import System


def logged_outcomes(
    model: Dynamics[WorldModelConfig],
    system: System,
    data: Dataset,
    series: Series,
    states: Tensor,
    shared: bool | None = None,
) -> Logged:
    """By default, rewards are `shared` if they are so in these logs."""
    runs, format = series.runs, model.format
    steps, now = runs.steps[runs.before], runs.frames[runs.before]
    frame, later = (torch.from_numpy(format.logged(data, at)) for at in (now, now + 1))
    moments = states[runs.before], states[runs.after], series.inputs[runs.before]
    inputs = system.whole_step(frame, torch.from_numpy(data.step_ages[steps]), *moments)

    acting, alive, wiring = data.alive[now], data.alive[now + 1], system.wiring
    real = format.shown(torch.from_numpy(alive)) & torch.from_numpy(data.logged_frames[now + 1, None])
    flags = [wiring.readings.gaps(later), later[:, wiring.masks] > 0.5]
    counted = [real[:, wiring.readings.column[wiring.readings.coded[wiring.readings.witnesses]]], real[:, wiring.masks]]
    paid, blind = acting[:, None], [True] * flags[0].shape[1] + [False] * flags[1].shape[1]
    if model.agents_leave or model.agents_join:
        ended, cut = ~alive.any(1, keepdims=True), (data.truncated & ~data.terminated)[steps]
        flags.insert(0, torch.from_numpy(np.hstack([ended, ~alive, cut])))
        asked = [np.ones_like(ended), ~ended & (acting | model.agents_join), acting & ~alive]
        counted.insert(0, torch.from_numpy(np.hstack(asked)))
        blind = [bool((ended[:, 0] & ~data.logged_frames[now + 1]).any())] + [False] * 2 * acting.shape[1] + blind
        paid = np.stack([acting & alive, acting & ~alive], 1)
    blinding = Blinding(flags=np.array(blind, bool), change_std=system.change_std)
    hints = system.hint_columns(2 * states.shape[1])
    found = Logged(inputs, torch.cat(flags, 1), torch.cat(counted, 1), data.rewards[steps], paid, blinding, hints)
    return _for_the_team(found) if (_is_shared(data) if shared is None else shared) else found


def _is_shared(data: Dataset) -> bool:
    acting = data.alive[data.step_frames]
    return bool(((data.rewards == np.take_along_axis(data.rewards, acting.argmax(1)[:, None], 1)) | ~acting).all())


def _for_the_team(steps: Logged) -> Logged:
    """With one head, whose last step is the team's."""
    goes_on = steps.paid[:, 0].any(1)
    rewards = np.take_along_axis(steps.rewards, steps.paid.any(1).argmax(1)[:, None], 1)
    return steps._replace(rewards=rewards, paid=np.stack([goes_on, ~goes_on], 1)[:, : steps.paid.shape[1], None])
