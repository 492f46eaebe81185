"""The command that times loaders on the user's own file."""

from typing import Any

from absl import flags

from jax_sgmc_data.cli import plot, text
from jax_sgmc_data.cli.advice import advise
from jax_sgmc_data.cli.candidates import best, candidates
from jax_sgmc_data.cli.command import Command, define_loader_flags
from jax_sgmc_data.cli.formats import survey
from jax_sgmc_data.cli.survey import reasons
from jax_sgmc_data.cli.trial import run_trials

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
    settings, limit = candidates(table, advice), _ALLOWANCE_SECONDS + 3 * values.seconds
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
    default_block = advice.block_length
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
        "code": chosen.code(found.source),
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
