"""A cache of rows whose number is known only when the last has come."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.sources import cache
from jax_sgmc_data.sources.arrays import ArrayColumn
from jax_sgmc_data.sources.fields import PyTree, map_fields


def in_memory(blocks: Iterator[PyTree], origin: str, version: Any) -> cache.Cached:
    """The rows of `blocks` in NumPy arrays. `origin` says where they come from."""
    arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *_with_progress(blocks))
    fingerprint = _fingerprint(origin, _length(arrays), version)
    return cache.Cached(map_fields(ArrayColumn, arrays), fingerprint)


def on_disk(
    blocks: Iterator[PyTree], spec: PyTree, origin: str, path: str | os.PathLike[str], version: Any
) -> cache.Cached:
    """The rows of `blocks` in the folder `path`. If its file is up to date, none are read."""
    folder = cache.checked_folder(path)

    def layout(row_count: int) -> cache.Layout:
        fingerprint = _fingerprint(origin, row_count, version)
        return cache.Layout(folder, spec, row_count, fingerprint, version)

    found = layout(_stored_rows(folder))
    if not found.is_current():
        with cache.only_writer(folder):
            found = layout(_stored_rows(folder))  # Another process may have written it meanwhile.
            if not found.is_current():
                with contextlib.ExitStack() as stack:
                    spools = [
                        stack.enter_context(tempfile.TemporaryFile(dir=folder))
                        for _ in jax.tree.leaves(spec)
                    ]
                    found = layout(_fill(spools, blocks))
                    _join(spools, found)
    return found.open()


def _fingerprint(origin: str, row_count: int, version: Any) -> str:
    """A new version may have other rows, which later caches and checkpoints must notice."""
    return f"stream({origin}, {row_count}, {version!r})"


def _length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _stored_rows(folder: str) -> int:
    """The number of rows that the folder's cache claims, or 0."""
    try:
        with open(os.path.join(folder, cache.FILE_NAME), "rb") as file:
            return int(json.loads(file.readline(2**24))["rows"])
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return 0


def _with_progress(blocks: Iterator[PyTree]) -> Iterator[PyTree]:
    with cache.progress_bar(None) as bar:
        for rows in blocks:
            yield rows
            bar.update(_length(rows))


def _fill(spools: list[Any], blocks: Iterator[PyTree]) -> int:
    row_count = 0
    for rows in _with_progress(blocks):
        for spool, values in zip(spools, jax.tree.leaves(rows), strict=True):
            spool.write(values.tobytes())
        row_count += _length(rows)
    return row_count


def _join(spools: list[Any], layout: cache.Layout) -> None:
    with layout.writing() as file:
        for spool, offset in zip(spools, layout.offsets, strict=False):
            spool.seek(0)
            file.seek(offset)
            shutil.copyfileobj(spool, file, 2**22)
            spool.close()  # Frees its room on the disk for the next field.
