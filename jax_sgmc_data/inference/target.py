"""The density to be sampled: a model, and the rows that it is summed over."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jax_sgmc_data.base.fields import PyTree, field_path
from jax_sgmc_data.base.likeness import sketch_of
from jax_sgmc_data.base.operations import Computation, operations_of
from jax_sgmc_data.base.references import outline_of_code
from jax_sgmc_data.base.traces import is_compiling
from jax_sgmc_data.inference.estimators import check_callable, scalar
from jax_sgmc_data.loaders import loops
from jax_sgmc_data.loaders.device import DeviceLoader
from jax_sgmc_data.loaders.host import HostLoader
from jax_sgmc_data.loaders.loader import Loader, gathered, in_row_order, plan_and_store
from jax_sgmc_data.loaders.placement import to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.loaders.sizes import FITS_ON_DEVICE
from jax_sgmc_data.loaders.store import Store
from jax_sgmc_data.transforms.pipeline import Pipeline


@contextlib.contextmanager
def loader_of(data: Any, most_rows: int) -> Iterator[Loader]:
    """A loader for passes over `data`, with no more than about `most_rows` in a batch."""
    is_own = not isinstance(data, Loader)
    if is_own:
        table = Pipeline.of(data).table
        fits = len(table) * table.widest_row() <= FITS_ON_DEVICE
        data = (DeviceLoader if fits else HostLoader)(data, 1)
    plan, store = plan_and_store(data)
    if plan.first_slot is not None:
        raise ValueError(
            "a shard has only a part of the rows, but the posterior needs all. Pass the whole "
            "loader. To divide the work, build it with a sharding."
        )
    rows = min(most_rows, store.sizes(plan).pass_rows(), plan.whole.row_count)
    with data if is_own else contextlib.nullcontext():
        yield in_row_order(data, rows)


class Model:
    """A user's two functions, of the parameters as one vector.

    Attributes:
        start: The first position, as such a vector.
    """

    def __init__(
        self,
        logprior: Callable[[PyTree], Any],
        loglikelihood: Callable[..., Any],
        start: PyTree,
        *,
        numbered: bool = False,
        report: Callable[[PyTree], PyTree] | None = None,
    ) -> None:
        """If it is `numbered`, `loglikelihood` also takes the row's number.

        `report` turns a position into a sample, if they are not the same.
        """
        check_callable(logprior=logprior, loglikelihood=loglikelihood)
        self._logprior, self._loglikelihood, self._report = logprior, loglikelihood, report
        self._numbered = numbered
        start = jax.tree.map_with_path(_real, start)
        vector, self._unravel = ravel_pytree(start)
        self.start = to_host(vector)
        if not len(self.start):
            raise ValueError("the position has no parameters. Give it at least one number.")

    def prior(self, position: jax.Array) -> jax.Array:
        return scalar("logprior", self._logprior, self._unravel(position))

    def likelihood(self, row: PyTree, number: jax.Array, position: jax.Array) -> jax.Array:
        more = (number,) if self._numbered else ()
        return scalar("loglikelihood", self._loglikelihood, self._unravel(position), row, *more)

    def sample(self, position: jax.Array) -> PyTree:
        tree = self._unravel(position)
        return self._report(tree) if self._report else tree

    def computation(self, row_spec: PyTree) -> Computation:
        """What a run's folder knows this model by."""
        code = outline_of_code((self._logprior, self._loglikelihood, self._report))

        def whole(row: PyTree, number: jax.Array, position: jax.Array) -> Any:
            terms = self.prior(position), self.likelihood(row, number, position)
            return terms, self.sample(position)

        operations = operations_of(jax.make_jaxpr(whole)(row_spec, np.int32(0), self.start))
        # It decides which mode is found. One that the library chose follows from the model.
        start = [] if self._report else [sketch_of(self.start, "the start")]
        operations, code = (x._replace(sketches=x.sketches + start) for x in (operations, code))
        return Computation(operations, code)


def entry_name(spec: PyTree, number: int) -> str:
    """The name of an entry, among those of all arrays of `spec` laid end to end."""
    for path, leaf in jax.tree.leaves_with_path(spec):
        if number < leaf.size:
            place = [int(i) for i in np.unravel_index(number, leaf.shape)]
            return f"{field_path(path) or 'parameter'}{place or ''}"
        number -= leaf.size
    raise IndexError(number)


def _real(path: Any, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array):
        value = np.asarray(value)
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(
            f"{field_path(path) or 'the position'} has the type {value.dtype}, but parameters "
            "must be real numbers. Let the model's functions close over anything else."
        )
    return jnp.asarray(value, float)


class _NumberedArguments(loops.RowArguments):
    def call(self, fn: Callable[..., Any], row: PyTree, number: jax.Array) -> PyTree:
        if jax.sharding.get_abstract_mesh().explicit_axes:
            # A model would otherwise have to say how each `effects[row["group"]]` is sharded.
            fn = jax.sharding.auto_axes(fn, out_sharding=jax.P())
        return fn(row, number, *self.args)


class Rows(NamedTuple):
    """Some rows, and their numbers in the data."""

    values: PyTree
    numbers: jax.Array


class Target(NamedTuple):
    """A model on all rows. But for `compute`, its methods are for compiled code."""

    store: Store
    plan: Plan
    model: Model

    @classmethod
    def of(cls, loader: Loader, model: Model) -> Self:
        plan, store = plan_and_store(loader)
        return cls(store, plan, model)

    @property
    def row_count(self) -> int:
        return self.plan.whole.row_count

    def compute(self, job: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`job(target, *arguments, **options)`, compiled once. The rows enter as arguments."""
        model: Any = self.model  # Its programs live as long as it does, like a function's.
        loop = self.store.compiled_loop(_run_job, self.plan, model, job=job, **options)
        placement = self.plan.placement
        if placement.is_default or is_compiling():
            return loop(*arguments)
        arguments = placement.replicate(arguments)
        # A job may use none of its arguments, as under a flat prior, and so get no mesh from them.
        is_explicit = placement.mesh and placement.mesh.explicit_axes
        with jax.set_mesh(placement.mesh) if is_explicit else contextlib.nullcontext():
            return loop(*arguments)

    def sum(self, fn: Callable[..., Any], *args: Any) -> PyTree:
        """The sum of `fn(row, number, *args)` over all rows."""
        return loops.sum_all(self.store, self.plan, fn, _NumberedArguments(None, args))

    def map(self, fn: Callable[..., Any], *args: Any) -> PyTree:
        """`fn(row, number, *args)` for every row."""
        return loops.map_all(self.store, self.plan, fn, _NumberedArguments(None, args))

    def gather(self, numbers: jax.Array) -> Rows:
        return Rows(gathered(self.store, self.plan, numbers), numbers)

    def likelihood(self, position: jax.Array, centre: jax.Array, known: Any = None) -> jax.Array:
        """The log-likelihood at `position`, less that at `centre`, which may be `known` by row.

        The total of a million rows has no digits left in float32 for the differences that decide
        about a proposal. So the difference is taken in each row.
        """

        def change(row: PyTree, number: jax.Array, x: jax.Array, c: jax.Array, known: Any) -> Any:
            before = self.model.likelihood(row, number, c) if known is None else known[number]
            return self.model.likelihood(row, number, x) - before

        return self.sum(change, position, centre, known)

    def density(self, position: jax.Array, centre: jax.Array, known: Any = None) -> jax.Array:
        """The log-posterior at `position`, less that at `centre`."""
        prior = self.model.prior(position) - self.model.prior(centre)
        return prior + self.likelihood(position, centre, known)


def _run_job(
    store: Store, plan: Plan, model: Model, *arguments: Any, job: Any, **options: Any
) -> Any:
    # Accelerators round the factors of a matrix product by default, which a sum would multiply.
    with plan.placement.context(), jax.default_matmul_precision("highest"):
        return job(Target(store, plan, model), *arguments, **options)
