"""Which parts of an allocation are lent to a GPU, whose work can outlast a `with` block."""

import threading
from typing import NamedTuple

from . import _native
from ._size import CHUNK_SIZE


class _Entry(NamedTuple):
    chunks: range
    writable: bool
    loan: _native.Loan


def _chunks(memory: _native.Memory) -> range:
    end = memory.address + memory.size
    return range(memory.address // CHUNK_SIZE, -(-end // CHUNK_SIZE) if memory.size else 0)


class Ledger:
    """The unfinished GPU loans of one allocation."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    def add(self, memory: _native.Memory, writable: bool, loan: _native.Loan) -> None:
        with self._lock:
            unfinished = [entry for entry in self._entries if not entry.loan.is_finished()]
            self._entries = [*unfinished, _Entry(_chunks(memory), writable, loan)]

    def is_lent(self, memory: _native.Memory) -> bool:
        """Whether a block or a tensor keeps any chunk of `memory` on the GPU."""
        return any(entry.loan.is_shared() for entry in self._overlapping(memory))

    def settle(self, memory: _native.Memory, writable: bool) -> None:
        """Waits for the work of ended blocks that a new use of `memory` could race with."""
        for entry in self._overlapping(memory):
            if writable or entry.writable:
                entry.loan.settle()

    def _overlapping(self, memory: _native.Memory) -> list[_Entry]:
        chunks = _chunks(memory)
        return [
            entry
            for entry in self._entries
            if max(entry.chunks.start, chunks.start) < min(entry.chunks.stop, chunks.stop)
        ]
