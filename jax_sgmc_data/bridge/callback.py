"""Calls to the host from compiled code, once for all lanes of a `vmap`.

The function on the host may use NumPy only, since JAX can deadlock inside a callback. So can an
argument of about 100 KiB, which is why a request holds positions, and row numbers go in pieces.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.failures import describe_error
from jax_sgmc_data.base.fields import PyTree, stacked_spec
from jax_sgmc_data.base.log import log
from jax_sgmc_data.bridge import interrupts
from jax_sgmc_data.bridge.meshes import manual_axes, vary_like
from jax_sgmc_data.bridge.refill import any_lane

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # It is experimental, so a later JAX may drop it.
    buffer_callback = None  # type: ignore[assignment]


_MESSAGE = jax.ShapeDtypeStruct((1024,), np.uint8)
_MOST_INDICES = 2**13
# NumPy gives up the GIL for a copy. Winning it back takes longer than a small copy does.
_WORTH_RELEASING_THE_GIL = 2**18


def call_host(fn: Callable[[np.ndarray], PyTree], spec: PyTree, request: jax.Array) -> PyTree:
    """`fn(request)`, which must be pure. Under `vmap` both gain the lanes as leading axes."""
    interrupts.watch()
    alone = not manual_axes()

    def checked(request: np.ndarray) -> PyTree:
        interrupts.check()
        try:
            return fn(request)
        except Exception as error:
            if not alone:  # The error reaches the caller only if no other device waits for this.
                log.error("A read failed on one device: %r", error)
            with notes_in_message():
                raise

    return _call(checked, spec, request)


def _call(fn: Callable[[np.ndarray], PyTree], spec: PyTree, request: jax.Array) -> PyTree:
    """`call_host`, without any care for errors and Ctrl-C."""
    require_cpu()
    wire = Wire(spec)

    def answer(request: Any) -> list[np.ndarray]:
        request = np.asarray(request)
        return wire.pack(fn(request), lanes=request.shape[:-1])

    def answer_in_place(context: Any, outputs: list[Any], request: Any) -> None:
        for output, x in zip(outputs, jax.tree.leaves(fn(np.asarray(request))), strict=True):
            if not x.size:
                continue
            target = np.asarray(output)
            source = x if x.dtype == target.dtype else np.ascontiguousarray(x).view(target.dtype)
            if x.nbytes < _WORTH_RELEASING_THE_GIL and source.flags.c_contiguous:
                target.data.cast("B")[:] = source.data.cast("B")
            else:
                target.reshape(source.shape)[...] = source

    def portable(request: jax.Array) -> list[jax.Array]:
        return jax.pure_callback(answer, wire.spec, request, vmap_method="broadcast_all")

    if buffer_callback is None:
        received = portable(request)
    else:  # It is ten times as quick, but only on a CPU are its buffers in the host's memory.
        quick = buffer_callback(answer_in_place, wire.spec, vmap_method="broadcast_all")
        received = lax.platform_dependent(request, cpu=quick, default=portable)
    # JAX takes a callback's result to be the same on all devices.
    return vary_like(wire.unpack(received), request)


def require_cpu() -> None:
    """JAX passes a callback's arguments through its CPU backend, and fails obscurely without."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if platforms and "cpu" not in platforms.split(","):
        raise RuntimeError(
            f"JAX_PLATFORMS is {platforms!r}, which leaves JAX no CPU, but compiled code needs one "
            f"to call the host. Set JAX_PLATFORMS={platforms},cpu."
        )


def call_together(
    fn: Callable[[np.ndarray], PyTree], spec: PyTree, request: jax.Array, peers: tuple[Any, ...]
) -> PyTree:
    """`call_host`, which every device along the mesh axes `peers` must reach.

    A device that raised alone would leave the others waiting in their next collective. So a failed
    read returns its message, and then all raise it. That costs one collective of one number.
    """
    interrupts.watch()
    process = jax.process_index()

    def guarded(request: np.ndarray) -> tuple[PyTree, np.ndarray]:
        lanes = request.shape[:-1]
        message = np.zeros((*lanes, *_MESSAGE.shape), np.uint8)
        try:
            interrupts.check()
            return fn(request), message
        except BaseException as error:
            text = f"a read failed in process {process}. {describe_error(error)}".encode()
            text = text[: _MESSAGE.size]
            message[..., : len(text)] = np.frombuffer(text, np.uint8)
            return jax.tree.map(lambda x: np.zeros((*lanes, *x.shape), x.dtype), spec), message

    result, message = _call(guarded, (spec, _MESSAGE), request)
    me = lax.axis_index(peers) + 1
    speaker = lax.pmax(jnp.where(any_lane(message[0] != 0), me, 0), peers)

    def fail(result: PyTree) -> PyTree:
        shared = lax.pmax(jnp.where(me == speaker, message.astype(jnp.int32), 0), peers)
        return vary_like(_call(_raise, spec, shared), result)

    return lax.cond(speaker > 0, fail, lambda result: result, result)


def look_up_on_host(
    read: Callable[[np.ndarray], PyTree], spec: PyTree, indices: jax.Array, peers: Any = None
) -> PyTree:
    """`read(indices)` for a vector of any length, where `spec` is one row of the result.

    With `peers`, the calls are those of `call_together`.
    """

    def fetch(piece: jax.Array) -> PyTree:
        rows = stacked_spec(spec, len(piece))
        return call_together(read, rows, piece, peers) if peers else call_host(read, rows, piece)

    @jax.custom_batching.custom_vmap
    def look_up(indices: jax.Array) -> PyTree:
        count = len(indices)
        if not count:
            return jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), spec)
        if count <= _MOST_INDICES:
            return fetch(indices)
        pieces = -(-count // _MOST_INDICES)
        padded = jnp.pad(indices, (0, -count % pieces), mode="edge").reshape(pieces, -1)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], lax.map(fetch, padded))

    @look_up.def_vmap
    def for_all_lanes(size: int, batched: list[bool], indices: jax.Array) -> tuple[PyTree, PyTree]:
        rows = look_up(indices.ravel())  # The limit is on the indices of all lanes together.
        rows = jax.tree.map(lambda x: x.reshape(*indices.shape, *x.shape[1:]), rows)
        return rows, jax.tree.map(lambda _: batched[0], rows)

    return look_up(indices)


@contextlib.contextmanager
def notes_in_message() -> Iterator[None]:
    """Moves an error's notes, such as its row, into its message. Only that leaves a callback."""
    try:
        yield
    except Exception as error:
        if not hasattr(error, "__notes__"):
            raise
        raise RuntimeError(describe_error(error)) from error


def _raise(messages: np.ndarray) -> PyTree:
    text = messages.reshape(-1, _MESSAGE.size)[0].astype(np.uint8).tobytes()
    raise RuntimeError(text.rstrip(b"\0").decode(errors="replace"))


class Wire:
    """Carries a pytree with this spec as a list of vectors of plain, narrow types.

    Callback threads do not see `with jax.enable_x64()`, and would cut 64-bit values short. On a TPU
    mesh, all results of a callback must have one rank.
    """

    def __init__(self, spec: PyTree) -> None:
        self._fields, self._structure = jax.tree.flatten(spec)
        self._shaped = [_wire_spec(field) for field in self._fields]
        self.spec = [jax.ShapeDtypeStruct((x.size,), x.dtype) for x in self._shaped]

    def pack(self, tree: PyTree, lanes: tuple[int, ...] = ()) -> list[np.ndarray]:
        """What the callback returns for `tree`, with a `vmap`'s `lanes` as leading axes."""
        return [
            np.ascontiguousarray(x).view(sent.dtype).reshape((*lanes, *sent.shape))
            for x, sent in zip(jax.tree.leaves(tree), self.spec, strict=True)
        ]

    def unpack(self, received: Sequence[jax.Array]) -> PyTree:
        """The pytree, in compiled code."""
        shaped = (x.reshape(sent.shape) for x, sent in zip(received, self._shaped, strict=True))
        return jax.tree.unflatten(self._structure, map(_from_wire, shaped, self._fields))


def _wire_spec(field: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    dtype = field.dtype
    if dtype.itemsize >= 8 and dtype != np.complex64:
        return jax.ShapeDtypeStruct((*field.shape, dtype.itemsize // 4), np.uint32)
    if dtype.kind == "V" or np.dtype(dtype.type).isbuiltin != 1:  # bfloat16 and its kin.
        return jax.ShapeDtypeStruct(field.shape, f"u{dtype.itemsize}")
    return field


def _from_wire(x: jax.Array, field: jax.ShapeDtypeStruct) -> jax.Array:
    if field.dtype == np.complex128:
        parts = jax.lax.bitcast_convert_type(x.reshape(*field.shape, 2, 2), np.float64)
        return jax.lax.complex(parts[..., 0], parts[..., 1])
    if x.dtype == field.dtype:
        return x
    x = jax.lax.bitcast_convert_type(x, field.dtype)
    # NumPy keeps a 4-bit value in the low half of a byte.
    return x if x.shape == field.shape else x[..., 0]
