"""A Hugging Face dataset, read from its Arrow table, with images and text decoded."""

import copy
import dataclasses
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base import fingerprints
from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import describe, native
from jax_sgmc_data.base.masks import add_mask
from jax_sgmc_data.base.padding import check_lengths
from jax_sgmc_data.sources.arrow import ArrowColumn, ArrowRows, MaskColumn, is_list, is_text
from jax_sgmc_data.sources.columns import Column, Columns, Member
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import FIRST_ROWS_FROM_PYTHON

# Each call rewrites the tokenizer's settings. It spreads a batch over the cores by itself.
_one_at_a_time = threading.Lock()


def huggingface_table(
    dataset: Any, columns: Any, tokenizer: Any, pad_to: Any, pad_value: Any, truncate: bool
) -> Columns:
    """The body of `from_huggingface`."""
    _check_dataset(dataset)
    names = _column_names(dataset, columns)
    selection = _selection(dataset)
    builder = _Builder(selection, pad_to, pad_value, truncate)
    arrays = {name: dataset.data.column(name) for name in names}
    texts = [name for name in names if is_text(arrays[name].type)] if tokenizer is not None else []
    tree = builder.fields({n: arrays[n] for n in names if n not in texts}, dataset.features, "")
    if tokenizer is not None:
        if len(texts) not in ((1,) if columns is None else (1, 2)):
            raise ValueError(
                f"the tokenizer needs one column of text, but the dataset gives {texts}. Name one "
                "in columns=, or two for a pair."
            )
        tokens = builder.tokens({name: arrays[name] for name in texts}, tokenizer)
        for key in tokens.fields:
            _add(tree, key, TokenColumn(tokens, key), "the tokenizer")
    builder.check_all_used()
    fingerprint = fingerprints.plain(len(dataset))
    if selection is not None:
        fingerprint = fingerprints.then(fingerprint, fingerprints.select(selection))
    table = _HuggingFaceTable(tree, fingerprint)
    # It is what the package's own caches go by.
    table.made_from = dataset._fingerprint, tokenizer, pad_value, truncate  # noqa: SLF001
    return table


class _HuggingFaceTable(Columns):
    made_from: Any

    def witness(self) -> Any:
        return self.made_from


@dataclasses.dataclass
class _Builder:
    """Makes columns, and notes which of them `pad_to` and `pad_value` reached."""

    selection: np.ndarray | None
    pad_to: Any
    pad_value: Any
    truncate: bool
    padded: list[str] = dataclasses.field(default_factory=list)

    def fields(self, arrays: Mapping[str, Any], features: Any, prefix: str) -> dict[str, Any]:
        import datasets
        import pyarrow as pa

        tree: dict[str, Any] = {}
        masks = {}
        for key, array in arrays.items():
            path, feature = prefix + key, features[key]
            if isinstance(feature, datasets.Image):
                tree[key] = _ImageColumn(self._rows(path, array), datasets.Image(mode=feature.mode))
            elif pa.types.is_struct(array.type):
                if not isinstance(feature, Mapping):
                    raise ValueError(
                        f"column {path!r} holds {type(feature).__name__}, which cannot be decoded "
                        "here. Leave it out with columns=, or convert it with dataset.map."
                    )
                members = dict(zip([x.name for x in array.type], array.flatten(), strict=True))
                tree[key] = self.fields(members, feature, f"{path}.")
            elif is_text(array.type):
                raise ValueError(
                    f"column {path!r} holds strings, which JAX cannot. Leave it out with columns=, "
                    "or number its classes with dataset.class_encode_column. For text, pass "
                    "tokenizer=" + (" and use dataset.flatten()." if prefix else ".")
                )
            else:
                rows = self._rows(path, array)
                length = self._length(path) if self._may_pad(path, rows.type, feature) else None
                value = _for_column(self.pad_value, path, 0)
                tree[key] = ArrowColumn(rows, length, value, self.truncate)
                if length is not None:
                    masks[key] = MaskColumn(rows, length)
        for key, mask in masks.items():
            add_mask(tree, key, mask, "padding")
        return tree

    def tokens(self, arrays: Mapping[str, Any], tokenizer: Any) -> "Tokens":
        lengths = {length for name in arrays if (length := self._length(name))}
        if len(lengths) != 1:
            raise ValueError(
                f"the tokenizer needs one length for {list(arrays)}, but pad_to is "
                f"{self.pad_to!r}. Pass one, such as pad_to=128."
            )
        texts = [self._rows(name, array) for name, array in arrays.items()]
        return Tokens(texts, tokenizer, lengths.pop(), self.truncate)

    def check_all_used(self) -> None:
        for option, value in (("pad_to", self.pad_to), ("pad_value", self.pad_value)):
            if isinstance(value, Mapping) and (
                unused := [n for n in value if n not in self.padded]
            ):
                raise ValueError(
                    f"{option} names {unused}, but the padded columns are {self.padded}. Name only "
                    "columns of lists or text, and a member of a dict as 'column.member'."
                )

    def _rows(self, path: str, array: Any) -> ArrowRows:
        return ArrowRows(f"column {path!r}", array, self.selection)

    def _may_pad(self, path: str, kind: Any, feature: Any) -> bool:
        """One length for all columns leaves alone those whose feature fixes theirs."""
        fixed = hasattr(kind, "list_size") or getattr(feature, "shape", [None])[0] is not None
        return is_list(kind) and (isinstance(self.pad_to, Mapping) or not fixed)

    def _length(self, path: str) -> int | None:
        length = _for_column(self.pad_to, path, None)
        if length is None:
            return None
        self.padded.append(path)
        return whole_number("pad_to", length)


class _ImageColumn(Column):
    first_rows = FIRST_ROWS_FROM_PYTHON

    def __init__(self, rows: ArrowRows, feature: Any) -> None:
        self.name, self.length, self._rows, self._feature = rows.name, rows.length, rows, feature
        first = self._decode(rows.take(np.zeros(1, np.int64))[0].as_py(), 0)
        self.spec = jax.ShapeDtypeStruct(first.shape, native(first.dtype))

    def take(self, indices: np.ndarray) -> np.ndarray:
        images = np.empty((len(indices), *self.spec.shape), self.spec.dtype)
        for i, stored in enumerate(self._rows.take(indices).to_pylist()):
            image = self._decode(stored, indices[i])
            if (image.shape, native(image.dtype)) != (self.spec.shape, self.spec.dtype):
                raise ValueError(
                    f"{self.name} holds an image of {describe(image)} in row {indices[i]}, but "
                    f"{describe(self.spec)} in row 0. Resize them with dataset.map, or give them "
                    "one mode with dataset.cast_column(name, datasets.Image(mode='RGB'))."
                )
            images[i] = image
        return images

    def is_cheap_to_scan(self) -> bool:
        return False

    def _decode(self, stored: dict[str, Any], index: int) -> np.ndarray:
        try:
            return np.asarray(self._feature.decode_example(stored))
        except Exception as error:
            error.add_note(f"in {self.name}, on row {index}")
            raise


def _check_dataset(dataset: Any) -> None:
    datasets = import_extra("datasets", "huggingface", "from_huggingface")
    if isinstance(dataset, datasets.IterableDataset | datasets.IterableDatasetDict):
        raise TypeError(
            "from_huggingface needs random access, but got a streaming dataset. Load it without "
            "streaming=True, or read it with jsd.streams.from_iterable."
        )
    if isinstance(dataset, datasets.DatasetDict):
        raise TypeError(
            f"from_huggingface takes one split, but got a DatasetDict of {list(dataset)}. Pass "
            f"one, such as dataset[{next(iter(dataset), 'train')!r}]."
        )
    if not isinstance(dataset, datasets.Dataset):
        raise TypeError(
            f"from_huggingface takes a datasets.Dataset, but got a {type(dataset).__name__}. Load "
            "one with datasets.load_dataset(name, split='train')."
        )
    if dataset.format["type"] == "custom":
        raise ValueError(
            "the dataset has a transform, which reading its Arrow table would skip. Run it row by "
            "row with from_indexable(dataset), or remove it with dataset.with_format(None)."
        )
    if "dtype" in dataset.format["format_kwargs"]:
        raise ValueError(
            "the dataset's format sets a dtype, which reading its Arrow table would skip. Remove "
            "it with dataset.with_format(None), and use astype on the result."
        )
    if not len(dataset):
        raise ValueError("the dataset has 0 rows, but one is needed to learn the shapes.")


def _column_names(dataset: Any, columns: Any) -> list[str]:
    if columns is None:
        shown = dataset.format
        return list(dataset.column_names if shown["output_all_columns"] else shown["columns"])
    if isinstance(columns, str) or not isinstance(columns, Sequence):
        raise TypeError(f"columns must be a list of names, but is {columns!r}.")
    for name in columns:
        if name not in dataset.column_names:
            raise ValueError(f"there is no column {name!r}. The names are {dataset.column_names}.")
    return list(columns)


def _selection(dataset: Any) -> np.ndarray | None:
    """The rows of `dataset.data` that select, shuffle and filter have left, if they keep a list.

    `datasets` has no accessor for that list, and reading through it slices the table once for
    each row. But `select` writes it to a file on request.
    """
    import datasets
    import pyarrow as pa

    if dataset.list_indexes():  # Search indexes forbid `select`.
        dataset = copy.deepcopy(dataset)
        for name in dataset.list_indexes():
            dataset.drop_index(name)
    # Without a list, a range of rows is a slice of the table. To show that, it takes two rows.
    probe = dataset if len(dataset.data) > 1 else datasets.concatenate_datasets([dataset] * 2)
    if len(probe.select(range(1)).data) == 1:
        return None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "indices.arrow")
        # The first row comes twice, since a mere range would not be written.
        dataset.select([0, *range(len(dataset))], indices_cache_file_name=path, new_fingerprint="0")
        with pa.OSFile(path) as file:
            return pa.ipc.open_stream(file).read_all().column(0).to_numpy()[1:].astype(np.int64)


def _for_column(option: Any, path: str, default: Any) -> Any:
    return option.get(path, default) if isinstance(option, Mapping) else option


def _add(tree: dict[str, Any], key: str, column: Column, maker: str) -> None:
    if key in tree:
        raise ValueError(
            f"{maker} makes a field {key!r}, but the dataset has a column of that name. Leave it "
            "out with columns=, or use dataset.rename_column."
        )
    tree[key] = column


class Tokens:
    """One column of text, or a pair, tokenised with one call for many rows."""

    decoded_bytes = 0

    def __init__(
        self, texts: Sequence[ArrowRows], tokenizer: Any, pad_to: int, truncate: bool
    ) -> None:
        if not callable(tokenizer):
            raise TypeError(
                f"tokenizer must be a tokenizer of transformers, but has type "
                f"{type(tokenizer).__name__}. Load one with AutoTokenizer.from_pretrained(name), "
                "or wrap yours in PreTrainedTokenizerFast(tokenizer_object=)."
            )
        self.name = "the tokenised " + " with ".join(text.name for text in texts)
        self.length, self.pad_to = texts[0].length, pad_to
        self._texts, self._truncate = texts, truncate
        # The caller's own calls would change its settings in the middle of ours.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.fields = list(self._encode(np.zeros(1, np.int64)))

    def gather(self, indices: np.ndarray, reading: Reading) -> dict[str, np.ndarray]:
        """Each of `fields` for the rows at `indices`."""
        found = self._encode(indices) if len(indices) else {key: [] for key in self.fields}
        return {
            key: np.array(found[key], np.int32).reshape(len(indices), self.pad_to)
            for key in self.fields
        }

    def _encode(self, indices: np.ndarray) -> Any:
        texts = [text.take(indices).to_pylist() for text in self._texts]
        with _one_at_a_time:
            found = self._tokenizer(
                *texts, padding="max_length", max_length=self.pad_to, truncation=self._truncate
            )
        lengths = np.fromiter(map(len, found["input_ids"]), np.int64)
        if self._truncate and lengths.max() > self.pad_to:
            raise ValueError(
                f"pad_to is {self.pad_to}, which leaves no room beside the tokenizer's special "
                "tokens. Raise it."
            )
        check_lengths(self.name, lengths, self.pad_to, indices)
        return found


class TokenColumn(Member):
    """One of the fields of `Tokens`."""

    first_rows = FIRST_ROWS_FROM_PYTHON

    def __init__(self, tokens: Tokens, key: str) -> None:
        self.name = f"field {key!r}"
        self.length = tokens.length
        self.storage = tokens
        self._key = key
        self.spec = jax.ShapeDtypeStruct((tokens.pad_to,), np.int32)

    def extract(self, rows: dict[str, np.ndarray]) -> np.ndarray:
        return rows[self._key]

    def is_cheap_to_scan(self) -> bool:
        return False
