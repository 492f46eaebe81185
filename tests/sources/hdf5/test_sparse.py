"""The sparse matrices of anndata and 10x, as fields."""

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse

import jax_sgmc_data as jsd
from jax_sgmc_data.sources.columns import Columns
from jax_sgmc_data.sources.hdf5.table import backed_column
from tests.sources.contract import SourceContract, Y
from tests.support import assert_same

rng = np.random.default_rng(0)
COUNTS = (rng.integers(1, 9, (60, 7)) * (rng.random((60, 7)) < 0.4)).astype(np.float32)
COUNTS[[0, 30, 59]] = 0
ROWS = np.array([59, 5, 0, 5, 31, 58])


def write_10x(path, counts, genes=None, **options):
    """Cell Ranger's layout: genes by cells, in CSC form."""
    stored = scipy.sparse.csc_matrix(counts.T)
    with h5py.File(path, "w") as file:
        for name in ("data", "indices", "indptr"):
            file.create_dataset(f"matrix/{name}", data=getattr(stored, name), **options)
        file["matrix/shape"] = stored.shape
        file["matrix/barcodes"] = np.arange(len(counts)).astype("S")
        file["matrix/features/id"] = np.array(genes or list("abcdefg"), "S")
    return stored


class TestAnnData(SourceContract):
    expected = {"X": COUNTS, "obs/y": Y}  # noqa: RUF012

    def make(self, folder):
        data = anndata.AnnData(scipy.sparse.csr_matrix(COUNTS), obs={"y": Y})
        data.write_h5ad(folder / "data.h5ad")
        return jsd.from_hdf5(folder / "data.h5ad", ["X", "obs/y"])


class Test10xFiles(SourceContract):
    expected = COUNTS

    def make(self, folder):
        write_10x(folder / "1.h5", COUNTS[:25], compression="gzip", chunks=(16,))
        write_10x(folder / "2.h5", COUNTS[25:, ::-1], list("gfedcba"))
        return jsd.from_hdf5(folder / "*.h5", "matrix")


@pytest.mark.parametrize("memory_map", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"chunks": (1,)}, {"chunks": (3,)}, {"compression": "lzf"}]
)
def test_any_storage_of_the_vectors(path, options, memory_map):
    write_10x(path, COUNTS, dtype=">i4", **options)
    data = jsd.from_hdf5(path, "matrix", memory_map=memory_map)
    for rows in (ROWS, [0], np.arange(60)):
        assert_same(data.read(rows), COUNTS[rows])


def test_the_vectors_can_still_be_read_by_name(path):
    stored = write_10x(path, COUNTS)
    for options in (
        {"fields": ("matrix/data", "matrix/indices")},
        {"fields": ("data", "indices"), "group": "matrix"},
    ):
        assert_same(
            jsd.from_hdf5(path, **options).read(ROWS), (stored.data[ROWS], stored.indices[ROWS])
        )
    with pytest.warns(UserWarning, match="'matrix/barcodes' holds text"):
        assert list(jsd.from_hdf5(path).spec) == ["matrix"]
    anndata.AnnData(stored.T).write_h5ad(path)
    assert_same(jsd.from_hdf5(path, "X/data").read(ROWS), stored.data[ROWS])


def test_a_matrix_stored_by_columns_has_its_rows_on_axis_1(path):
    anndata.AnnData(scipy.sparse.csc_matrix(COUNTS)).write_h5ad(path)
    with pytest.raises(ValueError, match=r"data\.h5:/X is .* by columns .*axis=1.*tocsr"):
        jsd.from_hdf5(path, "X")
    for axis in (1, -1):
        assert_same(jsd.from_hdf5(path, "X", axis=axis).read([6, 0]), COUNTS.T[[6, 0]])


def test_a_matrix_with_no_entries_and_one_inside_a_matrix(path):
    empty = scipy.sparse.csr_matrix((60, 7), dtype="f4")
    layers = {"counts": scipy.sparse.csr_matrix(COUNTS)}
    anndata.AnnData(empty, obs={"y": Y}, layers=layers).write_h5ad(path)
    rows = jsd.from_hdf5(path, ("X", jsd.matrix("obs/y", "layers/counts"))).read(ROWS)
    assert_same(rows, (np.zeros((6, 7)), np.column_stack([Y, COUNTS])[ROWS]))


@pytest.mark.parametrize(
    ("name", "place", "value"), [("indices", 0, 7), ("indptr", 5, 999), ("shape", 1, 59)]
)
def test_a_damaged_matrix_is_named(path, name, place, value):
    write_10x(path, COUNTS)
    with h5py.File(path, "a") as file:
        file["matrix"][name][place] = value
    with pytest.raises(ValueError, match=r"data\.h5:/matrix is a damaged sparse matrix"):
        jsd.from_hdf5(path, "matrix").read(np.arange(59))


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_a_backed_matrix_becomes_a_column_on_disk(path, form, mode):
    anndata.AnnData(form(COUNTS)).write_h5ad(path, compression="gzip")
    backed = anndata.read_h5ad(path, backed=mode)
    table = Columns(backed_column(backed.X))
    assert_same(table.read(ROWS), COUNTS[ROWS])
    assert table.decoded_bytes
    assert backed_column(COUNTS) is backed_column(backed) is None
    backed.file.close()
