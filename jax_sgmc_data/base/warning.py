"""Warnings that point at the user's own line."""

import inspect
import os
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the call by which the user entered the library, however deep this is."""
    frame, level, entered = inspect.currentframe(), 1, 1
    while frame is not None:
        path = frame.f_code.co_filename
        if path.startswith(_PACKAGE):
            entered = level
        elif frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "contextlib"):
            break
        frame, level = frame.f_back, level + 1
    # On a thread of the library's there is no such call, so it names the library's first.
    is_on_own_thread = frame is None or frame.f_globals.get("__name__") == "threading"
    warnings.warn(message, category, stacklevel=entered if is_on_own_thread else level)
