"""Where a loader's batches go: wherever JAX puts them, to one device, or split over a mesh."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.bridge.meshes import manual_axes
from jax_sgmc_data.orders.schedule import Position, Schedule
from jax_sgmc_data.orders.words import word

Axis = int | None
"""The axis of an array that is split among the shards, or None if each has all of it."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """A loader's `sharding`.

    Attributes:
        device: The one device, if one was named.
        mesh: The mesh, if there is one.
        axes: The mesh's axes that split the batch. Along the others it is replicated.
    """

    device: Any = None
    mesh: Mesh | None = None
    axes: tuple[Any, ...] = ()

    @classmethod
    def of(cls, sharding: Any, batch_size: int) -> "Placement":
        """Checks a user's `sharding`."""
        if sharding is None or isinstance(sharding, jax.Device):
            return cls(device=sharding)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return cls._of_mesh(sharding.mesh, sharding.spec, batch_size)
        if isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices == 1:
            return cls(*sharding.device_set)
        raise TypeError(
            "sharding must be a device, or a NamedSharding over a mesh of devices, such as "
            f"jax.NamedSharding(mesh, jax.P('data')), but is {sharding!r:.200}."
        )

    @classmethod
    def _of_mesh(cls, mesh: Mesh, spec: PartitionSpec, batch_size: int) -> "Placement":
        first, *others = (*spec, None)
        if first is PartitionSpec.UNCONSTRAINED or any(others):
            raise ValueError(
                f"sharding has {spec}, but a loader splits only the batch axis, which is the "
                "first. Name only that one, as in P('data'), and reshard the fields afterwards."
            )
        axes = first if isinstance(first, tuple) else () if first is None else (first,)
        placement = cls(mesh=mesh, axes=axes)
        check_divides(batch_size, placement.count, f"devices along {axes}")
        if not mesh.local_devices:
            raise ValueError(
                f"the mesh has no device of process {jax.process_index()}. Build it from "
                "jax.devices() or jax.local_devices()."
            )
        return placement

    @property
    def is_default(self) -> bool:
        """Whether it is left to JAX where batches go."""
        return self.device is None and self.mesh is None

    @property
    def platform(self) -> str:
        """The kind of device that batches go to, such as "cpu" or "gpu"."""
        device = self.mesh.devices.flat[0] if self.mesh else self.device or default_device()
        return str(device.platform)

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Lets traced code use an explicit mesh that the user has not set."""
        if self.mesh and self.mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
            return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
        return contextlib.nullcontext()

    @functools.cached_property
    def count(self) -> int:
        """The number of shards of a batch."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes) if self.mesh else 1

    @functools.cached_property
    def holders(self) -> dict[int, list[Any]]:
        """The devices of this process that hold each of its shards, in the order of the shards."""
        holders = collections.defaultdict(list)
        for device, shard in self._shards.items():
            if device.process_index == jax.process_index():
                holders[shard].append(device)
        return dict(sorted(holders.items()))

    @functools.cached_property
    def most_shards(self) -> int:
        """The most shards that any one process holds."""
        held = {(device.process_index, shard) for device, shard in self._shards.items()}
        return max(collections.Counter(process for process, _ in held).values(), default=1)

    @property
    def _shards(self) -> dict[Any, int]:
        places = self.sharding(0).devices_indices_map((self.count,)) if self.mesh else {}
        return {device: index[0].start or 0 for device, index in places.items()}

    def sharding(self, axis: Axis) -> NamedSharding:
        """The sharding of an array whose `axis` is split among the shards."""
        assert self.mesh is not None
        return NamedSharding(self.mesh, _spec(self.axes, axis))

    def each(
        self, fn: Callable[..., Any], in_axes: Sequence[Axis], out_axis: Axis
    ) -> Callable[..., Any]:
        """`fn` on each device's own shard, for compiled code. The axes say how arrays are split."""
        mesh = self.mesh
        if mesh is None:
            return self.automatic(fn)
        if manual_axes():
            raise ValueError(
                "a loader with a sharding splits its batches itself, so it cannot run inside "
                "shard_map or pmap. Pass its batches in, or use shard(index, count) of a loader "
                "without a sharding."
            )
        mapped = jax.shard_map(
            fn,
            mesh=mesh,
            in_specs=tuple(_spec(self.axes, axis) for axis in in_axes),
            out_specs=_spec(self.axes, out_axis),
            check_vma=False,  # It would hold a dataset's maps to rules that they never met.
        )
        if not mesh.explicit_axes:
            return mapped
        explicit = tuple(axis for axis in self.axes if axis in mesh.explicit_axes)
        shardings = [NamedSharding(mesh, _spec(explicit, axis)) for axis in in_axes]
        return lambda *args: mapped(*map(jax.sharding.reshard, args, shardings))

    def automatic(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, which without a mesh of its own leaves the user's explicit axes to XLA.

        Chains that `vmap` spreads along an explicit axis could otherwise not gather their rows.
        """
        axes = () if self.mesh else jax.sharding.get_abstract_mesh().explicit_axes
        return jax.sharding.auto_axes(fn, axes=axes, out_sharding=PartitionSpec()) if axes else fn

    def own_slice(self, schedule: Schedule, at: Position) -> tuple[Schedule, Position]:
        """Inside `each`: the schedule and the position that draw this device's slots."""
        if self.count == 1:
            return schedule, at
        width = schedule.width // self.count
        first_slot = word(self.shard_index())[None] * word(width)
        if at.first_slot is not None:
            first_slot += at.first_slot
        return schedule.narrowed(width), at._replace(first_slot=first_slot)

    def shard_index(self) -> jax.Array:
        """Inside `each`: which shard of a batch this device holds."""
        return jax.lax.axis_index(self.axes) if self.axes else jnp.int32(0)

    def place(self, tree: PyTree, axis: Axis = None) -> PyTree:
        """Puts arrays on the device or devices, from compiled code."""
        if self.device is not None:
            return jax.device_put(tree, device_sharding(self.device))
        return self.each(lambda tree: tree, [axis], axis)(tree) if self.mesh else tree

    def send(self, tree: PyTree, axis: Axis) -> PyTree:
        """Starts to move NumPy arrays to the device or devices, for compiled code to take."""
        if self.is_default and self.platform == "cpu":
            return tree  # `jit` adopts them faster than `device_put` does.
        # Without a device the arrays are not committed, so a step may move or shard them.
        return jax.device_put(tree, self.sharding(axis) if self.mesh else self.device)

    def replicate(self, tree: PyTree) -> PyTree:
        """Gives each device a copy of arrays that every process has, without communication."""
        if self.mesh is None:
            return jax.device_put(tree, self.device)

        def copies(x: Any) -> jax.Array:
            sharding = self.sharding(None)
            if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
                return jax.device_put(x, sharding)
            local = [jax.device_put(x, device) for device in sharding.addressable_devices]
            return jax.make_array_from_single_device_arrays(x.shape, sharding, local)

        return jax.tree.map(copies, tree)

    def join(self, part: Callable[[int, Any], PyTree]) -> PyTree:
        """Arrays whose shards on axis 0 are `part(shard, device)`, made once for each process."""
        local = []
        for shard, devices in self.holders.items():
            made = part(shard, devices[0])
            local += [jax.device_put(made, device) for device in devices]

        def joined(*shards: jax.Array) -> jax.Array:
            shape = (self.count * len(shards[0]), *shards[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, self.sharding(0), list(shards))

        return jax.tree.map(joined, *local)


def check_divides(batch_size: int, count: int, what: str) -> None:
    """Refuses a batch that `count` equal slices do not cover."""
    if batch_size % count:
        below = batch_size // count * count
        nearest = " or ".join(str(size) for size in (below, below + count) if size)
        raise ValueError(
            f"batch_size is {batch_size}, which {count} {what} do not divide. It is the size of "
            f"the whole batch, so use a multiple of {count}, such as {nearest}."
        )


def default_device() -> Any:
    """Where JAX puts new arrays on this thread. `jax.default_device` may name only a platform."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@functools.cache
def device_sharding(device: Any) -> jax.sharding.Sharding:
    """The sharding of one device. JAX versions differ in how it is built."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.int32(0), device).sharding


def to_host(x: Any, dtype: Any = None) -> np.ndarray:
    """An array in NumPy. If other processes hold a part of it, they must all call this."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        whole = NamedSharding(x.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        x = jax.jit(_identity, out_shardings=whole)(x)
    return np.asarray(x, dtype)


def _identity(x: jax.Array) -> jax.Array:
    return x


def _spec(axes: tuple[Any, ...], axis: Axis) -> PartitionSpec:
    if axis is None or not axes:
        return PartitionSpec()
    return PartitionSpec(*[None] * axis, axes if len(axes) > 1 else axes[0])
