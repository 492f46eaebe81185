"""The parts of a virtual dataset that no source covers, which HDF5 reads as the fill value."""

from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5s

from jax_sgmc_data.sources.hdf5.geometry import is_pattern, virtual_sources


class _Slab(NamedTuple):
    """Along each axis, `repeats` blocks of `block` entries, one every `stride` from `start` on."""

    start: tuple[int, ...]
    repeats: tuple[int, ...]
    stride: tuple[int, ...]
    block: tuple[int, ...]


def rows_with_gaps(
    label: str, dataset: h5py.Dataset, axis: int | None
) -> tuple[tuple[int, int], ...]:
    """The first and the last of each run of rows that have gaps. With no `axis`, all is one row."""
    if (gaps := _gaps(label, dataset)) is None:
        return ()
    if axis is None:
        return ((0, 0),)
    runs: list[list[int]] = []
    for first, last in np.unique(gaps.get_select_hyper_blocklist()[:, :, axis], axis=0).tolist():
        if runs and first <= runs[-1][1] + 1:
            runs[-1][1] = max(runs[-1][1], last)
        else:
            runs.append([first, last])
    return tuple((first, last) for first, last in runs)


def _gaps(label: str, dataset: h5py.Dataset, used: list[Any] | None = None) -> Any:
    """The selection that is uncovered, of the `used` ones or of all. None if there is none.

    What is mapped from a source with gaps counts as uncovered. NaN marks a gap by itself.
    """
    if not dataset.is_virtual or not dataset.size or not dataset.ndim:
        return None
    gaps = h5s.create_simple(dataset.shape)
    gaps.select_none()
    for selection in used or [dataset.id.get_space()]:
        for slab in _slabs(selection, dataset.shape):
            gaps.select_hyperslab(*slab, op=h5s.SELECT_OR)
    covered = [
        slab
        for mapping in dataset.virtual_sources()
        if is_pattern(mapping)
        for slab in _slabs(mapping.vspace, dataset.shape)
    ]
    faulty: list[_Slab] = []
    for _, _, source, mappings in virtual_sources(label, dataset):
        for mapping in mappings:
            slabs = _slabs(mapping.vspace, dataset.shape, _available(mapping.src_space, source))
            (covered if _gaps(label, source, [mapping.src_space]) is None else faulty).extend(slabs)
    if dataset.dtype.kind in "fc" and np.isnan(dataset.fillvalue):
        gaps.select_none()
    for slab in covered if gaps.get_select_npoints() else ():
        gaps.select_hyperslab(*slab, op=h5s.SELECT_NOTB)
    for slab in faulty:
        gaps.select_hyperslab(*slab, op=h5s.SELECT_OR)
    return gaps if gaps.get_select_npoints() else None


def _unlimited_axis(selection: Any) -> int | None:
    if selection.get_select_type() == h5s.SEL_HYPERSLABS and selection.is_regular_hyperslab():
        for axis, sizes in enumerate(zip(*selection.get_regular_hyperslab()[2:], strict=True)):
            if h5s.UNLIMITED in sizes:
                return axis
    return None


def _available(selection: Any, source: h5py.Dataset) -> int | None:
    """For a mapping that ends where its source does, how far along that is."""
    axis = _unlimited_axis(selection)
    if axis is None:
        return None
    return sum(slab.repeats[axis] * slab.block[axis] for slab in _slabs(selection, source.shape))


def _slabs(selection: Any, shape: tuple[int, ...], most: int | None = None) -> list[_Slab]:
    """A selection as finite slabs. An unlimited one ends with `shape`, or after `most` entries."""
    ones = (1,) * len(shape)
    if selection.get_select_type() == h5s.SEL_ALL:
        return [_Slab((0,) * len(shape), ones, ones, shape)]
    if selection.get_select_type() != h5s.SEL_HYPERSLABS:
        return []
    if not selection.is_regular_hyperslab():
        corners = selection.get_select_hyper_blocklist()
        return [_Slab(tuple(low), ones, ones, tuple(high - low + 1)) for low, high in corners]
    start, stride, count, block = selection.get_regular_hyperslab()
    axis = _unlimited_axis(selection)
    if axis is None:
        return [_Slab(start, count, stride, block)]

    def along(first: int, blocks: int, size: int) -> _Slab:
        changes = zip((start, count, stride, block), (first, blocks, step, size), strict=True)
        return _Slab(*((*old[:axis], new, *old[axis + 1 :]) for old, new in changes))

    size, step = (1, 1) if block[axis] == h5s.UNLIMITED else (block[axis], stride[axis])
    whole, rest = divmod(max(0, shape[axis] - start[axis]), step)
    entries = whole * size + min(rest, size)
    whole, rest = divmod(entries if most is None else min(entries, most), size)
    slabs = [along(start[axis], whole, size), along(start[axis] + whole * step, 1, rest)]
    return [slab for slab in slabs if slab.repeats[axis] and slab.block[axis]]
