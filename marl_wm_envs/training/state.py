"""The state of a training loop as a tree of tensors and plain values, and the way back into its objects."""

from collections import deque
from collections.abc import Mapping
from copy import copy, deepcopy
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs.nn.generators import generators

State = dict[str, Any]
"""Tensors and values that JSON can hold, nested in dicts, lists and tuples."""

PLAIN = (bool, int, float, str, type(None))
TENSOR, TUPLE, ITEMS, ARRAY = "$tensor", "$tuple", "$items", "$array"


@runtime_checkable
class Stateful(Protocol):
    """A module, an optimiser, or whatever else follows torch's convention."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def has_state(value: object) -> bool:
    """Whether `state_of` can describe it."""
    if isinstance(value, Mapping):
        return all(isinstance(key, PLAIN) and has_state(part) for key, part in value.items())
    if isinstance(value, list | tuple | deque):
        return all(map(has_state, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    kinds = (*PLAIN, Tensor, np.random.Generator, torch.Generator, Stateful)
    return isinstance(value, kinds) and not isinstance(value, type)


def weights_within(value: object) -> list[Tensor]:
    """The parameters that an object holds, at any depth."""
    found, seen = [value], {id(value)}
    for owner in found:  # which grows meanwhile
        parts = owner.values() if isinstance(owner, Mapping) else owner if isinstance(owner, list | tuple) else []
        for part in [
            *parts,
            *([] if isinstance(owner, type | ModuleType) else getattr(owner, "__dict__", {}).values()),
        ]:
            if not isinstance(part, PLAIN) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return [part for part in found if isinstance(part, torch.nn.Parameter)]


def state_of(value: Any) -> Any:
    """Its tensors share their memory with `value`."""
    if isinstance(value, Stateful):
        return value.state_dict()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, Mapping):
        return {key: state_of(part) for key, part in value.items()}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(map(state_of, value))
    if isinstance(value, np.ndarray):
        return {ARRAY: torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    return value.detach() if isinstance(value, Tensor) else value


@torch.no_grad()
def restored(value: Any, state: Any) -> Any:
    """`value` as it was when `state` was taken. It is changed in place where it can be, so that references hold."""
    if isinstance(value, Stateful):
        value.load_state_dict(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, torch.Generator):
        value.set_state(state)
    elif isinstance(value, Tensor) and isinstance(state, Tensor):
        fits = (value.shape, value.dtype) == (state.shape, state.dtype)
        return value.copy_(state) if fits else state.to(value.device, copy=True)
    elif isinstance(state, Mapping) and ARRAY in state:
        return state[ARRAY].numpy().copy()
    elif isinstance(state, Mapping):
        known = value if isinstance(value, dict) else {}
        (value := copy(known)).clear()  # of the same class, such as defaultdict
        value.update({key: restored(known.get(key), part) for key, part in state.items()})
    elif isinstance(state, list | tuple):
        fits = isinstance(value, list | tuple | deque) and len(value) == len(state)
        parts = list(map(restored, value if fits else [None] * len(state), state))
        if isinstance(state, tuple):
            return tuple.__new__(type(value) if fits and isinstance(value, tuple) else tuple, parts)
        return deque(parts, value.maxlen) if isinstance(value, deque) else parts
    else:
        return deepcopy(state)
    return value


class Attributes:
    """The named attributes of an object, as one Stateful."""

    def __init__(self, owner: object, *names: str) -> None:
        self.owner, self.names = owner, names

    def state_dict(self) -> State:
        return {name: state_of(getattr(self.owner, name)) for name in self.names}

    def load_state_dict(self, state: State) -> None:
        for name in self.names:
            setattr(self.owner, name, restored(getattr(self.owner, name), state[name]))


class RandomStreams:
    """torch's generators. After a move to another kind of device, that device's stream starts from the seed."""

    def __init__(self, device: torch.device) -> None:
        self.generators = generators(device)

    def state_dict(self) -> State:
        return state_of(self.generators)

    def load_state_dict(self, state: State) -> None:
        for kind in self.generators.keys() & state.keys():
            self.generators[kind].set_state(state[kind])


def packed(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """A tree as JSON and as the named tensors to which that refers, which is what a checkpoint holds.

    >>> packed({"layer": {"bias": torch.zeros(1)}, "steps": {0: 5}})
    ({'layer': {'bias': {'$tensor': 'layer.bias'}}, 'steps': {'$items': [[0, 5]]}}, {'layer.bias': tensor([0.])})
    """
    tensors: dict[str, Tensor] = {}

    def pack(value: Any, *path: object) -> Any:
        if isinstance(value, Tensor):
            name = ".".join(map(str, path))
            tensors[name := f"{name}#{len(tensors)}" if name in tensors else name] = value
            return {TENSOR: name}
        if isinstance(value, Mapping):
            parts = {key: pack(part, *path, key) for key, part in value.items()}
            is_json = all(isinstance(key, str) and not key.startswith("$") for key in parts)
            return parts if is_json else {ITEMS: list(map(list, parts.items()))}
        if isinstance(value, list | tuple):
            items = [pack(part, *path, index) for index, part in enumerate(value)]
            return items if isinstance(value, list) else {TUPLE: items}
        return value

    return pack(state), tensors


def unpacked(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `packed`."""
    if isinstance(tree, list):
        return [unpacked(part, tensors) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if TENSOR in tree:
        return tensors[tree[TENSOR]]
    if TUPLE in tree:
        return tuple(unpacked(tree[TUPLE], tensors))
    return {key: unpacked(part, tensors) for key, part in tree.get(ITEMS, tree.items())}
