"""Tries again when storage fails for a moment. Every source's requests go through here."""

import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from jax_sgmc_data.base.failures import describe_error
from jax_sgmc_data.base.log import log

T = TypeVar("T")

WAITS = (0.1, 0.4, 1.6, 4.0)
"""The seconds before each further try, give or take a half."""

# The HTTP clients share no base class with Python's own errors, nor with each other.
_PASSING_TYPES = re.compile(r"Connection|Timeout|Disconnected|Payload|IncompleteRead")
_PASSING_STATUS = (408, 429, 500, 502, 503, 504)
# pyarrow's filesystems give only a text.
_PASSING_TEXT = re.compile(r"NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|HTTP status 50[0234]")


class UnreachableError(ConnectionError):
    """Storage failed in every try. That says nothing about what it holds."""


def retried(name: str, request: Callable[..., T], *arguments: Any) -> T:
    """`request(*arguments)`, for storage that errors call `name`."""
    for wait in (*WAITS, None):
        try:
            return request(*arguments)
        except UnreachableError:
            raise
        except Exception as error:
            if (cause := _passing(error)) is None:
                raise
            if wait is None:
                raise UnreachableError(
                    f"{name} could not be reached in {len(WAITS) + 1} tries. The last gave "
                    f"{describe_error(cause):.300}. Check the connection and the server."
                ) from error
            log.debug("%s is tried again, after %r", name, error)
            time.sleep(wait * random.SystemRandom().uniform(0.5, 1.5))
    raise AssertionError


def _passing(error: BaseException | None) -> BaseException | None:
    """The error or the cause of it that may pass. fsspec reports some of them as a missing file."""
    while error is not None:
        response = getattr(error, "response", None)
        statuses = [getattr(error, "status", None) or getattr(error, "code", None)]
        statuses.append(getattr(response, "status_code", None))
        if isinstance(response, dict):
            statuses.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        if (
            any(_PASSING_TYPES.search(kind.__name__) for kind in type(error).__mro__)
            or any(status in _PASSING_STATUS for status in statuses)
            or _PASSING_TEXT.search(str(error))
        ):
            return error
        error = error.__cause__
    return None
