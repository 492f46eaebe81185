"""Notices a netCDF 3 file that was cut short, whose missing rows the C library reads as zeros."""

import os
from typing import Any

import numpy as np

from jax_sgmc_data.base.extras import import_extra


def check_whole(file: Any) -> None:
    """Refuses an open `netCDF4.Dataset` that ends before its header says. It reads a few values."""
    path = file.filepath()
    if not file.data_model.startswith("NETCDF3"):
        return  # HDF5 checks the length of a netCDF 4 file itself.
    stored = sum(each.size * each.dtype.itemsize for each in file.variables.values())
    if stored > os.path.getsize(path) or _lacks_a_last_value(path):
        raise OSError(
            f"{path} is truncated: it ends before the last of its values, and netCDF would read "
            "the rest as zeros. Copy it again, or wait for its writer to finish."
        )


def _lacks_a_last_value(path: str) -> bool:
    """From memory, unlike from a file, the library refuses to read past the end."""
    netcdf = import_extra("netCDF4", "xarray", "from_xarray")
    try:
        file = netcdf.Dataset(path, memory=np.memmap(path, mode="r"))
    except PermissionError:  # It reads the header in pieces, which can overshoot a tiny file.
        return False
    with file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        try:
            for variable in file.variables.values():
                if variable.size:
                    variable[(-1,) * variable.ndim]
        except RuntimeError:
            return True
    return False
