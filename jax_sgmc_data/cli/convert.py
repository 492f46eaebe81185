"""The command that rewrites files so that any row can be read on its own."""

import os
import shutil
from typing import Any

from absl import flags

from jax_sgmc_data.base.replacing import local_path, replacing
from jax_sgmc_data.base.signals import stop_if_signalled
from jax_sgmc_data.cli import text
from jax_sgmc_data.cli.command import Command
from jax_sgmc_data.cli.formats.detection import format_by_name, is_zarr_folder, survey
from jax_sgmc_data.cli.rewriting import has_lists_of_labels, new_paths, rewrite
from jax_sgmc_data.cli.survey import Survey, call, columns_of, reasons


def _define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("overwrite", False, "Replace DEST if it exists.", flag_values=values)


def _run(paths: list[str], values: flags.FlagValues) -> dict[str, Any]:
    *sources, name = paths
    dest = local_path(name, "convert")
    _check_name(name, dest, values.overwrite)
    found = survey(sources, values)
    table = found.loadable()
    if found.unreadable:
        raise OSError(f"{found.unreadable}. To go without it, name the others in --fields.")
    _check_place(name, dest, found)
    try:
        with replacing(dest) as file:
            attributes = rewrite(found, file)
            _check_name(name, dest, values.overwrite)  # It may have appeared in the meantime.
            stop_if_signalled()
    except (OSError, RuntimeError) as error:
        raise OSError(f"{name} was not written: {error}") from error
    finally:
        table.close()
    places = new_paths(found)
    renamed = [
        f"HDF5 has no place called {field.name!r}, so that field is stored as {path}."
        for field in found.fields
        if (path := places[field.path]) != field.path
    ]
    return {
        "files": found.files,
        "dest": name,
        "rows": len(table),
        "bytes": os.path.getsize(dest),
        "left_out": reasons(found.left_out | attributes),
        "notes": [*found.remarks(), *renamed],
        "code": f"import jax_sgmc_data as jsd\n\ndata = {_source(name, found, places)}",
    }


def _source(name: str, found: Survey, places: dict[str, str]) -> str:
    """The expression that gives the same fields from the copy."""
    arguments = [repr(name)]
    outside = found.group and any(field.name.startswith("/") for field in found.fields)
    if any(old != new for old, new in places.items()):
        arguments.append(repr({field.name: places[field.path] for field in found.fields}))
    elif outside or has_lists_of_labels(found):
        arguments.append(repr([field.name for field in found.fields]))
    if found.group not in (None, "/"):
        arguments.append(f"group={found.group!r}")
    return call("jsd.from_hdf5", *arguments, *["raw=True"] * found.request.raw)


def _check_name(name: str, dest: str, overwrite: bool) -> None:
    if os.path.isdir(dest) or name.endswith(os.sep):
        raise ValueError(f"{name} is a folder. Name the file to write, such as fast.h5.")
    if other := format_by_name(name):
        raise ValueError(f"{name} is named as for {other.name}, but convert writes HDF5. Use .h5.")
    if os.path.exists(dest) and not os.path.isfile(dest):
        raise ValueError(f"{name} is not an ordinary file. Choose another name.")
    if os.path.exists(dest) and not overwrite:
        raise FileExistsError(f"{name} exists. Choose another name, or pass --overwrite.")


def _check_place(name: str, dest: str, found: Survey) -> None:
    if os.path.exists(dest):
        columns = (column for part in columns_of(found.loadable()) for column in part)
        others = {file.path for column in columns for file in column.files()}
        for source in (*found.files, *found.depends_on, *others):
            if os.path.samefile(source, dest):
                raise ValueError(f"{name} is one of the files being read. Choose another name.")
    for store in map(os.path.realpath, found.files):
        if is_zarr_folder(store) and dest.startswith(store + os.sep):
            raise ValueError(f"{name} lies in a store that is being read. Choose another place.")
    folder = os.path.dirname(dest)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    needed, free = found.stored_bytes(), shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(
            f"{name} would take {text.size(needed)}, since it is not compressed, but its disk has "
            f"{text.size(free)} free. Choose another disk, or fewer --fields."
        )


def _render(report: dict[str, Any]) -> list[str]:
    return [
        f"Wrote {report['rows']:,} rows ({text.size(report['bytes'])}) to {report['dest']} from "
        f"{text.files(report['files'])}.",
        text.left_out(report),
        *text.advice(report),
    ]


COMMAND = Command(
    operands="SOURCE... DEST",
    summary="Rewrite a file so that it is fast to shuffle.",
    details=(
        "DEST is one uncompressed HDF5 file with the same names, types, values and attributes, "
        "and its rows on axis 0. Labels are kept, a sparse matrix stays sparse, and like groups "
        "are set end to end. It appears only when it is complete. Whatever is left out is listed."
    ),
    define_flags=_define_flags,
    run=_run,
    render=_render,
)
