"""Compares native code with eager torch, on a call's own inputs and with the same noise."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from marl_wm_envs._accelerate.fusion.trace import CPU, MANY_ROWS, NOISE_ORDER, NativeFunction, Trace, tensors_in
from marl_wm_envs._accelerate.fusion.tracing import NoiseMode

MOST_ROWS = 512
RELATIVE, ABSOLUTE = 1e-3, 1e-4
NUDGES = 0.0, 1e-3, 1e-2  # the share by which each attempt may move a real number


def unchecked_cases(trace: Trace, arrays: list[np.ndarray]) -> set[Hashable]:
    """What these inputs can show that no earlier check could.

    Few rows and many take different code. That rows depend on each other shows only in an input in which they differ.
    """
    rows = len(arrays[0])
    cases: set[Hashable] = {("rows", min(rows, MANY_ROWS))}
    if rows > 1:
        cases |= {i for i, x in enumerate(arrays) if i not in trace.passed and (x[:MOST_ROWS] != x[0]).any()}
    return cases - trace.passed


def agrees(native: NativeFunction, function: Callable[..., Any], inputs: tuple[Any, ...]) -> bool:
    """Rounding may break a tie either way, so a row is wrong only if it still differs with its numbers nudged."""
    generator, wrong = torch.Generator().manual_seed(0), np.True_
    for nudge in NUDGES:
        wrong = wrong & _differing_rows(native, function, _nudged(inputs, nudge, generator), generator)
        if not wrong.any():
            return True
    return False


def _nudged(inputs: tuple[Any, ...], share: float, generator: torch.Generator) -> tuple[Any, ...]:
    def copy(tensor: Tensor) -> Tensor:
        x = tensor[:MOST_ROWS].detach().clone()
        return x.mul_(torch.empty_like(x).uniform_(1 - share, 1, generator=generator)) if x.is_floating_point() else x

    return tree_map_only(Tensor, copy, inputs)


def _differing_rows(
    native: NativeFunction, function: Callable[..., Any], inputs: tuple[Any, ...], generator: torch.Generator
) -> np.ndarray:
    arrays, draws = [tensor.numpy() for tensor in tensors_in(inputs)], native.trace.draws
    rows = len(arrays[0])
    noises = [sampler(rows, *used.shape, generator=generator, device=CPU) for sampler, used in draws]
    for sampler in NOISE_ORDER:
        arrays += [noise.numpy()[:, used] for noise, (by, used) in zip(noises, draws, strict=True) if by is sampler]
    ours, differing = native.run(arrays), np.zeros(rows, bool)
    with torch.no_grad(), _GivenNoise(noises):
        eager = [tensor.detach().numpy() for tensor in tensors_in(function(*inputs))]
    if [x.shape for x in ours] != [x.shape for x in eager]:
        return ~differing
    for x, y in zip(ours, eager, strict=True):
        same = np.isclose(x, y, RELATIVE, ABSOLUTE, equal_nan=True) if x.dtype.kind == "f" else x == y
        differing |= ~same.reshape(rows, -1).all(1)
    return differing


class _GivenNoise(NoiseMode):
    """Each of `noises` is [rows, the shape of that draw for one row]."""

    def __init__(self, noises: list[Tensor]) -> None:
        super().__init__()
        self._noises = iter(noises)

    def draw(self, sampler: Callable[..., Tensor], noise: Tensor) -> None:
        given = next(self._noises)
        if given.numel() != noise.numel():
            raise NotImplementedError("a draw that rows share cannot be fused")
        batch_axis = next((axis for axis, size in enumerate(noise.shape) if size != given.shape[1 + axis]), 0)
        noise.copy_(given.movedim(0, batch_axis).reshape(noise.shape))
