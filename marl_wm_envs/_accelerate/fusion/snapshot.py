"""Tells whether tensors still hold the same numbers. Their `_version` misses a change through `.data` or NumPy."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from marl_wm_envs._accelerate.fusion.kernels import Kernels

# Asking torch for each tensor's address and strides would add a fifth to a single episode's step. So the checksums also
# cover the fields that hold them. These are the offset and the length, past the counts of references.
OBJECT = 16, 16  # of the Python object: its TensorImpl
TENSOR = 16, 144  # of the TensorImpl: its storage, sizes, strides and offset
STORAGE = 16, 8  # of the StorageImpl: its memory


class Snapshot:
    """Checksums of tensors on the CPU, in levels. Each is read only if the one that points to it is as it was."""

    def __init__(self, tensors: Sequence[Tensor], kernels: Kernels | None) -> None:
        def level(spans: list[tuple[int, int]]) -> tuple[Callable[[], Hashable], Hashable]:
            read: Callable[[], Hashable]
            if kernels is None:  # Python copies and compares bytes much faster than it hashes them
                read = partial(b"".join, [(ctypes.c_char * length).from_address(start) for start, length in spans])
            else:
                read = partial(kernels.checksum, np.array(spans, np.uint64).tobytes(), len(spans))
            return read, read()

        self._places = [level([(id(tensor) + OBJECT[0], OBJECT[1]) for tensor in tensors])]
        self._places.append(level([(tensor._cdata + TENSOR[0], TENSOR[1]) for tensor in tensors]))
        views = [tensor.detach() for tensor in tensors if tensor.numel()]
        self._places.append(level([(view.untyped_storage()._cdata + STORAGE[0], STORAGE[1]) for view in views]))
        self._numbers, self.checksum = level([(view.data_ptr(), _length(view)) for view in views])
        self._alive = list(tensors), views  # so that their memory is there to be read

    def moved(self) -> bool:
        return any(read() != known for read, known in self._places)

    def changed(self) -> bool:
        return self.moved() or self._numbers() != self.checksum


def sees_changes(kernels: Kernels | None) -> bool:
    """Whether this release of torch keeps those fields there."""
    changes = (
        lambda x: setattr(x, "data", x.clone()),
        lambda x: setattr(x, "data", x.mT),
        lambda x: setattr(x, "data", x.as_strided((2, 2), (2, 1), 1)),
        lambda x: x.untyped_storage().resize_(64),
    )
    for change in changes:
        snapshot = Snapshot([probe := torch.zeros(5, dtype=torch.float32, device="cpu")[:4].view(2, 2)], kernels)
        early = snapshot.changed()
        change(probe)
        if early or not snapshot.changed():
            return False
    return True


def _length(tensor: Tensor) -> int:
    """Bytes from its first number to the end of its last."""
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + steps) * tensor.element_size()
