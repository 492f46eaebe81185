"""The names of `jax_sgmc.data.core`: how compiled code reaches a loader."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.compat.abstract import (
    CacheState,
    DataLoader,
    DeviceDataLoader,
    HostDataLoader,
    tree_dtype_struct,
    tree_index,
)
from jax_sgmc_data.compat.chains import fitting_batch_size
from jax_sgmc_data.compat.feeds import Feed, PureFeed, StatefulFeed
from jax_sgmc_data.compat.numpy_loader import pure_chains
from jax_sgmc_data.loaders.device import DeviceLoader
from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.orders.schedule import Cursor
from jax_sgmc_data.orders.uniform import Sequential

__all__ = [
    "CacheState",
    "DataLoader",
    "DeviceDataLoader",
    "HostDataLoader",
    "MiniBatchInformation",
    "full_data_mapper",
    "full_reference_data",
    "random_reference_data",
    "tree_dtype_struct",
    "tree_index",
]

Function = Callable[..., Any]


def random_reference_data(
    data_loader: DataLoader, cached_batches_count: int, mb_size: int, verify_calls: bool = False
) -> tuple[Function, Function, Function]:
    """Random batches for compiled code: `(init_fn, batch_fn, release)`.

    `init_fn(**options)` starts a chain with the options of the loader's
    `register_random_pipeline` or `init_random_data`, and returns its state.
    `batch_fn(state, information=False, device_count=1)` returns `(state, batch)` or
    `(state, (batch, info))`. Calling `release()` at the end is optional.

    Args:
        data_loader: Where the rows come from.
        cached_batches_count: The batches in a block from the host; 1 for a device loader.
        mb_size: The rows in a batch.
        verify_calls: Makes an old state of a user's own host loader an error, not a warning.

    >>> loader = jsd.NumpyDataLoader(x=np.zeros((50, 3)))
    >>> init_fn, batch_fn, _ = random_reference_data(loader, 4, 8)
    >>> state, batch = jax.jit(batch_fn)(init_fn(shuffle=True))
    >>> batch["x"].shape
    (8, 3)
    """
    mb_size = _checked_batch_size(data_loader, mb_size)
    if isinstance(data_loader, HostDataLoader):
        feed = _feed(data_loader, cached_batches_count, mb_size, verify_calls)
        return lambda **options: feed.start(False, **options), feed.draw, feed.release
    assert isinstance(data_loader, DeviceDataLoader)
    if cached_batches_count != 1:
        raise ValueError(
            f"cached_batches_count is {cached_batches_count}, but a device loader has no cache. "
            "Pass 1."
        )

    def init_fn(**options: Any) -> CacheState:
        return CacheState(state=data_loader.init_random_data(**options))

    def batch_fn(
        state: CacheState, information: bool = False, device_count: int = 1
    ) -> tuple[CacheState, Any]:
        after, (batch, info) = data_loader.get_random_data(state.state, batch_size=mb_size)
        return CacheState(state=after), (batch, info) if information else batch

    return init_fn, batch_fn, lambda: None


def full_reference_data(
    data_loader: DataLoader, cached_batches_count: int = 100, mb_size: int | None = None
) -> tuple[Function, Function, Function]:
    """A function over all rows, a batch at a time: `(init_fn, map_fn, release)`.

    `map_fn(fun, state, carry, masking=False, information=False, device_count=1)` returns
    `(state, (results, carry))`. `fun(batch, carry)` returns a result for each row, and the carry.
    With `masking` it is `fun(batch, mask, carry)`, and its results are stacked, one a batch. With
    `information`, `batch` is `(batch, info)`.

    >>> init_fn, map_fn, _ = full_reference_data(jsd.NumpyDataLoader(x=np.arange(5)), 1, 2)
    >>> state, (squares, _) = map_fn(lambda batch, _: (batch["x"] ** 2, None), init_fn(), None)
    >>> squares.tolist()
    [0, 1, 4, 9, 16]
    """
    full_pass = _full_pass(data_loader, cached_batches_count, mb_size)
    return full_pass.start, full_pass.map, full_pass.release


def full_data_mapper(
    data_loader: DataLoader | None = None, cached_batches_count: int = 1, mb_size: int = 1
) -> tuple[Function, Function]:
    """`full_reference_data` without a state: `(mapper_fn, release)`.

    `mapper_fn(fun, carry, masking=False, information=False, batched=True, device_count=1)` returns
    `(results, carry)`. With `batched=False`, `fun` takes one row, and the carry of each batch's
    first row goes on.

    >>> mapper_fn, _ = full_data_mapper(jsd.NumpyDataLoader(x=np.arange(5)), mb_size=2)
    >>> mapper_fn(lambda row, _: (row["x"] + 1, None), None, batched=False)[0].tolist()
    [1, 2, 3, 4, 5]
    """
    full_pass = _full_pass(data_loader, cached_batches_count, mb_size)
    with_state = full_pass.lender()

    def mapper_fn(
        fun: Function,
        carry: PyTree,
        masking: bool = False,
        information: bool = False,
        batched: bool = True,
        device_count: int = 1,
    ) -> tuple[PyTree, PyTree]:
        if not batched and (masking or information):
            raise ValueError(
                "masking and information describe a batch, but with batched=False the function "
                "gets one row. Vectorise it with jax.vmap, and leave batched=True."
            )
        fun = fun if batched else row_by_row(fun, full_pass.mb_size)
        return with_state(
            lambda state: full_pass.map(fun, state, carry, masking, information, device_count)
        )

    return mapper_fn, full_pass.release


def _checked_batch_size(loader: Any, mb_size: Any) -> int:
    if not isinstance(loader, HostDataLoader | DeviceDataLoader):
        # jax-sgmc reads the attribute before it looks at the class.
        error = TypeError if hasattr(loader, "static_information") else AttributeError
        raise error(
            f"data_loader is a {type(loader).__name__}, but must derive from this module's "
            "HostDataLoader or DeviceDataLoader. For arrays, use NumpyDataLoader(x=x, y=y)."
        )
    return fitting_batch_size(mb_size, loader.static_information["observation_count"])


def _full_pass(loader: Any, cache_size: int, mb_size: Any) -> "DevicePass | HostPass":
    mb_size = _checked_batch_size(loader, mb_size)
    if isinstance(loader, HostDataLoader):
        return HostPass(_feed(loader, cache_size, mb_size, strict=True))
    return DevicePass(loader, mb_size)


def _feed(loader: HostDataLoader, cache_size: int, mb_size: int, strict: bool) -> Feed:
    cache_size = whole_number("cached_batches_count", cache_size)
    count = loader.static_information["observation_count"]
    if cache_size * mb_size > count:
        warn(
            f"Cached batches hold {cache_size * mb_size} rows, but the data has only {count}. A "
            "DeviceNumpyDataLoader would take less device memory.",
        )
    if chains := pure_chains(loader):
        return PureFeed(loader, cache_size, mb_size, chains)
    return StatefulFeed(loader, cache_size, mb_size, strict)


class FullPass(abc.ABC):
    """The functions that `full_reference_data` returns."""

    def __init__(self, loader: DataLoader, mb_size: int) -> None:
        self.row_count = int(loader.static_information["observation_count"])
        self.mb_size = mb_size

    @abc.abstractmethod
    def start(self, *args: Any, **options: Any) -> CacheState:
        """The state before the first pass."""

    @abc.abstractmethod
    def _batch(
        self, state: CacheState, first_row: jax.Array, device_count: int
    ) -> tuple[CacheState, PyTree, jax.Array]:
        """The next state, and the batch `first_row` rows into the pass with the loader's mask."""

    def release(self) -> None:
        """Frees what the host holds for the passes."""

    def lender(self) -> Function:
        """A function that calls `run(state) -> (state, result)` and returns the result."""
        state = self.start()
        return lambda run: run(state)[1]

    def map(
        self,
        fun: Function,
        data_state: CacheState,
        carry: PyTree,
        masking: bool = False,
        information: bool = False,
        device_count: int = 1,
    ) -> tuple[CacheState, tuple[PyTree, PyTree]]:
        """Returns `(state, (results, carry))`."""

        def step(loop: Any, first_row: jax.Array) -> tuple[Any, PyTree]:
            state, batch, valid = self._batch(loop[0], first_row, device_count)
            mask = self._mask(first_row)
            if information:
                batch = batch, MiniBatchInformation(self.row_count, valid, self.mb_size)
            result, carry = fun(batch, mask, loop[1]) if masking else fun(batch, loop[1])
            return (state, carry), result

        first_rows = jnp.arange(0, self.row_count, self.mb_size)
        (state, carry), results = lax.scan(step, (data_state, carry), first_rows)
        return state, (results if masking else jax.tree.map(self._unpadded, results), carry)

    def _mask(self, first_row: jax.Array) -> jax.Array:
        return jnp.arange(self.mb_size) < self.row_count - first_row

    def _unpadded(self, results: jax.Array) -> jax.Array:
        if results.ndim < 2:
            raise ValueError(
                "the function returned a scalar for a batch, but must return a result for each "
                "row. To reduce a batch, pass masking=True and leave out the masked rows."
            )
        return lax.collapse(results, 0, 2)[: self.row_count]


class HostPass(FullPass):
    """Draws the batches from an ordered chain."""

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed.loader, feed.mb_size)
        self._feed = feed

    def start(self, **options: Any) -> CacheState:
        return self._feed.start(True, **options)

    def release(self) -> None:
        self._feed.release()

    def lender(self) -> Function:
        return self._feed.borrow if isinstance(self._feed, StatefulFeed) else super().lender()

    def _batch(
        self, state: CacheState, first_row: jax.Array, device_count: int
    ) -> tuple[CacheState, PyTree, jax.Array]:
        state, (batch, info) = self._feed.draw(state, True, device_count)
        return state, batch, info.mask


class DevicePass(FullPass):
    """Gathers the batches from `get_full_data()`, starting at the state's row."""

    def __init__(self, loader: DeviceDataLoader, mb_size: int) -> None:
        super().__init__(loader, mb_size)
        self._loader = DeviceLoader(loader.get_full_data(), mb_size, order=Sequential("carry"))

    def start(self, offset: Any = 0) -> CacheState:
        if offset >= self.row_count:
            raise ValueError(f"offset is {offset}, but must be below the {self.row_count} rows.")
        return CacheState(current_line=jnp.asarray(offset % self.row_count, jnp.int32))

    def _batch(
        self, state: CacheState, first_row: jax.Array, device_count: int
    ) -> tuple[CacheState, PyTree, jax.Array]:
        row = (jnp.uint32(state.current_line) + jnp.uint32(first_row)) % jnp.uint32(self.row_count)
        first_epoch = jnp.zeros(1, jnp.uint32), jnp.zeros(1, jnp.uint32)
        cursor = Cursor(first_epoch, row[None]).pack()
        here = dataclasses.replace(self._loader.init_state(0), cursor=cursor)
        return state, self._loader.get_batch(here)[1], self._mask(first_row)


def row_by_row(fun: Function, mb_size: int) -> Function:
    """`fun(row, carry)` as a function of a batch, which passes on its first row's carry."""

    def batched(batch: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        if mb_size == 1:  # Without vmap, a cond in `fun` still runs only one branch.
            result, carry = fun(tree_index(batch, 0), carry)
            return jax.tree.map(lambda y: jnp.expand_dims(y, 0), result), carry
        results, carries = jax.vmap(fun, (0, None))(batch, carry)
        return results, tree_index(carries, 0)

    return batched
