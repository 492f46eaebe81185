"""Chooses the order that suits a file's layout, without timing anything."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.fields import DoesNotFitError, device_spec
from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.survey import Survey
from jax_sgmc_data.cli.text import WIDTH
from jax_sgmc_data.dataset import Dataset
from jax_sgmc_data.loaders.device import DeviceLoader
from jax_sgmc_data.loaders.host import HostLoader, HostStore
from jax_sgmc_data.loaders.loader import plan_and_store
from jax_sgmc_data.loaders.sizes import WORTH_LESS_MIXING, HostSizes
from jax_sgmc_data.orders.order import Order
from jax_sgmc_data.orders.uniform import BlockShuffle, Shuffle
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.transforms.pipeline import Pipeline

BATCH_SIZE = 32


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
        data = Dataset(Pipeline(table, "files"))
        return self.kind(data, self.batch_size, order=self.order, **self._options())

    def code(self, found: Survey) -> str:
        """A program that defines `data` as the rows that were `found`, and `loader`."""
        lines = ["import jax"] * self.x64
        lines += [*found.program.imports, "import jax_sgmc_data as jsd", ""]
        lines += ["jax.config.update('jax_enable_x64', True)"] * self.x64
        arguments = [f"batch_size={self.batch_size}", f"order=jsd.{self.order_code}"]
        arguments += [f"{name}={value}" for name, value in self._options().items()]
        call = f"loader = jsd.{self.kind.__name__}(data, {', '.join(arguments)})"
        if len(call) > WIDTH:
            spread = "".join(f"    {argument},\n" for argument in ["data", *arguments])
            call = f"loader = jsd.{self.kind.__name__}(\n{spread})"
        return "\n".join([*lines, *found.program.statements, call])


@dataclasses.dataclass(frozen=True)
class Advice:
    """A setting, the reason for its order, other remarks, and how its loader divides memory."""

    setting: Setting
    reason: str
    remarks: list[str]
    sizes: HostSizes


def advise(found: Survey, batch_size: int | None, memory_limit: int | None) -> Advice:
    """`Shuffle`, unless even its largest pools would use little of what they decode."""
    table = found.loadable()
    overflow = _overflow(table)
    setting = Setting(
        batch_size or min(BATCH_SIZE, len(table)),
        memory_limit=memory_limit,
        x64=bool(overflow) or jax.dtypes.canonicalize_dtype(np.int64) == np.int64,
    )
    with jax.enable_x64(setting.x64), setting.loader(table) as loader:
        plan, store = plan_and_store(loader)
    assert isinstance(store, HostStore)
    sizes = store.sizes(plan)
    shares = sizes.shares(chains=1, length=sizes.block(1))
    room = shares.chunk_bytes
    waste = table.decoded_bytes / max(1, sizes.pool_rows(shares) * sizes.row_bytes)
    decoded = f"The chunks take {text.size(table.decoded_bytes)} when decoded"
    limit = f"a memory limit of {text.size(sizes.total)}"
    block_size = table.chunk_rows or 1
    if not table.decoded_bytes:
        reason = "Use Shuffle: any row can be read on its own."
    elif table.decoded_bytes <= room:
        reason = f"Use Shuffle. {decoded}, so under {limit} each is decoded only once."
    elif block_size <= WORTH_LESS_MIXING:
        reason = "Use Shuffle: the chunks hold so few rows that little is decoded in vain."
    elif waste <= WORTH_LESS_MIXING:
        reason = (
            f"Use Shuffle. {decoded}, so under {limit} an epoch decodes them about "
            f"{math.ceil(waste)} times. A larger --memory_limit is faster."
        )
    else:
        window = sizes.window(block_size * max(1, table.decoded_bytes // len(table)))
        setting = dataclasses.replace(setting, order=BlockShuffle(block_size, max(1, window)))
        reason = (
            f"Use BlockShuffle. {decoded}, so under {limit} Shuffle would decode them {waste:.0f} "
            "times an epoch. Divide the window by the number of chains. BlockShuffle mixes less, "
            "which matters if the rows are sorted; to use Shuffle, run convert or raise "
            "--memory_limit."
        )
        if not window:
            reason += " Even a window of one block is too large for this limit, so it will be slow."
    remarks = [*found.remarks(), *found.loading_notes, *overflow]
    return Advice(setting, reason, remarks, sizes)


def _overflow(table: Table) -> list[str]:
    """A note, if a quick look finds a value that 32 bits cannot hold."""
    spec = device_spec(table.spec)
    try:
        table.check_fits(spec)
        if spec != table.spec:
            table.read_as(np.array([0, len(table) - 1]), spec, Reading())
    except DoesNotFitError as error:
        return [f"{error.args[0]}, so the code turns on 64-bit types."]
    return []
