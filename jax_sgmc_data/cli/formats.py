"""Tells the formats apart, and hands the files to the right survey."""

from absl import flags

from jax_sgmc_data.cli.hdf5_files import survey_hdf5
from jax_sgmc_data.cli.numpy_files import survey_numpy
from jax_sgmc_data.cli.survey import Survey
from jax_sgmc_data.sources.files import File
from jax_sgmc_data.sources.hdf5.handles import expand

NUMPY_SUFFIXES = (".npy", ".npz")


def survey(patterns: list[str], values: flags.FlagValues, *, skip_broken: bool = False) -> Survey:
    """What the files hold, given the flags that choose fields.

    With `skip_broken`, a dataset whose filter or source is missing is left out, not an error.
    """
    if values.fields is not None and not (values.fields and all(values.fields)):
        raise flags.Error("--fields has an empty name. Give names with commas between, as in x,y.")
    paths = expand(patterns)
    numpy = [path for path in paths if _is_numpy(path)]
    if not numpy:
        return survey_hdf5(patterns, values.fields, values.group, values.axis, skip_broken)
    if others := [path for path in paths if path not in numpy]:
        raise ValueError(
            f"{numpy[0]} is a NumPy file, but {others[0]} is not. Give files of one format."
        )
    if values.group != "/" or values.axis != 0:
        raise flags.Error(f"--group and --axis are for HDF5, but {numpy[0]} is a NumPy file.")
    return survey_numpy(paths, values.fields)


def _is_numpy(path: str) -> bool:
    with open(File(path).path, "rb") as stream:
        start = stream.read(8)
    if start.startswith(b"\x89HDF"):
        return False
    return start.startswith(b"\x93NUMPY") or path.endswith(NUMPY_SUFFIXES)
