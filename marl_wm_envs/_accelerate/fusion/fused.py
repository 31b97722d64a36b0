"""What the models and the agents call. Whatever cannot be fused, for any reason, is left to torch."""

import os
import threading
import uuid
import warnings
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from marl_wm_envs._accelerate.fusion import kernels
from marl_wm_envs._accelerate.fusion.check import agrees, unchecked_cases
from marl_wm_envs._accelerate.fusion.graph import UnsuitableError
from marl_wm_envs._accelerate.fusion.kernels import Kernels
from marl_wm_envs._accelerate.fusion.snapshot import Snapshot, sees_changes
from marl_wm_envs._accelerate.fusion.trace import NativeFunction, Trace, leaves
from marl_wm_envs._accelerate.weights import Holders, Weights
from marl_wm_envs.nn.layers import GPU_CHUNK
from marl_wm_envs.nn.settings import own_settings

SWITCH = "MARL_WM_FUSION"
CPU_CHUNK = 512  # rows that torch takes at once. More fall out of the processor's cache.

Result = TypeVar("Result")

_TRACING = threading.RLock()  # torch notes in global flags that a tracer is at work


class _Traced(NamedTuple):
    """A trace, or None if there can be none, and the weights for which that holds."""

    trace: Trace | None
    structure: Hashable
    constants: dict[int, Hashable]  # their checksums, by their place in `Weights.tensors`

    def fits(self, weights: Weights, built: Kernels | None) -> bool:
        return self.structure == weights.structure() and all(
            Snapshot([weights.tensors[index]], built).checksum == known for index, known in self.constants.items()
        )


class _Traces(dict[Hashable, _Traced]):
    """By the form of the inputs. Trainers copy an environment many times, and copies in one process share this."""

    def __init__(self, key: str) -> None:
        self.key, self.warned, _TRACES[key] = key, False, self

    def __reduce__(self) -> tuple[Any, ...]:
        return _traces_for, (self.key,)


_TRACES = WeakValueDictionary[str, _Traces]()


def _traces_for(key: str) -> _Traces:
    return _Traces(key) if (found := _TRACES.get(key)) is None else found


class _Filled(NamedTuple):
    """A trace with one copy's weights in it. It is replaced and never changed, so threads can share it."""

    native: NativeFunction | None
    holders: Holders
    snapshot: Snapshot

    def is_stale(self) -> bool:
        return self.holders.changed() or self.snapshot.changed()


class Fused(Generic[Result]):
    """`function(*inputs)` without gradients. A `generator` is passed on as its last argument.

    It takes tensors and None in tuples, and gives them in tuples or dicts. All have the rows on their first axis, and
    no row may depend on another. Whole numbers must be below 2 ** 24. Each call checks the tensors that the function
    reads through attributes, containers and closures. New parameters are copied in, and other changes traced anew.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function, self._traces = function, _Traces(uuid.uuid4().hex)
        self._filled: dict[Hashable, _Filled] = {}

    def __call__(self, *inputs: Any, generator: torch.Generator | None = None) -> Result:
        given, last = leaves(inputs), () if generator is None else (generator,)
        tensors = [leaf for leaf in given if leaf is not None]
        rows, on_cpu = tensors[0].shape[0], tensors[0].is_cpu
        chunk = CPU_CHUNK if on_cpu else GPU_CHUNK
        if on_cpu and rows:
            form = len(last), *[None if leaf is None else (leaf.dtype, leaf.shape[1:]) for leaf in given]
            if (filled := self._filled.get(form)) is None or filled.is_stale():
                filled = self._fill(form, inputs, last)
            if filled is not None and (native := filled.native) is not None:
                arrays, trace = [tensor.numpy(force=True) for tensor in tensors], native.trace
                if not trace.failed and (
                    not (cases := unchecked_cases(trace, arrays)) or self._passes(filled, cases, inputs, last)
                ):
                    return native(arrays, generator)
                chunk = rows if trace.failed else chunk  # its rows may depend on each other
        return self._eager(inputs, last, rows, chunk)

    def _eager(self, inputs: tuple[Any, ...], last: tuple[Any, ...], rows: int, chunk: int) -> Result:
        with own_settings(), torch.no_grad():
            if rows > chunk:
                parts = (slice(start, start + chunk) for start in range(0, rows, chunk))
                results = [self.function(*tree_map_only(Tensor, itemgetter(part), inputs), *last) for part in parts]
                if all(isinstance(leaf, Tensor | None) for leaf in tree_leaves(results[0])):  # or none can be joined
                    return tree_map(lambda *pieces: None if pieces[0] is None else torch.cat(pieces), *results)
            return self.function(*inputs, *last)

    def _fill(self, form: Hashable, inputs: tuple[Any, ...], last: tuple[Any, ...]) -> _Filled | None:
        """None if torch is to take this call, and the next is to try again."""
        if os.environ.get(SWITCH) == "0":
            return None
        built = kernels.build(many_rows=True)
        with _TRACING:
            weights = Weights(self.function, opaque=(Fused,))
            if not all(tensor.is_cpu for tensor in weights.tensors):
                return None
            # These come first, so that what another thread changes meanwhile is seen.
            holders, everything = weights.holders(weights.tensors), Snapshot(weights.tensors, built)
            if (traced := self._traces.get(form)) is None or not traced.fits(weights, built):
                traced = self._trace(inputs, last, weights, built)
            trace = traced.trace
            read = [weights.tensors[index] for index in trace.read] if trace else []
            snapshot, native = Snapshot(read, built), NativeFunction(trace, weights.tensors) if trace else None
            filled = _Filled(native, weights.holders(read) if trace else holders, snapshot)
            if holders.changed() or everything.moved() or not traced.fits(weights, built):
                return None
            self._traces[form], self._filled[form] = traced, filled
            return filled

    def _trace(
        self, inputs: tuple[Any, ...], last: tuple[Any, ...], weights: Weights, built: Kernels | None
    ) -> _Traced:
        structure, checksums = weights.structure(), [Snapshot([tensor], built).checksum for tensor in weights.tensors]
        try:
            with own_settings():
                if not sees_changes(built):
                    raise NotImplementedError("a change of weights cannot be seen")
                trace = Trace(lambda *row: self.function(*row, *last), inputs, weights.tensors)
        except Exception as error:  # such as an operation that another release of torch reaches the same result by
            if not isinstance(error, UnsuitableError):
                self._warn(error)
            return _Traced(None, structure, {})
        return _Traced(trace, structure, {i: checksums[i] for i in trace.read if i not in trace.pool_starts})

    def _passes(self, filled: _Filled, cases: set[Hashable], inputs: tuple[Any, ...], last: tuple[Any, ...]) -> bool:
        """Check the native code on these inputs, and note what that showed."""
        native = filled.native
        assert native is not None
        fault: object = "native code does not give torch's results, as happens when rows depend on each other"
        try:
            with _TRACING, own_settings():
                if agrees(native, lambda *rows: self.function(*rows, *last), inputs):
                    native.trace.passed |= cases
                    return True
        except Exception as error:
            fault = error
        if not filled.is_stale():  # or the two have only seen different weights
            native.trace.failed = True
            self._warn(fault)
        return False

    def _warn(self, fault: object) -> None:
        if not self._traces.warned:
            self._traces.warned = True
            name = getattr(self.function, "__qualname__", type(self.function).__name__)
            advice = f"{name} runs on torch {torch.__version__} instead, and so more slowly. {SWITCH}=0 silences this"
            warnings.warn(f"{fault}. {advice}", stacklevel=1)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_filled": {}}  # which watches the original's tensors
