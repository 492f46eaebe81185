"""Batches and posteriors for NumPyro's models. It needs the extra `numpyro`."""

from jax_sgmc_data.inference.numpyro_models import posterior
from jax_sgmc_data.inference.plates import subsample

__all__ = ["posterior", "subsample"]
