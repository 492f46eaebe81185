"""The checkpoint format, which docs/formats.md describes."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.replacing import local_path, replacing
from jax_sgmc_data.loaders.placement import to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.orders import words
from jax_sgmc_data.orders.schedule import Cursor
from jax_sgmc_data.orders.words import Word

VERSION = 1
_VERSION_ENTRY = "jax_sgmc_data_version"
_LARGEST_FILE = 2**28


def encode(plan: Plan, key: Word, cursor: Word) -> dict[str, Any]:
    """The checkpoint of a chain, or of a stack of chains."""
    schedule = plan.whole
    order, dataset = np.asarray(plan.digests).tolist()
    return {
        _VERSION_ENTRY: VERSION,
        "key": to_host(key).tolist(),
        "cursor": to_host(cursor).tolist(),
        "row_count": schedule.row_count,
        "batch_size": schedule.batch_size,
        "order": order,
        "dataset": dataset,
        **({"parts": schedule.parts} if schedule.parts > 1 else {}),
    }


def decode(checkpoint: Any, plan: Plan, check: bool) -> tuple[np.ndarray, np.ndarray]:
    """The key and cursor with which `plan` goes on from a checkpoint or its path."""
    schedule = plan.whole
    name = "the checkpoint"
    if isinstance(checkpoint, str | os.PathLike):
        name, checkpoint = os.fspath(checkpoint), _read(checkpoint)
    if not isinstance(checkpoint, Mapping) or _VERSION_ENTRY not in checkpoint:
        raise ValueError(
            f"{name} is not a jax_sgmc_data checkpoint: it has no {_VERSION_ENTRY!r}. Pass what "
            "save_state returned or wrote."
        )
    version = _entry(name, checkpoint, _VERSION_ENTRY)
    if version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, but this release reads up to version "
            f"{VERSION}. Upgrade jax_sgmc_data."
        )
    key, cursor = _entry(name, checkpoint, "key", 2), _entry(name, checkpoint, "cursor", 3)
    if version < 1 or key.shape[:-1] != cursor.shape[:-1]:
        raise _damaged(name, "its version is 0" if version < 1 else "keys and cursors do not pair")
    saved = {
        entry: int(_entry(name, checkpoint, entry))
        for entry in ("row_count", "batch_size", "order", "dataset")
    }
    saved["parts"] = int(_entry(name, checkpoint, "parts")) if "parts" in checkpoint else 1
    for entry in ("row_count", "batch_size", "parts"):
        if not saved[entry]:
            raise _damaged(name, f"{entry!r} is 0")
    if check:
        _compare(name, saved, plan)
        if Cursor.unpack(cursor).position.max() >= schedule.epoch_length:
            raise _damaged(name, "its position lies outside the epoch")
    # With a larger batch or fewer rows, what is left of the epoch may hold no batch.
    epoch, position = Cursor.unpack(cursor)
    ended = position > schedule.last_start
    return key, Cursor(words.add(epoch, words.word(ended)), position * ~ended).pack()


def write(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Replaces the file at `path` in one step, so that a kill leaves the old one whole."""
    path = local_path(path, "save_state")
    if jax.process_index() == 0:
        with replacing(path) as file:
            file.write(json.dumps(checkpoint).encode() + b"\n")


def _read(path: str | os.PathLike[str]) -> Any:
    with open(local_path(path, "load_state"), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            return json.loads(file.read()) if size <= _LARGEST_FILE else None
        except ValueError as error:
            raise ValueError(
                f"{os.fspath(path)} is truncated, or is not a jax_sgmc_data checkpoint: it is not "
                f"valid JSON ({error}). Use a file that save_state wrote."
            ) from error


def _entry(name: str, checkpoint: Mapping[str, Any], entry: str, width: int = 0) -> np.ndarray:
    """One number or, given a `width`, an array with that last axis."""
    if entry not in checkpoint:
        raise _damaged(name, f"{entry!r} is missing")
    with contextlib.suppress(ValueError):
        value = np.asarray(checkpoint[entry])
        shaped = value.shape[-1:] == ((width,) if width else ())
        if shaped and value.dtype.kind in "iuf" and np.all((value >= 0) & (value < 2**32)):
            exact = value.dtype.kind != "f" or (value.itemsize == 8 and np.all(value % 1 == 0))
            if exact:
                return value.astype(np.uint32)
    raise _damaged(name, f"{entry!r} is {checkpoint[entry]!r:.80}")


def _damaged(name: str, reason: str) -> ValueError:
    return ValueError(f"{name} is damaged: {reason}. Use an earlier checkpoint.")


def _compare(name: str, saved: dict[str, int], plan: Plan) -> None:
    schedule = plan.whole
    order, dataset = np.asarray(plan.digests).tolist()
    differences = []
    if saved["row_count"] != schedule.row_count:
        differences.append(f"{saved['row_count']} rows, not {schedule.row_count}")
    elif saved["dataset"] != dataset:
        differences.append("a dataset with other views")
    if saved["parts"] != schedule.parts:
        differences.append(
            f"its rows in {saved['parts']} part(s), not {schedule.parts}, which split_rows and "
            "the number of devices decide"
        )
    if saved["order"] != order:
        differences.append(f"another order than {schedule}")
    elif saved["batch_size"] != schedule.batch_size and not schedule.any_batch_size:
        differences.append(
            f"batch_size {saved['batch_size']}, not {schedule.batch_size}, which decides the rows "
            f"of {type(schedule.order).__name__}"
        )
    if differences:
        raise ValueError(
            f"{name} was saved with {' and '.join(differences)}. Build the loader as it was, or "
            "pass check=False to go on with different rows."
        )
