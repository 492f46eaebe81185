"""Each fault names the file and the dataset."""

import os

import h5py
import hdf5plugin
import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import draw

X = np.random.default_rng(0).standard_normal((400, 8)).astype(np.float32)
LAYOUTS = [{}, {"chunks": (50, 8)}, {"compression": "gzip"}, {"compression": "lzf"}]


def test_missing_foreign_and_cut_off_files(write, path):
    with pytest.raises(FileNotFoundError, match=r"data\.h5"):
        jsd.from_hdf5(path)
    with pytest.raises(FileNotFoundError, match="no file matches"):
        jsd.from_hdf5(path.parent / "*.h5")
    path.write_text("x,y\n1,2\n")
    with pytest.raises(OSError, match=r"data\.h5 is not an HDF5 file.*from_parquet.*from_table"):
        jsd.from_hdf5(path)
    with pytest.raises(IsADirectoryError, match="from_zarr"):
        jsd.from_hdf5(path.parent)
    os.truncate(write(X), 5000)
    with pytest.raises(OSError, match=r"data\.h5 cannot be opened.*truncated"):
        jsd.from_hdf5(path)


@pytest.fixture
def mixed(path):
    with h5py.File(path, "w") as file:
        file["images"], file["train/labels"], file["short"] = X, np.arange(400), np.arange(3)
        file["name"], file["rate"], file["lost"] = ["a"] * 400, 0.5, h5py.SoftLink("/nowhere")
        file.create_dataset("pointers", (400,), h5py.ref_dtype)
        file.create_dataset("ragged", (400,), h5py.vlen_dtype("i4"))
    return path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["imges"]}, r"data\.h5 has no dataset 'imges'\. Did you mean 'images'\?"),
        ({"fields": ["labels"]}, "Did you mean 'train/labels'"),
        ({"fields": ["images/x"]}, "no dataset 'images/x'"),
        ({"group": "trian"}, r"data\.h5 has no group '/trian'\. Did you mean 'train'"),
        ({"fields": ["images", "short"]}, r"data\.h5:/short has 3 rows, but images has 400"),
        ({"fields": ["pointers"]}, r"data\.h5:/pointers holds references"),
        ({"fields": ["ragged"]}, r"data\.h5:/ragged holds rows of different lengths"),
        ({"fields": ["rate"]}, r"data\.h5:/rate is a scalar"),
        ({"fields": ["lost"]}, r"data\.h5:/lost is a broken link"),
        ({"fields": ["short"], "axis": 1}, r"data\.h5:/short .* no axis 1"),
        ({"fields": []}, "fields is empty"),
    ],
)
def test_a_bad_choice_of_fields(mixed, options, message):
    with pytest.raises(ValueError, match=message):
        jsd.from_hdf5(mixed, **options)


def test_a_group_that_is_no_table_lists_its_datasets_and_the_fields_that_work(mixed):
    with pytest.raises(ValueError, match=r"fields=\['images', 'train/labels'\]") as error:
        jsd.from_hdf5(mixed)
    assert "images: (400, 8) float32" in str(error.value)
    assert "short: (3,) int64" in str(error.value)
    assert len(jsd.from_hdf5(mixed, ["images", "train/labels"])) == 400


@pytest.mark.parametrize("other", [{"x": X[:, :3]}, {"x": X, "y": X}])
def test_files_that_disagree(write, tmp_path, other):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.update(other)
    with pytest.raises(ValueError, match=r"other\.h5 has rows of \{'x'.*data\.h5 has rows of"):
        jsd.from_hdf5([write(X), tmp_path / "other.h5"])


def test_a_missing_filter_is_named_at_once(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (4,), "f4", compression=305, allow_unknown_filter=True)
    with pytest.raises(OSError, match=r"data\.h5:/x needs the HDF5 filter 'LZO'.*hdf5plugin"):
        jsd.from_hdf5(path)


@pytest.mark.parametrize(
    "options",
    [{"compression": "gzip"}, {"fletcher32": True}, {"compression": "lzf", "fletcher32": True}],
)
def test_a_corrupt_chunk(write, options):
    path = write(X, chunks=(50, 8), **options)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(3).byte_offset
    content = bytearray(path.read_bytes())
    content[offset + 200] ^= 1
    path.write_bytes(content)
    data = jsd.from_hdf5(path, "x")
    assert (data.read([0]) == X[0]).all()
    with pytest.raises(Exception, match=r"data\.h5:/x: the chunk \[150:200, 0:8\] cannot be read"):
        draw(jsd.HostLoader(data, 100), 4)


@pytest.mark.parametrize("codec", [hdf5plugin.Zstd(), hdf5plugin.Blosc(), hdf5plugin.LZ4()])
@pytest.mark.parametrize("kept", [3, 20, -1])
def test_a_chunk_that_is_cut_short(write, codec, kept):
    path = write(X.round(), chunks=(50, 8), **codec)
    with h5py.File(path, "a") as file:
        stored = file["x"].id.read_direct_chunk((50, 0))[1]
        file["x"].id.write_direct_chunk((50, 0), stored[:kept])
    with pytest.raises(OSError, match=r"data\.h5:/x: the chunk \[50:100, 0:8\] cannot be read"):
        jsd.from_hdf5(path).read([60])


@pytest.mark.parametrize("options", LAYOUTS)
@pytest.mark.parametrize("change", ["truncated", "replaced", "modified"])
def test_a_file_that_changes_between_blocks(write, tmp_path, options, change):
    path = write(X, **options)
    loader = jsd.HostLoader(jsd.from_hdf5(path), 10, cached_batches=1, prefetch=0)
    state, _ = jax.block_until_ready(loader.get_batch(loader.init_state(0)))
    if change == "truncated":
        os.truncate(path, 3000)
    elif change == "replaced":
        (tmp_path / "new").write_bytes(path.read_bytes())
        os.replace(tmp_path / "new", path)
    else:
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(Exception, match=rf"data\.h5:/x: .*was {change}"):
        jax.block_until_ready(loader.get_batch(state))


def test_a_value_that_does_not_fit_names_its_file(make_loader, write):
    path = write(np.array([1, 5_000_000_000]))
    for paths in (path, [path, path]):
        with pytest.raises(ValueError, match=r"data\.h5:/x holds 5000000000"):
            make_loader(jsd.from_hdf5(paths), 1)


@pytest.mark.parametrize("userblock_size", [0, 512])
def test_a_truncated_file_of_the_newest_format_does_not_pass_for_one_being_written(
    write, userblock_size
):
    path = write(np.ones(10_000), {"libver": "latest", "userblock_size": userblock_size})
    os.truncate(path, 20_000)
    with pytest.raises(OSError, match=r"data\.h5 cannot be opened: .*truncated"):
        jsd.from_hdf5(path)
