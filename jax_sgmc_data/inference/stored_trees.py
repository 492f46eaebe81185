"""A pytree as JSON and plain NumPy arrays, so that storing one needs no pickle.

A tree's *outline* names its containers and the type of each array. Reading an outline imports
nothing and runs none of the user's code, so it cannot build the user's classes. Their children come
back in plain containers, under the same names and in the same order.
"""

import collections
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from jax_sgmc_data.base.fields import PyTree, field_path
from jax_sgmc_data.loaders.placement import to_host

Outline = dict[str, Any] | None


class Leaf(NamedTuple):
    """One array of a tree. A typed key counts as its words, and `key` names its generator."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    key: str | None

    def __str__(self) -> str:
        return f"{f'{self.key} keys of ' if self.key else ''}{self.dtype}{list(self.shape)}"

    @property
    def stored_dtype(self) -> np.dtype:
        """The type in a file. NumPy's format has no name for bfloat16 and its kin."""
        known = self.dtype.isbuiltin == 1
        return (self.dtype if known else np.dtype(f"u{self.dtype.itemsize}")).newbyteorder("<")


def is_key(x: Any) -> bool:
    """Whether `x` holds typed random keys."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def plain(tree: PyTree) -> PyTree:
    """`tree` with the words of each typed key in its place."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def plain_leaves(tree: PyTree) -> list[np.ndarray]:
    """The arrays of `plain(tree)` in NumPy. All processes that hold a part must call this."""
    return [to_host(x) for x in jax.tree.leaves(plain(tree))]


def map_plain(fn: Callable[..., jax.Array], tree: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map`, in which `fn` gets and gives the words of the typed keys of `tree`."""

    def apply(x: jax.Array, *others: Any) -> jax.Array:
        result = fn(plain(x), *others)
        return (
            jax.random.wrap_key_data(result, impl=jax.random.key_impl(x)) if is_key(x) else result
        )

    return jax.tree.map(apply, tree, *rest)


def outline_of(tree: PyTree, path: tuple[Any, ...] = ()) -> Outline:
    """The outline of a tree of arrays or, if it has no typed keys, of their specs."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        key = {"key": str(jax.random.key_impl(tree))} if is_key(tree) else {}
        words = plain(tree)
        shape = list(words.shape)
        return {"array": field_path(path), "shape": shape, "dtype": words.dtype.name, **key}
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    keys = [key for (key,), _ in found]
    children = [outline_of(child, path + key) for key, child in found]
    return {**_container(tree, keys), "children": children}


def leaves_of(outline: Outline) -> list[Leaf]:
    """The arrays of an outline, in the order of `jax.tree.leaves`."""
    if outline is None:
        return []
    if "array" in outline:
        shape, dtype = tuple(outline["shape"]), jnp.dtype(outline["dtype"])
        return [Leaf(outline["array"], shape, dtype, outline.get("key"))]
    return [leaf for child in outline["children"] for leaf in leaves_of(child)]


def rebuild(outline: Outline, arrays: Iterator[Any]) -> PyTree:
    """The tree with this outline that holds the next of `arrays`."""
    if outline is None:
        return None
    if "array" in outline:
        return next(arrays)
    children = [rebuild(child, arrays) for child in outline["children"]]
    match outline["container"]:
        case "list":
            return children
        case "tuple":
            return tuple(children)
        case "dict":
            return dict(zip(outline["keys"], children, strict=True))
        case "ordered dict":
            return collections.OrderedDict(zip(outline["keys"], children, strict=True))
        case "named tuple":
            return tuple.__new__(_named_tuple(outline["class"], outline["keys"]), children)
    raise ValueError(f"there is no container called {outline['container']!r}")


def with_keys(leaves: Sequence[Leaf], arrays: Sequence[Any]) -> list[Any]:
    """The inverse of `plain`, for a tree's leaves."""
    return [
        jax.random.wrap_key_data(x, impl=leaf.key) if leaf.key else x
        for leaf, x in zip(leaves, arrays, strict=True)
    ]


def _container(node: Any, keys: Sequence[Any]) -> dict[str, Any]:
    kind = type(node)
    if kind in (list, tuple):
        return {"container": kind.__name__}
    if all(isinstance(key, GetAttrKey) for key in keys) and not isinstance(node, dict):
        name = f"{kind.__module__}:{kind.__name__}"
        return {"container": "named tuple", "class": name, "keys": [key.name for key in keys]}
    if all(isinstance(key, DictKey) for key in keys):
        simple = all(isinstance(key.key, str | int | float) for key in keys)
        return {
            "container": "dict" if kind is dict and simple else "ordered dict",
            "keys": [key.key if simple else str(key.key) for key in keys],
        }
    return {"container": "tuple"}


def _named_tuple(name: str, fields: list[str]) -> type[tuple[Any, ...]]:
    """The class itself if it is a named tuple that has been imported, as Optax's states are."""
    module, _, name = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == tuple(fields):
        return found  # type: ignore[return-value]
    return _stand_in(name if name.isidentifier() else "Node", tuple(fields))


@functools.cache  # To JAX, trees with two equal classes would differ in structure.
def _stand_in(name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    return collections.namedtuple(name, fields, rename=True)
