"""What a reader lends to a table for one read, and passes down through all its views."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

from jax_sgmc_data.base.forks import PerProcess
from jax_sgmc_data.orders.keys import Seeds
from jax_sgmc_data.sources.chunk_cache import ChunkCache
from jax_sgmc_data.workers.threads import Threads

T = TypeVar("T")

MOST_THREADS = 32

_around_own_source: contextvars.ContextVar["Reading"] = contextvars.ContextVar("reading")


def _new_helpers() -> Threads:
    return Threads(MOST_THREADS)


_helpers = PerProcess(_new_helpers)


@dataclasses.dataclass(frozen=True)
class Reading:
    """By default a read has no seeds and keeps nothing.

    Attributes:
        seeds: For random host maps, those of each row.
        chunks: Where decoded chunks may be found.
        keeps_chunks: Whether to add to them.
        threads: Those that help to decode. By default, the process's own.
        most_threads: How many may work on it, the caller included. Each takes memory.
        decodings: Gains the seconds and the bytes of each chunk that is decoded.
    """

    seeds: Seeds | None = None
    chunks: ChunkCache | None = None
    keeps_chunks: bool = True
    threads: Threads | None = None
    most_threads: int = MOST_THREADS
    decodings: list[tuple[float, int]] = dataclasses.field(default_factory=list)

    @classmethod
    def current(cls) -> "Reading":
        """That of the loader that is reading a user's own source on this thread, or a new one."""
        return _around_own_source.get(None) or cls()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """For a user's own source, whose `read` has no argument by which to pass this on."""
        token = _around_own_source.set(self.with_seeds(None))
        try:
            yield
        finally:
            _around_own_source.reset(token)

    def with_seeds(self, seeds: Seeds | None) -> Self:
        return self if seeds is self.seeds else dataclasses.replace(self, seeds=seeds)

    def after(self, random_maps: int) -> Self:
        """For a branch whose random maps are ranked after so many others."""
        return (
            self.with_seeds(self.seeds.after(random_maps)) if self.seeds and random_maps else self
        )

    def side_by_side(self, work: Callable[[T], None], tasks: Sequence[T], threads: int) -> None:
        """Does `work` for all `tasks`, on up to this many `threads`."""
        (self.threads or _helpers()).for_each(work, tasks, min(threads, self.most_threads) - 1)
