"""What runs and caches keep of a value, to know it again in another process.

A digest alone would not do. A mode that is found again, or a map that runs on another machine,
differs in its last bits, and is still the same. So structure and integers are kept as a digest, and
each array of floats as a *sketch*: a few random projections of each column. The distance between
two sketches estimates the distance between the arrays.

How these numbers are made is part of the formats of runs and caches.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

_PROJECTIONS = 4
_BUCKETS = 256
_MOST_COLUMNS = 1024
# An array of no more values is kept as it is, so that an error can show it.
_FEW = 8
# A plain array is taken as rows of this many values, all on one scale.
_LINE = 64
# The values that are worked on at once, which stay in the CPU's caches.
_PIECE_VALUES = 2**16
# Larger values must be equal to count as the same. Else one fill value, such as 1e20, would set the
# scale on which all others are compared.
_HUGE = 1e15


class Sketch(NamedTuple):
    """An array, or a field of many rows, in a few numbers that JSON can hold.

    Attributes:
        name: What errors call it.
        bits: A digest of all its bits.
        strict: A digest of what rounding cannot change: its type, integers, and where NaNs are.
        projections: For each projection, a number for each column. For a few values, those.
        slack: For each column, how far rounding may move one row.
        buckets: A checksum for each of the buckets that the rows are dealt into, in hexadecimal.
        rows: The number of rows.
    """

    name: str
    bits: str
    strict: str
    projections: list[list[float]]
    slack: list[float]
    buckets: str = ""
    rows: int = 1

    def is_like(self, other: "Sketch") -> bool:
        """Whether the two differ by no more than rounding."""
        if self.bits == other.bits or self.strict != other.strict:
            return self.bits == other.bits
        moved = np.sqrt(np.square(np.subtract(self.projections, other.projections)).mean(axis=0))
        return bool(np.all(moved <= np.multiply(self.slack, math.sqrt(self._changed_rows(other)))))

    def loosened(self) -> "Sketch":
        """A sketch that is like that of any finite floats of its shape."""
        return self._replace(slack=[_HUGE] * len(self.slack))

    def _changed_rows(self, other: "Sketch") -> float:
        """About how many rows differ, so that an edit of a few cannot hide among all the others."""
        ours, theirs = (np.frombuffer(bytes.fromhex(x.buckets), np.uint8) for x in (self, other))
        untouched = np.count_nonzero(ours == theirs) / _BUCKETS
        if untouched < 0.05:
            return self.rows
        return min(max(1, -_BUCKETS * math.log(untouched)), self.rows)


class Likeness(NamedTuple):
    """A function, a pytree or some rows: a digest of its `form`, and a sketch of each array."""

    form: str
    sketches: list[Sketch]

    @classmethod
    def of(cls, form: Iterable[Any], sketches: Iterable[Sketch] = ()) -> Self:
        """`form` holds whatever has a `repr` that is the same in every process."""
        return cls(digest_of(*form), list(sketches))

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        form, sketches = stored
        return cls(form, [Sketch(*sketch) for sketch in sketches])

    @property
    def bits(self) -> str:
        """A digest that makes no allowance for rounding."""
        return digest_of(self.form, *(sketch.bits for sketch in self.sketches))

    def is_like(self, other: "Likeness") -> bool:
        return self.form == other.form and self.first_unlike(other) is None

    def first_unlike(self, other: "Likeness") -> tuple[Sketch, Sketch] | None:
        """The first pair of arrays that differ by more than rounding."""
        pairs = zip(self.sketches, other.sketches, strict=False)
        return next(((ours, theirs) for ours, theirs in pairs if not ours.is_like(theirs)), None)


def digest_of(*parts: Any) -> str:
    """A short name for bytes, arrays, and anything else by its `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        elif not isinstance(part, bytes):
            part = repr(part).encode(errors="backslashreplace")
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.hexdigest()[:20]


def plain_array(value: Any) -> np.ndarray:
    """An array in NumPy, with the words of typed keys."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return np.asarray(value)


def sketch_of(array: np.ndarray, name: str = "") -> Sketch:
    """The sketch of one array. Its values share one scale, since a mode has entries near zero."""
    kind = f"{array.dtype.name}{list(array.shape)}"
    if array.size > _FEW:
        sketcher = Sketcher(name or f"an array of {kind}", kind, array.dtype, _LINE, columns=1)
        lines, rest = np.split(array.reshape(-1), [array.size // _LINE * _LINE])
        sketcher.add(np.arange(len(lines) // _LINE), lines)
        sketcher.add(np.array([len(lines) // _LINE]), np.resize(rest, _LINE))
        return sketcher.sketch()
    name, bits = name or str(array).replace("\n", ""), digest_of(kind, array)
    if not (array.size and jnp.issubdtype(array.dtype, jnp.inexact)):
        return Sketch(name, bits, bits, [], [])
    values = _as_reals(array.reshape(1, -1)).astype(np.float64).T
    wild = _take_out_wild(values)
    slack = _tolerance(array.dtype) * math.sqrt(np.square(values).mean())
    return Sketch(name, bits, digest_of(kind, wild), values.tolist(), [slack])


class Sketcher:
    """Makes the sketch of rows of `width` values, which may come in any order and any portions.

    Args:
        name: What errors call them.
        kind: Their type and shape, in words.
        columns: How many columns get a scale of their own. By default all, up to a limit.
    """

    def __init__(
        self, name: str, kind: str, dtype: np.dtype, width: int, columns: int = _MOST_COLUMNS
    ) -> None:
        self._name, self._kind, self._dtype, self._width = name, kind, dtype, width
        self._is_float = bool(width) and jnp.issubdtype(dtype, jnp.inexact)
        reals = width * (2 if dtype.kind == "c" else 1) * self._is_float
        self._columns = min(columns, reals)
        self._projections = np.zeros((_PROJECTIONS, reals))
        self._squares = np.zeros(reals)
        self._buckets = np.zeros(_BUCKETS, np.uint64)
        self._wild = np.zeros(1, np.uint64)
        self._rows = 0
        # Enough for any row, whether it is hashed by its bytes or widened to float64 first.
        words = width * max(dtype.itemsize, 4)
        self._factors = _scrambled(np.arange(words, dtype=np.uint64) + 2**40) | 1

    def add(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        """Takes in the rows that have these `numbers`."""
        self._rows += len(numbers)
        rows = np.ascontiguousarray(rows).reshape(len(numbers), self._width)
        step = max(1, _PIECE_VALUES // max(1, self._width))
        for start in range(0, len(rows) if self._width else 0, step):
            self._add(numbers[start : start + step], rows[start : start + step])

    def sketch(self) -> Sketch:
        bits = digest_of(self._kind, self._buckets)
        if not self._is_float:
            return Sketch(self._name, bits, bits, [], [])
        # Columns that share a scale are added up, each with a sign of its own.
        places = np.arange(len(self._squares), dtype=np.uint64)
        columns = (places % self._columns).astype(np.int64)
        signed = self._projections * np.sign(_weights(_scrambled(places + 2**41))).T
        projections = [np.bincount(columns, each).tolist() for each in signed]
        sizes = np.sqrt(np.bincount(columns, self._squares) / max(1, self._rows))
        return Sketch(
            self._name,
            bits,
            digest_of(self._kind, self._wild),
            projections,
            (_tolerance(self._dtype) * sizes).tolist(),
            self._buckets.astype(np.uint8).tobytes().hex(),
            self._rows,
        )

    def _add(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        salts = _scrambled(numbers.astype(np.uint64) + 1)
        np.add.at(self._buckets, numbers % _BUCKETS, _scrambled(self._hashes(rows) + salts))
        if not self._is_float:
            return
        values = _as_reals(rows).astype(np.float64)
        squares = np.einsum("ij,ij->j", values, values)
        if not squares.max() < _HUGE**2:
            self._wild += (self._hashes(_take_out_wild(values)) * (salts | 1)).sum(keepdims=True)
            squares = np.einsum("ij,ij->j", values, values)
        self._squares += squares
        self._projections += _weights(salts).T @ values

    def _hashes(self, rows: np.ndarray) -> np.ndarray:
        """One number for each row, which is 0 for a row of zeros."""
        words = rows.view(np.uint8)
        words = words if words.shape[1] % 4 else words.view("<u4")
        return np.einsum("ij,j->i", words, self._factors[: words.shape[1]])


def _tolerance(dtype: np.dtype) -> float:
    """The last quarter of a float's digits may differ: six in a million for float32."""
    return float(jnp.finfo(dtype).eps) ** 0.75


def _as_reals(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows.real, rows.imag]) if rows.dtype.kind == "c" else rows


def _take_out_wild(values: np.ndarray) -> np.ndarray:
    """Sets NaN, infinite and huge values to 0, and returns an array that holds only those."""
    is_wild = ~(np.abs(values) < _HUGE)
    wild = np.where(is_wild, np.nan_to_num(values, nan=1), 0)  # NaNs differ in their bits.
    values[is_wild] = 0
    return wild


def _weights(salts: np.ndarray) -> np.ndarray:
    """For each salt, a weight of mean 0 and variance 1 for each projection."""
    return (salts.astype("<u8").view("<i2").reshape(-1, _PROJECTIONS) + 0.5) * (3**0.5 / 2**15)


def _scrambled(x: np.ndarray) -> np.ndarray:
    """The finalizer of SplitMix64 (Steele, Lea and Flood)."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
