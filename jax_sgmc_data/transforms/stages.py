"""Work on rows in JAX, which loaders fuse into the compiled step.

A stage takes one row and its seeds, and calls the user's functions as they are at that moment.
`TracedMaps` fixes what a stage does, for a loader or for one `read`, `cache` or `filter`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.fields import PyTree, describe, map_fields, narrow, native, unsupported
from jax_sgmc_data.base.frozen import Frozen
from jax_sgmc_data.base.hidden_state import has_hidden_state
from jax_sgmc_data.base.masks import masks_of
from jax_sgmc_data.base.operations import Computation, inputs_in_use, operations_of, origins_of
from jax_sgmc_data.base.references import outline_of_code
from jax_sgmc_data.base.traces import trace
from jax_sgmc_data.orders.keys import Seeds
from jax_sgmc_data.orders.words import Word
from jax_sgmc_data.sources.legends import followed
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.transforms.host_maps import HostCast

_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)


class Stage:
    """The stage that does nothing, and the base of the others."""

    @property
    def random_maps(self) -> int:
        return 0

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        return row

    def follow(self, legends: PyTree) -> PyTree:
        """The legend of each field that it gives, from those of the fields that it takes."""
        return legends

    def on_rows(self, rows: PyTree, seeds: Seeds) -> PyTree:
        """Applies the stage along all the leading axes of `seeds`."""
        run = lambda row, words: self(row, Seeds(words, seeds.rank))  # noqa: E731
        for _ in seeds.words.shape[:-1]:
            run = jax.vmap(run)
        return run(rows, seeds.words)

    def __stands_for__(self) -> Any:
        return [x for x in vars(self).values() if isinstance(x, Stage | tuple)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return "NO_MAPS" if type(self) is Stage else super().__reduce_ex__(protocol)


NO_MAPS = Stage()


@dataclasses.dataclass(frozen=True)
class Chain(Stage):
    """Several stages, one after another."""

    stages: tuple[Stage, ...]

    @property
    def random_maps(self) -> int:
        return sum(stage.random_maps for stage in self.stages)

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        for stage in self.stages:
            row, seeds = stage(row, seeds), seeds.after(stage.random_maps)
        return row

    def follow(self, legends: PyTree) -> PyTree:
        return functools.reduce(lambda tree, stage: stage.follow(tree), self.stages, legends)


def followed_by(first: Stage, second: Stage) -> Stage:
    if first is NO_MAPS:
        return second
    return Chain((*first.stages, second) if isinstance(first, Chain) else (first, second))


@dataclasses.dataclass(frozen=True, eq=False)
class JaxMap(Stage):
    """`fn(row)` or, if `random`, `fn(key, row)`.

    Attributes:
        origins: For each field that it gives, the `Origin` among those that it takes.
    """

    fn: Callable[..., Any]
    random: bool
    origins: PyTree = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, JaxMap) or self.random != other.random:
            return False
        try:
            return hash(self.fn) == hash(other.fn) and self.fn == other.fn
        except TypeError:  # A model that holds arrays has no hash, and no plain equality.
            return self.fn is other.fn

    def __stands_for__(self) -> Any:
        return self.fn

    @property
    def random_maps(self) -> int:
        return int(self.random)

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        if not self.random:
            return map_fields(_as_jax, self.fn(row))
        key = jax.random.wrap_key_data(seeds.for_map(0), impl="threefry2x32")
        return map_fields(_as_jax, self.fn(key, row))

    def follow(self, legends: PyTree) -> PyTree:
        return followed(self.origins, legends)

    def tried_on(self, name: str, row: PyTree) -> tuple["JaxMap", PyTree]:
        """This map with its `origins`, and the types that it gives for those of a `row`."""

        def apply(row: PyTree, words: Word) -> PyTree:
            return self(row, Seeds(words))

        if has_hidden_state(apply, row, _WORDS):
            raise ValueError(
                f"{name} draws a random number in Python, or changes from call to call. It is "
                "traced once, so all rows would get the same number. Use random_map, and draw "
                "from its key with jax.random, or use random_map_host."
            )
        traced = jax.jit(apply).trace(row, _WORDS)
        types, structure = jax.tree.flatten(traced.out_info)
        origins = jax.tree.unflatten(structure, origins_of(traced.jaxpr))
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
        return dataclasses.replace(self, origins=origins), jax.tree.unflatten(structure, types)


def _as_jax(name: str, value: Any) -> jax.Array:
    if isinstance(value, np.ndarray | np.generic):
        value = narrow(name, np.asarray(value), jax.dtypes.canonicalize_dtype(value.dtype))
    return jnp.asarray(value)


@dataclasses.dataclass(frozen=True)
class Cast(Stage):
    """One type for each field."""

    dtypes: tuple[Any, ...]

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        fields, structure = jax.tree.flatten(row)
        dtypes = map(jax.dtypes.canonicalize_dtype, self.dtypes)
        return jax.tree.unflatten(
            structure, [x.astype(t) for x, t in zip(fields, dtypes, strict=True)]
        )


@dataclasses.dataclass(frozen=True)
class EachElement(Stage):
    """A stage on each element of a window."""

    stage: Stage
    length: int

    @property
    def random_maps(self) -> int:
        return self.stage.random_maps

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        return self.stage.on_rows(row, seeds.within_window(self.length))

    def follow(self, legends: PyTree) -> PyTree:
        return self.stage.follow(legends)


@dataclasses.dataclass(frozen=True)
class EachBranch(Stage):
    """One stage for each member of a tuple."""

    stages: tuple[Stage, ...]

    @property
    def random_maps(self) -> int:
        return sum(stage.random_maps for stage in self.stages)

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        results = []
        for stage, branch in zip(self.stages, row, strict=True):
            results.append(stage(branch, seeds))
            seeds = seeds.after(stage.random_maps)
        return _tuple_like(row, results)

    def follow(self, legends: PyTree) -> PyTree:
        return _tuple_like(
            legends, [x.follow(y) for x, y in zip(self.stages, legends, strict=True)]
        )


def _tuple_like(model: tuple[Any, ...], members: Iterable[Any]) -> tuple[Any, ...]:
    return model._make(members) if hasattr(model, "_make") else tuple(members)


@dataclasses.dataclass(frozen=True)
class OwnMaps(Stage):
    """For joined parts, each with its own stage. A row is `(part's number, *stored rows)`.

    A compiled step cannot choose maps by row, so it runs them all and keeps one result.

    Attributes:
        stages: The stage of each part.
        kinds: Which of the stored rows each part's stage takes.
        spec: What they all give.
        legends: Those of its fields.
    """

    stages: tuple[Stage, ...]
    kinds: tuple[int, ...]
    spec: PyTree
    legends: PyTree

    def follow(self, legends: PyTree) -> PyTree:
        return self.legends

    @property
    def random_maps(self) -> int:
        return sum(stage.random_maps for stage in self.stages)

    def __call__(self, row: PyTree, seeds: Seeds) -> PyTree:
        owner, *stored = row
        results = EachBranch(self.stages)(tuple(stored[kind] for kind in self.kinds), seeds)
        return jax.tree.map(lambda *fields: jax.lax.select_n(owner, *fields), *results)


class TracedMaps(Frozen):
    """What a stage did to a row of `spec` when this was made.

    Its children are the arrays that the functions closed over, and the rest compares by value. So
    equal pipelines compile once, and no compiled program keeps a user's function alive. The stage
    is only carried along, to be traced again after pickling.
    """

    _dynamic = ("_constants",)
    _passengers = ("_stage",)

    def __init__(self, stage: Stage, spec: PyTree) -> None:
        self._trace, self._constants = trace(
            lambda row, words: stage(row, Seeds(words)), spec, _WORDS
        )
        self._stage: Stage | None = stage
        self.is_random = stage.random_maps > 0
        self.casts = tuple(_casts_in(stage))
        self._fields = tuple(jax.tree.leaves(spec))
        self._structure = jax.tree.structure(spec)

    @property
    def spec(self) -> PyTree:
        """One row after the maps."""
        return self._trace.result_spec

    @property
    def types(self) -> PyTree:
        """`spec`, with weak types."""
        return self._trace.result_types

    def computation(self) -> Computation:
        return Computation(operations_of(self._closed()), outline_of_code(self._stage))

    def fields_behind(self, results: Collection[int]) -> set[int]:
        """The numbers of the fields on which some of the `results` depend."""
        return inputs_in_use(self._closed(), list(results))

    def __stands_for__(self) -> str:
        return operations_of(self._closed()).bits

    def _closed(self) -> Any:
        return self._trace.closed(self._constants, self._fields, _WORDS)

    def __call__(
        self, rows: PyTree, words: Word, cast: Callable[[Any], Any] | None = None
    ) -> PyTree:
        """The maps on a batch, with two `words` a row. `cast` is as for `Trace.replay`."""
        one_row = functools.partial(self._trace.replay, self._constants, cast=cast)
        return jax.vmap(one_row)(rows, words)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._stage is None:
            raise TypeError("this loader's maps no longer exist as functions, so it cannot pickle.")
        return TracedMaps, (self._stage, jax.tree.unflatten(self._structure, self._fields))


def _casts_in(stage: Stage) -> Iterator[str]:
    if isinstance(stage, Cast):
        yield ", ".join(dtype.name for dtype in stage.dtypes)
    elif isinstance(stage, EachElement):
        yield from _casts_in(stage.stage)
    elif isinstance(stage, Chain | EachBranch | OwnMaps):
        for each in stage.stages:
            yield from _casts_in(each)


def dtype_of_each(spec: PyTree, dtypes: Any) -> PyTree:
    """The type of every field, from one type or a pytree of some. None keeps a field's own."""
    if dtypes is None:
        return jax.tree.map(lambda field: field.dtype, spec)
    if isinstance(dtypes, Mapping) and isinstance(spec, dict) and set(dtypes) <= set(spec):
        return type(spec)({name: dtype_of_each(spec[name], dtypes.get(name)) for name in spec})
    sequences = isinstance(dtypes, tuple | list) and isinstance(spec, tuple | list)
    if sequences and len(dtypes) == len(spec):
        return getattr(spec, "_make", type(spec))(map(dtype_of_each, spec, dtypes))
    if isinstance(dtypes, Mapping | tuple | list):
        raise ValueError(
            f"astype got {dtypes!r}, which does not match the fields {describe(spec)}."
        )
    if kind := unsupported(np.dtype(dtypes)):
        raise ValueError(f"astype cannot make {kind}, which JAX does not hold.")
    fields, structure = jax.tree.flatten(spec)
    masks = masks_of(spec).values()  # In another type, they would no longer count as masks.
    types = [np.dtype(bool if n in masks else dtypes) for n in range(len(fields))]
    return jax.tree.unflatten(structure, map(native, types))


def cast_to(table: Table, stage: Stage, dtypes: PyTree) -> tuple[Table, Stage]:
    """The table and stage that give `dtypes`."""
    stored = dtype_of_each(table.spec, None)
    sent, stage = _divide(stored, stage, dtypes)
    return table if sent == stored else HostCast(table, sent), stage


def without_stage(table: Table, stage: Stage) -> Table | None:
    """The same rows computed wholly on the host, unless `stage` holds a map."""
    if stage is NO_MAPS:
        return table
    dtypes = _only_casts(dtype_of_each(table.spec, None), stage)
    return None if dtypes is None else HostCast(table, dtypes)


def _divide(stored: PyTree, stage: Stage, wanted: PyTree) -> tuple[PyTree, Stage]:
    """The types in which the fields cross, and the stage that follows."""
    last = tuple(jax.tree.leaves(wanted))
    if _only_casts(stored, stage) is not None:
        sent = jax.tree.map(lambda old, new: old if _widens(old, new) else new, stored, wanted)
        return sent, NO_MAPS if sent == wanted else Cast(last)
    if isinstance(stage, EachBranch):
        sent, stages = zip(*map(_divide, stored, stage.stages, wanted), strict=True)
        return _tuple_like(stored, sent), EachBranch(stages)
    return stored, followed_by(stage, Cast(last))


def _only_casts(stored: PyTree, stage: Stage) -> PyTree | None:
    """The types after `stage`, if all that it does is convert them."""
    if stage is NO_MAPS:
        return stored
    if isinstance(stage, Cast):
        return jax.tree.unflatten(jax.tree.structure(stored), stage.dtypes)
    if isinstance(stage, EachElement):
        return _only_casts(stored, stage.stage)
    if isinstance(stage, EachBranch):
        branches = tuple(map(_only_casts, stored, stage.stages))
        return None if any(branch is None for branch in branches) else _tuple_like(stored, branches)
    return None


def _widens(stored: np.dtype, wanted: np.dtype) -> bool:
    """Whether the device's type for `wanted` is larger than `stored`, and holds all its values."""
    wanted = jax.dtypes.canonicalize_dtype(wanted)
    to_float = jnp.issubdtype(wanted, jnp.floating) and stored.kind in "biu"
    return wanted.itemsize > stored.itemsize and (to_float or np.can_cast(stored, wanted))
