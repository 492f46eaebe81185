"""Stacks items into a batch, and pads those of different lengths."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tree

from jax_sgmc_data.base import padding
from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.fields import PyTree, field_name, fill_value
from jax_sgmc_data.base.foreign import check_nothing_masked, without_gaps
from jax_sgmc_data.base.masks import add_mask
from jax_sgmc_data.sources.arrays import is_list_of_values

Path = tuple[Any, ...]


def collate(
    items: Iterable[PyTree],
    pad: bool | Sequence[str] = False,
    *,
    pad_to: int | Sequence[int] | Mapping[str, Any] | None = None,
    pad_value: float | str | Mapping[str, float | str] = 0,
    pad_side: str = "right",
    pad_axis: int | None = 0,
    truncate: bool = False,
) -> PyTree:
    """One batch of NumPy arrays from items of the same nested structure.

    A padded field `x` of a dict comes with a boolean field `x_mask`. Any other padded field becomes
    the pair `(values, mask)`. A mask has the batch's axis and the padded axes.

    Args:
        items: Numbers, arrays and lists of numbers, in any dicts and tuples.
        pad: True pads every field that has `pad_axis`. Or the names of some, such as `["a/b"]`.
        pad_to: The length, one for each axis, or a dict of those by name. It implies `pad`. By
            default, the longest of these items.
        pad_value: What fills a field up, or a dict of that by name. `"edge"` repeats the item's
            nearest value, which keeps a masked `log` or division from making a gradient NaN.
        pad_side: Where the padding goes: `"right"` or `"left"`.
        pad_axis: The axis of an item to pad, or None for all.
        truncate: Whether to cut the end off what is longer than `pad_to`, which is otherwise an
            error.

    >>> batch = collate([{"x": [1, 0], "y": 5}, {"x": [3], "y": 6}], pad=True)
    >>> batch["x"].tolist(), batch["x_mask"].tolist(), batch["y"].tolist()
    ([[1, 0], [3, 0]], [[True, True], [True, False]], [5, 6])
    """
    if isinstance(items, Mapping):
        raise TypeError("collate takes a list of items, but got a dict. Pass [item] for one item.")
    return Collator(pad, pad_to, pad_value, pad_side, pad_axis, truncate)(list(items))


@dataclasses.dataclass(frozen=True)
class _Padded:
    values: np.ndarray
    mask: np.ndarray


@dataclasses.dataclass(frozen=True)
class Collator:
    """The options of `collate`, checked once."""

    pad: Any = False
    pad_to: Any = None
    pad_value: Any = 0
    pad_side: str = "right"
    pad_axis: int | None = 0
    truncate: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.pad, bool | list | tuple):
            raise TypeError(
                f"pad must be True, False or a list of field names, but is {self.pad!r}. Pass a "
                "length as pad_to."
            )
        if self.pad_side not in ("left", "right"):
            raise ValueError(f"pad_side must be 'left' or 'right', but is {self.pad_side!r}.")
        if self.pad_axis is not None:
            whole_number("pad_axis", self.pad_axis, -64, 64)
        for sizes in self.pad_to.values() if isinstance(self.pad_to, Mapping) else [self.pad_to]:
            for size in [] if sizes is None else tree.flatten(sizes):
                whole_number("pad_to", size)

    def __call__(self, items: Sequence[PyTree], real: int | None = None) -> PyTree:
        """The batch. The masks of the items after the first `real` are false."""
        if not items:
            raise ValueError("collate got no items, but needs one to learn the fields.")
        skeleton, fields = columns(items)
        for path, values in fields.items():
            _check_no_gaps(path, values)
        padded = self.padded_paths(fields)
        stacked = [
            self._padded(path, values, real) if path in padded else _stacked(path, values)
            for path, values in fields.items()
        ]
        batch = tree.unflatten_as(skeleton, stacked)
        return tree.traverse(_with_masks, batch) if padded else batch

    def padded_paths(self, fields: Mapping[Path, Sequence[Any]]) -> list[Path]:
        """Which of `fields` are to be padded."""
        if not self.pad and self.pad_to is None:
            return []
        paths = {option_name(path): path for path in fields}
        for option in ("pad", "pad_to", "pad_value"):
            names = getattr(self, option)
            if isinstance(names, Mapping if option != "pad" else list | tuple) and (
                unknown := [name for name in names if str(name) not in paths]
            ):
                raise ValueError(f"{option} names {unknown}, but the fields are {list(paths)}.")
        named = [] if isinstance(self.pad, bool) else list(self.pad)
        named += list(self.pad_to) if isinstance(self.pad_to, Mapping) else []
        chosen = [paths[str(name)] for name in named]
        if self.pad is True or not named:
            chosen += [path for path, values in fields.items() if self._has_axis(path, values[0])]
        return chosen

    def _has_axis(self, path: Path, value: Any) -> bool:
        ndim = 0 if is_nothing(value) else _array(path, value).ndim
        return -ndim <= (self.pad_axis or 0) < ndim

    def _padded(self, path: Path, values: Sequence[Any], real: int | None) -> _Padded:
        name, arrays = field_name(path), [_array(path, value) for value in values]
        ndim = max(array.ndim for array in arrays)
        if not all(self._has_axis(path, array) for array in arrays):
            raise ValueError(
                f"{name} has no axis {self.pad_axis or 0} to pad. Leave it out of pad."
            )
        axes = list(range(ndim)) if self.pad_axis is None else [self.pad_axis % ndim]
        others = [axis for axis in range(ndim) if axis not in axes]
        model = next(x for x in arrays if x.ndim == ndim)
        rest = [model.shape[axis] for axis in others]
        for i, array in enumerate(arrays):
            if array.shape == (0,) and ndim > 1:  # An empty list shows only one of its axes.
                arrays[i] = np.empty([0 if a in axes else model.shape[a] for a in range(ndim)])
            elif array.ndim != ndim or [array.shape[axis] for axis in others] != rest:
                raise ValueError(
                    f"{name} has the shapes {model.shape} and {array.shape}, which padding on axis "
                    f"{axes} cannot make equal. With pad_axis=None, all axes are padded."
                )
        lengths = np.array([array.shape for array in arrays])[:, axes]
        sizes = self._sizes(path, lengths)
        value = _for_field(self.pad_value, path, 0)
        dtype, left = joined_type(values, arrays, value), self.pad_side == "left"
        if padding.is_edge(value) and not lengths.all():
            raise ValueError(
                f"{name} is empty in item {lengths.all(axis=1).argmin()}, so it has no edge to "
                "repeat. Filter such items out, or pass a number as pad_value."
            )
        if axes[0]:
            arrays = [np.moveaxis(array, axes[0], 0) for array in arrays]
        flat = [x.reshape(n, *rest) for x, n in zip(arrays, lengths.prod(1).tolist(), strict=True)]
        joined = np.concatenate(flat, dtype=dtype, casting="unsafe")
        result = padding.pad(joined, lengths, sizes, fill_value(name, value, dtype), left)
        mask = padding.length_mask(lengths, sizes, left)
        mask[len(mask) if real is None else real :] = False
        return _Padded(np.ascontiguousarray(np.moveaxis(result, 1, axes[0] + 1)), mask)

    def _sizes(self, path: Path, lengths: np.ndarray) -> list[int]:
        wanted, count = _for_field(self.pad_to, path, None), lengths.shape[1]
        if wanted is None:
            return lengths.max(axis=0).tolist()
        sizes = list(wanted) if isinstance(wanted, Sequence) else [wanted] * count
        if len(sizes) != count:
            raise ValueError(
                f"pad_to has {len(sizes)} length(s), but {field_name(path)} is padded on {count} "
                "axis or axes. Give one for each; with pad_axis=None, all axes are padded."
            )
        for own, size in () if self.truncate else zip(lengths.T, sizes, strict=True):
            padding.check_lengths(field_name(path), own, size, np.arange(len(own)))
        return sizes


def _check_no_gaps(path: Path, values: Sequence[Any]) -> None:
    if hasattr(values[0], "null_count"):
        for value in values:
            without_gaps(field_name(path), value)
    elif not isinstance(values[0], list):  # Walking through lists of numbers would be slow.
        check_nothing_masked(field_name(path), values)


def _for_field(option: Any, path: Path, default: Any) -> Any:
    if not isinstance(option, Mapping):
        return option
    return {str(name): value for name, value in option.items()}.get(option_name(path), default)


def _array(path: Path, value: Any) -> np.ndarray:
    try:
        return exact_array(value)
    except ValueError as error:
        raise ValueError(
            f"{field_name(path)} holds lists of different lengths within one item. Make an array "
            "of it first, for example with collate(lists, pad=True)."
        ) from error


def _stacked(path: Path, values: Sequence[Any]) -> Any:
    if isinstance(values[0], str | bytes):
        return np.array(values, object)  # NumPy's own strings lose their trailing zeros.
    if all(map(is_nothing, values)):
        return values[0]
    try:
        stacked = exact_array(values)
    except (TypeError, ValueError):  # Also for scalar tensors of some types.
        arrays = [_array(path, value) for value in values]
        for i, array in enumerate(arrays):
            if array.shape != arrays[0].shape:
                raise ValueError(
                    f"{field_name(path)} has shape {arrays[0].shape} in item 0, but {array.shape} "
                    f"in item {i}. Pass pad=True to pad it, with a mask."
                ) from None
        stacked = np.stack(arrays)
    if stacked.dtype.kind in "OSU" and not isinstance(values[0], list | np.ndarray):
        kinds = sorted({type(value).__name__ for value in values})
        raise TypeError(
            f"{field_name(path)} holds {' and '.join(kinds)}, which make no array of numbers. "
            "Convert it with map(), or give batch() a collate function of your own."
        )
    return stacked


def _with_masks(node: Any) -> Any:
    if isinstance(node, _Padded):
        return node.values, node.mask
    if not isinstance(node, Mapping) or not any(isinstance(x, _Padded) for x in node.values()):
        return None
    fields = {
        k: x.values if isinstance(x, _Padded) else tree.traverse(_with_masks, x)
        for k, x in node.items()
    }
    for key, value in node.items():
        if isinstance(value, _Padded):
            add_mask(fields, key, value.mask, "padding")
    return fields


def columns(items: Sequence[Any]) -> tuple[Any, dict[Path, Sequence[Any]]]:
    """The items' structure, for `tree.unflatten_as`, and each field's values by its path."""
    skeleton = tree.traverse(_as_leaf, items[0])
    found: dict[Path, Sequence[Any]] = {(): items}
    checked = set()
    paths = [path for path, _ in tree.flatten_with_path(skeleton)]
    for path in paths:
        for depth, key in enumerate(path):
            parent = path[:depth]
            if parent not in checked:
                _check_alike(parent, found[parent])
                checked.add(parent)
            if (child := (*parent, key)) not in found:
                named = isinstance(key, str) and not isinstance(found[parent][0], Mapping)
                get = operator.attrgetter(key) if named else operator.itemgetter(key)
                found[child] = list(map(get, found[parent]))
    return skeleton, {path: found[path] for path in paths}


def option_name(path: Path) -> str:
    """How options refer to the field at `path`."""
    return "/".join(map(str, path))


def joined_type(values: Sequence[Any], arrays: Sequence[np.ndarray], default: Any) -> np.dtype:
    """The type for all `arrays` of `values`. An empty list, which NumPy makes float, has none."""
    pairs = zip(values, arrays, strict=True)
    types = {array.dtype for value, array in pairs if array.size or type(value) is not list}
    joined = np.result_type(*types) if types else np.asarray(default).dtype
    if joined.kind == "f" and types and all(dtype.kind in "biu" for dtype in types):
        return _unsigned(min(int(array.min(initial=0)) for array in arrays))
    return joined


def exact_array(value: Any) -> np.ndarray:
    """`np.asarray`, which alone would round a mix of small integers and those from 2**63 on."""
    array = np.asarray(value)
    if array is value or array.dtype != np.float64 or not array.max(initial=0) >= 2**53:
        return array
    objects = np.array(value, object)
    if not all(isinstance(x, int | np.integer) for x in objects.flat):
        return array
    return objects.astype(_unsigned(objects.min()))


def _unsigned(least: int) -> np.dtype:
    if least < 0:
        raise OverflowError(
            f"a field holds {least} and unsigned 64-bit integers, which no one type can. Convert "
            "it with map()."
        )
    return np.dtype(np.uint64)


def is_nothing(value: Any) -> bool:
    """Whether it stands where fields could be, but has none."""
    return value is None or (isinstance(value, (dict, tuple)) and not value)


def _as_leaf(node: Any) -> Any:
    if is_list_of_values(node) or is_nothing(node):
        return 0
    if type(node) is not dict and isinstance(node, Mapping):  # JAX knows few kinds of mapping.
        return tree.traverse(_as_leaf, dict(node))
    return None


def _check_alike(path: Path, nodes: Sequence[Any]) -> None:
    first = nodes[0]
    # The built-in types come first, since they are much faster to ask for.
    if isinstance(first, (dict, Mapping)):
        keys = first.keys()
        odd = (x for x in nodes if not isinstance(x, (dict, Mapping)) or x.keys() != keys)
    elif isinstance(first, (tuple, list)):
        odd = (x for x in nodes if not isinstance(x, (tuple, list)) or len(x) != len(first))
    else:
        odd = (x for x in nodes if type(x) is not type(first))
    for other in odd:
        raise ValueError(
            f"{field_name(path)} is {_outline(first)} in one item, but {_outline(other)} in "
            "another. Give all items the same fields with map(), and np.stack a list of arrays "
            "that is one field."
        )


def _outline(node: Any) -> str:
    if isinstance(node, Mapping):
        return f"a dict of {list(node)}"
    return f"a {type(node).__name__}" + (f" of {len(node)}" if tree.is_nested(node) else "")
