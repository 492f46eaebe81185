"""What a path, a glob or a URL stands for: places on this machine, or in a filesystem."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Callable
from typing import Any, Literal

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.foreign import is_of
from jax_sgmc_data.base.retries import retried
from jax_sgmc_data.sources.files import File, expand_paths, natural_order
from jax_sgmc_data.sources.remote import RemoteFile, info_of


@dataclasses.dataclass(frozen=True)
class Place:
    """A path or a glob on this machine."""

    path: str

    wildcard = re.compile(r"[*?[]")

    @property
    def name(self) -> str:
        """What errors call it."""
        return self.path

    def at(self, path: str) -> "Place":
        """Another place in the same storage."""
        return dataclasses.replace(self, path=path)

    def absolute(self) -> "Place":
        """Links are not followed, since their own names may hold partitions."""
        return self.at(pathlib.Path(self.path).absolute().as_posix())

    def kind(self) -> Literal["file", "folder"] | None:
        return (
            "folder" if os.path.isdir(self.path) else "file" if os.path.lexists(self.path) else None
        )

    def is_glob(self) -> bool:
        return bool(self.wildcard.search(self.path)) and not self.kind()

    def matches(self) -> list["Place"]:
        """What a glob stands for, in natural order. Any other place stands for itself."""
        return list(map(self.at, expand_paths(self.path, "")))

    def files_below(self) -> list["Place"]:
        """All files in a folder, however deep. A broken link counts as one."""

        def refuse(error: OSError) -> None:
            raise error

        walk = os.walk(self.path, onerror=refuse, followlinks=True)
        return [self.at(pathlib.Path(top, x).as_posix()) for top, _, files in walk for x in files]

    def file(self) -> File:
        return File(self.path)


@dataclasses.dataclass(frozen=True)
class RemotePlace(Place):
    """A path or a glob in a filesystem of fsspec's."""

    filesystem: Any = None

    # A question mark starts a URL's query.
    wildcard = re.compile(r"^(?!https?://)[^*?[]*\?|^[^?]*[*[]")

    @property
    def name(self) -> str:
        """It leaves out a password or a signature."""
        url = self.path if "://" in self.path else self.filesystem.unstrip_protocol(self.path)
        return re.sub(r"(?<=://)[^/]*@|(?<=[^/])\?.*=.*", "", url)

    def absolute(self) -> Place:
        """The path as listings spell it."""
        return self.at(self.filesystem._strip_protocol(self.path))  # noqa: SLF001

    def kind(self) -> Literal["file", "folder"] | None:
        if (info := info_of(self.filesystem, self.path, self.name)) is None:
            return None
        return (
            "folder"
            if info["type"] == "directory" or info.get("mimetype") == "text/html"
            else "file"
        )

    def matches(self) -> list[Place]:
        if not self.is_glob():
            return [self]
        if not (paths := self._listed(self.filesystem.glob)):
            raise FileNotFoundError(f"no file matches {self.name}.")
        return list(map(self.at, sorted(paths, key=natural_order)))

    def files_below(self) -> list[Place]:
        return list(map(self.at, self._listed(self.filesystem.find, on_error="raise")))

    def file(self) -> File:
        return RemoteFile(self.filesystem, self.path, self.name)

    def _listed(self, request: Callable[..., list[str]], **options: Any) -> list[str]:
        self.filesystem.invalidate_cache()
        # By default, fsspec leaves out a folder that it fails to list.
        walks = type(self.filesystem).find is _fsspec().AbstractFileSystem.find
        return retried(self.name, lambda: request(self.path, **(options if walks else {})))


def places(
    paths: Any, user: str, filesystem: Any = None, is_open: Callable[[Any], bool] = lambda _: False
) -> list[Any]:
    """A `Place` for each path, glob or URL that `user` got. What `is_open` stays as it is."""
    if is_of(filesystem, "pyarrow.fs", "FileSystem"):
        inner = getattr(getattr(filesystem, "handler", None), "fs", None)
        filesystem = inner or _of_arrow(filesystem)
    elif filesystem is not None and not is_of(filesystem, "fsspec", "AbstractFileSystem"):
        raise TypeError(
            f"filesystem must be one of fsspec or pyarrow, but is {filesystem!r}. Make one with "
            "fsspec.filesystem(protocol), or pass a URL in place of the path."
        )

    def place(path: str) -> Place:
        if filesystem is not None:
            return RemotePlace(path, filesystem).absolute()
        if "://" in path:
            return RemotePlace(*_fsspec().core.url_to_fs(path)[::-1])
        return Place(os.path.expanduser(path))

    given = expand_paths(paths, user, lambda x: isinstance(x, str | os.PathLike) or is_open(x))
    return [item if is_open(item) else place(os.fspath(item)) for item in given]


def each_match(items: list[Any]) -> list[Any]:
    """What `places` gave, with the matches of each glob in its stead."""
    return [x for item in items for x in (item.matches() if isinstance(item, Place) else [item])]


def _of_arrow(filesystem: Any) -> Any:
    """A filesystem of pyarrow's as one of fsspec's."""
    base: Any = import_extra("fsspec.implementations.arrow", "remote", "filesystem=").ArrowFSWrapper

    class Wrapper(base):
        cachable, fsid = False, None  # fsspec's own id fails for all but HDFS.

        def cat_file(self, path: str, start: Any = None, end: Any = None, **_: Any) -> bytes:
            """From 0 on, fsspec's own would open a file that cannot seek, and then seek."""
            return super().cat_file(path, start, end, seekable=True)

        def __reduce__(self) -> Any:
            return _of_arrow, (filesystem,)

    return Wrapper(filesystem)


def _fsspec() -> Any:
    return import_extra("fsspec", "remote", "a URL")
