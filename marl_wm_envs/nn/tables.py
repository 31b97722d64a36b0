"""Constants that were read off the data and travel with a network."""

from collections.abc import Mapping, Sequence
from inspect import get_annotations
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn


class Tables(nn.Module):
    """A module whose annotated attributes are buffers, or other Tables, so that a checkpoint alone rebuilds it.

    Real numbers are kept as `dtype`, which is that of the columns that they describe. None leaves them as they are.
    """

    def __init__(self, dtype: DTypeLike | None = np.float32, /, **values: Any) -> None:
        super().__init__()
        for name in get_annotations(type(self)):
            if isinstance(values[name], Tables):
                self.add_module(name, values[name])
            else:
                array = np.asarray(values[name]).copy()
                array = array.astype(dtype) if array.dtype.kind == "f" and dtype is not None else array
                self.register_buffer(name, torch.from_numpy(array))

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], prefix: str) -> Self:
        return cls(
            None,
            **{
                name: kind.read(tensors, f"{prefix}.{name}")
                if issubclass(kind, Tables)
                else tensors[f"{prefix}.{name}"].numpy()
                for name, kind in get_annotations(cls).items()
            },
        )


class SparseLinear(Tables):
    """Each output is a constant plus a weighted sum of a few input columns."""

    index: Tensor  # [outputs, terms]
    weight: Tensor  # [outputs, terms]
    bias: Tensor  # [outputs]

    @classmethod
    def of(
        cls,
        sums: Sequence[Mapping[int, float]],
        bias: Sequence[float] | np.ndarray | None = None,
        dtype: DTypeLike = np.float32,
    ) -> Self:
        """`sums` maps, for each output, input columns to their weights."""
        index = np.zeros((len(sums), max([1, *map(len, sums)])), np.int64)
        weight = np.zeros(index.shape)
        for row, terms in enumerate(sums):
            index[row, : len(terms)], weight[row, : len(terms)] = list(terms), list(terms.values())
        return cls(
            dtype, index=index, weight=weight, bias=np.zeros(len(sums)) if bias is None else np.array(bias, float)
        )

    def forward(self, columns: Tensor) -> Tensor:
        """[inputs, batch] to [outputs, batch]."""
        return (columns[self.index] * self.weight[..., None]).sum(1) + self.bias[:, None]
