"""NumPy's files, and the sparse matrices that SciPy stores in them. They go side by side."""

import dataclasses
import pathlib
import posixpath
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

from jax_sgmc_data.cli.formats.format import Format
from jax_sgmc_data.cli.survey import Survey
from jax_sgmc_data.sources.catalog.entries import Entry, Listing, Storage
from jax_sgmc_data.sources.npy import NpyCatalog


class _Array(NamedTuple):
    """The file of an entry, and the code for its array."""

    file: str
    code: str
    is_sparse: bool = False


class _SideBySide(Listing):
    """Each array is named after its file, except those with names of their own in a lone file."""

    noun = "array"

    def __init__(self, paths: list[str]) -> None:
        self.name = ", ".join(paths)
        self._entries: dict[str, Entry] = {}
        owners: dict[str, str] = {}
        for path in paths:
            stem = pathlib.Path(path).stem
            if owners.setdefault(stem, path) != path or paths.count(path) > 1:
                raise ValueError(
                    f"{owners[stem]} and {path} would both be the field {stem!r}. Rename one."
                )
            for entry in _entries_of(path):
                name = (
                    posixpath.join(stem, entry.name).rstrip("/")
                    if paths[1:]
                    else entry.name or stem
                )
                self._entries[name] = dataclasses.replace(entry, name=name)

    def entries(self) -> dict[str, Entry]:
        return self._entries


class Numpy(Format):
    name, suffixes, starts = "NumPy", (".npy", ".npz"), (b"\x93NUMPY",)

    def catalogs(self, found: Survey) -> Iterator[Listing]:
        yield _SideBySide(found.files)

    def examine(self, found: Survey, catalog: Listing, used: dict[str, Entry]) -> None:
        for entry in used.values():
            if entry.is_text:
                raise ValueError(
                    f"{entry.label} holds text. Save it as codes, as np.unique gives them."
                )
        needed = {entry.place.file for entry in used.values()}
        rest = [x for name, x in catalog.entries().items() if name not in used]
        # `from_npy` takes whole files of dense arrays.
        if any(x.place.file in needed for x in rest) or any(
            x.place.is_sparse for x in used.values()
        ):
            for module in sorted(
                {"scipy.sparse" if x.place.is_sparse else "numpy as np" for x in used.values()}
            ):
                found.program.run(f"import {module}")

    def source(self, found: Survey, used: dict[str, Entry]) -> str:
        if not found.program.imports:
            files = {pathlib.Path(x.place.file).stem: x.place.file for x in used.values()}
            return f"jsd.from_npy({files if found.files[1:] else found.files[0]!r})"
        if any(zipfile.is_zipfile(x.place.file) and not x.storage.codecs for x in used.values()):
            found.loading_notes.append(
                "from_npy takes only whole files, and np.load reads the arrays of an .npz file "
                "into memory. To leave them on disk, run convert."
            )
        lines = [f"    {name!r}: {entry.place.code},\n" for name, entry in used.items()]
        return f"jsd.from_arrays({{\n{''.join(lines)}}})"


def _entries_of(path: str) -> Iterator[Entry]:
    if _is_sparse(path):
        import scipy.sparse  # type: ignore[import-untyped]  # JAX depends on it.

        try:
            matrix = scipy.sparse.load_npz(path)
        except Exception as error:  # zipfile, zlib, NumPy and SciPy each have errors of their own.
            raise ValueError(
                f"{path} is a damaged sparse matrix: {error}. Save it again."
            ) from error
        place = _Array(path, f"scipy.sparse.load_npz({path!r})", is_sparse=True)
        storage = Storage(matrix.shape, None, ("zip",))
        yield Entry.of_array("", path, matrix.shape, matrix.dtype, storage=storage, place=place)
        return
    for entry in NpyCatalog(path).entries().values():
        members = entry.place[1] if entry.place else ()
        array = entry.name.removesuffix("/".join(members)).rstrip("/")
        keys = "".join(f"[{key!r}]" for key in (*filter(None, [array]), *members))
        yield dataclasses.replace(
            entry, place=_Array(path, f"np.load({path!r}, mmap_mode='r'){keys}")
        )


def _is_sparse(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"data.npy", "format.npy", "shape.npy"}.issubset(archive.namelist())
    except zipfile.BadZipFile:
        return False
