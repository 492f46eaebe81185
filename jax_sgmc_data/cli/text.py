"""Lays out tables, sizes, errors and the debug log for a terminal."""

import contextlib
import logging
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

WIDTH = 88
_MOST_LEFT_OUT = 200


def printable(words: str) -> str:
    """A name from a file, which can then neither start a line of its own nor steer the terminal.

    >>> print(printable("a\\nimport b"))
    a\\nimport b
    """
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in words)


def columns(rows: Sequence[Sequence[str]], numbers_from: int | None = None) -> str:
    """An indented table. The columns from `numbers_from` on are aligned to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    split = len(widths) if numbers_from is None else numbers_from

    def line(row: Sequence[str]) -> str:
        cells = (f"{x:{'<' if i < split else '>'}{widths[i]}}" for i, x in enumerate(row))
        return f"  {'  '.join(cells)}".rstrip()

    return "\n".join(map(line, rows))


def size(count: float) -> str:
    """A number of bytes in the unit that suits it.

    >>> size(999), size(1536), size(3 * 2**30)
    ('999 B', '1.5 KiB', '3.0 GiB')
    """
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count:.0f} B"


def rate(value: float) -> str:
    """A measured rate, to three digits.

    >>> rate(1_234_567.8), rate(0.51234)
    ('1,230,000', '0.512')
    """
    return f"{float(f'{value:.3g}'):,.15g}"


def listing(names: Sequence[str], most: int = 6) -> str:
    """Names for a sentence.

    >>> listing(["a"]), listing(["a", "b", "c"]), listing(["a", "b", "c", "d"], most=2)
    ('a', 'a, b and c', 'a, b and 2 more')
    """
    *first, last = [*names[:most], f"{len(names) - most:,} more"] if names[most:] else names
    return f"{', '.join(first)} and {last}" if first else last


def files(paths: Sequence[str]) -> str:
    return printable(f"{len(paths)} files, {paths[0]} to {paths[-1]}" if paths[1:] else paths[0])


def left_out(report: dict[str, Any]) -> str:
    """The paragraph on what a command did not use, if anything."""
    rows = [[item["name"], item["reason"]] for item in report["left_out"]]
    if more := rows[_MOST_LEFT_OUT:]:
        rows[_MOST_LEFT_OUT:] = [[f"{len(more):,} more", "which --json lists"]]
    return f"Left out:\n{columns(rows)}" if rows else ""


def advice(report: dict[str, Any]) -> list[str]:
    """The paragraphs that end a report. The code is not indented, so that it can be pasted."""
    notes = (
        textwrap.fill(printable(note), WIDTH, break_on_hyphens=False) for note in report["notes"]
    )
    return [*notes, report["code"]]


def explain(error: BaseException) -> str:
    """An error's message. Those that the library does not raise also need their type."""
    if isinstance(error, OSError | ValueError | TypeError | ImportError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def debug_logging(enabled: bool) -> Iterator[None]:
    """Sends absl's debug messages to stderr within the block, if `enabled`."""
    with contextlib.ExitStack() as restore:
        if enabled:
            from absl import logging as absl_logging  # Importing it defines global flags.

            logger, handler = absl_logging.get_absl_logger(), logging.StreamHandler()
            handler.setFormatter(absl_logging.PythonFormatter())
            restore.callback(logger.setLevel, logger.level)
            restore.callback(logger.removeHandler, handler)
            restore.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
            logger.propagate = False
        yield
