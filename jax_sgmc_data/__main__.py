"""Runs `python -m jax_sgmc_data`."""

import sys

from jax_sgmc_data.cli import main

if __name__ == "__main__":
    sys.exit(main())
