"""Checks of the arguments that users pass."""

import operator
from typing import Any

import numpy as np


def whole_number(name: str, value: Any, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """Returns `value` as an int, or raises an error that names the argument."""
    try:
        number = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an int, but is {value!r}.")
    if not minimum <= number <= maximum:
        bound = f"at least {minimum}" if number < minimum else f"at most {maximum}"
        raise ValueError(f"{name} must be {bound}, but is {number}.")
    return number
