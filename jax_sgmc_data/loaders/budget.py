"""How a host loader divides its memory."""

import dataclasses
import functools
import logging
from typing import NamedTuple

from jax_sgmc_data.base.log import log

_DEFAULT_LIMIT = 2**30

READ_BYTES = 2**22
"""Large enough to hide the cost of Python, and small enough to stay in the CPU's caches."""
_LONGEST_BLOCK = 1024
# The blocks of more chains than this shrink, so that together they get no larger.
_CHAINS_WITH_FULL_BLOCKS = 64

# A block in the state, in the loop's working copy, in the callback's result, and on the host.
_COPIES = 4

# `jax.vmap(loader.init_state)` hides the number of chains, so a block leaves room for this many.
# Chunks are decoded faster for longer blocks, so there it leaves less.
_UNSEEN_CHAINS, _UNSEEN_CHAINS_WITH_CHUNKS = 32, 8

# Loops that take turns, or run on threads, each keep their read-ahead if there is memory to spare.
_MOST_OTHER_LOOPS = 8


class Shares(NamedTuple):
    """What the memory is used for.

    Attributes:
        reads_ahead: How many reads each loop may be ahead.
        loops: How many loops may keep what they have read ahead.
        chunk_bytes: What is left for decoded chunks.
    """

    reads_ahead: int
    loops: int
    chunk_bytes: int


@dataclasses.dataclass(frozen=True)
class Budget:
    """Sizes blocks and read-ahead.

    Attributes:
        row_bytes: What one row takes, with its bookkeeping.
        width: The rows of each batch that this process reads.
        cached_batches: The block length that the user asked for.
        prefetch: The most reads to be ahead.
        memory_limit: The user's limit. Without one, a default guides the sizes but refuses nothing.
        decodes: Whether the source has chunks to decode, which then get most of the memory.
    """

    row_bytes: int
    width: int
    cached_batches: int | None
    prefetch: int
    memory_limit: int | None
    decodes: bool

    def of_width(self, width: int) -> "Budget":
        return self if width == self.width else dataclasses.replace(self, width=width)

    @property
    def batch_bytes(self) -> int:
        return self.row_bytes * self.width

    @property
    def total(self) -> int:
        return self.memory_limit or _DEFAULT_LIMIT

    @property
    def draw_bytes(self) -> int:
        """The memory for working out rows ahead of their blocks."""
        return min(READ_BYTES, self.total // 8)

    def block_length(
        self, chains: int, wanted_bytes: int = READ_BYTES, is_all: bool = False
    ) -> int:
        """The batches in a block of each of `chains` chains. More may run, unless `is_all`."""
        share = self._read_limit // chains
        if self.decodes or not is_all:  # Chunks make better use of any room that is spare.
            share = min(share, self._room)
        wanted_bytes = wanted_bytes * min(chains, _CHAINS_WITH_FULL_BLOCKS) // chains
        bounds = {
            f"a block aims at {wanted_bytes} bytes": wanted_bytes // self.batch_bytes,
            f"all blocks must fit in {self.total} bytes": share // self.batch_bytes,
            "longer blocks gain nothing": _LONGEST_BLOCK,
        }
        if self.cached_batches:
            bounds = {"cached_batches says so": self.cached_batches}
        reason = min(bounds, key=bounds.__getitem__)
        length = max(1, bounds[reason])
        if log.isEnabledFor(logging.DEBUG):
            _explain(length, self.batch_bytes, chains, reason)
        self.check(chains, length)
        return length

    def blocks_in_read(self, chains: int, length: int) -> int:
        """How many blocks of `length` batches, for each of `chains` chains, to read at once."""
        if self.cached_batches:
            return 1
        size = min(READ_BYTES, self._read_limit, self._room * chains)
        return max(1, size // (chains * length * self.batch_bytes))

    def check(self, chains: int, length: int, remedy: str = "") -> None:
        """Refuses blocks that exceed the user's limit even without read-ahead."""
        needed = _COPIES * chains * length * self.batch_bytes
        if self.memory_limit is not None and needed > self.memory_limit:
            usual = "a smaller batch_size" if length == 1 else "a smaller cached_batches"
            if length > 1 and not self.cached_batches:
                usual = f"init_state(seed, chains={chains}), which sizes the blocks for them"
            raise ValueError(
                f"{chains} chain(s) with blocks of {length} batch(es) need {needed} bytes, but "
                f"memory_limit is {self.memory_limit}. Raise it, or use {remedy or usual}."
            )

    def divide(self, chains: int, length: int, devices: int) -> Shares:
        """The shares, when each of `devices` reads `length` batches of `chains` chains at once."""
        read_bytes = chains * length * self.batch_bytes
        free = self.total - self.draw_bytes
        spare = max(0, free // read_bytes - _COPIES * devices)
        ahead = min(self.prefetch, spare // devices)
        for_others = (spare - ahead * devices) // (32 if self.decodes else 4)
        others = min(for_others // (ahead + 1), _MOST_OTHER_LOOPS)
        reads = devices * (_COPIES + ahead) + others * (ahead + 1)
        return Shares(ahead, devices + others, max(0, free - reads * read_bytes))

    @property
    def _read_limit(self) -> int:
        """The most that the blocks of all chains may take, in each of their copies."""
        return self.total // (4 if self.decodes else 1) // (_COPIES + self.prefetch)

    @property
    def _room(self) -> int:
        """The most that one chain's block may take, since there may be chains unseen."""
        unseen = _UNSEEN_CHAINS_WITH_CHUNKS if self.decodes else _UNSEEN_CHAINS
        return self.total // _COPIES // unseen


@functools.lru_cache(maxsize=1)  # A loader works out the same length several times in a row.
def _explain(length: int, batch_bytes: int, chains: int, reason: str) -> None:
    log.debug(
        "Blocks of %d batches of %d bytes for %d chain(s), because %s.",
        *(length, batch_bytes, chains, reason),
    )
