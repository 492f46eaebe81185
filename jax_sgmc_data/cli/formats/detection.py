"""Tells the formats apart, and has the files surveyed as theirs."""

import collections
import itertools
import os
from collections.abc import Iterator
from typing import Any

from absl import flags

from jax_sgmc_data.cli.formats.csv import Csv
from jax_sgmc_data.cli.formats.format import Format
from jax_sgmc_data.cli.formats.images import ImageFiles
from jax_sgmc_data.cli.formats.numpy import Numpy
from jax_sgmc_data.cli.formats.tables import Parquet
from jax_sgmc_data.cli.formats.trees import Hdf5, Zarr
from jax_sgmc_data.cli.formats.xarray import Netcdf3
from jax_sgmc_data.cli.survey import Request, Survey
from jax_sgmc_data.sources.files import File, expand_paths

# A folder is judged by this many of its files.
_MOST_SAMPLED = 1000

HDF5, ZARR, NUMPY, PARQUET, IMAGES = Hdf5(), Zarr(), Numpy(), Parquet(), ImageFiles()
FORMATS: list[Format] = [HDF5, Csv(), ZARR, Netcdf3(), NUMPY, PARQUET, IMAGES]
"""Where the names or first bytes of two formats overlap, the earlier one wins."""


def survey(patterns: list[str], values: flags.FlagValues) -> Survey:
    """What the files hold, given the flags that choose fields."""
    if values.fields is not None and not (values.fields and all(values.fields)):
        raise flags.Error("--fields has an empty name. Give names with commas between, as in x,y.")
    if url := next((pattern for pattern in patterns if "://" in pattern), None):
        raise ValueError(
            f"{url} is a URL, but the command line reads local files. In Python, from_hdf5, "
            "from_parquet and from_zarr take a URL."
        )
    paths = expand_paths(patterns, "the command line")
    kind = _common_format(paths)
    for flag in dict.fromkeys(flag for each in FORMATS for flag in each.flags):
        if flag not in kind.flags and values[flag].value != values[flag].default:
            users = ", ".join(each.name for each in FORMATS if flag in each.flags)
            raise flags.Error(
                f"flags such as --{flag} are for {users}, but {paths[0]} is read as {kind.name}. "
                "Leave out the flag."
            )
    options: dict[str, Any] = {flag: values[flag].value for flag in kind.flags}
    return kind.survey(Request(patterns, paths, **options))


def format_by_name(path: str) -> Format | None:
    """The format other than HDF5 that a file's name suggests."""
    return next((kind for kind in FORMATS if path.lower().endswith(kind.suffixes)), None)


def is_zarr_folder(path: str) -> bool:
    marks = "zarr.json", ".zgroup", ".zarray"
    return any(os.path.isfile(os.path.join(path, name)) for name in marks)


def _common_format(paths: list[str]) -> Format:
    """HDF5 stands in for an unknown format: it may start later, and its error names the others."""
    first: dict[Format | None, str] = {}
    for path in paths:
        first.setdefault(_of_folder(path) if os.path.isdir(path) else _of_file(path), path)
    known = {kind: path for kind, path in first.items() if kind}
    # Markers and notes lie between Parquet files and images, whose catalogues pass over them.
    if None in first and not known.keys() & {PARQUET, IMAGES}:
        known.setdefault(HDF5, first[None])
    (kind, path), *others = known.items()
    if others:
        other, other_path = others[0]
        raise ValueError(
            f"{path} is read as {kind.name}, but {other_path} as {other.name}. Give files of one "
            "format. In Python, jsd.zip sets datasets of any formats side by side."
        )
    return kind


def _of_file(path: str) -> Format | None:
    named = format_by_name(path)
    if named is IMAGES:  # There may be millions, so they are not opened.
        return named
    with open(File(path).path, "rb") as stream:
        start = stream.read(64)
    return next((kind for kind in FORMATS if start.startswith(kind.starts)), named)


def _of_folder(folder: str) -> Format:
    if is_zarr_folder(folder):
        return ZARR
    sample = {path: _of_file(path) for path in itertools.islice(_files(folder), _MOST_SAMPLED)}
    counts = collections.Counter(filter(None, sample.values()))
    for kind, _ in counts.most_common():
        if kind in (PARQUET, IMAGES) and counts[kind] >= max(counts[HDF5], counts[NUMPY]):
            return kind
    example = next((path for path, kind in sample.items() if kind), os.path.join(folder, "a.zarr"))
    pattern = os.path.join(os.path.dirname(example), f"*{os.path.splitext(example)[1]}")
    raise IsADirectoryError(
        f"{folder} is a folder, but neither a Zarr store nor one of Parquet files or images. Name "
        f"what to read in it, as with {pattern!r}."
    )


def _files(folder: str) -> Iterator[str]:
    """The files below a folder that are not hidden, a few from each place."""
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (os.path.join(place, name) for name in sorted(names) if not name.startswith("."))
        yield from itertools.islice(filter(os.path.isfile, paths), _MOST_SAMPLED // 10)
