"""Finds Parquet files, on this machine or in a `filesystem`, and opens them."""

import contextlib
import fnmatch
import io
import itertools
import os
import pathlib
import posixpath
import re
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_sgmc_data.sources.files import OTHER_READERS, File, expand_paths, natural_order

_SUFFIXES = (".parquet", ".parq", ".pq")
_WILDCARD = re.compile(r"[*?[]")
# The end of the footer, which holds the statistics of the last columns.
_TAIL_BYTES = 2**12
# These keep the files of earlier versions, so reading all files would bring deleted rows back.
_VERSIONED = {
    "a Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "a Hudi": re.compile(r"(^|/)\.hoodie/"),
    "an Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$"),
}


class Found(NamedTuple):
    """A file's path, and the folder that the user's words for it start from."""

    path: str
    root: str


class Storage:
    """This machine's files, or those of a pyarrow or fsspec `filesystem`."""

    def __init__(self, filesystem: Any) -> None:
        from pyarrow import fs

        self.is_local = filesystem is None
        if type(getattr(filesystem, "handler", None)) is fs.FSSpecHandler:
            filesystem = filesystem.handler.fs
        self._fsspec = None
        if filesystem is None:
            filesystem = fs.LocalFileSystem()
        elif not isinstance(filesystem, fs.FileSystem):
            if not all(hasattr(filesystem, method) for method in ("open", "info", "find")):
                raise TypeError(
                    f"filesystem must be one of pyarrow or fsspec, but is {filesystem!r}. Make "
                    "one with fsspec.filesystem(protocol), or pyarrow.fs.FileSystem.from_uri(url)."
                )
            self._fsspec, filesystem = filesystem, fs.PyFileSystem(fs.FSSpecHandler(filesystem))
        self._arrow = filesystem

    def find(self, paths: Any) -> list[Found]:
        """The files that paths, globs and folders stand for, those of each in natural order."""
        given = expand_paths(paths, "from_parquet", lambda x: isinstance(x, str | os.PathLike))
        return [found for path in given for found in self._find(os.fspath(path))]

    def open(self, path: str) -> Any:
        """A file for one thread to read, and to close."""
        import pyarrow as pa

        if self._fsspec is None:
            return self._arrow.open_input_file(path)
        file = self._fsspec.open(path, "rb", cache_type="none")  # pyarrow reads what it needs.
        # fsspec's memory filesystem gives all readers one object, and so one position in it.
        return pa.BufferReader(file.getvalue()) if isinstance(file, io.BytesIO) else file

    def stamp(self, path: str) -> tuple[Any, ...] | None:
        """What changes when a file does, or None if it is gone."""
        info = self._arrow.get_file_info(path)
        if not info.is_file:
            return None
        if info.mtime_ns is not None:
            return info.size, info.mtime_ns
        with self.open(path) as file:
            file.seek(max(0, info.size - _TAIL_BYTES))
            return info.size, zlib.crc32(file.read(_TAIL_BYTES))

    def _find(self, given: str) -> list[Found]:
        if self.is_local:
            if "://" in given:
                raise ValueError(
                    f"{given} is a URL. Pass filesystem= too, such as "
                    f"fsspec.filesystem({given.partition('://')[0]!r})."
                )
            given = pathlib.Path(os.path.expanduser(given)).as_posix()
        if not _WILDCARD.search(given) or self._exists(given):
            root = self._canonical(given)
            if self._arrow.get_file_info(root).is_file:
                return [Found(root, posixpath.dirname(root))]
            matches = [root]
        else:
            parts = given.split("/")
            fixed = list(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts))
            root = self._canonical("".join(f"{part}/" for part in fixed))
            if self.is_local:
                matches = list(map(_absolute, expand_paths(given, "from_parquet")))
            else:
                matches = self._glob(root, parts[len(fixed) :])
        below = {path for match in matches for path in self._files_at(match)}
        _refuse_versioned(given, [path.removeprefix(root) for path in below])
        files = [path for path in below if self._is_data(path, root)]
        if not files:
            raise FileNotFoundError(f"there is no Parquet file in {given}. {OTHER_READERS}")
        return [Found(path, root) for path in sorted(files, key=natural_order)]

    def _canonical(self, path: str) -> str:
        """The path as listings spell it, without a protocol or a final slash."""
        path = _absolute(path) if self.is_local else path
        if not self._exists(path):
            raise FileNotFoundError(f"{path}: there is no such file or folder.")
        path = self._fsspec.info(path)["name"] if self._fsspec else path
        return path.rstrip("/") or path

    def _exists(self, path: str) -> bool:
        from pyarrow import fs

        return self._arrow.get_file_info(path).type != fs.FileType.NotFound

    def _list(self, folder: str, recursive: bool) -> list[Any]:
        from pyarrow import fs

        return self._arrow.get_file_info(fs.FileSelector(folder, recursive=recursive))

    def _files_at(self, path: str) -> list[str]:
        """All files below a folder, or else the path itself. A broken link counts as a file."""
        from pyarrow import fs

        folder = fs.FileType.Directory
        if self._arrow.get_file_info(path).type != folder:
            return [path]
        return [info.path for info in self._list(path, recursive=True) if info.type != folder]

    def _glob(self, folder: str, parts: list[str]) -> list[str]:
        if not any(parts):
            return [folder]
        part, *rest = parts
        if part == "**":
            below = [info.path for info in self._list(folder, recursive=True) if not info.is_file]
            return [path for each in (folder, *below) for path in self._glob(each, rest)]
        return [
            path
            for info in self._list(folder, recursive=False)
            if fnmatch.fnmatchcase(info.base_name, part) and not (rest and info.is_file)
            for path in self._glob(info.path, rest)
        ]

    def _is_data(self, path: str, root: str) -> bool:
        """Writers leave markers, checksums and unfinished files beside the data."""
        for part in path.removeprefix(root).split("/"):
            if part.startswith(".") or (part.startswith("_") and "=" not in part):
                return False
        if path.lower().endswith(_SUFFIXES):
            return True
        with self.open(path) as file:  # Hive and Athena give their files no suffix.
            start = file.read(4)
        if not start and not re.search(r"\.[^/]*$|_\$folder\$$", path):
            warnings.warn(
                f"{path} is empty, and is left out. Hive writes such files for parts with no rows, "
                "but a failed copy does too. If it is meant to be empty, delete it.",
                stacklevel=1,
            )
        return start == b"PAR1"


class StoredFile:
    """A file that is opened for each read, so that any number of them take no descriptors."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.name, self._storage = path, storage
        self._local = File(path) if storage.is_local else None
        self._stamp = None if storage.is_local else storage.stamp(path)

    def witness(self) -> Any:
        return self._local.witness() if self._local else self._stamp

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """The open file. If it has changed, that is the error, whatever else went wrong."""
        path = self._local.path if self._local else self.name
        unchanged = self._local.unchanged("from_parquet") if self._local else self._unchanged()
        with unchanged, self._storage.open(path) as file:
            yield file

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Checks only afterwards, since each check is a round trip."""
        try:
            yield
        finally:
            if self._storage.stamp(self.name) != self._stamp:
                raise OSError(
                    f"from_parquet: the file {self.name} was changed or deleted after it was "
                    "opened. Leave a file as it is while it is read, or open it again to use its "
                    "new contents."
                )


def _absolute(path: str) -> str:
    """Links are not followed, since their own names may hold the partitions."""
    return pathlib.Path(path).absolute().as_posix()


def _refuse_versioned(given: str, paths: list[str]) -> None:
    for name, marker in _VERSIONED.items():
        if any(map(marker.search, paths)):
            raise ValueError(
                f"{given} holds {name} table, whose files can include rows that were deleted or "
                "replaced. Read it with its own library, and pass the result to from_table."
            )
