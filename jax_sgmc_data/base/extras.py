"""Optional packages, which are imported only when they are used."""

import importlib
import re
import sys
from typing import Any

OLDEST = {
    "blackjax": "1.7.1",
    "datasets": "4.0",
    "duckdb": "1.3",
    "fsspec": "2024.12",
    "numcodecs": "0.14",
    "optax": "0.2.6",
    "pyarrow": "21.0",
    "zarr": "3.1.3",
}
"""The lower bounds of the extras. A package that came without its extra may be older."""


def import_extra(module: str, extra: str, user: str) -> Any:
    """Imports `module`, or tells which `extra` the function or flag `user` needs."""
    package, install = module.partition(".")[0], f"'jax-sgmc-data[{extra}]'"
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{user} needs the package {package}. Install it with pip install {install}."
        ) from error
    if package in OLDEST and _numbers(found := sys.modules[package].__version__) < _numbers(
        OLDEST[package]
    ):
        raise ImportError(
            f"{user} needs {package} {OLDEST[package]} or later, but found {found}, which is too "
            f"old. Upgrade it with pip install {install}."
        )
    return imported


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
