"""What a command consists of, and the flags that several commands take."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from absl import flags

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

CSV_OPTIONS = {
    "sep": "delim",
    "quotechar": "quote",
    "skiprows": "skip",
    "header": "header",
    "decimal": "decimal_separator",
    "thousands": "thousands",
    "na_values": "nullstr",
    "encoding": "encoding",
}
"""What `--csv` takes, by the names that pandas has made familiar, and then by DuckDB's."""


@dataclasses.dataclass(frozen=True)
class Command:
    """One thing that the program does.

    Attributes:
        operands: The paths that it takes, as its help shows them. Each word stands for one or more.
        summary: One line for the list of commands.
        details: The rest of its help.
        define_flags: Adds the flags that not all commands have.
        run: Does the work, and returns the report that `--json` prints.
        render: The report as paragraphs for people.
    """

    operands: str
    summary: str
    details: str
    define_flags: Callable[[flags.FlagValues], None]
    run: Callable[[list[str], flags.FlagValues], dict[str, Any]]
    render: Callable[[dict[str, Any]], list[str]]


class _SizeParser(flags.ArgumentParser):
    def parse(self, argument: str) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]i?|)b?", argument.lower())
        size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
        if size < 1:
            raise ValueError("expected a size such as 500MB, 2GiB or a number of bytes")
        return size


class _PixelsParser(flags.ArgumentParser):
    def parse(self, argument: str) -> tuple[int, int]:
        match = re.fullmatch(r"([1-9]\d*)(?:[x,]([1-9]\d*))?", argument.lower())
        if not match:
            raise ValueError("expected a side such as 224, or a height and width such as 96x128")
        return int(match[1]), int(match[2] or match[1])


class _OptionParser(flags.ArgumentParser):
    def parse(self, argument: str) -> tuple[str, Any]:
        name, equals, value = argument.partition("=")
        if not (equals and name in CSV_OPTIONS):
            raise ValueError(f"expected one of {', '.join(CSV_OPTIONS)}, as in skiprows=2")
        if name == "na_values":  # An empty cell stays a null.
            return name, ["", *value.split(",")]
        known = {"true": True, "false": False}
        return name, int(value) if value.isdecimal() else known.get(value.lower(), value)


def define_file_flags(values: flags.FlagValues) -> None:
    """The arguments of the constructors."""
    flags.DEFINE_list(
        "fields",
        None,
        "The fields to use, as in x,meta/y. By default, the largest set that forms a table.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "group", "/", "The HDF5 or Zarr group from which names start.", flag_values=values
    )
    flags.DEFINE_integer(
        "axis",
        None,
        "The axis that counts the rows. By default the first, unless that is in doubt.",
        flag_values=values,
    )
    flags.DEFINE_bool(
        "raw", False, "Take packed numbers and fill values as they are stored.", flag_values=values
    )
    flags.DEFINE_bool(
        "join",
        None,
        "Set like HDF5 groups end to end; --nojoin takes them as fields. By default they are "
        "joined, unless there are under five and all have one shape.",
        flag_values=values,
    )
    flags.DEFINE_enum(
        "missing",
        None,
        ["mask", "drop", "error"],
        "What a null in a table does. By default it is an error.",
        flag_values=values,
    )
    flags.DEFINE_multi(
        _OptionParser(),
        flags.ArgumentSerializer(),
        "csv",
        None,
        f"How to read CSV, as in na_values=NA. Repeat it for any of {', '.join(CSV_OPTIONS)}.",
        flag_values=values,
    )
    flags.DEFINE_list(
        "text", None, "Columns of a CSV file that hold labels, such as 007.", flag_values=values
    )
    flags.DEFINE(
        _PixelsParser(),
        "size",
        None,
        "The size of images, as in 224, or 96x128 with the height first. By default their own if "
        "they share a small one, or else at most 224.",
        flag_values=values,
    )
    flags.DEFINE_enum(
        "mode", "RGB", ["RGB", "RGBA", "L"], "The channels of images.", flag_values=values
    )


def define_loader_flags(values: flags.FlagValues) -> None:
    """The arguments of a loader on which advice depends."""
    flags.DEFINE_integer(
        "batch_size",
        None,
        "The rows in a batch. By default 32, or all if there are fewer.",
        lower_bound=1,
        flag_values=values,
    )
    flags.DEFINE(
        _SizeParser(),
        "memory_limit",
        None,
        "The memory that a loader may take, as in 500MB or 2GiB. By default about 1GiB.",
        flag_values=values,
    )


def define_output_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("json", False, "Print the report as one JSON object.", flag_values=values)
    flags.DEFINE_bool(
        "verbose", False, "Log how the rows are read, and why, on stderr.", flag_values=values
    )
