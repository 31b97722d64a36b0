"""How flat observations and states read as entities."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from marl_wm_envs.core.errors import ConfigError

MAX_ENTITIES = 256  # every pair of them is computed


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(names.replace(",", " ").split() if isinstance(names, str) else names)


@dataclass(frozen=True)
class Slot:
    """Consecutive columns that describe one entity.

    Args:
        entity: Who is shown. An agent's own entity has the agent's name. Slots with the same name show the same
            entity, within one vector and across observers. None marks columns that belong to no entity.
        kind: A free name. Entities of one kind share weights.
        features: One name per column, as a sequence or as one string such as "x y health".
        relative: Whether the position is measured from the observer's.
    """

    entity: str | None
    kind: str
    features: Sequence[str]
    relative: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", _names(self.features))


@dataclass(frozen=True)
class Layout:
    """The slots that tile each agent's observation and, optionally, the state.

    Args:
        observations: Each agent's slots, in column order.
        state: The state's slots, in column order. Giving them says that the state alone drives the task.
        position: The features that are a position, horizontal axis first.
        presence: A feature that is zero exactly when its entity is gone or unseen, such as health.
        targets: For each agent, the entity at which a discrete action aims, by the action's index.

    >>> slots = [Slot("robot", "self", "x y"), Slot("shelf", "shelf", "x y load", relative=True)]
    >>> Layout({"robot": slots}).position
    ('x', 'y')
    """

    observations: Mapping[str, Sequence[Slot]]
    state: Sequence[Slot] = ()
    position: Sequence[str] = ("x", "y")
    presence: str | None = None
    targets: Mapping[str, Mapping[int, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        targets = {agent: {int(k): v for k, v in aims.items()} for agent, aims in self.targets.items()}
        object.__setattr__(self, "observations", {agent: tuple(s) for agent, s in self.observations.items()})
        object.__setattr__(self, "state", tuple(self.state))
        object.__setattr__(self, "position", _names(self.position))
        object.__setattr__(self, "targets", targets)

        vectors = [self.state, *self.observations.values()]
        for slots in vectors:
            if odd := [slot for slot in slots if not isinstance(slot, Slot)]:
                raise ConfigError(f"a Layout is made of Slot(entity, kind, features), not {odd[0]!r}")
            named = Counter((slot.entity, feature) for slot in slots for feature in slot.features)
            if repeated := {pair for pair, count in named.items() if count > 1}:
                raise ConfigError(f"the Layout names these (entity, feature) pairs twice in one vector: {repeated}")
        if (count := len({slot.entity for slots in vectors for slot in slots})) > MAX_ENTITIES:
            raise ConfigError(f"the Layout has {count} entities, more than the limit of {MAX_ENTITIES}")
        features = {feature for slots in vectors for slot in slots for feature in slot.features}
        if tuple(self.position) != ("x", "y") and (unknown := set(self.position) - features):
            raise ConfigError(f"the Layout's position names features that no slot has: {sorted(unknown)}")
        if self.presence is not None and self.presence not in features:
            raise ConfigError(f"the Layout's presence names a feature that no slot has: {self.presence!r}")
        entities = {slot.entity for slots in ([self.state] if self.state else vectors) for slot in slots}
        if unknown := {name for aims in targets.values() for name in aims.values() if name not in entities}:
            raise ConfigError(f"the Layout's targets name unknown entities: {sorted(unknown)}")

    def to_dict(self) -> dict[str, Any]:
        # Pairs, because JSON would turn an agent's integer name into a string if it were a key.
        return {key: list(value.items()) if isinstance(value, dict) else value for key, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Layout":
        observations = {agent: [Slot(**slot) for slot in slots] for agent, slots in dict(plain["observations"]).items()}
        state = [Slot(**slot) for slot in plain["state"]]
        return cls(observations, state, plain["position"], plain["presence"], dict(plain["targets"]))
