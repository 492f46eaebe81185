"""Where a stream's items come from: a factory, an iterable, or a subclass."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tree

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.streams.passes import ORIGIN, Items, Pass, Worker

_PLAIN, _TENSOR, _MAPPING, _SEQUENCE = range(4)
_REFILLABLE = (MutableMapping, MutableSequence, np.void)


class Factory:
    """`factory()` or `factory(worker)`, called anew for each pass."""

    def __init__(self, factory: Callable[..., Iterable[Any]]) -> None:
        self._factory, self.makes_parts = factory, _takes_worker(factory)

    def __call__(self, run: Pass) -> Items:
        made = self._factory(_worker(run)) if self.makes_parts else self._factory()
        if not is_iterable(made):
            raise TypeError(
                f"from_generator's function returned {made!r:.80}, but must yield its items or "
                "return an iterable."
            )
        return _read(iter(made), own_copy)


class Repeatable:
    """An iterable, or an iterator, which has only one pass."""

    makes_parts = False

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable, self._used = iterable, False

    def __call__(self, run: Pass) -> Items:
        if self._used and isinstance(self._iterable, Iterator):
            raise RuntimeError(
                f"this stream is over a {type(self._iterable).__name__}, which an earlier pass has "
                "used. Pass a function that makes a new one to from_generator."
            )
        self._used = True
        is_stored = type(self._iterable) in (list, tuple, range, np.ndarray)
        return _read(iter(self._iterable), without_tensors if is_stored else own_copy)


class Subclass:
    """An object with `next()`, and perhaps `start()` or `start(worker)`."""

    def __init__(self, stream: Any) -> None:
        start = getattr(stream, "start", None)
        self._stream, self.starts = stream, callable(start)  # It may be a number of the user's.
        self.makes_parts = callable(start) and _takes_worker(start)

    def __call__(self, run: Pass) -> Items:
        if self.makes_parts:
            self._stream.start(_worker(run))
        elif self.starts:
            self._stream.start()
        mine = vars(self._stream)["_latest_pass"] = object()
        while not self.starts or vars(self._stream)["_latest_pass"] is mine:
            try:
                yield own_copy(self._stream.next())
            except StopIteration:
                return
            except Exception as error:
                yield Failure(error)
        problem = (
            f"another pass has called {type(self._stream).__name__}.start, so this one would "
            "repeat or miss items. Give each pass that runs at the same time its own object."
        )
        yield Failure(RuntimeError(problem), fatal=True)


def is_iterable(value: Any) -> bool:
    """Whether `iter` takes it, found without starting an iteration."""
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def _worker(run: Pass) -> Worker:
    return Worker(run.index, run.count, run.rng(ORIGIN, run.seed))


def _takes_worker(fn: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # A built-in function.
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    needed = [p.name for p in positional if p.default is p.empty]
    if len(needed) > 1:
        raise TypeError(
            f"{getattr(fn, '__qualname__', fn)} needs the arguments {needed}, but gets at most "
            "one, the worker. Give the others with functools.partial, or make them attributes."
        )
    return bool(needed) or [p.name for p in positional[:1]] == ["worker"]


def _read(iterator: Iterator[Any], convert: Callable[[Any], Any]) -> Items:
    """To skip an error that ended the iterator would lose the rest of its items without a word."""
    failed = None
    while True:
        try:
            item, failed = convert(next(iterator)), None
        except StopIteration:
            if failed is not None:  # A wrapper may hide a generator.
                yield Failure(failed, fatal=True)
            return
        except Exception as error:
            ended = isinstance(iterator, types.GeneratorType) and iterator.gi_frame is None
            yield Failure(failed := error, fatal=ended)
            if ended:
                return
        else:
            yield item


def own_copy(item: Any) -> Any:
    """`without_tensors`, with copies of its arrays and containers, which their maker may refill."""
    return copied(without_tensors(item))


def copied(node: Any) -> Any:
    """Runs on every item of every stream, so it tries the commonest types first."""
    cls = type(node)
    if isinstance(node, np.ndarray):
        return node.copy("K") if _may_change(node) else node
    if cls is dict:
        return {key: copied(value) for key, value in node.items()}
    if cls is list and len(node) > 16 and isinstance(node[0], int | float):
        return node.copy()
    if cls in (list, tuple):
        return cls(map(copied, node))
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(map(copied, node))
    return copy.deepcopy(node) if isinstance(node, _REFILLABLE) else node


def _may_change(array: np.ndarray) -> bool:
    """False for a read-only memory map or tensor, which can be large."""
    while not array.flags.writeable and isinstance(array.base, np.ndarray):
        array = array.base
    return array.flags.writeable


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
