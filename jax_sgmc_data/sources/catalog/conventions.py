"""How anndata, 10x, loom, MATLAB, netCDF and PyTables lay out what they store, in HDF5 or Zarr."""

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

MATLAB_GROUPS = ("#refs#", "#subsystem#")
SPARSE_PARTS = ("data", "indices", "indptr")
LABELS_GROUP = "__categories"
"""Where anndata 0.7 and `convert` keep the labels that an attribute of some codes points to."""

# The dimensions of what lies at or under these names. A third axis has no name.
_ANNDATA = {
    **dict.fromkeys(["X", "layers"], ("obs", "var")),
    **dict.fromkeys(["obs", "obsm"], ("obs",)),
    **dict.fromkeys(["var", "varm", "varp"], ("var",)),
    "obsp": ("obs", "obs"),
    "uns": ("uns",),
}
_LOOM = {
    **dict.fromkeys(["matrix", "layers"], ("gene", "cell")),
    **{"row_attrs": ("gene",), "col_attrs": ("cell", "cell")},
    **dict.fromkeys(["row_graphs", "col_graphs"], ("edge",)),
}


class Tree(Protocol):
    """Groups and arrays, by their paths from the root."""

    def shape(self, path: str) -> tuple[int, ...] | None:
        """That of an array. None for anything else."""

    def attrs(self, path: str) -> Mapping[str, Any]:
        """The attributes of a group or array. What does not exist has none."""

    def children(self, path: str) -> list[str]:
        """The names in a group."""

    def read(self, path: str) -> np.ndarray:
        """All of an array."""

    def scales(self, path: str) -> list[str | None]:
        """For each named axis of an array, the path that its coordinates would have."""

    def target(self, reference: Any) -> str | None:
        """The path that an attribute points to, if it is a reference."""


class SparseLayout(NamedTuple):
    """A sparse matrix's shape, and the axis along which its entries are kept together."""

    shape: tuple[int, ...]
    axis: int


def absolute(base: str, name: str) -> str:
    """The path from the root that `name` stands for in the group `base`."""
    return "/" + posixpath.normpath(posixpath.join(base, name)).lstrip("/")


def text(attrs: Mapping[str, Any], name: str) -> str:
    """An attribute as a string, which is empty if there is none."""
    value = attrs.get(name, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def encoding(tree: Tree, path: str) -> str:
    """What anndata calls the node at a path."""
    return text(tree.attrs(path), "encoding-type")


def is_matlab(tree: Tree, path: str) -> bool:
    return "MATLAB_class" in tree.attrs(path)


def is_pandas(tree: Tree, path: str) -> bool:
    """Whether an array is part of a data frame that pandas stored."""
    return "pandas_type" in tree.attrs(posixpath.dirname(path))


def is_loom(tree: Tree, path: str) -> bool:
    is_matrix = tree.shape(absolute(path, "matrix")) is not None
    return is_matrix and {"row_attrs", "col_attrs"} <= {*tree.children(path)}


def is_10x(tree: Tree, path: str) -> bool:
    return all(tree.shape(f"{path}/{name}") for name in ("barcodes", "shape", *SPARSE_PARTS))


def sparse_layout(tree: Tree, path: str) -> SparseLayout | None:
    """The layout of a group that is a sparse matrix of anndata or 10x."""
    attrs = tree.attrs(path)
    kind = text(attrs, "encoding-type").removesuffix("_matrix") or text(attrs, "h5sparse_format")
    if kind in ("csr", "csc"):
        shape = attrs.get("shape", attrs.get("h5sparse_shape", ()))
        return SparseLayout(tuple(map(int, shape)), int(kind == "csc"))
    if not kind and is_10x(tree, path):
        # 10x stores genes by cells, column by column. Everyone reads that as cells by genes.
        return SparseLayout(tuple(map(int, tree.read(f"{path}/shape")[::-1])), 0)
    return None


def is_bookkeeping(tree: Tree, path: str) -> bool:
    """Whether a node belongs to the writer and not to the user."""
    attrs, (parent, name) = tree.attrs(path), posixpath.split(path)
    return (
        name in (*MATLAB_GROUPS, LABELS_GROUP)
        or text(attrs, "CLASS") == "TINDEX"
        or text(attrs, "NAME").startswith("This is a netCDF dimension but not")
        or (name == "categories" and encoding(tree, parent) == "categorical")
    )


def dimensions(tree: Tree, path: str, count: int) -> list[str | None]:
    """The names of the `count` axes of an array or a sparse matrix, where they have any."""
    names = [scale and posixpath.basename(scale) for scale in tree.scales(path)]
    while not any(names) and path != "/":
        path, name = posixpath.split(path)
        if name in _ANNDATA and encoding(tree, path) in ("anndata", "raw"):
            names = list(_ANNDATA[name])
        elif name in _LOOM and is_loom(tree, path):
            names = list(_LOOM[name])
    return (names + [None] * count)[:count]


def values(tree: Tree, path: str) -> np.ndarray:
    """All of an array of anndata's, some of which are groups. Missing text is None."""
    kind = encoding(tree, path)
    if kind == "categorical":
        return values(tree, f"{path}/categories")[tree.read(f"{path}/codes")]
    if not kind.startswith("nullable"):
        return tree.read(path)
    return np.where(
        tree.read(f"{path}/mask"), np.array(None), tree.read(f"{path}/values").astype(object)
    )
