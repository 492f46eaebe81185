"""The convention that a boolean field `<name>_mask` says which values of `<name>` are real."""

from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import PyTree, field_path


def mask_name(name: Any) -> str:
    return f"{name}_mask"


def masks_of(spec: PyTree) -> dict[int, int]:
    """For the number of each field that has a mask, the number of that mask.

    A mask has the shape of its field, or of the field's first axes.
    """
    fields = jax.tree.leaves_with_path(spec)
    numbers = {field_path(path): number for number, (path, _) in enumerate(fields)}
    found = {
        n: numbers[mask_name(name)] for name, n in numbers.items() if mask_name(name) in numbers
    }

    def fits(field: Any, mask: Any) -> bool:
        return mask.dtype == bool and field.shape[: mask.ndim] == mask.shape

    return {n: mask for n, mask in found.items() if fits(fields[n][1], fields[mask][1])}


def spread_over(mask: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A mask with an entry for each of its `values`."""
    return np.broadcast_to(np.expand_dims(mask, tuple(range(mask.ndim, values.ndim))), values.shape)
