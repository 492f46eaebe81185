"""A NumPyro model as a prior and a row's log-likelihood, for `posterior`.

The model runs on a batch of one row. Its sites inside the plate are that row's log-likelihood, and
all others are the prior. That is right only if no row has a say in anything but its own terms,
which is checked first.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.base.operations import origins_of
from jax_sgmc_data.inference.exact.sampling import PASS_ROWS, sample
from jax_sgmc_data.inference.plates import any_batch_size, subsample
from jax_sgmc_data.inference.runs import Run
from jax_sgmc_data.inference.target import Model, loader_of
from jax_sgmc_data.loaders.placement import to_host
from jax_sgmc_data.loaders.state import MiniBatchInformation

# The rows that the model is tried on. It is a prime, and so unlike a model's other sizes.
_TRIED_ROWS = 61
_NOT_A_SUM = "posterior needs a model that is a prior plus a sum over the rows of the plate"


def posterior(
    model: Callable[[PyTree], Any],
    plate: str,
    data: Any,
    path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Run:
    """`jsd.posterior` for a NumPyro model. It transforms bounded sites, and finds its own start.

    Args:
        model: `model(batch)`, with its observed sites inside the plate, and no latent there.
        plate: The name of a plate whose size is the number of rows in the data.
        data: As for `jsd.posterior`.
        path: As for `jsd.posterior`.
        options: `draws`, `chains`, `seed`, `progress` and `overwrite`, as for `jsd.posterior`.

    Returns:
        A `Run` whose samples are the values of the latent sites, by name, and those of the
        deterministic sites that do not depend on the batch.

    >>> import numpyro, numpyro.distributions as dist
    >>> def model(heads):
    ...     chance = numpyro.sample("chance", dist.Beta(1, 1))
    ...     with numpyro.plate("tosses", 1000):
    ...         numpyro.sample("heads", dist.Bernoulli(chance), obs=heads)
    >>> fit = posterior(model, "tosses", np.arange(1000) < 300)
    >>> f"{fit.samples['chance'].mean():.2f}"
    '0.30'
    """
    import_extra("numpyro", "numpyro", "numpyro.posterior")
    with loader_of(data, PASS_ROWS) as loader:
        with jax.transfer_guard("allow"):
            count = loader.observation_count
            numbers = np.linspace(0, count - 1, min(count, _TRIED_ROWS)).astype(np.int32)
            rows = jax.tree.map(to_host, loader.gather(numbers))
            parts = _Split(model, plate, count).as_model(rows, numbers)
        return sample(parts, loader, path, **options)


class _Terms(NamedTuple):
    """A run of the model, by site.

    Attributes:
        prior: The log-densities outside the plate, with the transforms' Jacobians.
        rows: The log-densities inside it, with one number for each row.
        values: Those of the latent and deterministic sites.
    """

    prior: dict[str, jax.Array]
    rows: dict[str, jax.Array]
    values: dict[str, jax.Array]


class _Split:
    """Runs a model at a position, which holds each latent site moved to the whole line."""

    def __init__(self, model: Callable[[PyTree], Any], plate: str, row_count: int) -> None:
        self._model, self._plate, self._row_count = model, plate, row_count

    def as_model(self, rows: PyTree, numbers: np.ndarray) -> Model:
        """Checks the model on some `rows`, and takes it apart."""
        try:
            start = self._start(rows, numbers)
        except jax.errors.UnexpectedTracerError as error:
            raise ValueError(
                "the model has a latent inside NumPyro's scan, which posterior cannot follow. Draw "
                "all its steps as one site before the loop, as with GaussianRandomWalk."
            ) from error
        reported = self._check_prior_ignores_rows(start, rows, numbers)
        reported = self._check_rows_are_apart(start, rows, numbers, reported)
        first = jax.tree.map(lambda x: x[:1], (rows, numbers))

        def logprior(position: PyTree) -> jax.Array:
            return sum(self._terms(position, *first).prior.values(), jnp.zeros(()))

        def loglikelihood(position: PyTree, row: PyTree, number: jax.Array) -> jax.Array:
            return self._of_one_row(position, row, number)[1]

        def report(position: PyTree) -> dict[str, jax.Array]:
            values = self._terms(position, *first).values
            return {name: jnp.asarray(values[name]) for name in reported}

        return Model(logprior, loglikelihood, start, numbered=True, report=report)

    def _sites(self, latent: Callable[[Any], Any], rows: PyTree, numbers: Any) -> dict[str, Any]:
        """The model's trace on a batch, in which `latent(site)` gives each latent's value."""
        from numpyro import handlers

        def value_of(site: Any) -> Any:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if self._axis_of(site) is not None:
                raise ValueError(
                    f"{site['name']!r} is a latent for each row, but {_NOT_A_SUM}. Integrate it "
                    "out, or use SVI with jsd.numpyro.subsample."
                )
            if site["fn"].support.is_discrete:
                raise ValueError(
                    f"{site['name']!r} is a discrete latent, but HMC needs gradients. Sum it out."
                )
            return latent(site)

        size = len(numbers)
        ones = np.ones(size, np.float32)
        info = MiniBatchInformation(self._row_count, ones > 0, size, ones, numbers)
        model = subsample(any_batch_size(self._model, self._plate), self._plate, info)
        model = handlers.substitute(model, None, value_of)
        return handlers.trace(model).get_trace(jax.tree.map(jnp.asarray, rows))

    def _axis_of(self, site: Any) -> int | None:
        return next((x.dim for x in site["cond_indep_stack"] if x.name == self._plate), None)

    def _terms(self, position: PyTree, rows: PyTree, numbers: Any) -> _Terms:
        from numpyro.distributions import biject_to

        terms = _Terms({}, {}, {})

        def constrained(site: Any) -> jax.Array:
            transform, free = biject_to(site["fn"].support), position[site["name"]]
            value = transform(free)
            terms.prior[site["name"]] = jnp.sum(transform.log_abs_det_jacobian(free, value))
            return value

        for name, site in self._sites(constrained, rows, numbers).items():
            if site["type"] == "deterministic" or name in position:
                terms.values[name] = site["value"]
            if site["type"] != "sample":
                continue
            density = site["fn"].log_prob(site["value"])
            density = density if site["scale"] is None else site["scale"] * density
            if (axis := self._axis_of(site)) is None:
                terms.prior[name] = terms.prior.get(name, 0) + jnp.sum(density)
            elif jnp.ndim(density) < -axis or jnp.shape(density)[axis] != len(numbers):
                raise self._mixes_rows(name)
            else:
                terms.rows[name] = jnp.moveaxis(density, axis, 0).reshape(len(numbers), -1).sum(1)
        return terms

    def _of_one_row(self, position: PyTree, row: PyTree, number: Any) -> tuple[Any, jax.Array]:
        """The term of each site inside the plate, and their sum."""
        batch = jax.tree.map(lambda x: x[None], (row, number))
        terms = {name: x[0] for name, x in self._terms(position, *batch).rows.items()}
        return terms, sum(terms.values(), jnp.zeros(()))

    def _start(self, rows: PyTree, numbers: np.ndarray) -> PyTree:
        """The priors' medians or the origin, whichever makes the rows more likely."""
        from numpyro.distributions import biject_to
        from numpyro.infer import init_to_median

        def candidates() -> tuple[Any, Any]:
            medians: dict[str, jax.Array] = {}

            def median(site: Any) -> jax.Array:
                key = jax.random.fold_in(jax.random.key(0), len(medians))
                value = init_to_median({**site, "kwargs": {**site["kwargs"], "rng_key": key}})
                medians[site["name"]] = biject_to(site["fn"].support).inv(value)
                return value

            self._sites(median, rows, numbers)
            both = medians, jax.tree.map(jnp.zeros_like, medians)
            terms = (jax.tree.leaves(self._terms(x, rows, numbers)[:2]) for x in both)
            return both, [sum(map(jnp.sum, x), jnp.zeros(())) for x in terms]

        (medians, origin), (at_medians, at_origin) = jax.jit(candidates)()
        return origin if at_origin > at_medians or not np.isfinite(at_medians) else medians

    def _check_prior_ignores_rows(self, start: PyTree, rows: PyTree, numbers: Any) -> list[str]:
        """Returns the names of the values that do not depend on the batch either."""
        jaxpr, terms = jax.make_jaxpr(self._terms, return_shape=True)(start, rows, numbers)
        own = len(jax.tree.leaves(start))
        uses_rows = jax.tree.unflatten(
            jax.tree.structure(terms), [max(x.inputs, default=-1) >= own for x in origins_of(jaxpr)]
        )
        for name in (name for name, uses in uses_rows.prior.items() if uses):
            raise ValueError(
                f"the site {name!r} depends on the batch, but lies outside the plate "
                f"{self._plate!r}, and {_NOT_A_SUM}. Move an observed site into the plate, and "
                "work out any statistic of the data before the model."
            )
        if not terms.rows:
            raise ValueError(
                f"the model observes nothing inside the plate {self._plate!r}. Pass obs= there."
            )
        return [name for name, uses in uses_rows.values.items() if not any(jax.tree.leaves(uses))]

    def _check_rows_are_apart(
        self, start: PyTree, rows: PyTree, numbers: np.ndarray, names: list[str]
    ) -> list[str]:
        """A row's terms, and the prior, must be the same in any batch, and with a row alone.

        It returns those of the `names` whose values are the same too.
        """
        rng = np.random.default_rng(0)

        @jax.jit
        def all_ways(position: PyTree, rows: PyTree, numbers: jax.Array) -> tuple[Any, Any, Any]:
            first = jax.tree.map(lambda x: x[:1], (rows, numbers))
            alone, _ = jax.vmap(self._of_one_row, (None, 0, 0))(position, rows, numbers)
            return self._terms(position, rows, numbers), self._terms(position, *first), alone

        # A vague prior's median can hide all that the rows do to each other, but the origin cannot.
        origin, half = jax.tree.map(jnp.zeros_like, start), len(numbers) // 2
        others = jax.tree.map(lambda x: x[np.minimum(np.arange(len(x)), half)], (rows, numbers))
        for middle, spread in ((start, 1e-3), (start, 0.3), (origin, 0.3)):
            position = jax.tree.map(lambda x, s=spread: x + s * rng.normal(size=x.shape), middle)
            with jax.default_matmul_precision("highest"):
                batch, first, alone = jax.device_get(all_ways(position, rows, numbers))
                changed = jax.device_get(all_ways(position, *others)[0].rows)
            for name, values in batch.rows.items():
                # It is the same program, so not even the last bit may depend on other rows.
                is_own = np.array_equal(values[:half], changed[name][:half], equal_nan=True)
                if not (is_own and (middle is origin or _agree(values, alone[name]))):
                    raise self._mixes_rows(name)
            for name, value in batch.prior.items():
                if not _agree(value, first.prior[name]):
                    raise ValueError(
                        f"the site {name!r} depends on the length of the batch, which is not that "
                        "of the data. Count the rows before the model."
                    )
            names = [name for name in names if _agree(batch.values[name], first.values[name])]
        return names

    def _mixes_rows(self, name: str) -> ValueError:
        return ValueError(
            f"the site {name!r} gives a row another term in a batch than alone, but {_NOT_A_SUM} "
            f"{self._plate!r}. Give a factor one term for each row, not their sum. Standardise "
            "features before the model, and check that the shapes do not broadcast across rows."
        )


def _agree(values: Any, others: Any) -> bool:
    """Whether two programs gave the same, but for rounding."""
    values, others = np.asarray(values, float), np.asarray(others, float)
    if values.shape != others.shape:
        return False
    is_finite = np.isfinite(values)
    sizes, gaps = np.abs(values[is_finite]), np.abs(values[is_finite] - others[is_finite])
    return not sizes.size or bool((gaps <= 1e-3 * (sizes.mean() + sizes) + 1e-5).all())
