"""Draws a state from its Layout, with no display and no simulator."""

import numpy as np

from marl_wm_envs.core.entities import Entity, state_entities
from marl_wm_envs.core.spec import TaskSpec

SIZE = 256
PALETTE = np.array([(0, 114, 178), (230, 159, 0), (0, 158, 115), (213, 94, 0), (204, 121, 167), (86, 180, 233)])


class Renderer:
    """Entities as discs coloured by kind or, where nothing has a position, one bar per feature of the state.

    `examples` [rows, columns] are typical values of [state, observations joined]; they fix the view.
    """

    def __init__(self, spec: TaskSpec, examples: np.ndarray) -> None:
        self.n_agents, self.state_size = spec.n_agents, spec.state_size
        self.entities = state_entities(spec)
        self.kinds = list(dict.fromkeys(entity.kind for entity in self.entities))
        self.placed = any(entity.position for entity in self.entities)
        if self.placed:
            examples = np.concatenate([_places(entity, examples) for entity in self.entities if entity.position])
        low, high = examples.min(0), examples.max(0)
        span = np.maximum((high - low).max() if self.placed else high - low, 1e-6) * 1.3
        self.corner, self.span = (low + high - span) / 2, span

    def draw(self, vector: np.ndarray) -> np.ndarray:
        """[state, observations joined] to an RGB picture [256, 256, 3]."""
        picture = np.full((SIZE, SIZE, 3), 245, np.uint8)
        rows, columns = np.ogrid[:SIZE, :SIZE]
        if not self.placed:
            heights = ((vector - self.corner) / self.span)[columns * self.state_size // SIZE]
            picture[SIZE - rows <= heights * SIZE] = PALETTE[0]
            return picture
        for index, entity in reversed(list(enumerate(self.entities))):
            if entity.position and (entity.presence is None or vector[entity.presence] != 0):
                x, y = np.clip((_places(entity, vector[None])[0] - self.corner) / self.span, 0, 1) * (SIZE - 1)
                disc = (columns - x) ** 2 + (rows - y) ** 2 <= (10 if index < self.n_agents else 14) ** 2
                picture[disc] = PALETTE[self.kinds.index(entity.kind) % len(PALETTE)]
        return picture


def _places(entity: Entity, vectors: np.ndarray) -> np.ndarray:
    """[rows, columns] to [rows, 2]."""
    places = vectors[:, entity.position] + (vectors[:, entity.origin] if entity.origin else 0)
    return np.pad(places, ((0, 0), (0, 1)))[:, :2]
