"""What the actors and the critic read, chosen from the Layout and the logs."""

from collections.abc import Sequence

import numpy as np

from marl_wm_envs.core.entities import Entity, aimed_entities
from marl_wm_envs.core.spec import TaskSpec
from marl_wm_envs.data.episodes import Episodes
from marl_wm_envs.nn.encoder import EntityInputs
from marl_wm_envs.nn.features import Features, Token
from marl_wm_envs.nn.geometry import Geometry
from marl_wm_envs.nn.tables import SparseLinear
from marl_wm_envs.streams.padding import is_padded

MOST_EXAMPLES = 100_000


def thinned(rows: np.ndarray) -> np.ndarray:
    """Enough of `rows` to read scales from. They are drawn at random, since a stride can match an episode's length."""
    return np.random.default_rng(0).permutation(rows)[:MOST_EXAMPLES]


def fit_inputs(data: Episodes, entities: Sequence[Entity], examples: np.ndarray) -> EntityInputs:
    """One token per entity, scaled by `examples` [rows, columns]."""
    tokens = [Token(entity.kind, dict(entity.columns.items())) for entity in entities]
    return EntityInputs(
        features=Features.fit(tokens, examples, open_ended=is_padded(data)),
        geometry=Geometry.fit(entities, examples),
        aims=SparseLinear.of([]),
        named=data.spec.layout is None,
    )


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
