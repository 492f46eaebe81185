"""The command line: `inspect`, `bench` and `convert`."""

from jax_sgmc_data.cli.program import main

__all__ = ["main"]
