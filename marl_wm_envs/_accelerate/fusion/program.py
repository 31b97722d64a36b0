"""Runs a Listing on rows of numbers."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from marl_wm_envs._accelerate.fusion.kernels import Kernels
from marl_wm_envs._accelerate.fusion.listing import Plan
from marl_wm_envs._accelerate.fusion.many_rows import ManyRows
from marl_wm_envs._accelerate.fusion.one_row import OneRow

CACHE_LINE = 16  # floats
ROWS_FOR_A_THREAD = 64

_Bytes: Any = ctypes.c_char * 0  # gives an array's address five times as fast as NumPy does


class Code(NamedTuple):
    """What is kept of a Listing. It serves any values of the pool."""

    kernels: Kernels
    instructions: np.ndarray
    shared: np.ndarray
    panels: np.ndarray
    n_cells: int

    @classmethod
    def of(cls, plan: Plan, kernels: Kernels) -> Self:
        listing = (ManyRows if kernels.lanes > 1 else OneRow)(plan, kernels)
        return cls(kernels, listing.code(), listing.shared, listing.weights().astype(np.intp), listing.n_cells)


class Program:
    """Code with the values of one pool in it. Threads may share it."""

    def __init__(self, plan: Plan, code: Code, pool: np.ndarray) -> None:
        self._code, self._n_outputs, self._shared = code, len(plan.outputs), pool[code.shared, None]
        self._weights = pool.take(code.panels, out=_aligned(len(code.panels)), mode="clip")
        self._idle: list[np.ndarray] = []  # cells, one set for each thread that has run at once

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Contiguous float32 [rows, inputs] to [rows, outputs], on as many threads as torch would use."""
        outputs, lanes = np.empty((len(inputs), self._n_outputs), np.float32), self._code.kernels.lanes
        if (threads := min(torch.get_num_threads(), len(inputs) // ROWS_FOR_A_THREAD)) < 2:
            self._run(inputs, outputs)
            return outputs
        blocks = -(-len(inputs) // lanes)
        ends = [lanes * (blocks * k // threads) for k in range(1, threads)]
        with ThreadPoolExecutor(threads) as workers:
            list(workers.map(self._run, np.split(inputs, ends), np.split(outputs, ends)))
        return outputs

    def _run(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        code = self._code
        try:
            cells = self._idle.pop()
        except IndexError:
            cells = _aligned(code.n_cells * code.kernels.lanes).reshape(code.n_cells, -1)
            cells[: len(self._shared)] = self._shared
        arrays = code.instructions, cells, self._weights, inputs, outputs
        code.kernels.run(*map(_Bytes.from_buffer, arrays), len(inputs))
        self._idle.append(cells)


def _aligned(size: int) -> np.ndarray:
    spare = np.zeros(size + CACHE_LINE, np.float32)
    return spare[-spare.ctypes.data // 4 % CACHE_LINE :][:size]
