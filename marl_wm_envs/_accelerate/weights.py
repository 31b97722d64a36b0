"""Finds the tensors behind a function, so that a trace or a CUDA graph of it can tell when it is out of date."""

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from operator import getitem, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn


class Link(NamedTuple):
    """`holder[key]` is the object numbered `child`. With no holder, the link cannot change."""

    parent: int
    holder: Any
    key: Hashable
    child: int


class Weights:
    """All that `function` reaches through attributes, containers and closures, numbered alike in every copy of it.

    Objects of the `opaque` classes are not entered.
    """

    def __init__(self, function: Callable[..., Any], opaque: tuple[type, ...] = ()) -> None:
        self._objects: list[Any] = [function]
        self._links_to: dict[int, list[Link]] = defaultdict(list)
        numbers = {id(function): 0}
        for parent, owner in enumerate(self._objects):  # which grows meanwhile
            for holder, key, part in () if isinstance(owner, opaque) else _parts(owner):
                if isinstance(part, dict | list | tuple | partial) or hasattr(part, "__dict__"):
                    if (child := numbers.setdefault(id(part), len(numbers))) == len(self._objects):
                        self._objects.append(part)
                    self._links_to[child].append(Link(parent, holder, key, child))
        self.tensors: list[Tensor] = [part for part in self._objects if isinstance(part, Tensor)]
        self.modules: list[nn.Module] = [part for part in self._objects if isinstance(part, nn.Module)]

    def structure(self) -> Hashable:
        """All but the tensors' values: which module holds what, the tensors' shapes, and which share memory."""
        order: dict[int, int] = {}
        links = [
            (order.setdefault(parent, len(order)), key, order.setdefault(child, len(order)), type(self._objects[child]))
            for parent, _, key, child in self._leading_to([*self.modules, *self.tensors])
        ]
        storages: dict[int, int] = {}
        shared = [storages.setdefault(storage_of(tensor), len(storages)) for tensor in self.tensors]
        return *links, *shared, *((t.device, t.dtype, t.shape, t.stride(), t.storage_offset()) for t in self.tensors)

    def holders(self, tensors: Collection[Tensor]) -> "Holders":
        """Those of `tensors`, of modules with no tensors, such as activations, and of the modules beside these."""
        links = self._leading_to([*tensors, *(m for m in self.modules if not [*m.parameters(), *m.buffers()])])
        owners = {0} | {link.child for link in links}
        others = (n for n, part in enumerate(self._objects) if isinstance(part, nn.Module) and n not in owners)
        links += [link for number in others for link in self._links_to[number] if link.parent in owners]
        links = [link for link in links if link.holder is not None]
        return Holders(links, [self._objects[link.child] for link in links], [self._objects[n] for n in owners])

    def _leading_to(self, targets: Collection[object]) -> list[Link]:
        wanted = set(map(id, targets))
        numbers = [number for number, part in enumerate(self._objects) if id(part) in wanted]
        seen, links = set(numbers), list[Link]()
        for number in numbers:  # which grows meanwhile
            links += self._links_to[number]
            numbers += (parents := sorted({link.parent for link in self._links_to[number]} - seen))
            seen.update(parents)
        return links


class Holders:
    """The attributes and containers through which some tensors are reached."""

    def __init__(self, links: list[Link], held: list[Any], owners: list[Any]) -> None:
        self._holders, self._keys = [link.holder for link in links], [link.key for link in links]
        self._held = held
        self._sequences = [owner._modules for owner in owners if isinstance(owner, nn.Sequential | nn.ModuleList)]
        self._length = sum(map(len, self._sequences))

    def changed(self) -> bool:
        """Whether any holds something else by now. This runs before each step, so it is lean."""
        try:
            same = all(map(is_, map(getitem, self._holders, self._keys), self._held))
        except LookupError:
            return True
        return not same or sum(map(len, self._sequences)) != self._length


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _parts(owner: Any) -> Iterator[tuple[Any, Hashable, Any]]:
    """The holder, the key and the value of all that `owner` refers to."""
    holders: list[dict[Any, Any]] = []
    if isinstance(owner, nn.Module):
        rest = {key: value for key, value in vars(owner).items() if key not in vars(_BARE_MODULE)}
        yield from ((vars(owner), key, value) for key, value in rest.items())
        holders = [owner._parameters, owner._buffers, owner._modules]
    elif isinstance(owner, list | tuple):
        yield from ((owner if isinstance(owner, list) else None, *item) for item in enumerate(owner))
    elif isinstance(owner, MethodType):
        yield None, "self", owner.__self__
    elif isinstance(owner, partial):
        yield None, "parts", (owner.func, owner.args, owner.keywords)
    elif isinstance(owner, FunctionType):
        yield None, "closure", gc.get_referents(*owner.__closure__ or ())  # which passes over empty cells
    elif not isinstance(owner, Tensor | type | ModuleType):
        holders = [owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})]
    yield from ((holder, key, value) for holder in holders for key, value in list(holder.items()))


_BARE_MODULE = nn.Module()
