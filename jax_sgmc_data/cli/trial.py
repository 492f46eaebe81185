"""Times settings in another process, which can be ended in the middle of a slow read."""

import functools
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_sgmc_data.base.signals import stop_if_signalled
from jax_sgmc_data.cli.advice import Setting
from jax_sgmc_data.cli.text import debug_logging, explain
from jax_sgmc_data.loaders.host import HostStore
from jax_sgmc_data.loaders.loader import Loader, plan_and_store
from jax_sgmc_data.orders.uniform import BlockShuffle
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.workers.channel import Channel
from jax_sgmc_data.workers.pool import Pool

_UNMEASURED = {"rows_per_second": None, "first_call_seconds": None, "peak_bytes": None}


def run_trials(
    table: Table, settings: Sequence[Setting], seconds: float, limit: float, verbose: bool = False
) -> Iterator[dict[str, Any]]:
    """The figures of each setting, timed for `seconds` and given up after `limit` in all.

    What could not be measured by then is None.
    """
    job = functools.partial(_serve, table, seconds, verbose)
    pool = None
    try:
        for setting in settings:
            pool = pool or Pool(f"the timing of {setting.order_code}", [job], with_jax=True)
            figures = dict(_UNMEASURED)
            try:
                for update in _updates(pool, setting, limit):
                    figures.update(update)
            except TimeoutError:
                pool.close()
                pool = None
            yield figures
    finally:
        if pool:
            pool.close()


def _updates(pool: Pool, setting: Setting, limit: float) -> Iterator[dict[str, Any]]:
    """Asks for one figure after another, until there are no more or the time is up."""
    pool.send(0, None)
    pool.receive(0)  # Starting the backend is no setting's cost.
    deadline = time.monotonic() + limit
    while True:
        stop_if_signalled()
        pool.send(0, setting)
        update = pool.receive(0, timeout=deadline - time.monotonic())
        if update is None:
            return
        if "error" in update:
            raise ValueError(update["error"])
        yield update


def _serve(table: Table, seconds: float, verbose: bool, channel: Channel) -> None:
    """The other process's half of `_updates`."""
    os.dup2(2, 1)  # Nothing that a library prints may get into the report.
    warnings.filterwarnings("ignore", "this loader decodes")  # The figures say it better.
    while True:
        channel.receive()
        jax.block_until_ready(jnp.zeros(1))
        channel.send(None)
        setting = channel.receive()
        try:
            with debug_logging(verbose), jax.enable_x64(setting.x64):
                for update in _measure(table, setting, seconds):
                    channel.send(update)
                    channel.receive()
        except Exception as error:
            channel.send({"error": _root_cause(explain(error))})
        else:
            channel.send(None)


def _measure(table: Table, setting: Setting, seconds: float) -> Iterator[dict[str, Any]]:
    """Draws batches in a compiled loop that only adds them up, and yields the figures so far."""
    jax.clear_caches()  # Or a setting would gain from what an earlier one compiled.

    @jax.jit
    def draw(loader: Any, state: Any, steps: int) -> Any:
        def step(_: Any, carry: Any) -> Any:
            state, batch = loader.get_batch(carry[0])
            # Every value goes into the result, so that the compiler cannot skip any.
            return state, jax.tree.map(jnp.add, carry[1], batch)

        total = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), loader.spec)
        return jax.lax.fori_loop(0, steps, step, (state, total))

    start = time.perf_counter()
    with setting.loader(table) as loader:
        state, _ = jax.block_until_ready(draw(loader, loader.init_state(0), 1))
        first = time.perf_counter() - start
        in_state = sum(x.nbytes for x in jax.tree.leaves(state.cache))
        yield {"first_call_seconds": first, "peak_bytes": loader.stats().peak_bytes_held + in_state}

        # Whole reads are timed, after the first few, which are short or were made ahead.
        block = 1 if setting.on_device else _batches_in_read(loader)
        state, _ = jax.block_until_ready(draw(loader, state, 4 * block))
        start, steps, done, elapsed = time.perf_counter(), block, 0, 0.0
        # A window is decoded when it is entered, so a timing within one would flatter the order.
        order, fewest = setting.order, 0
        if isinstance(order, BlockShuffle):
            fewest = 2 * order.block_size * order.window // setting.batch_size
        while elapsed < (3 * seconds if done < fewest else seconds):
            state, _ = jax.block_until_ready(draw(loader, state, steps))
            done, elapsed = done + steps, time.perf_counter() - start
            yield {
                "rows_per_second": done * setting.batch_size / elapsed,
                "peak_bytes": loader.stats().peak_bytes_held + in_state,
            }
            if elapsed < seconds / 8:
                steps = min(2 * steps, 2**30)


def _batches_in_read(loader: Loader) -> int:
    plan, store = plan_and_store(loader)
    assert isinstance(store, HostStore)
    return store.sizes(plan).block(1)


def _root_cause(message: str) -> str:
    """An error from a callback arrives as the text of a traceback, which ends with the cause."""
    if "Traceback (most recent call last)" not in message:
        return message
    causes = [line for line in message.splitlines() if re.match(r"\w+Error: ", line)]
    return re.sub(r"^(\w+Error: )+", "", causes[-1]) if causes else message.splitlines()[-1]
