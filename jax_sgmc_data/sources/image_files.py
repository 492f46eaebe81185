"""The plain binary formats of MNIST and CIFAR-10. Nothing is unpickled."""

import gzip
import math
import os
import tarfile
import zlib
from pathlib import Path

import numpy as np

_CIFAR_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_CIFAR_MEMBERS = {
    "train": [f"data_batch_{i}.bin" for i in range(1, 6)],
    "test": ["test_batch.bin"],
}
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError)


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
