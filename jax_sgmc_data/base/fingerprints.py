"""The stored names of datasets and streams.

A fingerprint says what decides which row has which number. A checkpoint holds its digest, and a
cache holds its text. So each of these texts is part of a stored format, and must stay exactly as
it is, whatever the code around it is called.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np


def plain(row_count: int) -> str:
    """Rows in their stored order, wherever they are stored."""
    return f"rows({row_count})"


def zipped(parts: Sequence[str]) -> str:
    return f"zip({', '.join(parts)})"


def concatenated(parts: Sequence[str]) -> str:
    return f"concatenate({', '.join(parts)})"


def joined(names: Sequence[str], lengths: np.ndarray) -> str:
    """Named groups of rows, end to end."""
    digest = hashlib.sha256("\0".join(names).encode()).hexdigest()[:16]
    return f"join({len(names)}, {digest}, {of_numbers(lengths)})"


def then(before: str, step: str) -> str:
    """The fingerprint of a view, or of a stream's step, from one of the names below."""
    return f"{before}.{step}"


def take(count: int) -> str:
    return f"take({count})"


def skip(count: int) -> str:
    return f"skip({count})"


def select(rows: np.ndarray) -> str:
    """Any view that is known only by the rows that it chose."""
    return f"select({len(rows)}, {of_numbers(rows)})"


def shuffle(key: np.ndarray) -> str:
    return f"shuffle({key.tolist()})"


def split(key: np.ndarray, start: int, stop: int) -> str:
    return f"split({key.tolist()}, {start}, {stop})"


def all_but(step: str) -> str:
    """The rows that another view leaves out."""
    return f"all_but({step})"


def windows(length: int, stride: int) -> str:
    return f"windows({length}, {stride})"


def segments(length: int, buffer: int) -> str:
    return f"segments({length}, {buffer})"


def group_by() -> str:
    """The padded length is left out, since it does not decide which row has which number."""
    return "group_by()"


def pack(sizes: list[int], offsets: dict[str, str], arrays: Sequence[np.ndarray]) -> str:
    """The `arrays` say how long the rows are, and which are in which pack."""
    return f"pack({sizes}, {sorted(offsets.items())}, {', '.join(map(of_numbers, arrays))})"


def grouped(step: str, bounds: np.ndarray, members: np.ndarray | None) -> str:
    """One of the three steps above, within groups: where they start, and which rows they hold."""
    return f"{step}[{of_numbers(bounds)}, {'in order' if members is None else of_numbers(members)}]"


def of_numbers(numbers: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(numbers, "<i8").data).hexdigest()[:16]


def stream(steps: str, row_count: int, version: object) -> str:
    """A new version may have other rows, which later caches and checkpoints must notice."""
    return f"stream({steps}, {row_count}, {version!r})"


def stream_step(name: str, *arguments: object, **options: object) -> str:
    """A stream's step with the arguments that decide its items."""
    shown = [*map(repr, arguments), *(f"{option}={value!r}" for option, value in options.items())]
    return f"{name}({', '.join(shown)})"


def function_step(name: str, fn: Any) -> str:
    """A step that takes a function, which is known by its name alone. Refuses anything else."""
    if not callable(fn):
        raise TypeError(f"{name} takes a function, but got {fn!r}.")
    if isinstance(fn, functools.partial):
        return f"{name}({function_step('partial', fn.func)})"
    return f"{name}({getattr(fn, '__name__', type(fn).__name__)})"
