"""Which settings are worth timing, and which of them to use."""

from collections.abc import Sequence
from dataclasses import replace

from jax_sgmc_data.cli.advice import Advice
from jax_sgmc_data.cli.setting import Setting
from jax_sgmc_data.orders.block_shuffle import BlockShuffle
from jax_sgmc_data.orders.shuffle import Shuffle
from jax_sgmc_data.sources.fields import row_bytes
from jax_sgmc_data.sources.source import Table

# How much faster an order has to be to make up for mixing less.
_WORTH_LESS_MIXING = 4
# How much faster other options have to be than the defaults, given the noise in short timings.
_WORTH_A_CHANGE = 1.25

# For storage that is slow to seek: runs of rows this long, and this many of them at a time.
_RUN_BYTES, _RUNS = 2**20, 256


def candidates(table: Table, advice: Advice) -> list[Setting]:
    """Orders that mix better come first, and within an order, the defaults."""
    setting, budget, block = advice.setting, advice.budget, advice.block_length
    lengths = [block // 8] if block >= 8 else []
    # Longer blocks may not crowd out the chunks, or the read-ahead.
    if 4 * block * budget.batch_bytes <= budget.total // 32:
        lengths.append(4 * block)
    settings = [setting, *(replace(setting, cached_batches=n) for n in lengths)]
    order, size = setting.order, max(1, row_bytes(table.spec))
    if isinstance(order, BlockShuffle):
        # A block of one batch decodes few enough chunks to be timed.
        settings.insert(0, replace(setting, order=Shuffle(), cached_batches=1))
        if order.window >= 8:
            narrow = BlockShuffle(order.block_size, order.window // 8)
            settings.append(replace(setting, order=narrow))
    elif len(table) * size <= budget.total:
        settings.append(replace(setting, on_device=True))
    elif not table.decoded_bytes and len(table) * size > _RUN_BYTES * _RUNS:
        settings.append(replace(setting, order=BlockShuffle(max(1, _RUN_BYTES // size), _RUNS)))
    return settings


def best(settings: Sequence[Setting], rates: Sequence[float | None]) -> Setting | None:
    """The first of `settings` that no later one beats by enough, if any has a rate."""
    timed = {setting: rate for setting, rate in zip(settings, rates, strict=True) if rate}
    if not timed:
        return None
    fastest = max(timed.values())
    order = next(s.order for s, rate in timed.items() if rate * _WORTH_LESS_MIXING >= fastest)
    timed = {setting: rate for setting, rate in timed.items() if setting.order == order}
    return next(s for s, rate in timed.items() if rate * _WORTH_A_CHANGE >= max(timed.values()))
