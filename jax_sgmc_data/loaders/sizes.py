"""Every size that a loader chooses, and why.

A *block* is the batches that move together: into a state, a compiled loop or an iterator. Its
length is part of a compiled program, so it follows from the loader alone. A *pool* is the rows that
the host fetches together, for many blocks. Its length follows from what reading turns out to cost.
"""

import dataclasses
import functools
import logging
from typing import ClassVar, NamedTuple, Self

from jax_sgmc_data.base.log import log
from jax_sgmc_data.sources.pages import SEEK_BYTES
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.workers.threads import usable_cores

DEFAULT_LIMIT = 2**30
FITS_ON_DEVICE = 2**30
"""Where the library chooses the loader, data of up to this many bytes goes to the device."""

# Large enough to hide the cost of Python, and small enough to stay in a CPU's caches.
_READ_BYTES = 2**22
# A block that Python sends has to pay for a dispatch too.
_SENT_BYTES = 2**24
_LONGEST_BLOCK = 1024
# An iterator's program has an output for each batch of a block.
_LONGEST_DELIVERY = 16
# A block that is gathered on the device should stay in a CPU core's own cache.
_GATHERED_BYTES, _LONGEST_GATHER = 2**18, 256

# On a CPU a callback is cheap, and a jitted step copies its state on every call. So there a state
# holds only what pays for one callback, and a loop's blocks stay in the CPU's caches. Fewer
# batches than the least save less than their copy costs, and more than enough gain little.
_CPU_STATE_BYTES, _CPU_SMALL_STATE_BYTES = 2**18, 2**16
_LEAST_BATCHES, _ENOUGH_BATCHES = 4, 32
_CPU_LOOP_BYTES = 2**21

# The blocks of more chains than this shrink, so that together they get no larger.
_CHAINS_WITH_FULL_BLOCKS = 64
# A block in the state, in the loop's working copy, in the callback's result, and on the host.
_COPIES = 4
# `jax.vmap(loader.init_state)` hides the number of chains, so a block leaves room for this many.
_UNSEEN_CHAINS = 32
# Loops that take turns, or run on threads, each keep their read-ahead if there is memory to spare.
MOST_LOOPS = 9
# What a slot takes beside its row: its number, mask and weight, and the order's temporary arrays.
_SLOT_BYTES = 24
# What it takes in a large pool, where it also has a pick, and has been sorted.
_POOLED_SLOT_BYTES = 40
# The slots whose rows an order works out at once. It is a few hundred NumPy calls for any number.
_DRAWN_SLOTS, _DRAW_BYTES = 2**16, 64

# The outputs of one leg of a run wait on the device, in arrays of about this size.
_OUTPUT_BYTES, _MOST_OUTPUTS = 2**22, 2**16
_LONGEST_LEG = 2**30
# An accelerator takes every step of a run's leg, needed or not, so there its legs are short.
_LONGEST_ON_ACCELERATOR = 64

DONATED_BYTES = 2**20
"""A driven loop updates a carry of this size in place. A smaller one outlives a step that fails."""

# Reading a piece of a pool takes about this many times the piece.
_PIECE_COPIES = 3
# A read that takes this long gets no longer, unless the last doubling made each row cheaper.
_SLOW_SECONDS = 0.1
_COSTLY_GROWTH = 8

WORTH_LESS_MIXING = 20
"""If even the largest pools decode this many times the rows that they use, `BlockShuffle` pays."""


def even_block(steps: int, longest: int) -> int:
    """A block length near `longest` that divides `steps`, if there is one.

    A shorter last block would compile the user's step a second time.
    """
    longest = max(1, min(steps, longest))
    return next((n for n in range(longest, longest // 3, -1) if steps % n == 0), longest)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The lengths of the blocks of a loader whose rows are on the device.

    Attributes:
        row_bytes: What one row takes.
        width: The rows of each batch that one device gathers, or that one process reads.
        most_steps: The most batches that the order can give at once.
        platform: The kind of device that batches go to.
    """

    row_bytes: int
    width: int
    most_steps: int
    platform: str
    sends_blocks: ClassVar[bool] = False

    @property
    def batch_bytes(self) -> int:
        return max(1, self.row_bytes * self.width)

    def compiled_loop(self, steps: int, lanes: int = 1, state_length: int | None = None) -> int:
        """For a loop of `steps` that fetches its own blocks, in each of `lanes`."""
        return even_block(steps, min(_LONGEST_GATHER, self._fitting(_GATHERED_BYTES // lanes)))

    def driven_loop(self, steps: int | None, chains: int = 1) -> int:
        """For a loop that Python drives, if that has `steps`, or else has no end."""
        return self.compiled_loop(steps or _LONGEST_GATHER, chains)

    def iterator(self) -> int:
        return min(_LONGEST_DELIVERY, self._fitting(_READ_BYTES))

    def pass_rows(self) -> int:
        """The most rows in a batch of a full pass whose batch size the library chooses."""
        return max(1, _READ_BYTES // max(1, self.row_bytes))

    def held_rows(self) -> int:
        """The most rows that a sampler may gather and hold, beside its full passes."""
        return DEFAULT_LIMIT // (2 * _COPIES) // (self.row_bytes + _SLOT_BYTES)

    def run(self, chains: int, count: int, platform: str) -> "RunSizes":
        """For a run on this `platform`, whose steps each take `count` batches of all `chains`."""
        block = max(1, self.driven_loop(None, chains) // count)
        leg = block if self.sends_blocks else min(self.most_steps // count, _LONGEST_LEG)
        if platform != "cpu":
            block = leg = min(block, _LONGEST_ON_ACCELERATOR)
        self.check(chains, block * count, remedy="a smaller count")
        return RunSizes(block, leg, is_masked=platform != "cpu")

    def check(self, chains: int, length: int, remedy: str = "") -> None:
        """Refuses blocks that there is no room for."""

    def _fitting(self, size: int) -> int:
        return max(1, min(size // self.batch_bytes, self.most_steps))


@dataclasses.dataclass(frozen=True)
class HostSizes(Sizes):
    """How a host loader divides its memory.

    Attributes:
        cached_batches: The block length that the user asked for.
        prefetch: The most reads to be ahead.
        memory_limit: The user's limit. Without one, a default guides the sizes but refuses nothing.
        decodes: Whether the source has chunks to decode, which then get most of the memory.
        first_rows: If rows may be slow to make, the most that a first batch should wait for.
        waits_for_others: Whether a callback has to wait for other devices.
        devices: How many devices of this process ask side by side.
    """

    cached_batches: int | None
    prefetch: int
    memory_limit: int | None
    decodes: bool
    first_rows: int | None
    waits_for_others: bool = False
    devices: int = 1
    sends_blocks = True

    @property
    def batch_bytes(self) -> int:
        return (self.row_bytes + _SLOT_BYTES) * self.width

    @property
    def total(self) -> int:
        return self.memory_limit or DEFAULT_LIMIT

    def but(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def state(self, chains: int) -> int:
        if not self._has_cheap_callbacks or self.cached_batches:
            return self._first(self.block(chains, _READ_BYTES))
        longest = self._first(self.block(chains, _CPU_STATE_BYTES))
        if longest < _LEAST_BATCHES:
            return 1
        return max(
            self._first(self.block(chains, _CPU_SMALL_STATE_BYTES)), min(longest, _ENOUGH_BATCHES)
        )

    def compiled_loop(self, steps: int, lanes: int = 1, state_length: int | None = None) -> int:
        if state_length and self.memory_limit and not self.cached_batches:
            # A `jit` can hide a `vmap`, so only the state's block is sure to suit all the chains.
            return even_block(steps, min(state_length, self.state(1)))
        if self.cached_batches or not self._has_cheap_callbacks:
            return self._dividing(steps, self.block(1, _READ_BYTES // lanes))
        length = self.block(1, _CPU_LOOP_BYTES // lanes)
        return even_block(steps, length) if length >= _LEAST_BATCHES else 1

    def driven_loop(self, steps: int | None, chains: int = 1) -> int:
        wanted = _READ_BYTES if self.decodes else _SENT_BYTES
        length = self.block(chains, wanted // chains, is_all=True)
        return length if steps is None else self._dividing(steps, length)

    def iterator(self) -> int:
        return min(_LONGEST_DELIVERY, self._first(self.block(1, _SENT_BYTES)))

    def pass_rows(self) -> int:
        fitting = self.held_rows() // (2 * (self.cached_batches or 1))
        return max(1, min(super().pass_rows(), fitting))

    def held_rows(self) -> int:
        return self.total // (2 * _COPIES) // (self.row_bytes + _SLOT_BYTES)

    def block(self, chains: int, wanted_bytes: int = _READ_BYTES, is_all: bool = False) -> int:
        """The batches in a block of each of `chains` chains. More may run, unless `is_all`."""
        chains *= self.devices
        share = self._read_limit // chains
        if not is_all:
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
        self.check(chains // self.devices, length)
        return min(length, self.most_steps)

    def check(self, chains: int, length: int, remedy: str = "") -> None:
        """Refuses blocks that exceed the user's limit even without read-ahead."""
        chains *= self.devices
        needed = _COPIES * chains * length * self.batch_bytes
        if self.memory_limit is not None and needed > self.memory_limit:
            usual = "a smaller batch_size" if length == 1 else "a smaller cached_batches"
            if length > 1 and not self.cached_batches:
                usual = f"init_state(seed, chains={chains}), which sizes the blocks for them"
            raise ValueError(
                f"{chains} chain(s) with blocks of {length} batch(es) need {needed} bytes, but "
                f"memory_limit is {self.memory_limit}. Raise it, or use {remedy or usual}."
            )

    def shares(self, chains: int, length: int) -> "Shares":
        """For a loop that takes blocks of `length` batches of `chains` chains, on each device."""
        block_bytes = chains * length * self.batch_bytes
        size = min(_READ_BYTES, self._read_limit // self.devices, self._room * chains)
        blocks = (
            1
            if self.cached_batches
            else max(1, min(size // block_bytes, self.most_steps // length))
        )
        draw_bytes = min(_DRAWN_SLOTS * _DRAW_BYTES, self.total // 32)
        free, read_bytes = self.total - draw_bytes, blocks * block_bytes
        spare = max(0, free // read_bytes - _COPIES * self.devices)
        ahead = min(self.prefetch, spare // self.devices)
        for_others = (spare - ahead * self.devices) // (32 if self.decodes else 4)
        others = min(for_others // (ahead + 1), MOST_LOOPS - 1)
        reads = self.devices * (_COPIES + ahead) + others * (ahead + 1)
        piece_bytes = min(_READ_BYTES * usable_cores(), self.total // (16 * _PIECE_COPIES))
        for_pools = free - _COPIES * self.devices * block_bytes
        return Shares(
            read_steps=blocks * length,
            drawn_slots=max(1, draw_bytes // _DRAW_BYTES),
            reads_ahead=ahead,
            loops=self.devices + others,
            chunk_bytes=max(0, free - reads * read_bytes),
            pool_bytes=max(0, for_pools - _PIECE_COPIES * piece_bytes),
            piece_rows=max(1, piece_bytes // max(1, self.row_bytes)),
        )

    def threads(self, chunk_rows: int | None) -> int:
        """How many threads may each hold a chunk as it is stored and as it is decoded."""
        return max(2, self.total // 8 // (2 * max(1, (chunk_rows or 1) * self.row_bytes)))

    def pool_rows(self, shares: "Shares") -> int:
        """About how many rows the largest pool holds."""
        return shares.pool_bytes // (self.row_bytes + _POOLED_SLOT_BYTES)

    def window(self, chunk_bytes: int) -> int:
        """The most chunks that `BlockShuffle` can mix. Two windows are in use where one ends."""
        return self.shares(1, 1).pool_bytes * 3 // 4 // (2 * chunk_bytes)

    @property
    def _has_cheap_callbacks(self) -> bool:
        """Whether a callback neither stops an accelerator nor waits for other devices."""
        return self.platform == "cpu" and not self.waits_for_others

    @property
    def _read_limit(self) -> int:
        """The most that the blocks of all chains may take, in each of their copies."""
        return self.total // (12 if self.decodes else 1) // (_COPIES + self.prefetch)

    @property
    def _room(self) -> int:
        """The most that one chain's block may take, since there may be chains unseen."""
        return self.total // _COPIES // _UNSEEN_CHAINS

    def _first(self, length: int) -> int:
        """A block that the user may be waiting for is short, if rows are slow."""
        if self.first_rows is None or self.cached_batches:
            return length
        return max(1, min(length, self.first_rows // self.width))

    def _dividing(self, steps: int, longest: int) -> int:
        return max(1, min(steps, longest)) if self.cached_batches else even_block(steps, longest)


class RunSizes(NamedTuple):
    """The lengths in a run's program, in steps.

    Attributes:
        block: How many share one fetch of batches.
        leg: The most that one call takes.
        is_masked: Whether a call takes that many in any case, and discards the surplus. An
            accelerator waits for the host at each step of a loop whose length XLA does not know.
        outputs: How many kept outputs a call has room for.
    """

    block: int
    leg: int
    is_masked: bool
    outputs: int = 0

    def with_outputs(self, output_bytes: int, thin: int) -> "RunSizes":
        """These sizes, for a step whose output takes so many bytes."""
        outputs = max(1, min(_OUTPUT_BYTES // max(1, output_bytes), _MOST_OUTPUTS))
        leg = min(self.leg, outputs * thin) if self.is_masked else self.leg
        return self._replace(leg=leg, outputs=min(outputs, -(-leg // thin) + 1))


class Shares(NamedTuple):
    """What a host loader's memory is used for, beside the blocks.

    Attributes:
        read_steps: The longest read of rows that are cheap to reach.
        drawn_slots: How many slots' rows an order works out at once.
        reads_ahead: How many of those reads each loop may be ahead.
        loops: How many loops may keep what they have read ahead.
        chunk_bytes: What those reads leave for decoded chunks.
        pool_bytes: What pools and decoded chunks may take together, if rows are costly to reach.
        piece_rows: How many rows of a pool all threads together should read at once.
    """

    read_steps: int
    drawn_slots: int
    reads_ahead: int
    loops: int
    chunk_bytes: int
    pool_bytes: int
    piece_rows: int


class Cost(NamedTuple):
    """What a read took: its time, the part of that spent decoding, and bytes decoded and loaded."""

    seconds: float = 0.0
    decoding_seconds: float = 0.0
    decoded_bytes: int = 0
    disk_bytes: int = 0


class Read(NamedTuple):
    """The next read of a loop.

    Attributes:
        steps: Its length.
        ahead: How many reads may be under way or done, beside the one in use.
        drawn_slots: As in `Shares`.
        room: The bytes that this loop's reads take from the chunks, beyond its usual share.
        is_sweep: Whether it is a pool with picks, too wide for chunks to be worth keeping.
        is_longest: Whether it is a sweep that has all the memory it may have.
    """

    steps: int
    ahead: int
    drawn_slots: int
    room: int = 0
    is_sweep: bool = False
    is_longest: bool = False


class Pace:
    """Chooses the reads of one loop, from what the earlier ones cost.

    The first read is one block, so that the first batch comes at once. Later ones grow:

    - Rows in RAM are read in the order of their slots, a few MiB at a time.
    - Chunks that do not all fit are kept while the order stays among a few, as `BlockShuffle` does.
      Reads are longer, to keep all threads busy, and three of them take a quarter of the memory.
    - If the order leaves chunks faster than it uses them, or a disk has to seek for each row, a
      read costs about the same however many rows it takes. Its pool then gets all the memory.

    Args:
        step_slots: The slots of one step of all chains.
    """

    def __init__(self, sizes: HostSizes, step_slots: int, table: Table) -> None:
        self._sizes, self._step_slots = sizes, step_slots
        self._row_count, self._chunk_count = len(table), len(table) // (table.chunk_rows or 1)
        # A pool is read a piece at a time, and a piece is no less than what it wants of one chunk.
        threads = min(table.threads, sizes.threads(table.chunk_rows))
        in_pieces = 1 if table.is_scattered else min(1, threads / max(1, self._chunk_count))
        copies = 1 + (_PIECE_COPIES - 1) * in_pieces
        self._step_bytes = step_slots * int(copies * sizes.row_bytes + _POOLED_SLOT_BYTES)
        self._steps, self._is_first = 0, True
        self._costs: dict[int, Cost] = {}
        self._wasted_bytes = self._seeks = 0
        self._thrashes = False
        self._using_seconds = 0.0  # What the loop's own work takes, for each step.

    def note_read(self, steps: int, cost: Cost, cache_bytes: int) -> None:
        """Any thread may call this."""
        self._costs[steps] = cost
        slots = steps * self._step_slots
        used = slots * self._sizes.row_bytes
        # An order that stays among a few chunks may fill the cache once before it uses them.
        self._wasted_bytes = max(0, self._wasted_bytes + cost.decoded_bytes - 2 * used)
        self._thrashes |= self._wasted_bytes > 1.25 * cache_bytes
        self._seeks = self._seeks + slots if cost.disk_bytes > 1.5 * used else 0

    def foresee(self, slots: int, decoded_bytes: int, cache_bytes: int) -> None:
        """What the first so many slots would have to decode, which need not be found by trying."""
        self._thrashes = decoded_bytes - 2 * slots * self._sizes.row_bytes > 1.25 * cache_bytes

    def note_use(self, steps: int, seconds: float) -> None:
        self._using_seconds = seconds / steps

    def note_start(self, steps: int) -> None:
        """For a read of `steps` that has been started, or with 0, to begin with one block again."""
        self._steps, self._is_first = steps, False

    def next(self, length: int, shares: Shares, room: int, fits: bool) -> Read:
        """The read of a loop whose blocks have this `length`.

        Args:
            room: This loop's part of `shares.pool_bytes`.
            fits: Whether all the table's chunks stay in the cache.
        """
        largest = min(room // self._step_bytes, self._sizes.most_steps)
        last = self._costs.get(self._steps)
        if largest > length and ((self._thrashes and not fits) or self._sweeping_pays(largest)):
            # With one pool the loop waits for each read. With two, there are twice as many reads.
            is_busy = last and self._using_seconds * largest > last.seconds
            ahead = int(bool(is_busy and shares.reads_ahead))
            most = largest // (1 + ahead)
            steps = self._costly_steps(last, most, length)
            read = Read(steps, ahead, shares.drawn_slots, room, True, is_longest=steps == most)
        elif not fits and largest // 12 > shares.read_steps:
            steps = self._doubled(last, min(largest // 12, _SENT_BYTES // self._step_bytes))
            read = Read(steps, min(1, shares.reads_ahead), shares.drawn_slots, room // 4)
        else:
            read = Read(
                self._doubled(last, shares.read_steps), shares.reads_ahead, shares.drawn_slots
            )
        return read._replace(steps=max(1, read.steps // length) * length)

    def _sweeping_pays(self, steps: int) -> bool:
        """Whether both the seeks so far and those of a pool take longer than all of the file."""
        seeks = min(self._seeks, steps * self._step_slots)
        return seeks * SEEK_BYTES > self._row_count * self._sizes.row_bytes

    def _costly_steps(self, last: Cost | None, most: int, length: int) -> int:
        if not self._steps:  # If one block needs most chunks, a whole pool comes as soon.
            needs_most = self._thrashes and length * self._step_slots > self._chunk_count
            return most if needs_most and self._is_first and not self._sizes.first_rows else 0
        if self._sizes.first_rows:  # Python may take longer over each row than decoding does.
            is_decoding = last and last.decoding_seconds > last.seconds / 2
            return (
                min(most, _COSTLY_GROWTH * self._steps)
                if is_decoding
                else self._doubled(last, most)
            )
        grown = _COSTLY_GROWTH * self._steps
        return (
            most
            if self._seeks or grown * self._step_slots > self._chunk_count
            else min(grown, most)
        )

    def _doubled(self, last: Cost | None, most: int) -> int:
        if last is None:
            return min(self._steps, most)
        before = self._costs.get(self._steps // 2, Cost())
        is_quick = last.seconds - last.decoding_seconds < _SLOW_SECONDS
        return min(
            2 * self._steps if is_quick or last.seconds < 1.5 * before.seconds else self._steps,
            most,
        )


@functools.lru_cache(maxsize=1)  # A loader works out the same length several times in a row.
def _explain(length: int, batch_bytes: int, chains: int, reason: str) -> None:
    log.debug(
        "Blocks of %d batches of %d bytes for %d chain(s), because %s.",
        *(length, batch_bytes, chains, reason),
    )
