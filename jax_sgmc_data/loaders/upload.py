"""Puts a table on the device, in forms that take about as much memory as its stored rows.

It works on a list of tables that lie end to end, and moves that join inward through their views.
So 200 series that were each cut into windows become one array of elements, with one set of cuts.
"""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.fields import PyTree, device_spec, field_name, row_bytes
from jax_sgmc_data.base.grouping import ranges_in_pieces
from jax_sgmc_data.base.traces import holds_tracer
from jax_sgmc_data.loaders.device_rows import Chosen, Cut, Dense, LengthMask, Padded, Sparse
from jax_sgmc_data.loaders.placement import Placement
from jax_sgmc_data.orders.parts import Parts
from jax_sgmc_data.orders.schedule import ROW_LIMIT, Schedule
from jax_sgmc_data.sources.arrays import ArrayColumn, aligned_empty
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.concatenated import Concatenated
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Table, sweep
from jax_sgmc_data.sources.sparse import SparseColumn
from jax_sgmc_data.transforms.host_maps import HostCast
from jax_sgmc_data.transforms.segments import Cuts, Segmented
from jax_sgmc_data.transforms.unpadding import (
    Unpadded,
    end_to_end,
    other_fields,
    ragged_fields,
    unpadded,
)
from jax_sgmc_data.transforms.views import Selection, Zipped, rows_at

_INDEX_BYTES = 4


def upload_to(placement: Placement, table: Table, schedule: Schedule) -> tuple[PyTree, Schedule]:
    """The fields and the schedule on each device: whole, or the part that is its own."""

    def fields(device: Any, rows: np.ndarray | None) -> PyTree:
        with jax.default_device(device) if device else contextlib.nullcontext():
            return _upload(_Rows([table], rows, is_part=rows is not None))

    if isinstance(schedule, Parts):
        return placement.join(
            lambda part, device: (
                fields(device, schedule.rows_of(part)),
                jax.tree.map(lambda x: x[part : part + 1], schedule),
            )
        )
    whole = fields(placement.mesh.local_devices[0] if placement.mesh else placement.device, None)
    whole = whole if placement.is_default else placement.replicate(whole)
    return whole, placement.replicate(schedule)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """What to upload.

    Attributes:
        tables: Tables of one spec, end to end.
        chosen: The numbers of the rows that are wanted, or None for all.
        is_part: Whether they are one device's part, whose arrays must be shaped like the others'.
    """

    tables: list[Any]
    chosen: np.ndarray | None = None
    is_part: bool = False

    @property
    def stored(self) -> int:
        return sum(map(len, self.tables))

    @property
    def wanted(self) -> int:
        return self.stored if self.chosen is None else len(self.chosen)

    def of(self, tables: list[Any]) -> "_Rows":
        return dataclasses.replace(self, tables=tables)

    def chosen_from(self, fields: PyTree) -> PyTree:
        """The wanted rows of `fields`, which hold all."""
        return fields if self.chosen is None else Chosen(fields, _indices(self.chosen))


def _upload(rows: _Rows) -> PyTree:
    """A pytree of `DeviceRows`."""
    tables: list[Any] = list(map(_with_cast_inside, rows.tables))
    if any(isinstance(table, Concatenated) for table in tables):
        nested = (table.parts if isinstance(table, Concatenated) else [table] for table in tables)
        return _upload(rows.of([part for parts in nested for part in parts]))
    rows = rows.of(tables)
    if any(isinstance(table, Selection) for table in tables):
        return _upload(_without_selections(rows))
    ragged = [ragged_fields(table.spec, table.legends) for table in tables]
    if ragged[0] and all(own == ragged[0] for own in ragged) and not isinstance(tables[0], Zipped):
        if rows.is_part:
            return rows.chosen_from(_with_ragged(_Rows(tables), ragged[0]))
        return _with_ragged(rows, ragged[0])
    if all(isinstance(table, Zipped) for table in tables):
        branches = zip(*(table.parts for table in tables), strict=True)
        return tuple(_upload(rows.of(list(branch))) for branch in branches)
    if _is_smaller_uncut(rows):
        elements = _upload(_Rows([table.base for table in tables]))
        cuts = jax.tree.map(_indices, Cuts.joined([table.cuts for table in tables]))
        return rows.chosen_from(Cut(elements, cuts))
    size = row_bytes(tables[0].spec)
    if rows.stored * size + rows.wanted * _INDEX_BYTES < rows.wanted * size:  # Rows repeat.
        return rows.chosen_from(_upload(_Rows(tables)))
    uncast = [_uncast(table)[0] for table in tables]
    if all(isinstance(table, Columns) for table in uncast):
        columns = [column for table in uncast for column in jax.tree.leaves(table.tree)]
        if any(column.on_device or isinstance(column, SparseColumn) for column in columns):
            structure = jax.tree.structure(tables[0].spec)
            fields = zip(*map(_each_field, tables), strict=True)
            return jax.tree.unflatten(structure, [_field(rows.of(list(x))) for x in fields])
    return _dense(rows)


def _with_cast_inside(table: Table) -> Table:
    """A view of converted rows in the place of a converted view, where that is the same."""
    if not isinstance(table, HostCast):
        return table

    def cast(part: Table, spec: PyTree) -> Table:
        return HostCast(part, jax.tree.map(lambda field: field.dtype, spec))

    view, spec = _with_cast_inside(table.parts[0]), table.spec
    if isinstance(view, Selection):
        return Selection(cast(view.base, spec), view.rows, "")
    if isinstance(view, Concatenated):
        return Concatenated([cast(part, spec) for part in view.parts])
    if isinstance(view, Zipped):
        return Zipped(list(map(cast, view.parts, spec)))
    if isinstance(view, Segmented):
        inside = Segmented(cast(view.base, view.element_spec(spec)), view.cuts, "")
        return inside if inside.spec == spec else table  # The masks may be converted too.
    return table


def _without_selections(rows: _Rows) -> _Rows:
    """The same rows, chosen from the tables that the selections look into, each taken once."""
    starts: dict[Table, int] = {}
    places, end = [], 0
    for table in rows.tables:
        base, own = table, np.arange(len(table))
        if isinstance(table, Selection):
            base, own = table.base, rows_at(table.rows, own)
        if base not in starts:
            starts[base], end = end, end + len(base)
        places.append(starts[base] + own)
    chosen = np.concatenate(places)
    return _Rows(list(starts), chosen if rows.chosen is None else chosen[rows.chosen], rows.is_part)


def _is_smaller_uncut(rows: _Rows) -> bool:
    if not all(isinstance(table, Segmented) for table in rows.tables):
        return False
    (form, *others) = {table.cuts.form for table in rows.tables}
    elements = sum(len(table.base) for table in rows.tables)
    return (
        not others
        and rows.stored < ROW_LIMIT
        and elements <= min(rows.wanted * form.length, ROW_LIMIT - form.length)
    )


def _uncast(table: Table) -> tuple[Any, list[PyTree]]:
    """The table beneath any conversions, and the spec after each of those, innermost first."""
    specs: list[PyTree] = []
    while isinstance(table, HostCast):
        table, specs = table.parts[0], [table.spec, *specs]
    return table, specs


def _each_field(table: Table) -> list[Table]:
    """A table for each field of `Columns`, which may have been converted."""
    columns, specs = _uncast(table)
    fields: list[Table] = list(map(Columns, jax.tree.leaves(columns.tree)))
    for spec in specs:
        fields = list(map(HostCast, fields, [field.dtype for field in jax.tree.leaves(spec)]))
    return fields


def _field(rows: _Rows) -> PyTree:
    columns = [_uncast(table)[0].tree for table in rows.tables]
    if all(isinstance(column, SparseColumn) for column in columns):
        return rows.chosen_from(_sparse(_Rows(rows.tables))) if rows.is_part else _sparse(rows)
    column, is_alone = columns[0], len(columns) == 1 and isinstance(rows.tables[0], Columns)
    if not (is_alone and isinstance(column, ArrayColumn) and column.on_device):
        return _dense(rows)
    values = column.array
    if rows.chosen is not None:
        if jax.typeof(values).sharding.mesh.explicit_axes:
            return _dense(rows)  # Its axes may not be indexed.
        values = values[rows.chosen]
    # Elsewhere, making it flat would only cost a second copy of the user's array.
    on_tpu = not holds_tracer(values) and next(iter(values.devices())).platform == "tpu"
    return Dense(_flat(values) if on_tpu else values, column.spec.shape)


def _sparse(rows: _Rows) -> Sparse:
    spec, parts = device_spec(rows.tables[0].spec), []
    for matrix, specs in map(_uncast, rows.tables):
        storage = matrix.tree.storage
        entries: Table = storage.entries
        for each in (*specs, spec):
            entries = HostCast(entries, (np.dtype(np.int32), each.dtype))
        parts.append(Unpadded(storage.starts[:-1], storage.counts, entries))
    column = _uncast(rows.tables[0])[0].tree
    starts, counts, (places, values) = _runs(column.name, end_to_end(parts), rows.chosen)
    column.check_places(places)
    entries = jax.device_put((places, values))
    longest = int(counts.max(initial=0))
    return Sparse(_indices(starts), _indices(counts), entries, spec.shape[0], longest)


def _with_ragged(rows: _Rows, masks: dict[int, int]) -> PyTree:
    """A table with ragged fields, for the number of each of which `masks` has that of its mask."""
    specs, structure = jax.tree.flatten_with_path(rows.tables[0].spec)
    fields: dict[int, Any] = {}
    for number, mask in masks.items():
        path, spec = specs[number]
        field = end_to_end([unpadded(table, number, mask) for table in rows.tables])
        stored = field._replace(counts=np.maximum(field.counts, 1))
        starts, counts, values = _runs(field_name(path), stored, rows.chosen)
        entries = Dense(jax.device_put(_flat(values)), values.shape[1:])
        fields[number] = Padded(_indices(starts), _indices(counts), entries, spec.shape[0])
        real = field.counts if rows.chosen is None else field.counts[rows.chosen]
        fields[mask] = LengthMask(_indices(real), spec.shape[0])
    others = [other_fields(table, masks) for table in rows.tables]
    if numbers := others[0][0]:
        uploaded = _upload(rows.of([table for _, table in others]))
        if isinstance(uploaded, Chosen):  # Its rows repeat.
            uploaded = [Chosen(field, uploaded.rows) for field in uploaded.fields]
        fields |= zip(numbers, uploaded, strict=True)
    return jax.tree.unflatten(structure, map(fields.get, range(len(specs))))


def _runs(name: str, field: Unpadded, chosen: np.ndarray | None) -> tuple[Any, Any, PyTree]:
    """The starts, the counts and a copy of the entries of the `chosen` rows, in stored order."""
    starts, counts = (x if chosen is None else x[chosen] for x in (field.starts, field.counts))
    if (total := int(counts.sum())) >= ROW_LIMIT - int(counts.max(initial=0)):
        raise ValueError(
            f"{name} has {total} entries, but a DeviceLoader holds fewer than 2**31. Use a "
            "HostLoader."
        )
    order, spec = np.argsort(starts, kind="stable"), device_spec(field.entries.spec)
    copies, end = jax.tree.map(lambda x: aligned_empty((total, *x.shape), x.dtype), spec), 0
    for numbers in ranges_in_pieces(starts[order], counts[order], row_bytes(spec)):
        entries = field.entries.read_as(numbers, spec, Reading())
        for copy, values in zip(jax.tree.leaves(copies), jax.tree.leaves(entries), strict=True):
            copy[end : end + len(numbers)] = values
        end += len(numbers)
    new_starts = np.empty_like(starts)
    new_starts[order] = np.cumsum(counts[order]) - counts[order]
    return new_starts, counts, copies


def _dense(rows: _Rows) -> PyTree:
    table = rows.tables[0] if len(rows.tables) == 1 else Concatenated(rows.tables)
    arrays = _copy(table if rows.chosen is None else Selection(table, rows.chosen, ""))
    return jax.tree.map(lambda x: Dense(jax.device_put(_flat(x)), x.shape[1:]), arrays)


def _copy(table: Table) -> PyTree:
    """All rows, in memory that nobody else can write to."""
    spec = device_spec(table.spec)
    buffers = jax.tree.map(lambda x: aligned_empty((len(table), *x.shape), x.dtype), spec)
    for indices, rows in sweep(table, spec):
        for buffer, values in zip(jax.tree.leaves(buffers), jax.tree.leaves(rows), strict=True):
            buffer[indices] = values
    return buffers


def _flat(values: Any) -> Any:
    return values.reshape(len(values), math.prod(values.shape[1:])) if values.ndim > 2 else values


def _indices(numbers: np.ndarray) -> jax.Array:
    return jnp.asarray(numbers.astype(np.int32))
