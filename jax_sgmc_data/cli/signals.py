"""Stops a command on Ctrl-C, `kill` or a closed terminal, and lets it clean up.

A handler's exception alone is not enough. Python discards it in a finalizer or a callback of the
garbage collector, of which h5py and JAX run many. So long loops also call `stop_if_signalled`.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_received: list[int] = []


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Raises `KeyboardInterrupt(number)` in the block on SIGINT, SIGTERM and SIGHUP."""
    report = sys.unraisablehook

    def interrupt(number: int, _: Any) -> None:
        _received.append(number)
        stop_if_signalled()

    def report_others(discarded: Any) -> None:
        if not isinstance(discarded.exc_value, KeyboardInterrupt):
            report(discarded)

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(_received.clear)
            restore.callback(setattr, sys, "unraisablehook", report)
            sys.unraisablehook = report_others
            for number in (x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")):
                # Under nohup, or in the background, one is ignored.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def stop_if_signalled() -> None:
    """Raises `KeyboardInterrupt(number)` if a signal has arrived."""
    if _received:
        raise KeyboardInterrupt(_received[0])
