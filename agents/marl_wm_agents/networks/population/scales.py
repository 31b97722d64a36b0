"""The scales of one task. A column keeps that of an earlier task where it can, so that old heads read it as before."""

from collections.abc import Sequence

import numpy as np

from marl_wm_agents.networks.actions import action_scale, box_actions
from marl_wm_agents.networks.inputs import (
    LEAST_RANGE,
    acting_rows,
    are_alike,
    groups_in_same_units,
    kept_scale,
    shares_scales,
    thinned,
)
from marl_wm_agents.networks.population.reading import (
    STATE,
    Owner,
    Scales,
    columns_by_kind,
    own_key,
    scale_in,
    space_key,
)
from marl_wm_agents.networks.population.task import LIMITS, ActionForm
from marl_wm_envs.core.entities import Entity, observed_entities, state_entities
from marl_wm_envs.core.scaling import Scale, scale_of
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.geometry import Geometry


def state_rows(data: Episodes) -> np.ndarray:
    """Examples [rows, columns] of what `state_entities` reads, from the frames at which somebody acted."""
    rows = thinned(data.step_frames)
    return np.hstack([data.states[rows], data.spec.join(data.observations[rows])])


def entity_scales(values: np.ndarray, shared: bool) -> list[Scale]:
    """One for each entity of a kind, from [rows, entities, features]. Features in the same units may be `shared`."""
    found = np.zeros((values.shape[1], 4, values.shape[2]))
    for feature, columns in enumerate(values.transpose(2, 0, 1)):
        alike = shared and are_alike(list(columns.T[..., None]))
        found[..., feature] = np.transpose(scale_of(columns.reshape(-1, 1) if alike else columns))
    return [Scale(*scale) for scale in found]


def fit_task_scales(data: Episodes, kinds: TaskSpec, limits: np.ndarray, earlier: Sequence[Scales]) -> Scales:
    """`kinds` is the spec that says which agents are of one kind, and `limits` are those of their actions."""
    fit = _Fit(earlier, shares_scales(data))
    for group in groups_in_same_units(data) if fit.shared else [[agent] for agent in range(kinds.n_agents)]:
        steps, members = acting_rows(data, group)
        seen = data.observations[data.step_frames[steps], np.array(group)[members]]
        fit.add_entities(observed_entities(kinds, kinds.agents[group[0]]), seen, group)
        if not (form := ActionForm.of(kinds, group[0])).discrete:
            fit.add_actions(form.key, group, [box_actions(data, agent) for agent in group])
    fit.add_entities(state_entities(kinds), state_rows(data), [STATE])
    if not np.array_equal(limits, data.spec.action_bounds):
        fit.scales[LIMITS] = limits.reshape(2, -1).tolist()
    return fit.scales


class _Fit:
    def __init__(self, earlier: Sequence[Scales], shared: bool) -> None:
        self.scales, self.shared = Scales(), shared
        self.known = [*earlier, self.scales]

    def add_entities(self, entities: Sequence[Entity], rows: np.ndarray, owners: Sequence[Owner]) -> None:
        """From examples [rows, columns] of a vector that all `owners` read alike."""
        for key, columns in columns_by_kind(entities).items():
            for rank, found in enumerate(entity_scales(rows[:, columns], self.shared)):
                self._put(key, owners, rank, kept_scale(self._known(key, owners[0], rank), found))
        key, geometry = space_key(entities), Geometry.fit(entities, rows)
        unit, reach = float(geometry.unit), float((geometry.reach * geometry.unit).nan_to_num(posinf=0))
        units = (float(known[1, 0]) for known in self._known(key, owners[0], 0))
        unit = next((known for known in units if LEAST_RANGE <= unit / known <= 1 / LEAST_RANGE), unit)
        self._put(key, owners, 0, np.array([[reach / unit], [unit]]))  # a reach of zero is no limit

    def add_actions(self, key: str, agents: Sequence[int], examples: Sequence[np.ndarray]) -> None:
        """From each agent's [rows, size]."""
        together = np.stack(action_scale(np.concatenate(examples))[:2])
        for agent, own in zip(agents, examples, strict=True):
            self._put(key, [agent], 0, kept_scale([*self._known(key, agent, 0), together], action_scale(own)))

    def _known(self, key: str, owner: Owner, rank: int) -> list[np.ndarray]:
        holders = (scales for scales in self.known if key in scales or own_key(key, owner, rank) in scales)
        return [scale_in(scales, key, owner, rank) for scales in holders]

    def _put(self, key: str, owners: Sequence[Owner], rank: int, scale: np.ndarray) -> None:
        if not (self.shared and self.scales.setdefault(key, scale.tolist()) == scale.tolist()):
            self.scales |= {own_key(key, owner, rank): scale.tolist() for owner in owners}
