"""Times settings in another process, which can be ended in the middle of a slow read."""

import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_sgmc_data.cli.setting import Setting
from jax_sgmc_data.cli.signals import stop_if_signalled
from jax_sgmc_data.cli.text import explain
from jax_sgmc_data.cli.verbosity import debug_logging
from jax_sgmc_data.orders.block_shuffle import BlockShuffle
from jax_sgmc_data.sources.source import Table

_OUT_OF_TIME = 124
_UNMEASURED = {"rows_per_second": None, "first_call_seconds": None, "peak_bytes": None}
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from jax_sgmc_data.cli.trial import serve; serve(*pickle.load(sys.stdin.buffer))"
)


def run_trials(
    table: Table, settings: Sequence[Setting], seconds: float, limit: float, verbose: bool = False
) -> Iterator[dict[str, Any]]:
    """The figures of each setting, timed for `seconds` and given up after `limit` in all.

    What could not be measured by then is None.
    """
    waiting = list(settings)
    while waiting:
        figures = dict(_UNMEASURED)
        # In a session of its own, it leaves Ctrl-C to this process.
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            assert process.stdin is not None
            assert process.stdout is not None
            try:
                with process.stdin:
                    pickle.dump(sys.path, process.stdin)
                    pickle.dump((table, waiting, seconds, limit, verbose), process.stdin)
                for message in map(json.loads, process.stdout):
                    stop_if_signalled()
                    if "error" in message:
                        raise ValueError(message["error"])
                    if "done" in message:
                        yield figures
                        waiting, figures = waiting[1:], dict(_UNMEASURED)
                    else:
                        figures.update(message)
                status = process.wait()
            except BrokenPipeError:
                status = process.wait()
            finally:
                process.kill()
        if waiting:
            if status != _OUT_OF_TIME:
                raise OSError(
                    f"the process that timed {waiting[0].order_code} died with status {status}. "
                    "If it ran out of memory, lower --memory_limit."
                )
            yield figures
            waiting = waiting[1:]


def serve(
    table: Table, settings: Sequence[Setting], seconds: float, limit: float, verbose: bool
) -> None:
    """The other process. It writes a line of JSON whenever it knows more."""
    channel = os.dup(1)
    os.dup2(2, 1)  # Nothing that a library prints may pass for a message.

    def send(message: dict[str, Any]) -> None:
        try:
            os.write(channel, f"{json.dumps(message)}\n".encode())
        except BrokenPipeError:
            os._exit(1)

    # The figures say it better.
    warnings.filterwarnings("ignore", "this loader decodes")
    try:
        jax.block_until_ready(jnp.zeros(1))  # Starting the backend is no setting's cost.
        for setting in settings:
            timer = threading.Timer(limit, os._exit, [_OUT_OF_TIME])
            timer.start()
            with debug_logging(verbose), jax.enable_x64(setting.x64):
                for figures in _measure(table, setting, seconds):
                    send(figures)
            timer.cancel()
            timer.join()
            send({"done": True})
    except Exception as error:
        send({"error": _root_cause(explain(error))})
    os._exit(0)  # Reads that are still running are of no use.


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

        # Whole blocks are timed, after those that were read ahead during the first call.
        block = 1 if setting.on_device else state.cache.length
        state, _ = jax.block_until_ready(draw(loader, state, 2 * block))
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


def _root_cause(message: str) -> str:
    """An error from a callback arrives as the text of a traceback, which ends with the cause."""
    if "Traceback (most recent call last)" not in message:
        return message
    causes = [line for line in message.splitlines() if re.match(r"\w+Error: ", line)]
    return causes[-1].partition(": ")[2] if causes else message.splitlines()[-1]
