"""`Dataset`: the chainable front over sources and loaders."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jax_sgmc_data import checking
from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import known, row_numbers, whole_number
from jax_sgmc_data.base.fields import PyTree, describe, device_spec, spec_of
from jax_sgmc_data.base.frozen import replaced
from jax_sgmc_data.base.grouping import Groups
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.inference.moments import moments
from jax_sgmc_data.loaders.device import DeviceLoader
from jax_sgmc_data.loaders.host import HostLoader
from jax_sgmc_data.loaders.iterator import Epochs
from jax_sgmc_data.orders.hashing import Domain
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.uniform import Sequential
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Source, Table
from jax_sgmc_data.transforms.cache import cached
from jax_sgmc_data.transforms.filtering import matching_rows
from jax_sgmc_data.transforms.groups import Lots, cut, groups_of, whole_groups
from jax_sgmc_data.transforms.host_maps import HostMap
from jax_sgmc_data.transforms.packs import packed
from jax_sgmc_data.transforms.pipeline import Pipeline
from jax_sgmc_data.transforms.recoding import recoded
from jax_sgmc_data.transforms.segments import Form
from jax_sgmc_data.transforms.stages import (
    NO_MAPS,
    JaxMap,
    Stage,
    cast_to,
    dtype_of_each,
    followed_by,
)
from jax_sgmc_data.transforms.views import AllBut, Lookup, Permutation, Selection

T = TypeVar("T")

_LONGEST = 2**63 - 1


class Dataset:
    """An immutable table of rows, from one of the `from_` functions or around any `Source`.

    Each method returns a new dataset. Views copy no rows, and work on rows is done when they are
    read.

    >>> data = jsd.from_arrays(np.arange(10, dtype=np.int32)).skip(4).map(jnp.square)
    >>> data
    from_arrays.skip(4).map(square): 6 rows of int32[]
    >>> [batch.tolist() for batch in data.batch(4)]
    [[16, 25, 36, 49], [64, 81]]
    """

    def __init__(self, source: Source | Pipeline) -> None:
        self._pipeline = Pipeline.of(source)
        self._spec = self._pipeline.spec()

    def __pipeline__(self) -> Pipeline:
        """What loaders and other datasets build on."""
        return self._pipeline

    @property
    def spec(self) -> PyTree:
        """The shapes and types of one row, as a pytree of `jax.ShapeDtypeStruct`."""
        return spec_of(self._spec)

    @property
    def chunk_rows(self) -> int | None:
        """The number of rows that the storage keeps together, if it has chunks."""
        return self._pipeline.table.chunk_rows

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each field of codes, its labels: code `i` stands for `labels[i]`.

        A nested field is named as in `obs/kind`. A field keeps its labels through a map that
        passes it on unchanged, under any name.
        """
        legends = self._pipeline.legends.items()
        return {name: list(x.labels) for name, x in legends if x.labels is not None}

    def __len__(self) -> int:
        return len(self._pipeline.table)

    def __repr__(self) -> str:
        return f"{self._pipeline.recipe}: {len(self)} rows of {describe(self._spec)}"

    def read(self, indices: Any) -> PyTree:
        """The rows at `indices`, which may be unsorted and may repeat, as NumPy arrays.

        >>> jsd.from_arrays(np.arange(0, 60, 10)).read([5, 0, 5, 2]).tolist()
        [50, 0, 50, 20]
        """
        table = self._pipeline.evaluated("read")
        return table.read_as(self._row_numbers(indices), table.spec, Reading.current())

    def moments(self) -> tuple[PyTree, PyTree]:
        """The mean and standard deviation over all rows, after the maps, in one pass.

        Both are shaped like a row and hold float64 NumPy arrays, except that a complex field has
        a complex128 mean. The deviation divides by the number of rows, as `np.std` does. Values
        that a field `<name>_mask` or a `Segment`'s mask marks as false are left out, and an entry
        with no other value gets NaN. One that never changes has a deviation of exactly 0. NaN or
        infinity spoils only its own entry.

        >>> mean, std = jsd.from_arrays({"x": np.uint8([[250, 1], [254, 1]])}).moments()
        >>> mean["x"].tolist(), std["x"].tolist()
        ([252.0, 1.0], [2.0, 0.0])
        """
        return moments(self._pipeline.evaluated("moments"))

    def take(self, n: int) -> "Dataset":
        """The first `n` rows, or all if there are fewer."""
        n = min(whole_number("n", n, 0, _LONGEST), len(self))
        return self._view(range(n), f"take({n})", fingerprints.take(n))

    def skip(self, n: int) -> "Dataset":
        """All but the first `n` rows."""
        n = min(whole_number("n", n, 0, _LONGEST), len(self))
        return self._view(range(n, len(self)), f"skip({n})", fingerprints.skip(n))

    def select(self, indices: Any) -> "Dataset":
        """The rows at `indices`, in that order, or those where a boolean mask is true."""
        indices = known("select's indices", indices)
        if indices.dtype == bool and indices.shape == (len(self),):
            indices = np.flatnonzero(indices)
        rows = self._row_numbers(indices)
        return self._view(rows, f"select({len(rows)} rows)", fingerprints.select(rows))

    def shuffle(self, seed: Any) -> "Dataset":
        """The rows in one fixed random order. For a new order each epoch, use `Shuffle()`."""
        rows = Permutation(len(self), seed, Domain.SHUFFLE)
        return self._view(rows, f"shuffle({seed})", fingerprints.shuffle(rows.key))

    def split(
        self, fractions: Sequence[float], seed: Any, *, groups: Any = None
    ) -> tuple["Dataset", ...]:
        """Random, disjoint parts that hold every row between them, each in this dataset's order.

        With `groups`, as for `group_by`, each group stays whole, and the fractions count groups.
        Windows or segments that overlap need `groups` that keep them together.

        >>> [len(part) for part in jsd.from_arrays(np.arange(10)).split([0.8, 0.2], seed=0)]
        [8, 2]
        """
        listed = not isinstance(fractions, Mapping) and np.ndim(fractions) == 1
        if not (listed and min(fractions, default=-1) >= 0 and abs(sum(fractions) - 1) < 1e-6):
            raise ValueError(
                f"fractions must be a list of numbers that sum to 1, such as [0.8, 0.2], but is "
                f"{fractions!r}."
            )
        lots = Lots(self._pipeline.table, self._groups(groups), seed)
        ends = [round(math.fsum(fractions[:i]) * lots.count) for i in range(len(fractions))]
        ends = [min(end, lots.count) for end in ends] + [lots.count]
        is_empty = [x > 0 and ends[i] == ends[i + 1] for i, x in enumerate(fractions)]
        if groups is not None and any(is_empty):
            warn(
                f"part {is_empty.index(True)} of this split is empty, because the fractions count "
                f"groups, and there are only {lots.count}. Raise its fraction."
            )
        step = f"split({list(map(float, fractions))}, {seed})"
        parts = (lots.between(start, stop) for start, stop in itertools.pairwise(ends))
        return tuple(self._view(rows, f"{step}[{i}]", name) for i, (rows, name) in enumerate(parts))

    def folds(self, k: int, seed: Any, *, groups: Any = None) -> list[tuple["Dataset", "Dataset"]]:
        """`k` random pairs `(train, test)`, in which each row is tested once.

        With `groups`, as for `group_by`, each group stays whole.

        >>> [(len(train), len(test)) for train, test in jsd.from_arrays(np.arange(7)).folds(3, 0)]
        [(5, 2), (5, 2), (4, 3)]
        """
        lots = Lots(self._pipeline.table, self._groups(groups), seed)
        if whole_number("k", k, 2) > lots.count:
            units = "rows" if groups is None else "groups"
            raise ValueError(f"k is {k}, but there are only {lots.count} {units}. Use fewer folds.")
        pairs = []
        for i in range(k):
            test, name = lots.between(i * lots.count // k, (i + 1) * lots.count // k)
            train = AllBut(len(self), test)
            step = f"folds({k}, {seed})[{i}]"
            training = self._view(train, f"{step}[0]", fingerprints.all_but(name))
            pairs.append((training, self._view(test, f"{step}[1]", name)))
        return pairs

    def filter(self, fn: Callable[[Any], Any]) -> "Dataset":
        """The rows for which `fn(row)` is true, found now in one pass.

        It is compiled if JAX can trace it. If not, or if it draws random numbers or keeps count in
        Python, it is called for each row. For a rule such as "the first 100 that pass", build a
        mask and use `select`.
        """
        step = fingerprints.function_step("filter", fn)
        rows = matching_rows(self._pipeline.evaluated("filter"), fn)
        return self._view(rows, step, fingerprints.select(rows))

    def windows(self, length: int, stride: int = 1, *, groups: Any = None) -> "Dataset":
        """Rows of `length` consecutive rows, each `stride` after the last. A short end is left out.

        With `groups`, as for `group_by`, no window crosses a group, and a short group has none.
        Nor does a window cross a row that `missing="drop"` left out.

        >>> jsd.from_arrays(np.arange(6)).windows(3, stride=2).read([0, 1]).tolist()
        [[0, 1, 2], [2, 3, 4]]
        """
        length, stride = whole_number("length", length), whole_number("stride", stride)
        step = fingerprints.windows(length, stride)
        return Dataset(cut(self._pipeline, self._groups(groups), Form(length, stride), step))

    def segments(self, length: int, *, buffer: int = 0, groups: Any = None) -> "Dataset":
        """`Segment`s whose cores of `length` rows cover each row once.

        Each also has `buffer` rows of context on both sides. What falls outside the dataset is
        padding, and so is what falls outside the group, with `groups` as for `group_by`.

        >>> rows, mask, core = jsd.from_arrays(np.arange(5)).segments(3, buffer=1).read([1])
        >>> rows.tolist(), mask.astype(int).tolist(), core.astype(int).tolist()
        ([[2, 3, 4, 4, 4]], [[1, 1, 1, 0, 0]], [[0, 1, 1, 0, 0]])
        """
        length, buffer = whole_number("length", length), whole_number("buffer", buffer, 0)
        form = Form(length + 2 * buffer, length, buffer, padded=True)
        step = fingerprints.segments(length, buffer)
        return Dataset(cut(self._pipeline, self._groups(groups), form, step))

    def group_by(self, groups: Any, *, pad_to: int | None = None) -> "Dataset":
        """One `Segment` for each group, in the order of the sorted ids.

        Args:
            groups: An integer or string id for each row, as an array or the name of a field. A
                group's rows need not be neighbours, and they keep their order.
            pad_to: The length of a segment. By default, that of the longest group.

        >>> patients = jsd.from_arrays(np.array([10, 20, 30])).group_by(["b", "a", "b"])
        >>> rows, mask, _ = patients.read([0, 1])
        >>> rows.tolist(), mask.tolist()
        ([[20, 20], [10, 30]], [[True, False], [True, True]])
        """
        found = groups_of(self._pipeline, groups)
        form = whole_groups(found, pad_to)
        return Dataset(cut(self._pipeline, found, form, fingerprints.group_by()))

    def pack(
        self,
        sizes: int | Mapping[str, int],
        *,
        slots: int | None = None,
        offsets: Mapping[str, str] | None = None,
        split: bool = False,
        seed: Any = 0,
    ) -> "Dataset":
        """A view whose rows are packs. A `Pack` holds several rows, with their entries end to end.

        Every row is in exactly one pack, so any order over the packs has unbiased weights.

        Args:
            sizes: The entries that a pack has room for, or a dict of that for each ragged field.
                A field that is padded on the right and has a `<name>_mask` counts as ragged too.
            slots: The most rows in a pack. By default, what the packing needs.
            offsets: For a field of places, such as a graph's senders, the field that they point
                into. They then point into the pack, and their padding just past its end.
            split: Lets a row go on in another pack, so that packs are full. It then has a slot in
                each. Otherwise a row that is too long is an error.
            seed: Decides which rows share a pack.

        >>> data = jsd.from_arrays({"x": jsd.ragged([[1, 2], [3], [4, 5, 6]])}).pack(3)
        >>> pack = data.read([0, 1])
        >>> sorted(zip(pack.rows["x"].tolist(), pack.slot["x"].tolist()))
        [([1, 2, 3], [0, 0, 1]), ([4, 5, 6], [0, 0, 0])]
        """
        return Dataset(packed(self._pipeline, sizes, slots, offsets, split, seed))

    def apply(self, fn: Callable[["Dataset"], T]) -> T:
        """`fn(self)`, to put a function of your own in a chain."""
        return fn(self)

    def map(self, fn: Callable[[Any], Any]) -> "Dataset":
        """Applies `fn(row)` in JAX, inside the compiled step and after the transfer."""
        return self._jax_map("map", fn, random=False)

    def random_map(self, fn: Callable[[jax.Array, Any], Any]) -> "Dataset":
        """Like `map`, with `fn(key, row)`. The key follows from the chain and its position."""
        return self._jax_map("random_map", fn, random=True)

    def map_host(self, fn: Callable[[Any], Any], *, processes: int = 0) -> "Dataset":
        """Applies `fn(row)` in NumPy or any Python, but not JAX, before the transfer.

        With `processes`, that many worker processes share the rows, and `fn` must pickle.
        """
        return self._host_map("map_host", fn, False, processes)

    def random_map_host(
        self, fn: Callable[[np.random.Generator, Any], Any], *, processes: int = 0
    ) -> "Dataset":
        """Like `map_host`, with `fn(generator, row)`. It needs a `HostLoader`."""
        return self._host_map("random_map_host", fn, True, processes)

    def astype(self, dtypes: Any) -> "Dataset":
        """Converts all fields to one type, or those that a dict or tuple of types names.

        A wider type is applied after the transfer. A narrower one is applied before it, and a
        value that does not fit is an error. A field `<name>_mask` stays boolean unless it is named.
        """
        wanted = dtype_of_each(self._spec, dtypes)
        names = ", ".join(dtype.name for dtype in jax.tree.leaves(wanted))
        return self._then(
            f"astype({names})", *cast_to(self._pipeline.table, self._pipeline.stage, wanted)
        )

    def recode(self, categories: Mapping[str, Sequence[Any]]) -> "Dataset":
        """Renumbers fields of codes to these labels, as in `test.recode(train.categories)`.

        A row whose label is not among them is an error. Maps get the new codes.

        >>> import pandas as pd
        >>> test = jsd.from_table(pd.DataFrame({"pet": ["dog", "eel"]}), ["pet"])
        >>> test.recode({"pet": ["cat", "dog", "eel"]}).read([0, 1])["pet"].tolist()
        [1, 2]
        """
        return self._then("recode()", recoded(self._pipeline, categories), self._pipeline.stage)

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, version: Any = None
    ) -> "Dataset":
        """Computes all rows now, and keeps them in memory or in the folder `path`.

        A cache on disk is used again until its source, views, fields, labels or functions change.
        A `version` stands in for the functions: they then count as changed only when it does.
        """
        table = cached(self._pipeline.evaluated("cache"), path, version)
        self._pipeline.table.close()
        return self._then(
            "cache()" if path is None else f"cache({os.fspath(path)!r})", table, NO_MAPS
        )

    def batch(
        self, n: int, *, order: Order = Sequential(), seed: Any = 0, **options: Any
    ) -> Epochs:
        """Batches for a Python loop, from a loader for where the rows already are.

        `options` are those of `iterate` and of the loaders. Call it once, before the loop over
        epochs: each `for` over the result is a new epoch, but each call starts again from `seed`.
        """
        loop = {name: options.pop(name) for name in _ITERATE_OPTIONS if name in options}
        for_device = self._pipeline.table.on_device and options.keys() <= {"sharding"}
        make = DeviceLoader if for_device or "split_rows" in options else HostLoader
        return make(self, n, order=order, **options).iterate(seed, **loop)

    def check(
        self,
        *,
        max_samples: int = 100,
        handle_errors: bool = False,
        print_fn: Callable[[str], Any] = print,
    ) -> None:
        """Reads the first rows one by one, with all maps, and prints what came.

        Args:
            max_samples: The most rows to try.
            handle_errors: Counts errors by type and place. Otherwise the first is raised.
            print_fn: Takes each line of the report.

        >>> jsd.from_arrays({"x": np.float32([[1, 2], [3, np.nan]])}).check()
        from_arrays: 2 sample(s), 0 error(s)
          field 'x': float32[2], 1 non-finite value(s)
          the first took ... s, then ... a second
        """
        rows = self._pipeline.tried_rows()
        checking.check(self._pipeline.recipe, rows, max_samples, handle_errors, print_fn)

    def _host_map(
        self, method: str, fn: Callable[..., Any], random: bool, processes: int
    ) -> "Dataset":
        step = fingerprints.function_step(method, fn)
        processes = whole_number("processes", processes, 0)
        return self._then(
            step, HostMap(self._pipeline.on_host(step), fn, step, random, processes), NO_MAPS
        )

    def _groups(self, groups: Any) -> Groups | None:
        return None if groups is None else groups_of(self._pipeline, groups)

    def _then(self, step: str, table: Table, stage: Stage) -> "Dataset":
        return Dataset(self._pipeline.then(step, table, stage))

    def _jax_map(self, method: str, fn: Callable[..., Any], random: bool) -> "Dataset":
        step, before = fingerprints.function_step(method, fn), self._pipeline
        # Only the new map is traced, or a chain of them would take quadratic time.
        new, spec = JaxMap(fn, random).tried_on(
            step, device_spec(self._spec) if before.stage is NO_MAPS else self._spec
        )
        pipeline = before.then(step, before.table, followed_by(before.stage, new))
        return replaced(self, _pipeline=pipeline, _spec=spec)

    def _view(self, rows: Lookup, step: str, stored_as: str) -> "Dataset":
        table = Selection(self._pipeline.table, rows, stored_as)
        # The spec stays, so the maps need not be traced again.
        return replaced(self, _pipeline=self._pipeline.then(step, table, self._pipeline.stage))

    def _row_numbers(self, indices: Any) -> np.ndarray:
        indices = known("indices", indices)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(
                f"indices must be a list of row numbers, but has type {indices.dtype} and shape "
                f"{indices.shape}."
            )
        return row_numbers(indices, len(self))


_ITERATE_OPTIONS = ("information", "progress", "device")
