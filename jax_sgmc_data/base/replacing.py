"""Writes a file so that it is whole or absent, also after a power cut."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from typing import IO


def local_path(path: str | os.PathLike[str], user: str) -> str:
    """The absolute path that the function `user` is to write to. It refuses a URL."""
    name = os.path.expanduser(os.fsdecode(path))
    # `pathlib` turns a URL's two slashes into one.
    if re.match(r"[a-zA-Z][\w+.-]+:(/|:)", name):
        raise ValueError(
            f"{name} is a URL, but {user} needs a path on a disk of this machine. Name one, and "
            "copy the result, or mount the storage as a folder."
        )
    return os.path.realpath(name)


def make_folder(path: str | os.PathLike[str]) -> None:
    """Makes a folder and any that are missing above it, so that they outlast a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(os.path.abspath(path))
        make_folder(parent)
        os.makedirs(path, exist_ok=True)
        sync_folder(parent)


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Puts a folder's list of names on disk. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` in one step, unless the block raises."""
    make_folder(os.path.dirname(path))
    partial = f"{path}.{secrets.token_hex(4)}.partial"
    try:
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        sync_folder(os.path.dirname(path))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
