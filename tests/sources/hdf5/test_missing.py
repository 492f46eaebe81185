"""Numbers that were never data are refused when they are met, and data is not."""

import h5py
import numpy as np
import pytest

import jax_sgmc_data as jsd

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:numpy.ndarray size changed")


def write_variable(path, dtype, written, values=1, attributes=(), **options):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", 4)
        variable = file.createVariable("x", dtype, ("row",), **options)
        variable[written] = values
        variable.setncatts(dict(attributes))
    return netCDF4.default_fillvals[dtype]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("options", [{}, {"zlib": True, "chunksizes": (2,)}])
def test_the_default_fill_of_netcdf(path, dtype, options):
    fill = np.dtype(dtype).type(write_variable(path, dtype, slice(2), **options))
    data = jsd.from_hdf5(path, "x")
    assert data.read([0, 1]).tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"data\.h5:/x has no value in row 3: .* never written"):
        data.read([0, 3])
    assert jsd.from_hdf5(path, "x", raw=True).read([0, 3]).tolist() == [1, fill]
    write_variable(path := path.with_name("full.nc"), dtype, slice(4), **options)
    assert jsd.from_hdf5(path, "x").read([3]) == 1


def test_a_loader_refuses_a_hole_at_once_unless_a_view_leaves_it_out(path):
    write_variable(path, "f4", [0, 3])
    with pytest.raises(ValueError, match="no value in row 1"):
        jsd.HostLoader(jsd.from_hdf5(path), 2)
    with jsd.HostLoader(jsd.from_hdf5(path, "x").select([0, 3]), 2) as loader:
        assert loader.get_batch(loader.init_state(0))[1].tolist() == [1, 1]


def test_white_pixels_and_the_fill_value_of_plain_hdf5_are_data(path, write):
    write_variable(path, "u1", slice(4), [255, 0, 255, 7])
    assert jsd.from_hdf5(path, "x").read([0]) == 255
    write(None, shape=(4,), dtype="i2", fillvalue=-32767)
    assert jsd.from_hdf5(path, "x").read([0]) == -32767


def test_raw_unsigned_numbers_are_those_that_netcdf_decodes(path):
    import netCDF4

    attributes = {"_Unsigned": "true", "scale_factor": 0.5, "valid_max": np.int16(-6)}
    write_variable(path, "i2", slice(3), [1, -20, -3], attributes, fill_value=-1)
    with pytest.raises(ValueError, match=r"scale_factor=0\.5, _Unsigned=true, so .* raw=True"):
        jsd.from_hdf5(path, "x")
    stored = jsd.from_hdf5(path, "x", raw=True).read(np.arange(4)).astype("uint16")
    with netCDF4.Dataset(path) as file:
        assert (np.ma.masked_greater(stored, 65530) * 0.5).tolist() == file["x"][:].tolist()


def refused_rows(data):
    refused = []
    for row in range(len(data)):
        try:
            assert data.read([row]).all()
        except ValueError as error:
            refused += [row] * (f"no value in row {row}: it is virtual" in str(error))
    return refused


@pytest.fixture
def virtual(path):
    """Writes the dataset `v`, whose `parts` all come from sources of ones."""

    def virtual(*parts, **options):
        with h5py.File(path, "w") as file:
            layout = h5py.VirtualLayout((6, 2), "f4")
            for number, part in enumerate(parts):
                file[f"s{number}"] = np.ones((6, 2), "f4")[part]
                layout[part] = h5py.VirtualSource(file[f"s{number}"])
            file.create_virtual_dataset("v", layout, **options)
        return path

    return virtual


@pytest.mark.parametrize(
    ("parts", "axis", "rows"),
    [
        ([np.s_[:3]], 0, [3, 4, 5]),
        ([np.s_[::2]], 0, [1, 3, 5]),
        ([np.s_[:3], np.s_[2:5]], 0, [5]),
        ([np.s_[[0, 1, 4]]], 0, [2, 3, 5]),
        ([np.s_[:, :1], np.s_[1:, 1:]], 0, [0]),
        ([np.s_[:, :1]], 1, [1]),
    ],
)
def test_the_gaps_of_a_virtual_dataset_are_refused(virtual, parts, axis, rows):
    assert refused_rows(jsd.from_hdf5(path := virtual(*parts), "v", axis=axis)) == rows
    assert not jsd.from_hdf5(path, "v", axis=axis, raw=True).read(rows).all()


def test_no_refusal_without_gaps_or_when_they_are_nan(virtual):
    assert jsd.from_hdf5(virtual(np.s_[::2], np.s_[1::2]), "v").read(np.arange(6)).all()
    assert np.isnan(jsd.from_hdf5(virtual(np.s_[:3], fillvalue=np.nan), "v").read([5])).all()


def test_gaps_in_a_virtual_source_count_only_where_it_is_used(virtual):
    with h5py.File(path := virtual(np.s_[:3]), "a") as file:
        for name, part in (("good", np.s_[:3]), ("bad", np.s_[1:4])):
            layout = h5py.VirtualLayout((3, 2), "f4")
            layout[:] = h5py.VirtualSource(file["v"])[part]
            file.create_virtual_dataset(name, layout)
    assert refused_rows(jsd.from_hdf5(path, "good")) == []
    assert 2 in refused_rows(jsd.from_hdf5(path, "bad"))


def test_an_unlimited_source_that_is_shorter_than_its_neighbour(path):
    with h5py.File(path, "w", libver="latest") as file:
        layout = h5py.VirtualLayout((2,), "f4", maxshape=(None,))
        for number, length in enumerate((4, 2)):
            source = file.create_dataset(f"s{number}", data=np.ones(length, "f4"), maxshape=(None,))
            part = h5py.VirtualSource(source)[: h5py.h5s.UNLIMITED]
            layout[number : h5py.h5s.UNLIMITED : 2] = part
        file.create_virtual_dataset("v", layout)
    assert refused_rows(jsd.from_hdf5(path, "v")) == [5]
