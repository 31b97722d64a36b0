"""Reads off the logs which columns are sensors, which of them are exogenous, and how they form blocks."""

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.core.errors import ConfigError
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.dataset import Dataset
from marl_wm_envs.nn.scaler import Scaler
from marl_wm_envs.world_model.dynamics.base import Dynamics
from marl_wm_envs.world_model.dynamics.bundled_config import WorldModelConfig
from marl_wm_envs.world_model.dynamics.latent.block import split_sensors
from marl_wm_envs.world_model.dynamics.latent.readings import Readings
from marl_wm_envs.world_model.dynamics.latent.runs import Runs
from marl_wm_envs.world_model.dynamics.latent.system import System, Wiring


def wired(
    model: Dynamics[WorldModelConfig], data: Dataset, runs: Runs, hints: int = 0, confounded: bool = False
) -> tuple[System, list[list[tuple[Tensor, int]]]]:
    """A system with no parts yet, and for each part the sensors and the owner of each of its blocks."""
    format, spec, at = model.format, model.spec, runs.frames
    if beyond := [index for index in model.config.exogenous if index >= spec.state_size]:
        raise ConfigError(f"exogenous names the feature {beyond[0]}, but the state has only {spec.state_size}")
    frames, alive = format.logged(data, at), data.alive[at]
    shown = format.shown(torch.from_numpy(alive | alive[runs.previous])).numpy() & data.logged_frames[at, None]
    features = format.observation_offsets[-1]
    varies = [c for c in range(format.size) if shown[:, c].any() and np.ptp(frames[shown[:, c], c])]
    columns, masks = np.array([c for c in varies if c < features], int), [c for c in varies if c >= features]
    # An observation that copies an exogenous feature is exogenous too.
    outside = np.isin(columns, spec.exogenous)
    for index in model.config.exogenous:
        outside |= ((frames[:, columns] == frames[:, [index]]) | ~shown[:, columns] | ~shown[:, [index]]).all(0)
    parts = [list(split_sensors(columns[rows], format.owners)) for rows in (outside, ~outside) if rows.any()]
    ordered = np.concatenate([columns[:0], *(block for part in parts for block, _ in part)])
    codes = {place[0]: column.code for column, place in (spec.table.joined_places() if spec.table else ())}
    readings = Readings.fit(frames, shown, runs.previous, ordered, codes, _copies(spec, frames, shown))

    sources = np.arange(format.size)
    moving = ~readings.static.numpy() | model.agents_join
    sources[ordered[moving]] = format.size + np.flatnonzero(moving)
    sources[masks] = format.size + len(ordered) + np.arange(len(masks))
    steps = runs.steps[runs.before]
    acting = data.alive[data.step_frames[steps]]
    actions = format.encode_actions(torch.from_numpy(data.actions[steps]), torch.from_numpy(acting)).numpy()
    wiring = Wiring(
        readings=readings,
        actions=Scaler.fit(actions, acting[..., None], spec.dtype),
        masks=np.array(masks, int),
        sources=sources,
        changing=not acting.all(),
        joining=model.agents_join,
        hints=hints,
        confounded=confounded,
    )
    places = {column: place for place, column in enumerate(ordered.tolist())}
    groups = [[(torch.tensor([places[c] for c in block]), owner) for block, owner in part] for part in parts]
    return System(format, wiring, bool(outside.any())), groups


def _copies(spec: TaskSpec, frames: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """[groups, agents]: a table's exogenous features on which all agents agree, if some are ever absent."""
    names, groups = [name for own in spec.feature_names.values() for name in own], []
    for name in dict.fromkeys(names[index] for index in spec.exogenous):
        own = [index for index in spec.exogenous if names[index] == name]
        values = np.where(shown[:, own], frames[:, own], np.nan)
        differ = (np.fmin.reduce(values, 1) < np.fmax.reduce(values, 1)).any()
        if not differ and (shown[:, own].any(1) > shown[:, own].all(1)).any():
            groups.append(np.resize(own, spec.n_agents))
    return np.array(groups, int).reshape(-1, spec.n_agents)
