"""The steps that gather items into batches, or pack them into rows."""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_sgmc_data.base.arguments import one_of, whole_number
from jax_sgmc_data.base.failures import Failure, attempt
from jax_sgmc_data.base.fields import field_name, fill_value
from jax_sgmc_data.base.padding import pad, slots_and_positions
from jax_sgmc_data.streams.collating import Collator, columns
from jax_sgmc_data.streams.passes import Items, Pass, Step

_ADDED = ("segment_ids", "positions")

Fields = dict[str, np.ndarray]


class Batch(Step):
    def __init__(self, size: int, remainder: str, collate: Any, padding: dict[str, Any]) -> None:
        self.gathers = whole_number("n", size)
        self._remainder = one_of("remainder", remainder, "keep", "drop")
        if collate is not None and (padding or not callable(collate)):
            raise TypeError(
                "collate must be a function of a list of items, and takes the place of the options "
                f"for padding, but is {collate!r} beside {list(padding)}."
            )
        self._collate = _collator(padding) if collate is None else collate

    def __call__(self, items: Items, run: Pass) -> Items:
        size, gathered = self.gathers, []
        for item in items:
            if type(item) is Failure:
                yield item
                continue
            gathered.append(item)
            if len(gathered) == size:
                batch, gathered = attempt(self._collate, gathered), []
                yield batch
        if gathered and self._remainder == "keep":
            yield attempt(self._collate, gathered)
        elif gathered:
            run.dropped[id(self), 0, size] += len(gathered)


class Buckets(Step):
    def __init__(
        self, lengths: Any, batch_size: Any, remainder: str, padding: dict[str, Any]
    ) -> None:
        if np.ndim(lengths) != 1 or not len(lengths):
            raise TypeError(f"lengths must be a list such as [64, 128, 256], but is {lengths!r}.")
        self._lengths = [whole_number("each of lengths", length) for length in lengths]
        if any(a >= b for a, b in itertools.pairwise(self._lengths)):
            raise ValueError(f"lengths must rise, but is {self._lengths}.")
        sizes = batch_size if np.ndim(batch_size) else [batch_size] * len(lengths)
        self._sizes = [whole_number("batch_size", size) for size in sizes]
        if len(self._sizes) != len(self._lengths):
            raise ValueError(
                f"batch_size has {len(sizes)} entries, but lengths has {len(lengths)}. Pass one "
                "size, or one for each length."
            )
        padding = {"pad": True} | padding
        if "pad_to" in padding or padding.get("pad_axis", 0) is None or not padding["pad"]:
            raise ValueError(
                "bucket_by_length pads one axis of some fields to each of lengths, so it takes no "
                "pad_to, pad_axis=None or pad=False."
            )
        self._remainder = one_of("remainder", remainder, "pad", "keep", "drop")
        self.gathers = max(self._sizes)
        self._collators = [_collator(padding | {"pad_to": length}) for length in self._lengths]

    def __call__(self, items: Items, run: Pass) -> Items:
        buckets: list[list[Any]] = [[] for _ in self._lengths]
        for item in items:
            place = item if type(item) is Failure else attempt(self._place, item)
            if isinstance(place, Failure):
                yield place
                continue
            buckets[place].append(item)
            if len(buckets[place]) == self._sizes[place]:
                batch, buckets[place] = attempt(self._collators[place], buckets[place]), []
                yield batch
        for bucket, size, collate in zip(buckets, self._sizes, self._collators, strict=True):
            if bucket and self._remainder != "drop":
                rows = (bucket * size)[:size] if self._remainder == "pad" else bucket
                yield attempt(collate, rows, len(bucket))
            elif bucket:
                run.dropped[id(self), collate.pad_to, size] += len(bucket)

    def _place(self, item: Any) -> int:
        collator, fields = self._collators[-1], columns([item])[1]
        axis = collator.pad_axis or 0
        shapes = [np.shape(fields[path][0]) for path in collator.padded_paths(fields)]
        lengths = [shape[axis] for shape in shapes if -len(shape) <= axis < len(shape)]
        if not lengths:
            raise ValueError(
                f"bucket_by_length needs an array or a list of numbers with an axis {axis} in each "
                f"item, but got {item!r:.80}."
            )
        if max(lengths) > self._lengths[-1] and not collator.truncate:
            raise ValueError(
                f"an item has length {max(lengths)}, but the last of lengths is "
                f"{self._lengths[-1]}. Add a longer one, or pass truncate=True."
            )
        return min(bisect.bisect_left(self._lengths, max(lengths)), len(self._lengths) - 1)


def _collator(padding: dict[str, Any]) -> Collator:
    known = [field.name for field in dataclasses.fields(Collator)]
    if unknown := [name for name in padding if name not in known]:
        raise TypeError(f"there is no option {unknown[0]!r}. Those for padding are {known}.")
    return Collator(**padding)


@dataclasses.dataclass
class _Row:
    free: int
    segments: list[Fields]


@dataclasses.dataclass
class Pack(Step):
    """Puts each item in the first open row that has room. If none has, the oldest row is done."""

    length: int
    open_rows: int
    pad_value: Any
    truncate: bool

    def __call__(self, items: Items, run: Pass) -> Items:
        rows: list[_Row] = []
        names = None
        for item in items:
            fields = item if isinstance(item, Failure) else attempt(self._fields, item, names)
            if isinstance(fields, Failure):
                yield fields
                continue
            names, size = fields.keys(), _size(fields)
            if not size:
                continue
            place = next((i for i, row in enumerate(rows) if row.free >= size), None)
            if place is None:
                if len(rows) == self.open_rows:
                    yield attempt(self._packed, rows.pop(0).segments)
                place = len(rows)
                rows.append(_Row(self.length, []))
            rows[place].free -= size
            rows[place].segments.append(fields)
            if not rows[place].free:
                yield attempt(self._packed, rows.pop(place).segments)
        for row in rows:
            yield attempt(self._packed, row.segments)

    def _fields(self, item: Any, names: Any) -> Fields:
        named = item if isinstance(item, Mapping) else {"values": item}
        fields = {name: np.asarray(value) for name, value in named.items()}
        lengths = {x.shape[:1] for x in fields.values()}
        if isinstance(item, tuple) or len(lengths) != 1 or lengths == {()}:
            shapes = {name: x.shape for name, x in fields.items()}
            raise ValueError(
                f"pack takes an array, or a dict of arrays of one length on axis 0, but got a "
                f"{type(item).__name__} with the shapes {shapes}. Drop other fields with map()."
            )
        if names is not None and fields.keys() != names:
            raise ValueError(
                f"an item has the fields {list(fields)}, but earlier had {list(names)}."
            )
        if taken := [name for name in _ADDED if name in fields]:
            raise ValueError(f"pack makes a field {taken[0]!r}, but the items have one. Rename it.")
        if _size(fields) > self.length and not self.truncate:
            raise ValueError(
                f"an item has length {_size(fields)}, but pack's length is {self.length}. Raise "
                "it, or pass truncate=True to cut such items short."
            )
        return {name: x[: self.length] for name, x in fields.items()}

    def _packed(self, segments: list[Fields]) -> Fields:
        sizes = [_size(fields) for fields in segments]
        row = {name: np.concatenate([fields[name] for fields in segments]) for name in segments[0]}
        if isinstance(self.pad_value, Mapping) and (odd := self.pad_value.keys() - row.keys()):
            raise ValueError(f"pad_value names {sorted(odd)}, but the fields are {list(row)}.")
        (slot,), (positions,) = slots_and_positions(np.array([sizes]), self.length)
        ids = np.where(slot < len(sizes), slot + 1, 0)
        padded = {name: self._padded(name, x, self.pad_value) for name, x in row.items()}
        return padded | dict(zip(_ADDED, (ids, positions), strict=True))

    def _padded(self, name: str, values: np.ndarray, pad_value: Any) -> np.ndarray:
        value = pad_value.get(name, 0) if isinstance(pad_value, Mapping) else pad_value
        fill = fill_value(field_name([name]), value, values.dtype)
        return pad(values, np.array([len(values)]), self.length, fill)[0]


def _size(fields: Fields) -> int:
    return len(next(iter(fields.values())))
