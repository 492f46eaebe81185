"""Batches for Python loops."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.loaders.delivery import Delivery
from jax_sgmc_data.loaders.placement import to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.state import Batches, State
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.orders.schedule import Draw


class Epochs:
    """Each `for` over it runs to the end of the current epoch. Made by `Loader.iterate`."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        state: State,
        start: Callable[[], State],
        information: bool,
        progress: bool,
        device: Any,
    ) -> None:
        self._store = store
        self._plan = plan
        self._schedule = plan.whole
        self._start = start  # `state` as the user gets it back, which takes JAX to make.
        self._information = information
        self._progress = progress
        self._pads = plan.may_pad(state)
        wanted = Draw(row=information, mask=information or self._pads, weight=information)
        self._delivery = Delivery(store, plan, device, wanted)
        self._length = store.sizes(plan).iterator()
        self._key, self._cursor = np.asarray(state.key), np.asarray(state.cursor)
        self._blocks: Iterator[list[Batches]] | None = None
        # What is left of a block, last batch first. `_taken` counts the batches from `_cursor`.
        self._waiting: list[Batches] = []
        self._taken = self._handed_out = 0

    @property
    def state(self) -> State:
        """The state after the last batch that was handed out, whatever has been read ahead."""
        return self._start().at(self._here())

    def __len__(self) -> int:
        """The number of batches that the next `for` gives."""
        position = int(self._schedule.split(self._here()).position[0])
        return (self._schedule.last_start - position) // self._schedule.batch_size + 1

    def __iter__(self) -> Iterator[Any]:
        first, end = self._handed_out, self._handed_out + len(self)
        with contextlib.ExitStack() as stack:
            bar = None
            if self._progress:
                from tqdm.auto import tqdm

                bar = stack.enter_context(tqdm(total=len(self), unit="batch"))
            try:
                while self._handed_out < end:
                    at_edge = self._handed_out in (first, end - 1)
                    yield self._present(self._next(), at_edge)
                    if bar is not None:
                        bar.update()
            except BaseException:  # Also when the loop is left early.
                self._stop_reading()
                raise

    def __next__(self) -> Any:
        """The next batch, which after an epoch's last is the first of the next epoch."""
        try:
            return self._present(self._next(), at_edge=True)
        except BaseException:
            self._stop_reading()
            raise

    def close(self) -> None:
        """Drops what was read ahead, and ends the loader's threads. Iterating again goes on."""
        self._stop_reading()
        self._cursor = self._here()
        self._taken = 0
        self._waiting = []
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _here(self) -> np.ndarray:
        return self._schedule.advance(self._cursor, self._taken) if self._taken else self._cursor

    def _next(self) -> Batches:
        if not self._waiting:
            if self._blocks is None or self._taken > self._schedule.most_steps - self._length:
                self._cursor, self._taken = self._here(), 0
            self._blocks = self._blocks or self._read_on(singly=0)
            block = attempt(next, self._blocks)
            if isinstance(block, Failure):  # The batches before the faulty one are still good.
                self._blocks = self._read_on(singly=self._length)
                block = next(self._blocks)
            self._waiting = block[::-1]
        self._taken += 1
        self._handed_out += 1
        return self._waiting.pop()

    def _read_on(self, singly: int) -> Iterator[list[Batches]]:
        at = jax.tree.map(to_host, self._plan.position(self._key, self._here()))
        lengths = itertools.chain([1] * singly, itertools.repeat(self._length))
        return self._delivery.blocks(at, lengths)

    def _stop_reading(self) -> None:
        self._blocks = None

    def _present(self, batch: Batches, at_edge: bool) -> Any:
        if self._information:
            return batch.rows, self._plan.information(batch.draw)
        # Looking at a mask can mean waiting for the device, so most are not looked at.
        if self._pads and (at_edge or self._schedule.pads_within_epoch):
            mask = to_host(batch.draw.mask)
            if not mask.all():
                return self._without_padding(batch.rows, np.flatnonzero(mask))
        return batch.rows

    def _without_padding(self, rows: PyTree, valid: np.ndarray) -> PyTree:
        if self._plan.placement.mesh and not self._delivery.numpy:
            return self._store.compiled(_select, self._plan)(rows, valid.astype(np.int32))
        if self._schedule.parts > 1:
            return jax.tree.map(lambda x: x[valid], rows)
        return jax.tree.map(lambda x: x[: len(valid)], rows)  # Padding comes last.


def _select(store: Store, plan: Plan, rows: PyTree, valid: jax.Array) -> PyTree:
    """Some rows of a sharded batch. If the devices do not divide them, each gets them all."""
    placement = plan.placement
    rows = jax.tree.map(lambda x: x[valid], placement.place(rows))
    return placement.place(rows, 0 if len(valid) and len(valid) % placement.count == 0 else None)
