"""Reads the arguments, runs one command, and turns whatever stops it into one message."""

import contextlib
import difflib
import json
import os
import signal
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from jax_sgmc_data.base.signals import signals_as_interrupts
from jax_sgmc_data.cli import bench, convert, inspect
from jax_sgmc_data.cli.command import define_file_flags, define_output_flags
from jax_sgmc_data.cli.text import WIDTH, columns, debug_logging, explain

_NAME = "jax-sgmc-data"
_COMMANDS = {"inspect": inspect.COMMAND, "bench": bench.COMMAND, "convert": convert.COMMAND}
_HELP = {"-h", "--help"}
_FILES = (
    "It takes HDF5 (h5ad, 10x and netCDF too), Zarr, Parquet, CSV, NumPy's and SciPy's files, "
    "and images. Several are joined end to end, in your order; a quoted glob takes them in natural "
    "order. Only .npy and .npz files are set side by side, as fields."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, by default this process's, and returns its exit status."""
    try:
        with _plain_warnings(), signals_as_interrupts():
            output = _run(list(sys.argv[1:] if argv is None else argv))
        print(output, flush=True)
    except flags.Error as error:
        return _fail(str(error), 2)
    except KeyboardInterrupt as interrupt:
        return _fail("interrupted.", 128 + next(iter(interrupt.args), signal.SIGINT))
    except BrokenPipeError:
        # The reader has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        return _fail(explain(error), 1)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"{_NAME}: {message}", file=sys.stderr)
    return status


def _run(words: list[str]) -> str:
    if words and words[0] in _HELP:
        return _overview()
    if not words or words[0] not in _COMMANDS:
        found = f"{words[0]!r} is not a command" if words else "no command was given"
        raise flags.Error(f"{found}. Start with one of {', '.join(_COMMANDS)}, or see --help.")
    name, command, values = words[0], _COMMANDS[words[0]], flags.FlagValues()
    define_file_flags(values)
    command.define_flags(values)
    define_output_flags(values)
    if _HELP.intersection(words):
        return _help(name, values)
    paths = _parse(words, values)
    with debug_logging(values.verbose):
        report = command.run(paths, values)
    if values.json:
        return json.dumps(report, indent=2)
    return "\n\n".join(filter(None, command.render(report)))


def _parse(words: list[str], values: flags.FlagValues) -> list[str]:
    """Sets the flags, and returns the paths among them."""
    name, more = words[0], f"See {_NAME} {words[0]} --help."
    try:
        paths = values(words)[1:]
    except flags.UnrecognizedFlagError as error:
        near = difflib.get_close_matches(error.flagname, list(values), n=1)
        hint = f"Did you mean --{near[0]}?" if near else more
        raise flags.Error(f"{name} has no flag --{error.flagname}. {hint}") from error
    except (flags.Error, ValueError) as error:
        raise flags.Error(f"{str(error).rstrip('.')}. {more}") from error
    operands = _COMMANDS[name].operands
    if len(paths) < len(operands.split()):
        raise flags.Error(f"{name} needs {operands}, but got {len(paths)} path(s). {more}")
    return paths


def _overview() -> str:
    listing = columns([[f"{name} {c.operands}", c.summary] for name, c in _COMMANDS.items()])
    return (
        f"Usage: {_NAME} COMMAND PATH... [FLAGS]\n\n"
        "Finds out how to draw minibatches from HDF5, Zarr, Parquet, NumPy and image files.\n\n"
        f"{listing}\n\nFor a command's flags, run {_NAME} COMMAND --help."
    )


def _help(name: str, values: flags.FlagValues) -> str:
    command = _COMMANDS[name]
    lines = []
    for flag in (values[key] for key in values):
        plain = flag.boolean or flag.default is None
        text = flag.help if plain else f"{flag.help} Default: {flag.default}"
        start = f"  --{flag.name}{'' if flag.boolean else '=...'}".ljust(22)
        lines.append(textwrap.fill(text, WIDTH, initial_indent=start, subsequent_indent=" " * 22))
    about = (textwrap.fill(x, WIDTH) for x in (f"{command.summary} {command.details}", _FILES))
    return "\n\n".join(
        [f"Usage: {_NAME} {name} {command.operands} [FLAGS]", *about, "\n".join(lines)]
    )


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    def show(message: Any, *_: Any, **__: Any) -> None:
        print(f"{_NAME}: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = show
        yield
