"""One way to load a table, as a loader and as the code that makes it."""

import dataclasses
from typing import Any

from jax_sgmc_data.cli.text import WIDTH
from jax_sgmc_data.dataset import Dataset
from jax_sgmc_data.loaders.device import DeviceLoader
from jax_sgmc_data.loaders.host import HostLoader
from jax_sgmc_data.orders.block_shuffle import BlockShuffle
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.shuffle import Shuffle
from jax_sgmc_data.sources.source import Table


@dataclasses.dataclass(frozen=True)
class Setting:
    """A loader's arguments. `x64` says that JAX has to keep 64-bit values."""

    batch_size: int
    order: Order = dataclasses.field(default_factory=Shuffle)
    cached_batches: int | None = None
    memory_limit: int | None = None
    on_device: bool = False
    x64: bool = False

    @property
    def kind(self) -> type[DeviceLoader | HostLoader]:
        return DeviceLoader if self.on_device else HostLoader

    @property
    def order_code(self) -> str:
        if isinstance(self.order, BlockShuffle):
            return f"BlockShuffle({self.order.block_size}, window={self.order.window})"
        return "Shuffle()"

    def _options(self) -> dict[str, Any]:
        options = {"cached_batches": self.cached_batches, "memory_limit": self.memory_limit}
        return {} if self.on_device else {name: x for name, x in options.items() if x is not None}

    def loader(self, table: Table) -> Any:
        """The loader. Make and use it under `jax.enable_x64(self.x64)`."""
        data = Dataset._of(table, "files")
        return self.kind(data, self.batch_size, order=self.order, **self._options())

    def code(self, source: str) -> str:
        """A program that defines `data` as the expression `source`, and `loader`."""
        lines = ["import jax"] * self.x64
        lines += ["import numpy as np"] * source.startswith("jsd.from_arrays")
        lines += ["import jax_sgmc_data as jsd", ""]
        lines += ["jax.config.update('jax_enable_x64', True)"] * self.x64
        arguments = [f"batch_size={self.batch_size}", f"order=jsd.{self.order_code}"]
        arguments += [f"{name}={value}" for name, value in self._options().items()]
        call = f"loader = jsd.{self.kind.__name__}(data, {', '.join(arguments)})"
        if len(call) > WIDTH:
            spread = "".join(f"    {argument},\n" for argument in ["data", *arguments])
            call = f"loader = jsd.{self.kind.__name__}(\n{spread})"
        return "\n".join([*lines, f"data = {source}", call])
