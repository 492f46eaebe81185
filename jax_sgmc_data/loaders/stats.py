"""What a loader has read, how long its loops waited, and what it holds."""

import threading
from typing import NamedTuple


class Stats(NamedTuple):
    """A loader's counts in this process, since it was built. Its shards count with it.

    Attributes:
        blocks_read: Blocks read from the source, ahead of need or not. The blocks that a `vmap`
            asks for together count as one.
        rows_read: The rows in them.
        blocks_served: Blocks that a loop asked for.
        read_ahead_hits: Those of them that were ready when it asked.
        waited_seconds: The time from asking to getting, summed over all blocks.
        bytes_held: A `HostLoader`'s blocks read ahead and its decoded chunks, without the block in
            each state; a `DeviceLoader`'s rows on one device.
        peak_bytes_held: The most that it held, a block being read included.
    """

    blocks_read: int = 0
    rows_read: int = 0
    blocks_served: int = 0
    read_ahead_hits: int = 0
    waited_seconds: float = 0.0
    bytes_held: int = 0
    peak_bytes_held: int = 0


class Tally:
    """Collects `Stats` from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stats = Stats()

    def read(self, rows: int, held: int) -> None:
        """Counts a block of `rows` rows, with which the loader holds `held` bytes."""
        with self._lock:
            now = self._stats
            self._stats = now._replace(
                blocks_read=now.blocks_read + 1,
                rows_read=now.rows_read + rows,
                peak_bytes_held=max(now.peak_bytes_held, held),
            )

    def served(self, ready: bool, seconds: float) -> None:
        """Counts a block that a loop waited `seconds` for."""
        with self._lock:
            now = self._stats
            self._stats = now._replace(
                blocks_served=now.blocks_served + 1,
                read_ahead_hits=now.read_ahead_hits + ready,
                waited_seconds=now.waited_seconds + seconds,
            )

    def stats(self, held: int) -> Stats:
        now = self._stats
        return now._replace(bytes_held=held, peak_bytes_held=max(now.peak_bytes_held, held))
