"""Makes items ahead of need, on a thread."""

import dataclasses
import queue
import threading
from typing import Any

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.streams.passes import Items, Pass, Step

_END = object()
# An origin can block for ever, as on a socket. Its thread is then left to end by itself.
_JOIN_SECONDS = 2.0


@dataclasses.dataclass
class Prefetch(Step):
    count: int

    def __call__(self, items: Items, run: Pass) -> Items:
        ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room: queue.SimpleQueue[None] = queue.SimpleQueue()
        stopped = threading.Event()

        def fill() -> None:
            try:
                for waiting, item in enumerate(items, 1):
                    ready.put(item)
                    if waiting >= self.count:
                        room.get()
                    if stopped.is_set():
                        break
            except BaseException as error:
                ready.put(Failure(error, fatal=True))
            finally:
                ready.put(_END)

        def stop() -> None:
            stopped.set()
            room.put(None)
            if thread is not threading.current_thread():  # The collector runs on any thread.
                thread.join(_JOIN_SECONDS)

        thread = threading.Thread(target=fill, name="jax_sgmc_data", daemon=True)
        run.resources.callback(stop)
        thread.start()
        try:
            while (item := ready.get()) is not _END:
                room.put(None)
                yield item
        finally:  # A later step may end this one long before the pass ends.
            stopped.set()
            room.put(None)
