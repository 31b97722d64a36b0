"""What the actors and the critic read, chosen from the Layout and the logs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.entities import Entity, aimed_entities, observed_entities
from marl_wm_envs.core.scaling import Scale, in_same_units
from marl_wm_envs.core.spaces import unbounded
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.encoder import EntityInputs
from marl_wm_envs.nn.features import CLIP, Token
from marl_wm_envs.streams.padding import is_padded

MOST_EXAMPLES, COMPARED_ROWS = 100_000, 5000
LEAST_RANGE = 0.25  # in standard scores. A scale under which a column varies less is of other units.


def thinned(rows: np.ndarray) -> np.ndarray:
    """Enough of `rows` to read scales from. They are drawn at random, since a stride can match an episode's length."""
    return np.random.default_rng(0).permutation(rows)[:MOST_EXAMPLES]


def without_bounds(spec: TaskSpec) -> TaskSpec:
    """For telling which agents are of one kind. Bounds change with the units, and with one wild action."""
    actions = [
        spaces.Discrete(count) if count else unbounded(size)
        for count, size in zip(spec.action_counts, spec.action_sizes, strict=True)
    ]
    return replace(
        spec,
        observation_spaces=dict(zip(spec.agents, map(unbounded, spec.observation_sizes), strict=True)),
        action_spaces=dict(zip(spec.agents, actions, strict=True)),
    )


def shares_scales(data: Episodes) -> bool:
    """Whether agents' columns mean the same: a Layout says so, or a stream's dummies need their teammates' scales."""
    return data.spec.layout is not None or is_padded(data)


def are_alike(examples: Sequence[np.ndarray]) -> bool:
    """Whether tables [rows, features], in random order, measure each feature in the same units."""
    columns = zip(*(table[:COMPARED_ROWS].T for table in examples), strict=True)
    return len(examples) < 2 or all(map(in_same_units, columns))


def kept_scale(earlier: Sequence[np.ndarray], found: Scale) -> np.ndarray:
    """The mean and std [2, features] for columns with the scale `found`, given those of `earlier` tasks.

    Each keeps the first that neither clips it nor flattens it, so that what was learned carries over. A std of zero
    is a constant's.

    >>> found = Scale(*np.array([[1.0, 6, 500], [1, 0, 200], [0, 6, 0], [3, 6, 900]]))
    >>> kept_scale([np.array([[0.0, 4, 0], [2, 0, 2]])], found).tolist()
    [[0.0, 4.0, 0.0], [2.0, 2.0, 500.0]]
    """
    kept = np.stack(found[:2])
    widened = [np.stack([mean, np.maximum(abs(found.mean - mean), found.std)]) for mean, _ in earlier[:1]]
    for mean, std in reversed([*earlier, *widened]):
        unclipped = abs(found.mean - mean) + 2 * found.std <= CLIP * std
        kept = np.where(
            unclipped & ((found.std == 0) | (found.high - found.low >= LEAST_RANGE * std)), [mean, std], kept
        )
    return kept


def tokens_of(entities: Sequence[Entity]) -> list[Token]:
    return [Token(entity.kind, dict(entity.columns.items())) for entity in entities]


def fit_inputs(data: Episodes, entities: Sequence[Entity], examples: np.ndarray) -> EntityInputs:
    """One token per entity, scaled by `examples` [rows, columns]."""
    inputs = EntityInputs.fit(tokens_of(entities), entities, examples, shares_scales(data), open_ended=is_padded(data))
    inputs.named |= data.spec.layout is None
    return inputs


def aim_table(spec: TaskSpec, agent: str, entities: Sequence[Entity], width: int) -> np.ndarray:
    """[width, entities]: one where a discrete action of `agent` aims at an entity."""
    table = np.zeros((width, len(entities)), np.float32)
    for action, entity in aimed_entities(spec, agent, entities).items():
        table[action, entity] = 1
    return table


def acting_rows(data: Episodes, group: list[int]) -> np.ndarray:
    """[2, rows]: a sample of the steps at which the agents of `group` acted, and which of them it was."""
    acted = data.alive[data.step_frames][:, group]
    return thinned(np.argwhere(acted | ~acted.any())).T


def seen_by(data: Episodes, agent: int) -> np.ndarray:
    """[rows, features]: a sample of the observations on which the agent acted."""
    steps, _ = acting_rows(data, [agent])
    return data.observations[data.step_frames[steps], agent, : data.spec.observation_sizes[agent]]


def sharing_groups(spec: TaskSpec) -> list[list[int]]:
    """The agents' indices, grouped where their spaces and the structure of what they see are the same."""
    groups = defaultdict(list)
    spaces = [(spec.observation_spaces[agent], spec.action_spaces[agent]) for agent in spec.agents]
    for index, agent in enumerate(spec.agents):
        entities = observed_entities(spec, agent)
        structure = [replace(entity, name=None) for entity in entities], aimed_entities(spec, agent, entities)
        groups[spaces.index(spaces[index]), repr(structure)].append(index)
    return list(groups.values())


def groups_in_same_units(data: Episodes) -> list[list[int]]:
    """Who shares an actor. Where a group would share its scales too, an agent in other units leaves it."""
    groups = sharing_groups(without_bounds(data.spec))
    if not shares_scales(data):
        return groups
    parted: list[list[int]] = []
    for group in groups:
        first, seen = len(parted), {agent: seen_by(data, agent) for agent in group}
        for agent in group:
            if (own := next((p for p in parted[first:] if are_alike([seen[p[0]], seen[agent]])), None)) is None:
                parted.append(own := [])
            own.append(agent)
    return parted
