"""Lets long work clean up or save itself on Ctrl-C, `kill` or a closed terminal.

A handler's exception alone is not enough. Python discards it in a finalizer or a callback of the
garbage collector, of which h5py and JAX run many. So signals are also recorded, and long loops look
at the record. Python handles signals on the main thread only, so on any other this does nothing.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


class _Record(threading.local):
    def __init__(self) -> None:
        self.received: list[int] = []
        self.held = False


_record = _Record()


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[list[int]]:
    """Raises `KeyboardInterrupt(number)` in the block on SIGINT, SIGTERM and SIGHUP.

    It gives the list to which their numbers are added.
    """
    report = sys.unraisablehook

    def interrupt(number: int, _: Any) -> None:
        _record.received.append(number)
        if not _record.held or _record.received.count(number) > 1:  # A second one cannot wait.
            stop_if_signalled()

    def report_others(discarded: Any) -> None:
        if not isinstance(discarded.exc_value, KeyboardInterrupt):
            report(discarded)

    with contextlib.ExitStack() as restore:
        restore.callback(setattr, _record, "received", _record.received)
        _record.received = []
        if threading.current_thread() is threading.main_thread():
            restore.callback(setattr, sys, "unraisablehook", report)
            sys.unraisablehook = report_others
            for number in (x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")):
                # Under nohup, or in the background, one is ignored. None is a handler in C.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield _record.received


@contextlib.contextmanager
def holding_signals(held: bool = True) -> Iterator[None]:
    """In the block, `signals_as_interrupts` only records a first signal, or with False, raises."""
    before, _record.held = _record.held, held
    try:
        if not held:
            stop_if_signalled()
        yield
    finally:
        _record.held = before


def is_signalled() -> bool:
    return bool(_record.received)


def stop_if_signalled() -> None:
    """Raises `KeyboardInterrupt(number)` if a signal has arrived."""
    if _record.received:
        raise KeyboardInterrupt(_record.received[0])
