"""The command that times loaders on the user's own file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from absl import flags

from jax_sgmc_data.cli import plot, text
from jax_sgmc_data.cli.advice import Advice, Setting, advise
from jax_sgmc_data.cli.command import Command, define_loader_flags
from jax_sgmc_data.cli.formats.detection import survey
from jax_sgmc_data.cli.survey import Survey, reasons
from jax_sgmc_data.cli.trial import run_trials
from jax_sgmc_data.orders.uniform import BlockShuffle, Shuffle

# For compiling and for filling the caches, on top of three times `--seconds`.
_ALLOWANCE_SECONDS = 15


def _define_flags(values: flags.FlagValues) -> None:
    define_loader_flags(values)
    flags.DEFINE_float("seconds", 2, "How long to time each setting.", flag_values=values)
    flags.DEFINE_string(
        "plot", None, "A .png, .svg or .pdf file to draw the results in.", flag_values=values
    )


def _run(paths: list[str], values: flags.FlagValues) -> dict[str, Any]:
    from tqdm import tqdm

    if not 0 < values.seconds <= 86_400:
        raise flags.Error(f"--seconds must be above 0 and at most a day, but is {values.seconds}.")
    if values.plot is not None:
        plot.check(values.plot)
    found = survey(paths, values)
    table, advice = found.loadable(), advise(found, values.batch_size, values.memory_limit)
    settings, limit = candidates(found, advice), _ALLOWANCE_SECONDS + 3 * values.seconds
    running = run_trials(table, settings, values.seconds, limit, values.verbose)
    results = list(tqdm(running, total=len(settings), unit="setting", leave=False, disable=None))
    chosen = best(settings, [result["rows_per_second"] for result in results])
    notes = list(advice.remarks)
    if chosen is None:
        chosen = advice.setting
        notes.append(
            f"No setting could be timed within {limit:.0f} s, so this one rests on the layout "
            "alone. Raise --seconds, or run convert."
        )
    elif chosen.order_code.startswith("BlockShuffle"):
        notes.append(
            "Shuffle is much slower here. BlockShuffle mixes less, which matters if the rows are "
            "sorted. Divide its window by the number of chains."
            + (" To shuffle fully, run convert." if table.decoded_bytes else "")
        )
    default_block = advice.sizes.block(1)
    trials = [
        {
            "loader": setting.kind.__name__,
            "order": setting.order_code,
            "cached_batches": None
            if setting.on_device
            else setting.cached_batches or default_block,
            **result,
            "chosen": setting == chosen,
        }
        for setting, result in zip(settings, results, strict=True)
    ]
    report = {
        "files": found.files,
        "rows": len(table),
        "batch_size": chosen.batch_size,
        "left_out": reasons(found.left_out),
        "trials": trials,
        "notes": notes,
        "code": chosen.code(found),
    }
    if values.plot is not None:
        plot.draw(report, values.plot)
    return report


def _render(report: dict[str, Any]) -> list[str]:
    rows = [["", "loader", "order", "cached_batches", "rows/s", "first call", "peak memory"]]
    for trial in report["trials"]:
        rate, first, peak = (
            trial[key] for key in ("rows_per_second", "first_call_seconds", "peak_bytes")
        )
        rows.append(
            [
                "*" * trial["chosen"],
                trial["loader"],
                trial["order"],
                str(trial["cached_batches"] or "-"),
                "too slow" if rate is None else text.rate(rate),
                "-" if first is None else f"{first:.2f} s",
                "-" if peak is None else text.size(peak),
            ]
        )
    return [
        f"{text.files(report['files'])}: {report['rows']:,} rows, in batches of "
        f"{report['batch_size']}",
        text.columns(rows, numbers_from=3),
        text.left_out(report),
        *text.advice(report),
    ]


COMMAND = Command(
    operands="FILE...",
    summary="Time the settings that suit a file, and choose one.",
    details=(
        "Draws batches in a compiled loop, and reports rows a second, the time to the first batch "
        "and the loader's peak memory. It tries at most five settings, and gives each up after "
        f"{_ALLOWANCE_SECONDS} s plus three times --seconds."
    ),
    define_flags=_define_flags,
    run=_run,
    render=_render,
)


# How much faster an order has to be to make up for mixing less.
_WORTH_LESS_MIXING = 4
# How much faster other options have to be than the defaults, given the noise in short timings.
_WORTH_A_CHANGE = 1.25

# For storage that is slow to seek: runs of rows this long, and this many of them at a time.
_RUN_BYTES, _RUNS = 2**20, 256


def candidates(found: Survey, advice: Advice) -> list[Setting]:
    """Orders that mix better come first, and within an order, the defaults."""
    setting, sizes, block = advice.setting, advice.sizes, advice.sizes.block(1)
    lengths = [block // 8] if block >= 8 else []
    # Longer blocks may not crowd out the chunks, or the read-ahead.
    if 4 * block * sizes.batch_bytes <= sizes.total // 32:
        lengths.append(4 * block)
    settings = [setting, *(replace(setting, cached_batches=n) for n in lengths)]
    table, order = found.loadable(), setting.order
    size = max(1, found.stored_bytes() // len(table))
    if isinstance(order, BlockShuffle):
        # A block of one batch decodes few enough chunks to be timed.
        settings.insert(0, replace(setting, order=Shuffle(), cached_batches=1))
        if order.window >= 8:
            narrow = BlockShuffle(order.block_size, order.window // 8)
            settings.append(replace(setting, order=narrow))
    elif len(table) * size <= sizes.total:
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
