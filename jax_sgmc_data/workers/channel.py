"""Requests and replies between two processes, through shared memory that is used again.

The memory has no name, so the system frees it when both processes have ended, however they end.
A socket carries a few bytes for each message, so sending never blocks.
"""

import mmap
import os
import pickle
import socket
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

DEPTH = 3
"""How many requests may wait for their replies. A reply takes the memory of its request."""

# A smaller array is cheaper to copy into the pickle than to handle apart.
_APART_BYTES = 2**14


class Channel:
    """One end. The parent sends requests, and the worker answers each with one reply.

    Attributes:
        bytes_moved: The size of all messages so far, in both directions.
    """

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.connection = Connection(descriptors[0])
        self._slots = [_Slot(descriptor) for descriptor in descriptors[1:]]
        self._sent = self._received = self.bytes_moved = 0

    @classmethod
    def open(cls) -> tuple["Channel", list[int]]:
        """A new channel, and the descriptors of its other end, which the caller must close."""
        here, there = (end.detach() for end in socket.socketpair())
        for end in (here, there):
            os.set_blocking(end, True)  # Whatever socket.setdefaulttimeout says.
        memory = [_nameless_file() for _ in range(DEPTH)]
        return cls([here, *memory]), [there, *map(os.dup, memory)]

    def send(self, message: Any) -> None:
        parts: list[Any] = []

        def in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _APART_BYTES:
                return True
            parts.append(buffer.raw())
            return False

        parts.append(pickle.dumps(message, 5, buffer_callback=in_pickle))
        sizes = np.array([len(part) for part in parts], np.int64)
        total, start = sizes.nbytes + int(sizes.sum()), 0
        memory = self._slots[self._sent % DEPTH].memory(total)
        for part in (sizes.view(np.uint8), *parts):
            memory[start : start + len(part)] = np.frombuffer(part, np.uint8)
            start += len(part)
        self._sent += 1
        self.bytes_moved += total
        self.connection.send_bytes(b"%d" % len(parts))

    def receive(self) -> Any:
        """The next message. Its arrays are copies, which later messages leave alone."""
        start = 8 * int(self.connection.recv_bytes())
        memory, parts = self._slots[self._received % DEPTH].memory(start), []
        self._received += 1
        for size in memory[:start].view(np.int64).tolist():
            parts.append(memory[start : start + size].copy())
            start += size
        self.bytes_moved += start
        return pickle.loads(parts.pop().data, buffers=parts)

    def close(self) -> None:
        self.connection.close()
        self._slots.clear()


class _Slot:
    """The memory of one request and its reply. It grows to the largest of them."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._memory = descriptor, np.empty(0, np.uint8)
        weakref.finalize(self, os.close, descriptor).atexit = False

    def memory(self, needed: int) -> np.ndarray:
        size = os.fstat(self._descriptor).st_size
        if size < needed:
            size = 2 * needed  # Pages that are never written cost nothing.
            os.ftruncate(self._descriptor, size)
        if size != len(self._memory):
            self._memory = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        return self._memory


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("jax_sgmc_data")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
