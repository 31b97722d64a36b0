"""Resolves a Layout, or the lack of one, into entities with column numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from marl_wm_envs.core.layout import Layout, Slot
from marl_wm_envs.core.spec import TaskSpec


@dataclass(frozen=True)
class Entity:
    """`columns` maps features to columns. The position is the `position` columns plus the `origin` columns.

    An entity with `at_origin` is an observer who sees the others relative to itself.
    """

    name: str | None
    kind: str
    columns: dict[str, int] = field(default_factory=dict)
    position: tuple[int, ...] = ()
    origin: tuple[int, ...] = ()
    presence: int | None = None
    at_origin: bool = False


def layout_of(spec: TaskSpec) -> Layout:
    """The task's Layout, or one in which each agent is one entity and agents with equal spaces are of one kind."""
    if spec.layout is not None:
        return spec.layout
    shapes = [(spec.observation_spaces[agent], spec.action_spaces[agent]) for agent in spec.agents]
    return Layout(
        {
            agent: [Slot(agent, f"agent type {shapes.index(shape)}", [str(column) for column in range(size)])]
            for agent, shape, size in zip(spec.agents, shapes, spec.observation_sizes, strict=True)
        }
    )


def _read(slots: Sequence[Slot], layout: Layout, offset: int) -> dict[str | None, Entity]:
    entities: dict[str | None, Entity] = {}
    for slot in slots:
        entity = entities.setdefault(slot.entity, Entity(slot.entity, slot.kind))
        entity.columns.update({feature: offset + index for index, feature in enumerate(slot.features)})
        offset += len(slot.features)
    for name, entity in entities.items():
        placed = all(axis in entity.columns for axis in layout.position)
        entities[name] = replace(
            entity,
            position=tuple(entity.columns[axis] for axis in layout.position) if placed else (),
            presence=entity.columns.get(layout.presence) if layout.presence else None,
        )
    return entities


def observed_entities(spec: TaskSpec, agent: str, offset: int = 0) -> list[Entity]:
    """What `agent` sees, itself first, with its observation starting at column `offset`."""
    layout = layout_of(spec)
    slots = layout.observations[agent]
    entities = _read(slots, layout, offset)
    own = entities.pop(agent, Entity(agent, "self"))
    relative = {slot.entity for slot in slots if slot.relative}
    own = replace(own, at_origin=bool(relative) and not own.position)
    return [own, *(replace(e, origin=own.position) if e.name in relative else e for e in entities.values())]


def state_entities(spec: TaskSpec) -> list[Entity]:
    """The world's entities, the agents first and in order. Columns count through [state, observations joined]."""
    layout = layout_of(spec)
    if layout.state:
        entities = _read(layout.state, layout, 0)
        return [*(entities.pop(agent, Entity(agent, "bodiless agent")) for agent in spec.agents), *entities.values()]
    if spec.state_is_observations:
        return _pooled_over_observers(spec, 0)
    whole = Entity(None, "state", {str(column): column for column in range(spec.state_size)})
    return [*_pooled_over_observers(spec, spec.state_size), whole]


def _pooled_over_observers(spec: TaskSpec, offset: int) -> list[Entity]:
    """Each entity with every observer's view of it. Its own view, or else the first, gives its position."""
    views: dict[str | None, list[Entity]] = {agent: [] for agent in spec.agents}
    for agent, size in zip(spec.agents, spec.observation_sizes, strict=True):
        own, *others = observed_entities(spec, agent, offset)
        views[agent].insert(0, replace(own, at_origin=False))
        for entity in others:
            if entity.name is None:
                own.columns.update({f"unassigned {name}": column for name, column in entity.columns.items()})
            else:  # a position relative to an observer who has none is not a place in the world
                views.setdefault(entity.name, []).append(replace(entity, position=()) if own.at_origin else entity)
        offset += size
    pooled = []
    for first, *rest in views.values():
        extra = {f"{name}@{k}": column for k, view in enumerate(rest) for name, column in view.columns.items()}
        pooled.append(replace(first, columns=first.columns | extra))
    return pooled


def aimed_entities(spec: TaskSpec, agent: str, entities: Sequence[Entity]) -> dict[int, int]:
    """For each aimed action of `agent`, its target's index in `entities`."""
    index = {entity.name: number for number, entity in enumerate(entities)}
    return {action: index[name] for action, name in layout_of(spec).targets.get(agent, {}).items() if name in index}
