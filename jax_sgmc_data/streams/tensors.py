"""Other frameworks' tensors as NumPy arrays, which share their memory where they can."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tree

_PLAIN, _TENSOR, _MAPPING, _SEQUENCE = range(4)


def without_tensors(item: Any) -> Any:
    """`item` with an array for each tensor. Anything else stays as it is."""
    return tree.map_structure(_converted, item) if _has_tensor(item) else item


@functools.lru_cache(256)
def _kind(cls: type) -> int:
    if issubclass(cls, Mapping):
        return _MAPPING
    if issubclass(cls, tuple | list):
        return _SEQUENCE
    is_tensor = hasattr(cls, "__dlpack__") or callable(getattr(cls, "numpy", None))
    return _TENSOR if is_tensor and not issubclass(cls, np.ndarray | np.generic) else _PLAIN


def _has_tensor(node: Any) -> bool:
    """Runs on every item of every stream, so it avoids the cost of a full traversal."""
    kind = _kind(type(node))  # type: ignore[arg-type]
    if kind < _MAPPING:
        return kind == _TENSOR
    if kind == _MAPPING:
        node = node.values()
    elif type(node) is list and len(node) > 16 and isinstance(node[0], int | float):
        return False
    return any(map(_has_tensor, node))


def _converted(value: Any) -> Any:
    if _kind(type(value)) != _TENSOR:  # type: ignore[arg-type]
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:  # PyTorch knows no NumPy type for it.
            return value.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
        return value.numpy(force=True)
    if isinstance(value, jax.Array):
        return value if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else np.asarray(value)
    if not hasattr(value, "numpy"):
        return np.from_dlpack(value)
    try:
        array = np.asarray(memoryview(value))  # TensorFlow's `numpy()` copies.
        return array.item() if array.dtype == object and not array.ndim else array
    except (BufferError, TypeError, ValueError):
        return value.numpy()
