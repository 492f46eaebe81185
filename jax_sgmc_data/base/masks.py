"""The convention that a boolean field `<name>_mask` says which values of `<name>` are real."""

from collections.abc import Callable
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


def add_mask(fields: dict[Any, Any], name: Any, mask: Any, maker: str) -> None:
    """Sets `mask` beside the field `name`. `maker` is what asked for it, for the error."""
    if mask_name(name) in fields:
        raise ValueError(
            f"{maker} makes a field {mask_name(name)!r}, but there is a field {mask_name(name)!r} "
            "already. Rename that one, or leave it out."
        )
    fields[mask_name(name)] = mask


def with_masks(tree: PyTree, mask_of: Callable[[Any], Any], maker: str) -> PyTree:
    """`tree`, with `mask_of(field)` beside each field for which that is not None."""

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            if mask_of(node) is not None:
                raise ValueError(
                    f"{maker} adds a field '<name>_mask' beside a field, so its mask needs a name. "
                    "Make it an entry of a dict, as with fields=['a', 'b']."
                )
            return node
        is_field = {name: jax.tree_util.all_leaves([x]) for name, x in node.items()}
        fields = {k: x if is_field[k] else with_masks(x, mask_of, maker) for k, x in node.items()}
        for name, field in node.items():
            if is_field[name] and (mask := mask_of(field)) is not None:
                add_mask(fields, name, mask, maker)
        return fields

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, dict))
