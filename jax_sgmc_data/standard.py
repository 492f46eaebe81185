"""Well-known datasets by name: where they are, fetching them, and their plain binary formats.

The addresses, sizes and checksums are those that TensorFlow Datasets records. Nothing is unpickled.
"""

import gzip
import hashlib
import math
import numbers
import os
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_sgmc_data.base.replacing import local_path, replacing
from jax_sgmc_data.dataset import Dataset
from jax_sgmc_data.sources.held import array_table
from jax_sgmc_data.transforms.pipeline import Pipeline


class Remote(NamedTuple):
    """A file on the web."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]

    def is_at(self, path: str) -> bool:
        """Whether `path` holds exactly this file."""
        if os.path.getsize(path) != self.size:
            return False
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256


_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist"
_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"

# For the two in IDX files: the training images and labels, then those for testing.
_FILES = {
    "mnist": [
        Remote(
            f"{_MNIST}/train-images-idx3-ubyte.gz",
            9912422,
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        Remote(
            f"{_MNIST}/train-labels-idx1-ubyte.gz",
            28881,
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
        Remote(
            f"{_MNIST}/t10k-images-idx3-ubyte.gz",
            1648877,
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        Remote(
            f"{_MNIST}/t10k-labels-idx1-ubyte.gz",
            4542,
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ],
    "fashion_mnist": [
        Remote(
            f"{_FASHION}/train-images-idx3-ubyte.gz",
            26421880,
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        ),
        Remote(
            f"{_FASHION}/train-labels-idx1-ubyte.gz",
            29515,
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        ),
        Remote(
            f"{_FASHION}/t10k-images-idx3-ubyte.gz",
            4422102,
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        ),
        Remote(
            f"{_FASHION}/t10k-labels-idx1-ubyte.gz",
            5148,
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ],
    "cifar10": [
        Remote(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            170052171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ],
}
_UNPACKED = {"cifar-10-binary.tar.gz": "cifar-10-batches-bin"}

_CIFAR_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_CIFAR_MEMBERS = {
    "train": [f"data_batch_{i}.bin" for i in range(1, 6)],
    "test": ["test_batch.bin"],
}
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError)


def download(remote: Remote, path: str, timeout: float) -> None:
    """Writes `remote` to `path`, or leaves nothing there. `timeout` bounds each wait for data."""
    import http.client
    import ssl
    import urllib.error
    import urllib.request

    from tqdm.auto import tqdm

    checksum = hashlib.sha256()
    try:
        with (
            urllib.request.urlopen(remote.url, timeout=timeout) as response,
            replacing(path) as file,
            tqdm(total=remote.size, desc=remote.name, unit="B", unit_scale=True) as bar,
        ):
            while file.tell() <= remote.size and (piece := response.read(2**16)):
                checksum.update(piece)
                bar.update(file.write(piece))
            if checksum.hexdigest() != remote.sha256:
                raise OSError(
                    f"{remote.url} gave {file.tell()} bytes with SHA-256 {checksum.hexdigest()}, "
                    f"not {remote.size} with {remote.sha256}. Nothing was kept. Try again, or "
                    "pass a data_dir that holds the file."
                )
    except (
        urllib.error.URLError,
        http.client.HTTPException,
        ssl.SSLError,
        ConnectionError,
        TimeoutError,
    ) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()  # It holds the connection.
        raise ConnectionError(
            f"{remote.url} could not be downloaded ({error}). If you are offline, fetch it "
            f"elsewhere and save it as {path}, or pass a data_dir that holds it."
        ) from error


def load(
    name: str, *, data_dir: str | os.PathLike[str] | None = None, timeout: float = 30
) -> dict[str, Dataset]:
    """The splits `"train"` and `"test"`, in memory, with rows of a uint8 `image` and a `label`.

    Args:
        name: `"mnist"`, `"fashion_mnist"` or `"cifar10"`.
        data_dir: The folder of the dataset's files. Those that it lacks are downloaded into it.
            By default, `jax_sgmc_data/<name>` in `$XDG_CACHE_HOME` or `~/.cache`.
        timeout: The seconds to wait for a server that has stopped answering.
    """
    if name not in _FILES:
        raise ValueError(f"there is no dataset {name!r}. The names are {list(_FILES)}.")
    if not (isinstance(timeout, numbers.Real) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a positive number of seconds, but is {timeout!r}.")
    if data_dir is None:
        data_dir = os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "jax_sgmc_data", name)
    folder = local_path(data_dir, "load")
    if os.path.isfile(folder):
        raise NotADirectoryError(f"data_dir is the file {folder}. Pass the folder that holds it.")
    _refuse_others(name, folder)
    paths = [_local(remote, folder, timeout) for remote in _FILES[name]]
    if name == "cifar10":
        splits = read_cifar10(*paths)
    else:
        splits = {"train": read_labelled(*paths[:2]), "test": read_labelled(*paths[2:])}
    return {
        split: Dataset(
            Pipeline(
                array_table({**rows, "label": rows["label"].astype(np.int32)}),
                f"load({name!r})[{split!r}]",
            )
        )
        for split, rows in splits.items()
    }


def _refuse_others(name: str, folder: str) -> None:
    """MNIST and Fashion-MNIST have the same file names, so one could pass for the other."""
    needed = {remote.name for remote in _FILES[name]}
    for other, remotes in _FILES.items():
        for remote in remotes:
            path = os.path.join(folder, remote.name)
            clashes = other != name and remote.name in needed and os.path.isfile(path)
            if clashes and remote.is_at(path):
                raise ValueError(
                    f"{path} belongs to {other!r}, not {name!r}. Give each its own data_dir."
                )


def _local(remote: Remote, folder: str, timeout: float) -> str:
    """The file in `folder`. One that is there already may be repacked, so it has no checksum."""
    unpacked = _UNPACKED.get(remote.name, remote.name.removesuffix(".gz"))
    for name in (remote.name, unpacked):
        if os.path.exists(path := os.path.join(folder, name)):
            return path
    path = os.path.join(folder, remote.name)
    download(remote, path, timeout)
    return path


def read_idx(path: str, axes: int) -> np.ndarray:
    """An IDX file of bytes, gzipped or not: a type code, each axis's length, and the values."""
    with open(path, "rb") as file:
        content = file.read()
    try:
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except _DAMAGE as error:
        raise _damaged(path, str(error)) from error
    start = 4 + 4 * axes
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) != start + math.prod(shape):
        raise _damaged(path, f"it is not a whole IDX file of bytes with {axes} axes")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_labelled(images: str, labels: str) -> dict[str, np.ndarray]:
    """A split that is stored as two IDX files."""
    rows = {"image": read_idx(images, 3), "label": read_idx(labels, 1)}
    if len(rows["image"]) != len(rows["label"]):
        raise ValueError(
            f"{images} has {len(rows['image'])} images, but {labels} has {len(rows['label'])} "
            "labels. Delete both, and they will be downloaded again."
        )
    return rows


def read_cifar10(path: str) -> dict[str, dict[str, np.ndarray]]:
    """The splits of CIFAR-10's binary archive or its unpacked folder, with the channels last."""
    if os.path.isdir(path):
        contents = {file.name: file.read_bytes() for file in Path(path).glob("*.bin")}
    else:
        contents = _read_archive(path)
    splits = {}
    for split, names in _CIFAR_MEMBERS.items():
        for name in names:
            if not contents.get(name) or len(contents[name]) % _CIFAR_RECORD.itemsize:
                raise _damaged(path, f"it has no whole {name}")
        records = np.frombuffer(b"".join(contents[name] for name in names), _CIFAR_RECORD)
        images = np.ascontiguousarray(records["image"].transpose(0, 2, 3, 1))
        splits[split] = {"image": images, "label": records["label"]}
    return splits


def _read_archive(path: str) -> dict[str, bytes]:
    try:
        with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            contents = {
                os.path.basename(member.name): file.read()
                for member in archive
                if member.isfile() and (file := archive.extractfile(member))
            }
            stream.read()  # The checksum is at the end.
    except _DAMAGE as error:
        raise _damaged(path, str(error)) from error
    return contents


def _damaged(path: str, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged: {reason}. Delete it, and it will be downloaded again.")
