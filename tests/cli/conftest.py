import json

import h5py
import numpy as np
import pytest

from jax_sgmc_data.cli import main


class Cli:
    """Runs the command line in this process."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, line):
        self._capture.readouterr()
        status = main(line.split())
        return status, *self._capture.readouterr()

    def text(self, line):
        status, output, errors = self(line)
        assert status == 0, errors
        return output

    def report(self, line):
        return json.loads(self.text(f"{line} --json"))

    def error(self, line, status=1):
        """The message of a run that has to fail."""
        found, output, errors = self(line)
        assert (found, output) == (status, "")
        assert errors.count("jax-sgmc-data: ") == 1
        assert "Traceback" not in errors
        return errors.partition("jax-sgmc-data: ")[2]


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Cli(capfd)


@pytest.fixture
def write(cli):
    """Writes datasets to an HDF5 file in the current folder, with h5py's options."""

    def write(name, datasets, **options):
        with h5py.File(name, "w") as file:
            for path, values in datasets.items():
                file.create_dataset(path, data=values, **options)

    return write


@pytest.fixture
def untidy(write):
    """`untidy.h5` has a table of `x` and `meta/y`, and one of everything that does not fit it."""
    table = {"x": np.arange(160.0).reshape(40, 4), "meta/y": np.arange(40, dtype=np.int8)}
    write("untidy.h5", {"x": table["x"]}, chunks=(10, 2), compression="gzip", shuffle=True)
    with h5py.File("untidy.h5", "a") as file:
        file["meta/y"], file["short"], file["count"] = table["meta/y"], np.zeros(50), 40
        file["names"], file["link"] = ["a"] * 40, h5py.SoftLink("/nowhere")
        file.create_dataset("ragged", (40,), h5py.vlen_dtype(np.int32))
    return table


@pytest.fixture
def paste():
    """Runs code, and returns the names that it defines."""

    def paste(code):
        names = {}
        exec(code, names)
        return names

    return paste
