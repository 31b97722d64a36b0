"""Follows torch through one row's computation, and notes it in a Graph."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from marl_wm_envs._accelerate.fusion.graph import ONE, ZERO, Graph, Op, Slots, UnsuitableError
from marl_wm_envs._accelerate.fusion.rewrites import REWRITES
from marl_wm_envs._accelerate.weights import storage_of

# For each, the op and the order of its operands.
MAPS = {
    **{name: (Op[name.upper()], (0, 1)) for name in ("add", "sub", "mul", "div")},
    **{name: (Op[name.upper()], (0,)) for name in ("exp", "log", "sqrt", "abs", "round")},
    **dict.fromkeys(("maximum", "clamp_min", "bitwise_or"), (Op.MAX, (0, 1))),
    **dict.fromkeys(("minimum", "clamp_max"), (Op.MIN, (0, 1))),
    "bitwise_and": (Op.MUL, (0, 1)),
    "lt": (Op.LESS, (0, 1)),
    "gt": (Op.LESS, (1, 0)),
    "le": (Op.AT_MOST, (0, 1)),
    "ge": (Op.AT_MOST, (1, 0)),
    "eq": (Op.EQUAL, (0, 1)),
    "where": (Op.WHERE, (0, 1, 2)),
}
# These only move numbers about, so torch can do the same to their slots. For each, the arguments that hold numbers.
MOVES = {
    **dict.fromkeys(("cat", "stack", "clone", "flip", "repeat", "index", "index_select"), (0,)),
    "index_put": (0, 2),
    "copy": (0, 1),
}
# These read no numbers, as a view does not.
BLIND = {"zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty"}
BLIND |= {"_unsafe_view", "unsafe_split", "squeeze", "unsqueeze", "transpose"}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
SAMPLERS: dict[str, Callable[..., Tensor]] = {"rand": torch.rand, "uniform": torch.rand}
SAMPLERS |= {"randn": torch.randn, "normal": torch.randn}


@cache
def _described(kernel: Any) -> tuple[str, bool]:
    """Its name, and whether torch would break it up into others."""
    return kernel.overloadpacket.__name__.removesuffix("_"), kernel.has_kernel_for_dispatch_key(COMPOSITE)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    parts = (part for value in values for part in (value if isinstance(value, list | tuple) else (value,)))
    return [part for part in parts if isinstance(part, Tensor)]


class PlainAttention(TorchFunctionMode):
    """Attention as products and a softmax. torch's own switch for that would reach all threads."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention and len(args) == 3 and not kwargs:
            return torch._scaled_dot_product_attention_math(*args)[0]
        return function(*args, **kwargs or {})


class NoiseMode(TorchDispatchMode):
    """Takes over the standard uniform and normal draws, which leaves every generator as it was."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes longer than a trace

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _described(kernel)[0], kwargs or {}
        if name not in SAMPLERS or args[1:] not in ((), (0, 1)):
            return self.run(kernel, args, kwargs)
        noise = (
            args[0] if isinstance(args[0], Tensor) else torch.empty(args[0], dtype=kwargs.get("dtype"), device="cpu")
        )
        self.draw(SAMPLERS[name], noise)
        return noise

    def draw(self, sampler: Callable[..., Tensor], noise: Tensor) -> None:
        """Fill `noise` in place of `sampler`."""
        raise NotImplementedError

    def run(self, kernel: Any, args: Any, kwargs: Any) -> Any:
        return kernel(*args, **kwargs)


class Tracer(NoiseMode):
    """Keeps the slots of each storage that is no constant, so that views and changes in place need no rules."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.draws: list[tuple[Callable[..., Tensor], Slots]] = []
        self.read: set[int] = set()  # the storage of each tensor that an operation was given
        self._storages: dict[int, tuple[Slots, Tensor]] = {}  # with a tensor, so that no other gets its address

    def slots(self, value: Tensor | float) -> Slots:
        if self._is_traced(value):
            assert isinstance(value, Tensor)
            return self._view(value).copy()
        return self.graph.constant(value.detach().numpy() if isinstance(value, Tensor) else value)

    def assign(self, tensor: Tensor, slots: Slots) -> None:
        if not tensor.numel():
            return
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise UnsuitableError
        if not self._is_traced(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            if size == tensor.numel():
                rest = np.zeros(size, np.int32)
            else:
                rest = self.slots(tensor.detach().as_strided((size,), (1,), 0)).astype(np.int32)
            self._storages[storage_of(tensor)] = rest, tensor
        self._view(tensor)[...] = slots

    def draw(self, sampler: Callable[..., Tensor], noise: Tensor) -> None:
        self.draws.append((sampler, slots := self.graph.varying(*noise.shape)))
        self.assign(noise.fill_(0.5), slots)

    def run(self, kernel: Any, args: Any, kwargs: Any) -> Any:
        name, composite = _described(kernel)
        if composite:  # within a rewrite, torch has not yet broken these up
            with self:
                return kernel._op_dk(COMPOSITE, *args, **kwargs)
        blind = kernel.is_view or name in BLIND
        given = _tensors((*args, *kwargs.values()))
        self.read.update(map(storage_of, given))
        if blind or not (torch.Tag.nondeterministic_seeded in kernel.tags or self._any_traced(given)):
            return kernel(*args, **kwargs)
        if any(tensor.dtype == torch.float64 and tensor.ndim for tensor in given):
            raise UnsuitableError
        found = self._follow(name, kernel, args, kwargs)  # first, since the kernel may overwrite a constant
        result = kernel(*args, **kwargs)
        self.assign(result[0] if name == "native_layer_norm" else result, found)  # its other two serve gradients
        return result

    def _follow(self, name: str, kernel: Callable[..., Tensor], args: Any, kwargs: Any) -> Slots:
        graph = self.graph
        if name in REWRITES:
            with self:
                result = REWRITES[name](*args, **kwargs)
            return self.slots(result)
        if name in MAPS and kwargs.get("alpha", 1) == 1 and not kwargs.keys() - {"alpha"}:
            op, order = MAPS[name]
            return graph.map(op, *(self.slots(args[index]) for index in order))
        if name in MOVES and self._only_moves(name, args):
            moved = [self._as_tensors(x) if i in MOVES[name] else x for i, x in enumerate(args)]
            return kernel(*moved).numpy()
        if name == "constant_pad_nd":
            return kernel(self._as_tensors(args[0]), args[1], int(self.slots((*args, 0)[2]))).numpy()
        if name == "_to_copy":
            return self._converted(args[0], kwargs.get("dtype", args[0].dtype))
        if name == "clamp":
            slots = self.slots(args[0])
            for op, limit in zip((Op.MAX, Op.MIN), args[1:], strict=False):
                slots = slots if limit is None else graph.map(op, slots, self.slots(limit))
            return slots
        if name in ("sum", "amax", "amin"):
            return self._reduced(name, *args)
        if name == "bmm":
            return graph.matmul(self.slots(args[0]), self.slots(args[1]))
        raise NotImplementedError(f"{kernel} cannot be fused")

    def _only_moves(self, name: str, args: Sequence[Any]) -> bool:
        """Not if a row chooses the places, or if numbers are summed or rounded on the way."""
        rest = [x for index, x in enumerate(args) if index not in MOVES[name]]
        if name == "copy":
            return args[0].dtype in (args[1].dtype, torch.float32)
        adds = name == "index_put" and any(rest[1:])
        return not adds and not self._any_traced(rest)

    def _as_tensors(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: torch.from_numpy(np.array(self.slots(tensor), order="C")), values)

    def _converted(self, x: Tensor, dtype: torch.dtype) -> Slots:
        slots = self.slots(x)
        if dtype == torch.bool != x.dtype:
            is_zero = self.graph.map(Op.EQUAL, slots, np.array(ZERO, np.int32))
            return self.graph.map(Op.SUB, np.array(ONE, np.int32), is_zero)
        return self.graph.map(Op.TRUNC, slots) if x.is_floating_point() and not dtype.is_floating_point else slots

    def _reduced(self, name: str, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False) -> Slots:
        slots, dims = self.slots(x), list(dims or range(x.ndim))
        terms = np.moveaxis(slots, dims, range(-len(dims), 0))
        terms = terms.reshape(*terms.shape[: x.ndim - len(dims)], -1)
        op = Op.MAX if name == "amax" else Op.MIN
        result = self.graph.total(terms) if name == "sum" else self.graph.extreme(op, terms)
        return np.expand_dims(result, dims) if keepdim else result

    def _is_traced(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and storage_of(value) in self._storages

    def _any_traced(self, values: Sequence[Any]) -> bool:
        return any(map(self._is_traced, _tensors(values)))

    def _view(self, tensor: Tensor) -> Slots:
        slots, _ = self._storages[storage_of(tensor)]
        offset, *strides = (slots.itemsize * int(count) for count in (tensor.storage_offset(), *tensor.stride()))
        return np.ndarray(tensor.shape, slots.dtype, slots, offset, strides)
