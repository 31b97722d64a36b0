"""Several datasets as one."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wm_envs.core.errors import DataError, SimulatorVersionWarning
from marl_wm_envs.core.spaces import to_plain
from marl_wm_envs.data.episodes import MARKS, PER_EPISODE, PER_FRAME, PER_STEP, Episodes
from marl_wm_envs.data.precision import in_double_precision
from marl_wm_envs.data.recoding import recoded


def joined(parts: Sequence[Episodes]) -> dict[str, Any]:
    """The fields of a Dataset. What the parts' specs disagree on is widened, or left unknown."""
    parts = [recoded(part, parts[0].spec) for part in parts]
    double = any(part.spec.double_precision for part in parts)
    specs = [in_double_precision(part.spec) if double else part.spec for part in parts]
    first, layouts = specs[0], [spec.layout for spec in specs if spec.layout]
    for index, spec in enumerate(specs):
        if spec.describe_shapes() != first.describe_shapes() or spec.agents != first.agents:
            raise DataError(
                f"dataset {index} ({spec.name}) has the agents {list(spec.agents)} with {spec.describe_shapes()}, "
                f"but dataset 0 ({first.name}) has {list(first.agents)} with {first.describe_shapes()}"
            )
    names = list(dict.fromkeys(spec.name for spec in specs if spec.name != "unnamed"))
    origin = {
        "simulator": {spec.simulator for spec in specs},
        "simulator_version": {s.simulator_version for s in specs},
    }
    if len(origin["simulator"]) == 1 and len(versions := origin["simulator_version"] - {None}) > 1:
        message = f"these datasets come from different versions of {first.simulator}: {sorted(map(str, versions))}"
        warnings.warn(message, SimulatorVersionWarning, stacklevel=3)
    spec = replace(
        first,
        observation_spaces={agent: _hull([s.observation_spaces[agent] for s in specs]) for agent in first.agents},
        action_spaces={agent: _hull([s.action_spaces[agent] for s in specs]) for agent in first.agents},
        state_space=_hull([spec.state_space for spec in specs]),
        horizon=max(spec.horizon for spec in specs),
        layout=layouts[0] if layouts and layouts.count(layouts[0]) == len(layouts) else None,
        name=" + ".join(names) or first.name,
        state_is_observations=all(spec.state_is_observations for spec in specs),
        **{field: found.pop() if len(found) == 1 else None for field, found in origin.items()},  # type: ignore[arg-type]
    )
    arrays = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in PER_FRAME + PER_STEP + PER_EPISODE
    }
    for name in MARKS:
        if marked := [marks for part in parts if (marks := getattr(part, name)) is not None]:
            unmarked = [np.zeros((part.n_transitions, *marked[0].shape[1:]), bool) for part in parts]
            arrays[name] = np.concatenate([p.arrays().get(name, none) for p, none in zip(parts, unmarked, strict=True)])
    numbered = [np.unique(part.blocks, return_inverse=True)[1] for part in parts]
    offsets = np.cumsum([0, *(blocks.max() + 1 for blocks in numbered)])
    return {"spec": spec, **arrays, "blocks": np.concatenate([b + o for b, o in zip(numbered, offsets, strict=False)])}


def _hull(given: Sequence[spaces.Space]) -> spaces.Space:
    """Bounds that were read from logs differ between two logs of one task."""
    first = given[0]
    if all(to_plain(space) == to_plain(first) for space in given):  # Gymnasium's == has a tolerance
        return first
    dicts = [space for space in given if isinstance(space, spaces.Dict)]
    if len(dicts) == len(given) and all(list(space) == list(dicts[0]) for space in dicts):
        return spaces.Dict([(key, _hull([space[key] for space in dicts])) for key in dicts[0]])
    tuples = [space for space in given if isinstance(space, spaces.Tuple)]
    if len(tuples) == len(given) and len(set(map(len, tuples))) == 1:
        return spaces.Tuple(map(_hull, zip(*tuples, strict=True)))
    boxes = [space for space in given if isinstance(space, spaces.Box) and space.shape == first.shape]
    if len(boxes) < len(given):
        raise DataError(f"datasets with different spaces cannot be joined: {list(given)}")
    low, high = np.min([box.low for box in boxes], 0), np.max([box.high for box in boxes], 0)
    return spaces.Box(low, high, dtype=low.dtype.type)
