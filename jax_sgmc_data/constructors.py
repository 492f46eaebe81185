"""The functions that make a `Dataset`: from stored rows, or from other datasets."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from jax_sgmc_data.base.fields import PyTree
from jax_sgmc_data.dataset import Dataset
from jax_sgmc_data.sources.hdf5.groups import Joining
from jax_sgmc_data.sources.hdf5.handles import origins_of
from jax_sgmc_data.sources.hdf5.table import hdf5_table
from jax_sgmc_data.sources.held import array_table
from jax_sgmc_data.sources.huggingface import huggingface_table
from jax_sgmc_data.sources.images import Images
from jax_sgmc_data.sources.npy import npy_table
from jax_sgmc_data.sources.python_rows import indexable_table
from jax_sgmc_data.sources.tables.frames import frame_table
from jax_sgmc_data.sources.tables.parquet import parquet_table
from jax_sgmc_data.sources.xarray import xarray_table
from jax_sgmc_data.sources.zarr.catalog import zarr_table
from jax_sgmc_data.transforms.joining import joined
from jax_sgmc_data.transforms.pipeline import Pipeline
from jax_sgmc_data.transforms.stages import NO_MAPS, EachBranch
from jax_sgmc_data.transforms.views import Zipped


def from_arrays(tree: PyTree) -> Dataset:
    """A dataset over a pytree of arrays with one entry a row. NumPy arrays are not copied.

    Lists of numbers count as arrays, as do pandas Series, by position and whatever their index. A
    DataFrame or a structured array becomes a dict of its columns. A Polars or Arrow table becomes
    one matrix, unless a value would change. A sparse matrix of SciPy's or JAX's stays sparse, and
    is made dense a batch at a time. A Zarr array, a backed AnnData's `X`, or a large array of h5py
    or xarray stays where it is stored.

    >>> jsd.from_arrays({"x": np.zeros((3, 2), np.float32), "y": [0, 1, 1]})
    from_arrays: 3 rows of {'x': float32[2], 'y': int64[]}
    """
    return Dataset(Pipeline(array_table(tree), "from_arrays"))


def from_npy(path_or_tree_of_paths: PyTree) -> Dataset:
    """A dataset over `.npy` or `.npz` files, which are memory-mapped.

    An `.npz` file becomes a dict of its arrays. Compressed ones are read into memory. Of others,
    the checksums of up to 64 MiB are checked. What is not numbers is left out, with a warning.

    >>> np.save("x.npy", np.zeros((3, 2), np.float32))
    >>> jsd.from_npy({"x": "x.npy"})
    from_npy: 3 rows of {'x': float32[2]}
    """
    return Dataset(Pipeline(npy_table(path_or_tree_of_paths), "from_npy"))


def from_hdf5(
    path_or_paths_or_group: Any,
    fields: Any = None,
    *,
    group: str = "/",
    axis: int = 0,
    memory_map: bool = True,
    join: str | Iterable[str] | None = None,
    per_group: str | Iterable[str] = (),
    pad_to: int | Mapping[str, int] | None = None,
    raw: bool = False,
    filesystem: Any = None,
) -> Dataset:
    """A dataset over HDF5 files, whose rows stay on disk.

    Args:
        path_or_paths_or_group: A path or a URL; a glob, whose files are taken in natural order; an
            open file object, `h5py.File` or group, which stays the caller's to close; or a list.
        fields: A list of dataset names, which gives a dict, or a name, dict or tuple of names,
            which gives a batch that shape. A compound's member is named `dataset/member`. A
            sparse matrix or a categorical of anndata or 10x is named by its group. Text comes as
            int32 codes. By default, every dataset of numbers under `group`, with a warning that
            lists the others.
        group: The group from which names start.
        axis: The axis that counts the rows. For MATLAB's rows it is -1.
        memory_map: False reads with system calls instead. That is slower, but a file that shrinks
            during a read then gives an error, where a map would kill the process.
        join: HDF5 groups to set end to end: a glob, whose groups are taken in natural order, or a
            list. Names in `fields` then start from each of them, and a dict batch gains the field
            `"group"`, the number of a row's group.
        per_group: The datasets that describe a whole group. They repeat for each of its rows.
        pad_to: The length of a row's first axis, for each field in which that differs between
            groups; or a dict of lengths for some datasets. The last real entry repeats, and a
            padded field `x` comes with a boolean field `x_mask`.
        raw: Whether to give stored numbers that are not the values: packed ones, a fill value of
            netCDF's, or a gap in a virtual dataset. Otherwise those are an error.
        filesystem: A filesystem of fsspec or pyarrow in which the paths lie.

    >>> import h5py
    >>> with h5py.File("data.h5", "w") as file:
    ...     file["x"], file["y"] = np.zeros((3, 2), np.float32), np.zeros(3, np.int8)
    >>> jsd.from_hdf5("data.h5", {"features": "x"})
    from_hdf5: 3 rows of {'features': float32[2]}
    >>> with h5py.File("episodes.h5", "w") as file:
    ...     file["run_1/reward"], file["run_2/reward"] = [0.5, 1.5], [2.5]
    >>> jsd.from_hdf5("episodes.h5", join="run_*").read([0, 1, 2])["group"].tolist()
    [0, 0, 1]
    """
    origins = origins_of(path_or_paths_or_group, filesystem)
    table = hdf5_table(
        origins, fields, group, axis, memory_map, raw, Joining(join, per_group, pad_to)
    )
    return Dataset(Pipeline(table, "from_hdf5"))


def from_table(table: Any, fields: Any = None, *, missing: str = "error") -> Dataset:
    """A dataset over a data frame or an Arrow stream, whose columns are copied into memory.

    Columns keep their types. Lists of equal length are arrays, structs are dicts, and decimals
    are float64. It needs the extra `parquet`.

    Args:
        table: A table of pandas, Polars, DuckDB or pyarrow, or whatever exports an Arrow stream.
        fields: As for `from_hdf5`; a struct's member is `column/member`. A text or categorical
            column comes as int32 codes, whose labels are in `Dataset.categories`: sorted, unless
            the categorical has an order. By default, all columns of numbers, with a warning that
            lists the others.
        missing: What a null does, which is also how pandas exports NaN. `"error"` refuses it, and
            `"drop"` leaves out its row. `"mask"` puts a real value of the column in its place,
            and gives every field a field `<name>_mask`, which is false there.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"age": [40, 50], "dose": [0.5, 1.5], "ill": ["yes", "no"]})
    >>> data = jsd.from_table(frame, {"x": jsd.matrix("age", "dose"), "y": "ill"})
    >>> data
    from_table: 2 rows of {'x': float32[2], 'y': int32[]}
    >>> data.categories
    {'y': ['no', 'yes']}
    """
    return Dataset(Pipeline(frame_table(table, fields, missing), "from_table"))


def from_parquet(
    paths: Any, fields: Any = None, *, missing: str = "error", filesystem: Any = None
) -> Dataset:
    """A dataset over Parquet files, whose rows stay on disk. A row group is a chunk.

    Only the columns in `fields` are read, and those of several files line up by name. It needs
    the extra `parquet`.

    Args:
        paths: A file or a URL; a glob or a folder, whose files are taken in natural order; or a
            list of these. Hive's partitions, such as a folder `year=2024`, are columns too. They
            are numbers or booleans if all their names read as such and no two become one, so `01`
            is 1, but `1.1` beside `1.10` is text. An ordered categorical loses its order there.
        fields: As for `from_table`. Codes are the same in all the files.
        missing: As for `from_table`.
        filesystem: As for `from_hdf5`.

    >>> import pandas as pd
    >>> pd.DataFrame({"age": [40, None, 60], "ill": [True, True, False]}).to_parquet("a.parquet")
    >>> jsd.from_parquet("a.parquet", missing="drop")
    from_parquet: 2 rows of {'age': float64[], 'ill': bool[]}
    """
    return Dataset(Pipeline(parquet_table(paths, fields, missing, filesystem), "from_parquet"))


def from_zarr(
    store: Any,
    fields: Any = None,
    *,
    group: str = "/",
    axis: int = 0,
    raw: bool = False,
    filesystem: Any = None,
) -> Dataset:
    """A dataset over Zarr stores of version 2 or 3, whose rows stay where they are.

    A sparse matrix of anndata's is one field. It needs the extra `zarr`.

    Args:
        store: The path of a folder or zip file, a glob, a URL, or zarr's own store, group or
            array; or a list of them, which are joined end to end.
        fields: As for `from_hdf5`, like `group`, `axis`, `raw` and `filesystem`.

    >>> import zarr
    >>> _ = zarr.create_array("data.zarr", name="x", data=np.zeros((3, 2), np.float32))
    >>> jsd.from_zarr("data.zarr")
    from_zarr: 3 rows of {'x': float32[2]}
    """
    table = zarr_table(store, filesystem, fields, group, axis, raw)
    return Dataset(Pipeline(table, "from_zarr"))


def from_xarray(data: Any, dim: Hashable, fields: Any = None) -> Dataset:
    """A dataset over an xarray `Dataset` or `DataArray`. What is lazy stays so.

    xarray decodes packing and fill values, so a missing value is NaN. It needs the extra `xarray`.

    Args:
        data: The variables. A `DataArray` gives rows of one array. The parts in a list are lined
            up and set end to end, as the files of `from_hdf5` are.
        dim: The dimension that counts the rows. The others keep their order.
        fields: Names of variables or coordinates, as in `from_hdf5`. By default, every data
            variable of numbers along `dim`. Text comes as int32 codes if it is named.

    >>> import xarray
    >>> weather = xarray.Dataset({"rain": (("site", "day"), np.zeros((2, 3), np.float32))})
    >>> jsd.from_xarray(weather, "day")
    from_xarray: 3 rows of {'rain': float32[2]}
    """
    return Dataset(Pipeline(xarray_table(data, dim, fields), "from_xarray"))


def from_images(folder_or_paths: Any, size: int | tuple[int, int], *, mode: str = "RGB") -> Dataset:
    """A dataset over image files, each set upright, scaled, and cropped about its centre.

    Hidden and stray files are skipped, and a broken image is an error with its path. 16-bit images
    are scaled to 8 bits. It needs the extra `images`.

    Args:
        folder_or_paths: A folder, whose subfolders are the labels, in sorted order. Or a glob or a
            list of paths, which have no labels. A list keeps its order.
        size: One int for a square, or `(height, width)`.
        mode: `"RGB"`, which drops transparency; `"RGBA"`; or `"L"`, grey with no channel axis.

    >>> import os, PIL.Image
    >>> os.makedirs("pets/cat")
    >>> PIL.Image.new("RGB", (64, 48)).save("pets/cat/1.jpg")
    >>> data = jsd.from_images("pets", 32)
    >>> data, data.categories
    (from_images: 1 rows of {'image': uint8[32, 32, 3], 'label': int32[]}, {'label': ['cat']})
    """
    return Dataset(Pipeline(Images(folder_or_paths, size, mode), "from_images"))


def from_indexable(obj: Any) -> Dataset:
    """A dataset over anything with `__len__` and `__getitem__`, such as a PyTorch dataset.

    Each item is a row, and must be the same whenever it is read.

    >>> jsd.from_indexable([{"x": [0.5, 1.5], "y": 0}, {"x": [2.5, 3.5], "y": 1}])
    from_indexable: 2 rows of {'x': float64[2], 'y': int64[]}
    """
    return Dataset(Pipeline(indexable_table(obj), "from_indexable"))


def from_huggingface(
    dataset: Any,
    columns: Sequence[str] | None = None,
    *,
    tokenizer: Any = None,
    pad_to: int | Mapping[str, int] | None = None,
    pad_value: float | Mapping[str, float] = 0,
    truncate: bool = False,
) -> Dataset:
    """A dataset over one split of a Hugging Face dataset, in its own selection and order.

    A row is a dict of the columns, with images decoded. It needs the extra `huggingface`.

    Args:
        dataset: A `datasets.Dataset`.
        columns: The names of the columns to read. By default, all that its format shows.
        tokenizer: A tokenizer of `transformers`. Its fields, such as `input_ids`, replace the
            column of text. Two such columns, named in `columns`, are a pair.
        pad_to: The length of the tokens and of every column of lists, or a dict of lengths for
            some columns. A padded list `x` comes with a boolean field `x_mask`.
        pad_value: What fills the lists up, or a dict of that for some columns.
        truncate: Whether to cut a row that is longer than `pad_to`. Otherwise it is an error.
    """
    table = huggingface_table(dataset, columns, tokenizer, pad_to, pad_value, truncate)
    return Dataset(Pipeline(table, "from_huggingface"))


def zip(*datasets: Any) -> Dataset:
    """Equally long datasets side by side: each row is a tuple, and each branch keeps its maps.

    >>> tokens = jsd.from_arrays(np.arange(5))
    >>> [x.tolist() for x in jsd.zip(tokens.take(4), tokens.skip(1)).read([0, 3])]
    [[0, 3], [1, 4]]
    """
    parts = _pipelines("zip", datasets)
    if len({len(part.table) for part in parts}) > 1:
        raise ValueError(
            f"zip got datasets of {[len(part.table) for part in parts]} rows. They need the same "
            "length; cut the longer ones with take()."
        )
    stages = tuple(part.stage for part in parts)
    stage = EachBranch(stages) if any(stage is not NO_MAPS for stage in stages) else NO_MAPS
    recipe = f"zip({', '.join(part.recipe for part in parts)})"
    return Dataset(Pipeline(Zipped([part.table for part in parts]), recipe, stage))


def concatenate(datasets: Iterable[Any]) -> Dataset:
    """The rows of datasets with the same spec, one dataset after another.

    >>> jsd.concatenate([np.arange(2), np.arange(3)]).read([1, 2, 4]).tolist()
    [1, 0, 2]
    """
    if not isinstance(datasets, Iterable):
        raise TypeError("concatenate takes a list of datasets, as in concatenate([first, second]).")
    return Dataset(joined(_pipelines("concatenate", datasets)))


def _pipelines(name: str, datasets: Iterable[Any]) -> list[Pipeline]:
    parts = [Pipeline.of(data) for data in datasets]
    if not parts:
        raise ValueError(f"{name} needs at least one dataset.")
    return parts
