"""One row's computation as operations on single numbers, each of which has a slot.

Slots above zero differ from row to row. Slot -i is entry i of the pool, which all rows share. A tensor is just an array
of slots, so that slicing, joining and transposing it cost nothing when the program runs.
"""

import math
from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

import numpy as np

Slots = np.ndarray
ZERO, ONE = 0, -1
MOST_ENTRIES = 40_000_000  # of all tables. Past this, tensors are large enough for torch, and tracing takes too long.


class Op(IntEnum):
    """The instructions of `kernels.c`."""

    ADD, SUB, MUL, DIV, MAX, MIN, LESS, AT_MOST, EQUAL, WHERE, EXP, LOG, SQRT, ABS, ROUND, TRUNC = range(16)
    SUM, DOT, LINEAR, LONG_SUM, LONG_DOT, END = range(16, 22)


class UnsuitableError(Exception):
    """The function is better left to torch: it is too large, or it needs another precision than float32."""


class Node(NamedTuple):
    """Operands are shaped as `out` [count], with a further axis for SUM and DOT.

    LINEAR takes [rows, depth], and weights [depth, columns] from the pool.
    """

    op: Op
    out: Slots
    operands: tuple[Slots, ...]

    @property
    def reads(self) -> tuple[Slots, ...]:
        """The operands that need cells. A layer's weights are read from panels."""
        return self.operands[: 1 if self.op == Op.LINEAR else None]

    def take(self, rows: np.ndarray | slice) -> "Node":
        return Node(self.op, self.out[rows], (*(x[rows] for x in self.reads), *self.operands[len(self.reads) :]))


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.pool = [np.array([0, 1], np.float32)]
        self.n_slots, self.pool_size, self._entries = 1, 2, 0
        self._factors = np.zeros((2, 2**16), np.int32)  # of each slot that is a product, so that a sum can absorb it
        self._known: dict[object, Slots] = {}

    def varying(self, *shape: int) -> Slots:
        slots = np.arange(self.n_slots, self.n_slots + math.prod(shape), dtype=np.int32).reshape(shape)
        self.n_slots += slots.size
        if self.n_slots > self._factors.shape[1]:
            self._factors = np.pad(self._factors, ((0, 0), (0, self.n_slots)))
        return slots

    def shared(self, values: np.ndarray) -> Slots:
        """Pool entries that may change between runs."""
        self.pool.append(values.astype(np.float32).ravel())
        self.pool_size += values.size
        return -np.arange(self.pool_size - values.size, self.pool_size, dtype=np.int32).reshape(values.shape)

    def constant(self, values: np.ndarray | float) -> Slots:
        values = np.asarray(values, np.float32)
        if (key := (values.shape, values.tobytes())) not in self._known:
            # Equal values get one slot, which shows where entities have the same weights.
            _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
            order, slots = first.argsort(), np.zeros(len(first), np.int32)
            slots[order] = self.shared(values.ravel()[first[order]])
            self._known[key] = np.where(values == 0, ZERO, np.where(values == 1, ONE, slots[inverse]))
        return self._known[key]

    def map(self, op: Op, *operands: Slots) -> Slots:
        """Element by element, with broadcasting."""
        operands = np.broadcast_arrays(*operands)
        shape = operands[0].shape
        distinct = tuple(slice(None if any(x.strides[axis] for x in operands) else 1) for axis in range(len(shape)))
        operands = tuple(np.asarray(x[distinct]) for x in operands)
        result, needed = np.zeros(operands[0].shape, np.int32), np.ones(operands[0].shape, bool)
        for applies, same_as in _shortcuts(op, *operands):
            np.copyto(result, same_as, where=applies)
            needed &= ~applies
        if needed.any():
            operands = tuple(x[needed] for x in operands)
            result[needed] = out = self._add(op, (len(operands[0]),), *operands)
            if op == Op.MUL:
                self._factors[:, out] = operands
        return np.broadcast_to(result, shape)

    def extreme(self, op: Op, terms: Slots) -> Slots:
        """MAX or MIN over the last axis."""
        while (half := terms.shape[-1] // 2) > 0:
            paired = self.map(op, terms[..., :half], terms[..., half : 2 * half])
            terms = np.concatenate([paired, terms[..., 2 * half :]], -1)
        return terms[..., 0]

    def total(self, terms: Slots) -> Slots:
        """The sum over the last axis."""
        first, second = self._factors[:, terms.clip(min=0)]
        return self.dot(np.where(first == ZERO, terms, first), np.where(first == ZERO, ONE, second), terms)

    def dot(self, a: Slots, b: Slots, products: Slots | None = None) -> Slots:
        """The sum of `a` times `b` over the last axis. `products` are those, if they have slots already."""
        a, b = np.broadcast_arrays(a, b)
        counts = (used := (a != ZERO) & (b != ZERO)).sum(-1)
        result = np.zeros(counts.shape, np.int32)
        for count in np.unique(counts[counts > 0]):
            taken = used & (counts == count)[..., None]
            x, y = a[taken].reshape(-1, count), b[taken].reshape(-1, count)
            if count == 1:
                sums = self.map(Op.MUL, x[:, 0], y[:, 0]) if products is None else products[taken]
            else:
                sums = self._add(Op.SUM, (len(x),), x) if (y == ONE).all() else self._add(Op.DOT, (len(x),), x, y)
            result[counts == count] = sums
        return result

    def matmul(self, a: Slots, b: Slots) -> Slots:
        """[batch, rows, depth] times [batch, depth, columns]."""
        if (a <= 0).all() and (b > 0).any():
            return self.matmul(b.mT, a.mT).mT
        rows, depth, columns = *a.shape[1:], b.shape[2]
        if (b > 0).any():
            self._spend(a.size * columns)
            return self.dot(a[:, :, None], b.mT[:, None])
        alike = defaultdict(list)  # entities of one kind share their weights, and so a pass over them
        for index, matrix in enumerate(b):
            alike[matrix.tobytes()].append(index)
        result = np.zeros((len(a), rows, columns), np.int32)
        for indices in alike.values():
            x, y = a[indices].reshape(-1, depth), b[indices[0]]
            if (used := x.any(0) & y.any(1)).any():
                products = self._add(Op.LINEAR, (len(x), columns), x[:, used], y[used])
                result[indices] = products.reshape(-1, rows, columns)
        return result

    def pruned(self, wanted: Slots) -> tuple[list[Node], np.ndarray]:
        """The nodes, cut down to what `wanted` depends on, and whether each slot is needed."""
        needed, nodes = np.zeros(self.n_slots + self.pool_size, bool), []
        needed[wanted] = True
        for node in reversed(self.nodes):
            if not (kept := needed[node.out]).any():
                continue
            if node.op == Op.LINEAR:
                (x, y), columns = node.operands, kept.any(0)
                node, kept = Node(node.op, node.out[:, columns], (x, y[:, columns])), kept.any(1)
            nodes.append(node.take(kept))
            for slots in nodes[-1].reads:
                needed[slots] = True
        return nodes[::-1], needed

    def _add(self, op: Op, shape: tuple[int, ...], *operands: Slots) -> Slots:
        if (key := (op, shape, *(x.tobytes() for x in operands))) not in self._known:
            self.nodes.append(node := Node(op, self.varying(*shape), operands))
            self._spend(sum(x.size for x in (node.out, *node.reads)))
            self._known[key] = node.out
        return self._known[key]

    def _spend(self, entries: int) -> None:
        self._entries += entries
        if self._entries > MOST_ENTRIES:
            raise UnsuitableError


def _shortcuts(op: Op, a: Slots, b: Slots | None = None, c: Slots | None = None) -> list[tuple[np.ndarray, Slots]]:
    """Where the result is a slot that exists already, and which. Padding and masks make that common."""
    if b is None:
        return []
    if c is not None:
        return [(a == ONE, b), (a == ZERO, c), (b == c, b)]
    if op == Op.ADD:
        return [(a == ZERO, b), (b == ZERO, a)]
    if op == Op.SUB:
        return [(b == ZERO, a), (a == b, np.zeros_like(a))]
    if op == Op.MUL:
        return [(a == ONE, b), (b == ONE, a), (a == ZERO, a), (b == ZERO, b)]
    if op == Op.DIV:
        return [((b == ONE) | (a == ZERO), a)]
    return [(a == b, a)] if op in (Op.MAX, Op.MIN) else []
