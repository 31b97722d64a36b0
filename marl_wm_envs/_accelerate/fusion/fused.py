"""What the models and the agents call. Whatever cannot be fused, for any reason, is left to torch."""

import os
import threading
import uuid
import warnings
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from marl_wm_envs._accelerate.fusion import kernels
from marl_wm_envs._accelerate.fusion.graph import UnsuitableError
from marl_wm_envs._accelerate.fusion.kernels import Kernels
from marl_wm_envs._accelerate.fusion.snapshot import Snapshot, sees_changes
from marl_wm_envs._accelerate.fusion.trace import Trace, leaves
from marl_wm_envs._accelerate.weights import Holders, Weights, storage_of
from marl_wm_envs.nn.layers import GPU_CHUNK
from marl_wm_envs.nn.settings import own_settings

SWITCH = "MARL_WM_FUSION"
CPU_CHUNK = 512  # rows that torch takes at once. More fall out of the processor's cache.

Result = TypeVar("Result")

_TRACING = threading.RLock()  # torch notes in global flags that a tracer is at work


def fuses(device: torch.device) -> bool:
    if device.type != "cpu" or os.environ.get(SWITCH) == "0":
        return False
    if kernels.build(many_rows=True) is None:
        lack = "found no working C compiler, or no temporary folder for it"
        warnings.warn(f"{lack}, so the CPU is used several times more slowly. {SWITCH}=0 silences this", stacklevel=1)
        return False
    return True


def _trace(function: Callable[..., Any], inputs: tuple[Any, ...], *tensors: Sequence[Tensor]) -> Trace | None:
    try:
        with _TRACING, own_settings():
            if (built := kernels.build(many_rows=True)) is None or not sees_changes(built):
                raise NotImplementedError("a change of weights cannot be seen")
            trace = Trace(function, inputs, *tensors)
        trace.program(len(leaves(inputs)[0]))
    except UnsuitableError:
        return None
    except Exception as error:  # such as an operation that another release of torch reaches the same result by
        warnings.warn(f"{error} with torch {torch.__version__}, so the CPU is used more slowly", stacklevel=1)
        return None
    return trace


class _Traced(NamedTuple):
    """A trace takes any values of the parameters. The other tensors that it read are built into it."""

    trace: Trace | None
    structure: Hashable
    constants: dict[int, int]  # their checksums, by their place in `Weights.tensors`

    @classmethod
    def of(cls, function: Callable[..., Any], inputs: tuple[Any, ...], weights: Weights, built: Kernels) -> Self:
        checksums = [Snapshot([tensor], built).checksum for tensor in weights.tensors]
        structure, trace = weights.structure(), _trace(function, inputs, weights.parameters)
        constants = {
            index: checksums[index]
            for index, tensor in enumerate(weights.tensors)
            if trace and storage_of(tensor) in trace.read and not isinstance(tensor, nn.Parameter)
        }
        return cls(trace, structure, constants)

    def fits(self, weights: Weights, built: Kernels) -> bool:
        return self.structure == weights.structure() and all(
            Snapshot([weights.tensors[index]], built).checksum == known for index, known in self.constants.items()
        )


class _Traces(dict[Hashable, _Traced]):
    """By the form of the inputs. Trainers copy an environment many times, and copies in one process share this."""

    def __init__(self, key: str) -> None:
        self.key, _TRACES[key] = key, self

    def __reduce__(self) -> tuple[Any, ...]:
        return _traces_for, (self.key,)


_TRACES = WeakValueDictionary[str, _Traces]()


def _traces_for(key: str) -> _Traces:
    return _Traces(key) if (found := _TRACES.get(key)) is None else found


class _Filled(NamedTuple):
    """A trace with one copy's weights in it. It is replaced and never changed, so threads can share it."""

    trace: Trace | None
    holders: Holders
    snapshot: Snapshot


class Fused(Generic[Result]):
    """`function(*inputs)` without gradients. A `generator` is passed on as its last argument.

    It takes tensors in tuples and gives tensors in tuples or dicts. All have the rows on their first axis, and no row
    may depend on another. Whole numbers must be below 2 ** 24. Each call checks the tensors that the function reaches
    through attributes, containers and closures: new parameters are copied in, and any other change is traced anew.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function, self._traces = function, _Traces(uuid.uuid4().hex)
        self._filled: dict[Hashable, _Filled] = {}

    def __call__(self, *inputs: Any, generator: torch.Generator | None = None) -> Result:
        given, last = leaves(inputs), () if generator is None else (generator,)
        rows = given[0].shape[0]
        if given[0].is_cpu and rows:
            form = len(last), len(given), *[(tensor.dtype, tensor.shape[1:]) for tensor in given]
            filled = self._filled.get(form)
            if filled is None or filled.holders.changed() or filled.snapshot.changed():
                filled = self._fill(form, inputs, last)
            if filled is not None and filled.trace is not None:
                return filled.trace(given, generator)[0]
        size = CPU_CHUNK if given[0].is_cpu else GPU_CHUNK
        with own_settings(), torch.no_grad():
            if rows <= size:
                return self.function(*inputs, *last)
            chunks = (slice(start, start + size) for start in range(0, rows, size))
            results = [self.function(*tree_map_only(Tensor, itemgetter(chunk), inputs), *last) for chunk in chunks]
            return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *results)

    def _fill(self, form: Hashable, inputs: tuple[Any, ...], last: tuple[Any, ...]) -> _Filled | None:
        """None if torch is to take this call, and the next is to try again."""
        if not fuses(torch.device("cpu")) or (built := kernels.build(many_rows=True)) is None:
            return None
        with _TRACING:
            weights = Weights(self.function, opaque=(Fused,))
            if not all(tensor.is_cpu for tensor in weights.tensors):
                return None
            # These come first, so that what another thread changes meanwhile is seen.
            holders, everything = weights.holders(weights.tensors), Snapshot(weights.tensors, built)
            if (traced := self._traces.get(form)) is None or not traced.fits(weights, built):
                traced = _Traced.of(lambda *row: self.function(*row, *last), inputs, weights, built)
            used = [*weights.parameters, *(weights.tensors[index] for index in traced.constants)]
            snapshot = Snapshot(used if traced.trace else [], built)
            filled = _Filled(traced.trace and traced.trace.filled(weights.parameters), weights.holders(used), snapshot)
            if holders.changed() or everything.moved() or not traced.fits(weights, built):
                return None
            self._traces[form], self._filled[form] = traced, filled
            return filled

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_filled": {}}  # which watches the original's tensors
