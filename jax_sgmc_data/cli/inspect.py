"""The command that says what a file holds and how to load it."""

from typing import Any

from absl import flags

from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.advice import advise
from jax_sgmc_data.cli.command import Command, define_loader_flags
from jax_sgmc_data.cli.formats.detection import survey
from jax_sgmc_data.cli.survey import reasons
from jax_sgmc_data.orders.schedule import ROW_LIMIT


def _run(paths: list[str], values: flags.FlagValues) -> dict[str, Any]:
    found = survey(paths, values)
    rows = found.rows
    order = code = None
    if found.obstacle:
        notes = [*found.notes, found.obstacle]
    elif not rows:
        notes = [*found.notes, "There are no rows to load."]
    elif rows >= ROW_LIMIT:
        notes = [*found.notes, "A loader takes fewer than 2**31 rows. Use take() or windows()."]
    else:
        advice = advise(found, values.batch_size, values.memory_limit)
        order, code = advice.setting.order_code, advice.setting.code(found)
        notes = [*advice.remarks, advice.reason]
    fields = [
        {
            "name": field.name,
            "dtype": str(field.spec.dtype),
            "row_shape": list(field.spec.shape),
            "chunks": field.storage.chunks and list(field.storage.chunks),
            "compression": list(field.storage.codecs),
            "read_by": None if found.obstacle else field.read_by,
        }
        for field in found.fields
    ]
    return {
        "files": found.files,
        "rows": rows,
        "fields": fields,
        "left_out": reasons(found.left_out),
        "order": order,
        "notes": notes,
        "code": code,
    }


def _render(report: dict[str, Any]) -> list[str]:
    rows = [
        [
            field["name"],
            f"{field['dtype']}{field['row_shape']}",
            " x ".join(map(str, field["chunks"] or ["none"])),
            ", ".join(field["compression"]) or "none",
            field["read_by"] or "-",
        ]
        for field in report["fields"]
    ]
    return [
        f"{text.files(report['files'])}: {report['rows']:,} rows",
        text.columns([["field", "row", "chunks", "compression", "read by"], *rows]) if rows else "",
        text.left_out(report),
        *text.advice(report),
    ]


COMMAND = Command(
    operands="FILE...",
    summary="Say what a file holds, and how to load it.",
    details=(
        "Lists the fields with their types, chunks and compression, and what cannot be loaded and "
        "why. Ends with the order to use, as code to paste."
    ),
    define_flags=define_loader_flags,
    run=_run,
    render=_render,
)
