"""Shows the library's debug log."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def debug_logging(enabled: bool) -> Iterator[None]:
    """Sends absl's debug messages to stderr within the block, if `enabled`."""
    with contextlib.ExitStack() as restore:
        if enabled:
            from absl import logging as absl_logging  # Importing it defines global flags.

            logger, handler = absl_logging.get_absl_logger(), logging.StreamHandler()
            handler.setFormatter(absl_logging.PythonFormatter())
            restore.callback(logger.setLevel, logger.level)
            restore.callback(logger.removeHandler, handler)
            restore.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
            logger.propagate = False
        yield
