"""`Stream`: the chainable front over origins and steps."""

import abc
import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Self

from jax_sgmc_data import checking
from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.dataset import Dataset
from jax_sgmc_data.streams import origins, steps
from jax_sgmc_data.streams.batching import Batch, Buckets, Pack
from jax_sgmc_data.streams.blocks import Rows
from jax_sgmc_data.streams.parallel import Parallel
from jax_sgmc_data.streams.passes import Numbers, Origin, Passes, Running, Step
from jax_sgmc_data.streams.steps import Prefetch, SkipErrors
from jax_sgmc_data.transforms.cache import cached_stream
from jax_sgmc_data.transforms.ingredients import Ingredients
from jax_sgmc_data.transforms.pipeline import Pipeline

_LONGEST, _LARGEST_SEED = 2**63 - 1, 2**64 - 1


class _Definition(NamedTuple):
    fingerprint: str
    """The origin and the steps as a cache stores them, which is also how the stream prints."""
    origin: Origin
    numbers: Numbers
    """Counts the passes of a stream and of all that are made from it."""
    steps: tuple[Step, ...] = ()
    skips: tuple[SkipErrors, ...] = ()
    """All that count errors, also those inside the origin."""
    functions: tuple[tuple[str, Any], ...] = ()
    """The user's functions in the origin and the steps, each with its name, for a cache."""
    iterable: Any = None
    """What `from_iterable` got."""


class Stream(abc.ABC):
    """Items that come one after another, with no row numbers. It is not pure.

    Subclass it with `next`, or use `from_generator` or `from_iterable`. Each method returns a new
    stream, and each `for` over a stream is a new pass. A subclass may define `start(self)`, which
    runs before each pass, or `start(self, worker)`, to make only that `Worker`'s part.

    The passes of a subclass share one object. If it defines `start`, a new pass ends older ones
    with an error. Otherwise each pass, even a `check`, goes on where the last one stopped.

    >>> class Countdown(jsd.streams.Stream):
    ...     left = 5
    ...     def next(self):
    ...         if not self.left:
    ...             raise StopIteration
    ...         self.left -= 1
    ...         return self.left
    >>> [batch.tolist() for batch in Countdown().batch(2)]
    [[4, 3], [2, 1], [0]]
    """

    @abc.abstractmethod
    def next(self) -> Any:
        """The next item. Raises `StopIteration` if there is none."""

    def __iter__(self) -> Iterator[Any]:
        return self._start_pass(next(self._definition.numbers))

    def __repr__(self) -> str:
        return self._fingerprint

    def close(self) -> None:
        """Ends the passes over this stream, with their threads and processes."""
        self._passes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def map(self, fn: Callable[[Any], Any]) -> "Stream":
        """Applies `fn(item)`, in any Python."""
        return self._then(fingerprints.function_step("map", fn), steps.MapItems(fn), fn)

    def filter(self, fn: Callable[[Any], Any]) -> "Stream":
        """The items for which `fn(item)` is true."""
        return self._then(fingerprints.function_step("filter", fn), steps.FilterItems(fn), fn)

    def take(self, n: int) -> "Stream":
        """The first `n` items, or all if there are fewer."""
        return self._then(fingerprints.take(n), steps.Take(whole_number("n", n, 0, _LONGEST)))

    def skip(self, n: int) -> "Stream":
        """All but the first `n` items."""
        return self._then(fingerprints.skip(n), steps.Skip(whole_number("n", n, 0, _LONGEST)))

    def shuffle(self, buffer_size: int, seed: int) -> "Stream":
        """Draws each item at random from the next `buffer_size`, in a new order each pass."""
        size = whole_number("buffer_size", buffer_size)
        step = steps.BufferShuffle(size, whole_number("seed", seed, 0, _LARGEST_SEED))
        return self._then(fingerprints.stream_step("shuffle", size, step.seed), step)

    def batch(
        self,
        n: int,
        *,
        remainder: str = "keep",
        collate: Callable[[list[Any]], Any] | None = None,
        **padding: Any,
    ) -> "Stream":
        """Batches of `n` items.

        Args:
            n: The items in a batch.
            remainder: `"keep"` or `"drop"` a short last batch.
            collate: Your own function from a list of items to a batch.
            **padding: The options of `jsd.streams.collate`, such as `pad=True`.
        """
        step = Batch(n, remainder, collate, padding)
        name = fingerprints.stream_step("batch", n, remainder=remainder, **padding)
        if collate:
            name = fingerprints.then(name, fingerprints.function_step("collate", collate))
        return self._then(name, step, collate)

    def bucket_by_length(
        self,
        lengths: Sequence[int],
        batch_size: int | Sequence[int],
        *,
        remainder: str = "pad",
        **padding: Any,
    ) -> "Stream":
        """Batches of items of similar length, in one shape for each of `lengths`.

        Args:
            lengths: An item is padded to the first that holds its longest padded field.
            batch_size: One for all lengths, or one for each.
            remainder: At the end, `"pad"` fills each bucket's short batch with repeated items whose
                masks are all false. Or `"keep"` or `"drop"` those batches.
            **padding: The options of `jsd.streams.collate`, except `pad_to`.
        """
        step = Buckets(lengths, batch_size, remainder, padding)
        name = fingerprints.stream_step(
            "bucket_by_length", lengths, batch_size, remainder=remainder, **padding
        )
        return self._then(name, step)

    def pack(
        self,
        length: int,
        *,
        open_rows: int = 8,
        pad_value: float | Mapping[str, float] = 0,
        truncate: bool = False,
    ) -> "Stream":
        """Rows of `length` that hold whole items end to end.

        An item is a dict of arrays of one length, or an array, which becomes the field `values`.
        A row also has `segment_ids`, from 1 and with 0 for padding, and `positions` in each item.

        Args:
            length: The length of a row.
            open_rows: How many rows wait for an item that fits. 1 keeps the items in order.
            pad_value: What fills a row up, or a dict of that by field.
            truncate: Whether to cut an item that is too long. Otherwise it is an error.
        """
        length, open_rows = whole_number("length", length), whole_number("open_rows", open_rows)
        name = fingerprints.stream_step(
            "pack", length, open_rows=open_rows, pad_value=pad_value, truncate=truncate
        )
        return self._then(name, Pack(length, open_rows, pad_value, truncate))

    def prefetch(self, n: int = 2, *, to_device: Callable[[Any], Any] | None = None) -> "Stream":
        """Keeps `n` items ready on a thread, which also runs `to_device(item)`."""
        n = whole_number("n", n)
        if to_device is None:
            return self._then(fingerprints.stream_step("prefetch", n), Prefetch(n))
        name = fingerprints.function_step("to_device", to_device)
        return self._then(name, steps.MapItems(to_device), to_device).prefetch(n)

    def workers(self, processes: int, *, seed: int = 0) -> "Stream":
        """Runs this stream on worker processes or, with 0, in this one.

        A factory or `start` that takes a `Worker` runs in each process, and makes that one's part.
        Any other origin is read here, and its items are dealt out at the first `map` or `filter`.
        `seed` decides `worker.rng`, and the global generators of each process: those of `random`,
        of NumPy, and of PyTorch if the user's module imports that at its top.

        Each pass starts new processes, which need 8 open files each and end with this one. An error
        keeps its type and traceback, and a killed worker is an error. `take` and `skip` count the
        items of all workers.
        """
        processes = whole_number("processes", processes, 0)
        definition = self._definition
        seed = whole_number("seed", seed, 0, _LARGEST_SEED)
        origin = Parallel(
            definition.fingerprint, definition.origin, definition.steps, processes, seed
        )
        if processes and not origin.has_work:
            warn(
                f"the workers of {definition.fingerprint} only pass its items on. Move the work "
                "into map(), or let the factory or the method start take a worker and make that "
                "one's part."
            )
        name = fingerprints.stream_step("workers", processes, seed=seed)
        fingerprint = fingerprints.then(definition.fingerprint, name)
        return _Defined(definition._replace(fingerprint=fingerprint, origin=origin, steps=()))

    def skip_errors(
        self,
        errors: type[Exception] | tuple[type[Exception], ...] = Exception,
        *,
        max_in_a_row: int = 100,
        log_seconds: float | None = 60.0,
    ) -> "Stream":
        """Leaves out the items for which an earlier step raised, and counts them in `skipped`.

        Args:
            errors: The types of error to skip.
            max_in_a_row: More errors than this with no good item between them end the pass.
            log_seconds: The least time between two summaries in absl's log. None logs nothing.
        """
        limit = whole_number("max_in_a_row", max_in_a_row, 1, _LONGEST)
        return self._then(
            fingerprints.stream_step("skip_errors"), SkipErrors(errors, limit, log_seconds), errors
        )

    @property
    def skipped(self) -> collections.Counter[str]:
        """The errors that `skip_errors` has skipped in all passes, by type and place."""
        return sum((step.counts.copy() for step in self._definition.skips), collections.Counter())

    def check(
        self,
        *,
        max_samples: int = 100,
        handle_errors: bool = False,
        print_fn: Callable[[str], Any] = print,
    ) -> None:
        """Runs the start of a pass and prints what came, as `Dataset.check` does."""
        with contextlib.closing(self._start_pass(0, raising=False)) as items:
            checking.check(self._fingerprint, items, max_samples, handle_errors, print_fn)
        if isinstance(origin := self._definition.origin, origins.Subclass) and not origin.starts:
            print_fn("  those items are used up: the class has no start() to begin anew")

    def cache(self, path: str | os.PathLike[str] | None = None, *, version: Any = None) -> Dataset:
        """A dataset of all items, which must end and have one shape, in memory or in a folder.

        A cache on disk is used again until the iterable, the steps or the functions change. A
        `version` stands in for the functions: they then count as changed only when it does.
        """
        definition = self._definition
        number, items = next(definition.numbers), definition.iterable
        can_start_again = not isinstance(items, Iterator) and getattr(
            definition.origin, "starts", True
        )

        def made_from() -> Ingredients:
            return Ingredients(version, definition.functions, [("its iterable", items)])

        with contextlib.ExitStack() as passes:

            def start() -> Rows:
                passes.close()
                running = passes.enter_context(contextlib.closing(self._start_pass(number)))
                return Rows(self._fingerprint, running, can_start_again)

            table = cached_stream(start, self._fingerprint, made_from, path, version)
        step = "cache()" if path is None else f"cache({os.fspath(path)!r})"
        return Dataset(Pipeline(table, f"{self._fingerprint}.{step}"))

    @property
    def _definition(self) -> _Definition:
        name = type(self).__name__
        origin, numbers = origins.Subclass(self), self._passes.numbers
        return _Definition(name, origin, numbers, functions=((name, self),))

    def __stands_for__(self) -> Any:
        ours = ("_started_passes", "_latest_pass")
        return type(self), {name: x for name, x in vars(self).items() if name not in ours}

    @property
    def _fingerprint(self) -> str:
        return self._definition.fingerprint

    @property
    def _passes(self) -> Passes:
        # Made here, so that a subclass need not call `__init__`, and may be frozen.
        return vars(self).setdefault("_started_passes", Passes())

    def _start_pass(self, number: int, raising: bool = True) -> Running:
        definition = self._definition
        return self._passes.start(definition.origin, definition.steps, number, raising)

    def _then(self, name: str, step: Step, fn: Any = None) -> "Stream":
        definition = self._definition
        skips = (*definition.skips, step) if isinstance(step, SkipErrors) else definition.skips
        fingerprint = fingerprints.then(definition.fingerprint, name)
        return _Defined(
            definition._replace(
                fingerprint=fingerprint,
                steps=(*definition.steps, step),
                skips=skips,
                functions=(*definition.functions, (name, fn)),
            )
        )


class _Defined(Stream):
    def __init__(self, definition: _Definition) -> None:
        self._given = definition
        self._items: Iterator[Any] | None = None

    @property
    def _definition(self) -> _Definition:
        return self._given

    def __stands_for__(self) -> Any:
        return self._given.fingerprint, self._given.functions, self._given.iterable

    def next(self) -> Any:
        self._items = self._items or iter(self)
        return next(self._items)


def start_pass(stream: Stream, number: int) -> Running:
    """The items of the stream's pass with this number, which decides their randomness."""
    return stream._start_pass(number)  # noqa: SLF001


def from_generator(factory: Callable[..., Iterable[Any]]) -> Stream:
    """A stream of what `factory()` yields, called anew for each pass.

    If it takes an argument, it gets a `Worker`, and must yield only that worker's part.

    >>> def noise(worker):
    ...     while True:
    ...         yield worker.rng.normal(size=3)
    >>> [batch.shape for batch in from_generator(noise).batch(8).take(2)]
    [(8, 3), (8, 3)]
    """
    if not callable(factory):
        raise TypeError(
            f"from_generator takes a function, but got a {type(factory).__name__}. Pass the "
            "function without calling it, or use from_iterable."
        )
    name = fingerprints.function_step("from_generator", factory)
    return _Defined(
        _Definition(name, origins.Factory(factory), Numbers(), functions=((name, factory),))
    )


def from_iterable(iterable: Iterable[Any]) -> Stream:
    """A stream over a list, a tf.data dataset, a PyTorch iterable, or any other iterable.

    Tensors become NumPy arrays. An iterator gives only one pass.

    >>> list(from_iterable(range(10)).filter(lambda x: x % 3 == 0).skip(1))
    [3, 6, 9]
    """
    if isinstance(iterable, Mapping | str | bytes | os.PathLike) or not origins.is_iterable(
        iterable
    ):
        raise TypeError(
            f"from_iterable takes an iterable of items, but got a {type(iterable).__name__}. Pass "
            "a function to from_generator, and a dict of arrays to jsd.from_arrays."
        )
    name = type(iterable).__name__
    with contextlib.suppress(TypeError):  # tf.data and PyTorch may have no length after all.
        name += f" of {len(iterable)}" if isinstance(iterable, Sized) else ""
    origin = origins.Repeatable(iterable)
    return _Defined(_Definition(f"from_iterable({name})", origin, Numbers(), iterable=iterable))
