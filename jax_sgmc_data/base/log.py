"""The library's debug log."""

import logging

# A child of absl's logger follows its verbosity. Importing `absl.logging` would define flags.
log = logging.getLogger("absl.jax_sgmc_data")
