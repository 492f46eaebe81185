"""Where a Python loop's batches go."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.loaders.sharding import Layout, device_sharding, to_host
from jax_sgmc_data.orders.schedule import Draw
from jax_sgmc_data.sources.fields import PyTree


@dataclasses.dataclass(frozen=True)
class Delivery:
    """What an iterator asks of its loader.

    Attributes:
        device: Where the arrays go; None leaves it to JAX.
        numpy: Whether they are NumPy arrays instead.
        wanted: Whether each part of the draw is needed.
        x64: The setting of the caller's thread, which worker threads do not see.
    """

    device: Any
    numpy: bool
    wanted: Draw
    x64: bool

    @classmethod
    def to(cls, device: Any, layout: Layout, wanted: Draw) -> "Delivery":
        numpy = isinstance(device, str) and device == "numpy"
        if not (numpy or device is None or isinstance(device, jax.Device)):
            raise TypeError(f"device must be one of jax.devices() or 'numpy', but is {device!r}.")
        if layout != Layout() and not numpy:
            if device not in (None, layout.device):
                raise ValueError("sharding and device both say where batches go. Leave one out.")
            device = layout.device
        elif device is None and isinstance(default := jax.config.jax_default_device, jax.Device):  # type: ignore[attr-defined]
            device = default
        return cls(None if numpy else device, numpy, wanted, jax.config.read("jax_enable_x64"))

    def to_device(self, tree: PyTree) -> PyTree:
        """Starts to move NumPy arrays to the device, for compiled code to take."""
        device = self.device or jax.local_devices()[0]
        if _stages_in_pinned_memory(device):
            there = device_sharding(device)
            pinned = jax.device_put(tree, there.with_memory_kind("pinned_host"))
            return jax.device_put(pinned, there)
        if self.device is None and device.platform == "cpu":
            return tree  # `jit` adopts it faster than `device_put` does.
        return jax.device_put(tree, self.device)

    def from_device(self, tree: PyTree) -> PyTree:
        """Brings results of compiled code to where they were asked for."""
        if self.numpy:
            return jax.tree.map(lambda x: np.array(to_host(x)), tree)
        return tree if self.device is None else jax.device_put(tree, self.device)


def _stages_in_pinned_memory(device: Any) -> bool:
    kinds = (memory.kind for memory in device.addressable_memories())
    return device.platform != "cpu" and "pinned_host" in kinds
