"""Runs a Listing on rows of numbers."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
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
    def __init__(self, plan: Plan, code: Code, pool: np.ndarray) -> None:
        self.n_outputs, self.n_totals = len(plan.outputs), len(plan.totals)
        self.kernels, self._code, self._shared, self._panels, self._n_cells = code
        self._weights = _aligned(len(self._panels))
        self._idle: list[np.ndarray] = []  # cells, one set for each thread that has run at once
        self.fill(pool)

    def fill(self, pool: np.ndarray) -> None:
        """Take over the pool's present values. No other thread may be running the program."""
        pool.take(self._panels, out=self._weights, mode="clip")
        self._shared_values = pool[self._shared, None]
        for cells in self._idle:
            cells[: len(self._shared)] = self._shared_values

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Contiguous float32 [rows, inputs] to [rows, outputs] and [totals], on as many threads as torch would use."""
        outputs, lanes = np.empty((len(inputs), self.n_outputs), np.float32), self.kernels.lanes
        if (threads := min(torch.get_num_threads(), len(inputs) // ROWS_FOR_A_THREAD)) < 2:
            return outputs, self._run(inputs, outputs)
        blocks = -(-len(inputs) // lanes)
        parts = [slice(*ends) for ends in pairwise(lanes * (blocks * k // threads) for k in range(threads + 1))]
        with ThreadPoolExecutor(threads) as workers:
            return outputs, np.sum(list(workers.map(lambda rows: self._run(inputs[rows], outputs[rows]), parts)), 0)

    def _run(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        try:
            cells = self._idle.pop()
        except IndexError:
            cells = _aligned(self._n_cells * self.kernels.lanes).reshape(self._n_cells, -1)
            cells[: len(self._shared)] = self._shared_values
        totals = np.zeros(self.n_totals, np.float32)
        arrays = self._code, cells, self._weights, inputs, outputs, totals
        self.kernels.run(*map(_Bytes.from_buffer, arrays), len(inputs))
        self._idle.append(cells)
        return totals


def _aligned(size: int) -> np.ndarray:
    spare = np.zeros(size + CACHE_LINE, np.float32)
    return spare[-spare.ctypes.data // 4 % CACHE_LINE :][:size]
