"""`Dataset.pack`: a view whose rows each hold several ragged rows, end to end."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import (
    PyTree,
    field_path,
    narrow_all,
    row_bytes,
    spec_of,
    stacked_spec,
)
from jax_sgmc_data.base.masks import masks_of
from jax_sgmc_data.base.padding import slots_and_positions
from jax_sgmc_data.sources.choice import did_you_mean
from jax_sgmc_data.sources.legends import as_tree, by_path
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Derived, Table, slabs
from jax_sgmc_data.transforms.bin_packing import Packing, split_rows, whole_rows
from jax_sgmc_data.transforms.pipeline import Pipeline
from jax_sgmc_data.transforms.segments import Segment
from jax_sgmc_data.transforms.stages import NO_MAPS, without_stage
from jax_sgmc_data.transforms.unpadding import other_fields, ragged_fields, unpadded

# What an entry takes while its number is worked out.
_ENTRY_BYTES = 16


class Pack(NamedTuple):
    """Several rows in the room of one. Padding repeats real values.

    Attributes:
        rows: The fields. A ragged one has its rows' entries end to end, and any other has one
            value for each slot.
        slot: For each ragged field, the slot of each entry's row. That of padding is the number
            of slots, which `jax.ops.segment_sum` drops.
        position: For each ragged field, each entry's place in its row, and 0 for padding.
        index: The number in the data of each slot's row.
        mask: True for the slots that hold a row.
    """

    rows: Any
    slot: dict[str, Any]
    position: dict[str, Any]
    index: Any
    mask: Any


def packed(
    pipeline: Pipeline, sizes: Any, slots: int | None, offsets: Any, split: bool, seed: Any
) -> Pipeline:
    """The body of `Dataset.pack`."""
    table = without_stage(pipeline.table, pipeline.stage)
    if table is None or table.random_maps:
        raise ValueError(
            f"pack cannot follow {pipeline.recipe}: a JAX map or a random one works on padded "
            "rows, which a pack never makes. Map the packs instead, or put cache() between them."
        )
    if not len(table):
        raise ValueError("the data has 0 rows, so there is nothing to pack.")
    nodes = jax.tree.leaves(table.spec, lambda node: isinstance(node, Segment))
    if table.spans() or any(isinstance(node, Segment) for node in nodes):
        raise ValueError(
            f"pack cannot follow {pipeline.recipe}: it packs ragged fields, and not the rows of a "
            "group or window. Make each group one row with jsd.ragged(values, lengths)."
        )
    if not isinstance(offsets, Mapping | None):
        raise TypeError(f"offsets must be a dict, as in {{'bonds': 'atoms'}}, but is {offsets!r}.")
    slots = None if slots is None else whole_number("slots", slots)
    view = Packed(table, sizes, slots, dict(offsets or {}), bool(split), seed)
    return pipeline.then(f"pack({sizes})", view, NO_MAPS)


class _Field(NamedTuple):
    """A ragged field of a pack. Its entries are the view's part with the same place."""

    name: str
    number: int
    size: int
    starts: np.ndarray
    counts: np.ndarray


class Packed(Derived):
    """The packs of a table. Its parts are the entries of each ragged field, and then the others."""

    def __init__(
        self,
        table: Table,
        sizes: Any,
        slots: int | None,
        offsets: dict[str, str],
        split: bool,
        seed: Any,
    ) -> None:
        names = [field_path(path) for path, _ in jax.tree.leaves_with_path(table.spec)]
        masks, room = _chosen(table, names, sizes)
        found = {number: unpadded(table, number, mask) for number, mask in masks.items()}
        self._fields = [_Field(names[n], n, room[n], x.starts, x.counts) for n, x in found.items()]
        self._others, others = other_fields(table, masks)
        self._offsets = _checked_offsets(offsets, self._fields, table.spec, split)
        self._packing = packing = _packing(self._fields, slots, split, seed)
        self._slots = slots or int((packing.stop - packing.first).max())
        arrays = [*(x.counts for x in self._fields), *(x for x in packing if x is not None)]
        step = fingerprints.pack([x.size for x in self._fields], offsets, arrays)
        parts = [x.entries for x in found.values()] + ([] if others is None else [others])
        super().__init__(parts, fingerprints.then(table.fingerprint(), step))
        self._numbers = _numbers_without(table.spec, set(masks.values()))
        self.spec = self._spec_from(table.spec)
        legends = jax.tree.leaves(as_tree(table.legends, table.spec))
        plain = [dataclasses.replace(x, is_sparse=False, ragged=None) for x in legends]
        self.legends = by_path({"rows": jax.tree.map(plain.__getitem__, self._numbers)})
        self.chunk_rows, self.on_device, self.is_in_order = None, False, True
        self.is_scattered = bool(self.decoded_bytes)
        self.first_rows = self.first_rows and max(1, self.first_rows // self._slots)
        self.is_mapped, self.has_fills, self.caches = table.is_mapped, table.has_fills, table.caches

    def __len__(self) -> int:
        return len(self._packing.first)

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        first, stop = self._packing.first[indices, None], self._packing.stop[indices, None]
        places = first + np.arange(self._slots)
        mask = places < stop
        rows = self._packing.rows[np.minimum(places, stop - 1)].astype(np.int64)
        wanted = dict(zip(jax.tree.leaves(self._numbers), jax.tree.leaves(spec.rows), strict=True))
        values, slot, position, counts = {}, {}, {}, {}
        for field, entries in zip(self._fields, self.parts, strict=False):
            name = field.name
            counts[name], skipped = self._counts(field, indices, rows, mask)
            slot[name], position[name] = slots_and_positions(counts[name], field.size, skipped)
            numbers = _entry_numbers(field.starts[rows], counts[name], slot[name], position[name])
            dtype = entries.spec.dtype if name in self._offsets else wanted[field.number].dtype
            one = jax.ShapeDtypeStruct(entries.spec.shape, dtype)
            found = entries.read_as(numbers.ravel(), one, reading)
            values[field.number] = found.reshape(*numbers.shape, *one.shape)
        for field in self._fields:
            if target := self._offsets.get(field.name):
                moved = _Pointers(field, target, rows, slot[field.name], counts[target.name])
                values[field.number] = moved.into_pack(values[field.number])
        if self._others:
            own = tuple(
                jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
                for x in map(wanted.__getitem__, self._others)
            )
            found = self.parts[-1].read_as(rows.ravel(), own, reading)
            for number, x in zip(self._others, found, strict=True):
                values[number] = x.reshape(*rows.shape, *x.shape[1:])
        fields = jax.tree.map(values.__getitem__, self._numbers)
        return narrow_all(Pack(fields, slot, position, rows, mask), spec)

    def check_fits(self, spec: PyTree) -> None:
        wanted = dict(zip(jax.tree.leaves(self._numbers), jax.tree.leaves(spec.rows), strict=True))
        try:
            for field, entries in zip(self._fields, self.parts, strict=False):
                entries.check_fits(spec_of(wanted[field.number], 1))
            if self._others:
                self.parts[-1].check_fits(tuple(spec_of(wanted[n], 1) for n in self._others))
        except ValueError:  # Those entries may be of rows that a view has left out.
            for indices in slabs(len(self), self.widest_row(), None):
                self.read_as(indices, spec, Reading())

    def only(self, fields: Collection[int]) -> Table:
        return self

    def chunk_of(self, indices: np.ndarray) -> np.ndarray:
        return indices

    def widest_row(self) -> int:
        return row_bytes(self.spec) + _ENTRY_BYTES * max(field.size for field in self._fields)

    def gaps(self) -> np.ndarray:
        return np.zeros(0, np.int64)

    def spans(self) -> list[np.ndarray]:
        return []

    def _spec_from(self, row: PyTree) -> Pack:
        fields = [stacked_spec(x, self._slots) for x in jax.tree.leaves(row)]
        numbers = {}
        for field, entries in zip(self._fields, self.parts, strict=False):
            dtype = np.int32 if field.name in self._offsets else entries.spec.dtype
            fields[field.number] = jax.ShapeDtypeStruct((field.size, *entries.spec.shape), dtype)
            numbers[field.name] = jax.ShapeDtypeStruct((field.size,), np.int32)
        index, mask = (jax.ShapeDtypeStruct((self._slots,), x) for x in (np.int32, bool))
        rows = jax.tree.map(fields.__getitem__, self._numbers)
        return Pack(rows, numbers, dict(numbers), index, mask)

    def _counts(
        self, field: _Field, indices: np.ndarray, rows: np.ndarray, mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """How many entries each slot has here, and how many the first had in earlier packs."""
        counts = np.where(mask, field.counts[rows], 0).astype(np.int64)
        if self._packing.skipped is None:
            return counts, None
        skipped = self._packing.skipped[indices]
        counts[:, 0] -= skipped
        ends = np.minimum(np.cumsum(counts, axis=1), field.size)
        return np.diff(ends, axis=1, prepend=0), skipped


def _entry_numbers(
    starts: np.ndarray, counts: np.ndarray, slot: np.ndarray, position: np.ndarray
) -> np.ndarray:
    """Where each entry of some packs is stored. Padding is the first entry of the fullest slot."""
    filler = np.take_along_axis(starts, counts.argmax(axis=1)[:, None], axis=1)
    padding = slot.shape[1] - counts.sum(axis=1, keepdims=True)
    numbers = np.repeat(np.hstack([starts, filler]).ravel(), np.hstack([counts, padding]).ravel())
    numbers += position.ravel()
    return numbers.reshape(slot.shape)


class _Pointers(NamedTuple):
    """A `field` of some packs, whose values are places in their own row of the `target` field."""

    field: _Field
    target: _Field
    rows: np.ndarray
    slot: np.ndarray
    target_counts: np.ndarray

    def into_pack(self, values: np.ndarray) -> np.ndarray:
        """Those places in the whole pack. Padding points just past its end."""
        counts, axes = self.target_counts, tuple(range(2, values.ndim))
        is_real = np.expand_dims(self.slot < counts.shape[1], axes)
        slot = np.minimum(self.slot, counts.shape[1] - 1)
        limit, start = (
            np.expand_dims(np.take_along_axis(x, slot, axis=1), axes)
            for x in (counts, np.cumsum(counts, axis=1) - counts)
        )
        if (is_stray := is_real & ((values < 0) | (values >= limit))).any():
            pack, entry, *_ = place = np.argwhere(is_stray)[0]
            raise ValueError(
                f"{self.field.name!r} holds {values[tuple(place)]} in row "
                f"{self.rows[pack, slot[pack, entry]]}, which has {limit[pack, entry].item()} "
                f"entries of {self.target.name!r}. Count them from 0 within each row."
            )
        return np.where(is_real, values.astype(np.int64) + start, self.target.size)


def _chosen(table: Table, names: list[str], sizes: Any) -> tuple[dict[int, int], dict[int, int]]:
    """For the number of each field to pack, that of its mask, and the room for it."""
    specs, ragged = jax.tree.leaves(table.spec), ragged_fields(table.spec, table.legends)
    padded = {n: mask for n, mask in masks_of(table.spec).items() if specs[mask].ndim == 1}
    if not padded:
        raise ValueError(
            f"pack needs a ragged field, but the fields are {names}. Make one with jsd.ragged, or "
            "pad it and give it a field '<name>_mask'. With join, name it in a dict as pad_to."
        )
    if not isinstance(sizes, Mapping):
        if ragged != padded and (ragged or table.has_fills):
            raise ValueError(
                f"each of {[names[n] for n in padded]} has a mask, which may mark padding or "
                "missing values. Say which fields to pack, with a dict of their sizes."
            )
        return padded, dict.fromkeys(padded, whole_number("sizes", sizes))
    known = {names[number]: number for number in padded}
    for name in sizes.keys() - known.keys():
        raise ValueError(
            f"sizes names {name!r}, but the ragged fields are {list(known)}."
            + did_you_mean(str(name), list(known))
        )
    if lacking := [names[n] for n in ragged or (() if sizes else padded) if names[n] not in sizes]:
        raise ValueError(f"sizes has no room for {lacking}. Give each ragged field a size.")
    room = {n: whole_number(f"sizes[{x!r}]", sizes[x]) for x, n in known.items() if x in sizes}
    return {number: padded[number] for number in room}, room


def _checked_offsets(
    offsets: dict[str, str], fields: Sequence[_Field], spec: PyTree, split: bool
) -> dict[str, _Field]:
    known = {field.name: field for field in fields}
    for name in {*offsets, *offsets.values()} - known.keys():
        raise ValueError(f"offsets names {name!r}, but the ragged fields are {list(known)}.")
    for name in offsets:
        dtype = jax.tree.leaves(spec)[known[name].number].dtype
        if dtype.kind not in "iu" and known[name].counts.any():  # An empty list has no real type.
            raise ValueError(f"offsets names {name!r}, which holds {dtype}, and not integers.")
    if offsets and split:
        raise ValueError("a split row could point into another pack. Leave out split or offsets.")
    return {name: known[target] for name, target in offsets.items()}


def _packing(fields: Sequence[_Field], slots: int | None, split: bool, seed: Any) -> Packing:
    first = fields[0]
    for field in fields:
        if split and (field.size != first.size or (field.counts != first.counts).any()):
            raise ValueError(
                f"split=True cuts all ragged fields at the same places, but {field.name!r} and "
                f"{first.name!r} differ in their lengths or sizes. Leave out split."
            )
        if not split and field.counts.max() > field.size:
            raise ValueError(
                f"{field.name!r} has {field.counts.max()} entries in row {field.counts.argmax()}, "
                f"but a pack has room for {field.size}. Raise its size, leave such rows out with "
                "select, or pass split=True to let them go on in another pack."
            )
    if split:
        return split_rows(first.counts, first.size, slots, seed)
    return whole_rows([x.counts for x in fields], [x.size for x in fields], slots, seed)


def _numbers_without(spec: PyTree, left_out: set[int]) -> PyTree:
    """The number of each field in its place, but for some. Outside a dict, those leave a None."""

    def pruned(node: Any) -> Any:
        if not isinstance(node, dict):
            return None if node in left_out else node
        kept = {k: x for k, x in node.items() if not (isinstance(x, int) and x in left_out)}
        return {k: visit(x) for k, x in kept.items()}

    def visit(tree: PyTree) -> PyTree:
        return jax.tree.map(pruned, tree, is_leaf=lambda node: isinstance(node, dict))

    fields, structure = jax.tree.flatten(spec)
    return visit(jax.tree.unflatten(structure, range(len(fields))))
