"""Chooses the order that suits a file's layout, without timing anything."""

import bisect
import dataclasses

import jax
import numpy as np

from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.setting import Setting
from jax_sgmc_data.cli.survey import Survey
from jax_sgmc_data.loaders.budget import Budget
from jax_sgmc_data.orders.block_shuffle import BlockShuffle
from jax_sgmc_data.sources.fields import device_spec
from jax_sgmc_data.sources.source import Table

_BATCH_SIZE = 32

# Up to this many rows a chunk, decoding one for every row wastes too little to give up mixing.
_FEW_ROWS = 4


@dataclasses.dataclass(frozen=True)
class Advice:
    """A setting, the reason for its order, other remarks, and how its loader divides memory."""

    setting: Setting
    reason: str
    remarks: list[str]
    budget: Budget
    block_length: int


def advise(found: Survey, batch_size: int | None, memory_limit: int | None) -> Advice:
    """`Shuffle`, unless it would decode the same chunks again and again."""
    table = found.loadable()
    overflow = _overflow(table)
    setting = Setting(
        batch_size or min(_BATCH_SIZE, len(table)),
        memory_limit=memory_limit,
        x64=bool(overflow) or jax.dtypes.canonicalize_dtype(np.int64) == np.int64,
    )
    with jax.enable_x64(setting.x64), setting.loader(table) as loader:
        budget = loader._budget
    block = budget.block_length(1)
    room = budget.divide(chains=1, length=block, devices=1)[1]
    decoded = f"The chunks take {text.size(table.decoded_bytes)} when decoded"
    limit = f"a memory limit of {text.size(budget.total)}"
    long_bands = [band for band in found.bands if band.rows > _FEW_ROWS]
    if not found.bands:
        reason = "Use Shuffle: any row can be read on its own."
    elif table.decoded_bytes <= room:
        reason = f"Use Shuffle. {decoded}, so under {limit} each is decoded only once."
    elif sum(band.dataset_bytes for band in long_bands) <= room // 2:
        reason = "Use Shuffle: the chunks hold so few rows that little is decoded in vain."
    else:
        block_size = max(long_bands, key=lambda band: band.row_bytes).rows
        order = BlockShuffle(block_size, _widest_window(found, block_size, room))
        setting = dataclasses.replace(setting, order=order)
        reason = (
            f"Use BlockShuffle. {decoded}, more than {limit} keeps, so Shuffle would decode them "
            "again and again. Divide the window by the number of chains. BlockShuffle mixes less, "
            "which matters if the rows are sorted; to use Shuffle, run convert or raise "
            "--memory_limit."
        )
        if _window_bytes(found, block_size, 1) > room:
            reason += " Even a window of one block is too large for this limit, so it will be slow."
    return Advice(setting, reason, [*found.notes, *found.loading_notes, *overflow], budget, block)


def _window_bytes(found: Survey, block_size: int, window: int) -> int:
    """The most that the chunks under one window take."""
    total = 0
    for band in found.bands:
        nested = found.aligned and not (block_size % band.rows and band.rows % block_size)
        chunks = window * (-(-block_size // band.rows) + (0 if nested else 1))
        total += min(chunks * band.rows * band.row_bytes, band.dataset_bytes)
    return total


def _widest_window(found: Survey, block_size: int, room: int) -> int:
    """Two windows are in use when a loader passes from one to the next, so each gets half."""
    windows = range(1, len(found.loadable()) // block_size + 1)
    fitting = bisect.bisect(windows, room // 2, key=lambda n: _window_bytes(found, block_size, n))
    return max(1, fitting)


def _overflow(table: Table) -> list[str]:
    """A note, if a quick look finds a value that 32 bits cannot hold."""
    spec = device_spec(table.spec)
    try:
        table.check_fits(spec)
        if spec != table.spec:
            table.read_as(np.array([0, len(table) - 1]), spec)
    except ValueError as error:
        return [f"{str(error).partition('. Rescale')[0]}, so the code turns on 64-bit types."]
    return []
