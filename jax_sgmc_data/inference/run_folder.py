"""The folder of a run, whose format docs/formats.md describes.

Draws are only ever added to the ends of their files. They count once a checkpoint that covers them
has replaced the last one, which happens in one step. So a reader needs no lock, and whatever a kill
leaves behind lies past the part of a file that anyone reads.
"""

import contextlib
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.locking import folder_lock, is_at
from jax_sgmc_data.base.replacing import local_path, make_folder, replacing, sync_folder
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.inference.recipe import Recipe
from jax_sgmc_data.inference.stored_trees import Leaf, Outline, leaves_of

VERSION = 2
_VERSION_ENTRY = "jax_sgmc_data_run"
_MANIFEST, _CHECKPOINT, _SAMPLES = "run.json", "checkpoint.npz", "samples"
# What a folder can hold before its run begins: hidden files, such as our lock and Jupyter's, our
# leftovers, and what systems put there.
_LITTER = (".*", f"{_MANIFEST}.*.partial", "desktop.ini", "lost+found", "Thumbs.db")
# The checksums of all sample files cover about this much, in so many stretches of each file.
_CHECKED_BYTES, _LEAST_CHECKED_BYTES, _STRETCHES = 2**22, 2**15, 16

_IN_WORDS = {
    "key": "another seed",
    "dataset": "a dataset with other views",
    "order": "another order",
    "sampler_chains": "another sampler, or another number of chains",
}


class Manifest(NamedTuple):
    """The settings and the types of a run. It never changes.

    Attributes:
        settings: The arguments of `run`, and the sizes and digests of its loader.
        batch: The outline of a batch.
        carry: The outline of the carry.
        output: The outline of one draw: the output of one step of all chains.
        batch_values: In version 1, a summary of each field of some batches.
    """

    settings: dict[str, Any]
    batch: Outline
    carry: Outline
    output: Outline
    batch_values: Any = None

    def draws_after(self, steps: int) -> int:
        return max(0, steps - self.settings["burn_in"]) // self.settings["thin"]


class Checkpoint(NamedTuple):
    """Where a run stands.

    Attributes:
        steps: The steps done.
        carry: The plain arrays of the carry after them.
        not_finite: For each chain, the first step whose output was not finite, or -1.
        recipe: What made those steps. Version 1 has none.
    """

    steps: int
    carry: list[np.ndarray]
    not_finite: np.ndarray
    recipe: Recipe | None = None


class RunFolder:
    """Reads a run's folder, and gives one caller at a time the right to write it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(local_path(path, "a run"))

    def manifest(self) -> Manifest | None:
        """None if the folder is absent or empty. One that holds something else is an error."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise NotADirectoryError(
                f"{self.path} is a file, but a run needs a folder. Name another."
            )
        names = sorted(x.name for x in self.path.iterdir() if not any(map(x.match, _LITTER)))
        if not names:
            return None
        found = None
        # It is opened even if it was not listed, since a writer may have only just made it.
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError):
            found = json.loads((self.path / _MANIFEST).read_bytes())
        if not (isinstance(found, dict) and _VERSION_ENTRY in found):
            lack = f"its {_MANIFEST} is damaged or another program's"
            raise ValueError(
                f"{self.path} is not the folder of a run: it holds {', '.join(names[:3])}"
                f"{' and more' * (len(names) > 3)}, and "
                f"{lack if _MANIFEST in names else f'no {_MANIFEST}'}. A new run needs a new or "
                "empty folder."
            )
        if found[_VERSION_ENTRY] not in range(1, VERSION + 1):
            raise ValueError(
                f"{self.path} has format version {found[_VERSION_ENTRY]}, but this release reads "
                f"up to version {VERSION}. Upgrade jax_sgmc_data."
            )
        with self._reading(_MANIFEST):
            manifest = Manifest(**{name: x for name, x in found.items() if name != _VERSION_ENTRY})
            manifest.draws_after(0)
            for outline in (manifest.batch, manifest.carry, manifest.output):
                leaves_of(outline)
        return manifest

    def checkpoint(self, manifest: Manifest) -> Checkpoint | None:
        """The last checkpoint, or None if the first has not been written yet."""
        # In this order, since a writer adds draws only after its first checkpoint.
        has_draws = any(file.has_draws() for file in self._files(manifest))
        if not (self.path / _CHECKPOINT).exists():
            if has_draws:
                raise self._damaged(f"it has samples, but no {_CHECKPOINT}")
            return None
        with self._reading(_CHECKPOINT), self._open_checkpoint() as saved:
            carry = [
                saved[f"carry_{number}"].view(leaf.dtype).reshape(leaf.shape)
                for number, leaf in enumerate(leaves_of(manifest.carry))
            ]
            recipe = Recipe.decode(saved["recipe"].tobytes()) if "recipe" in saved else None
            checkpoint = Checkpoint(int(saved["steps"]), carry, saved["not_finite"], recipe)
            checksums = saved["checksums"].tolist() if "checksums" in saved else None
        files = self._files(manifest)
        if checksums is not None and len(checksums) != len(files):
            raise self._damaged(f"its {_CHECKPOINT} is another run's")
        for file, checksum in zip(files, checksums or [None] * len(files), strict=True):
            if fault := file.fault(manifest.draws_after(checkpoint.steps), checksum):
                raise self._damaged(f"{_SAMPLES}/{file.path.name} {fault}")
        return checkpoint

    def samples(self, manifest: Manifest, steps: int) -> list[np.ndarray]:
        """Each output's draws from a checkpoint's `steps`, as `[draw, ...]`, left on disk."""
        return [file.mapped(manifest.draws_after(steps)) for file in self._files(manifest)]

    def check(self, found: Manifest, wanted: Manifest) -> None:
        """Refuses a call whose settings or types are not those of the run that is here."""
        if difference := _difference(found, wanted):
            raise ValueError(
                f"{self.path} holds a run with {difference}. Repeat its call to go on with it. "
                "For a new run, pass overwrite=True or name another folder."
            )

    def check_may_overwrite(self) -> None:
        """Refuses a folder that holds something else than a run, be that damaged or not."""
        with contextlib.suppress(OSError):
            if _VERSION_ENTRY.encode() in (self.path / _MANIFEST).read_bytes():
                return
        self.manifest()

    @contextlib.contextmanager
    def writing(
        self, manifest: Manifest, start: Checkpoint, new: bool, overwrite: bool
    ) -> Iterator["RunWriter"]:
        """Takes the lock, and makes the folder hold the run as at `start`, and nothing after it.

        Unless the run is `new`, `start` is the checkpoint that was read before the lock was taken.
        """
        with contextlib.ExitStack() as stack:
            try:
                locked = stack.enter_context(folder_lock(self.path, wait=False))
            except BlockingIOError as error:
                raise self._busy() from error
            if not locked:
                warn(
                    f"{self.path} cannot be locked, so a second writer would go unnoticed. Make "
                    "sure that only one job runs in it at a time."
                )
            if overwrite:
                self._remove_steps()
            if self._steps_on_disk() != (None if new else start.steps):
                raise self._busy()
            if new:
                entries = {_VERSION_ENTRY: VERSION, **manifest._asdict()}
                del entries["batch_values"]
                with replacing(str(self.path / _MANIFEST)) as file:
                    file.write(json.dumps(entries).encode() + b"\n")
            elif not (found := self.manifest()) or _difference(found, manifest):
                raise self._busy()
            for name in (_MANIFEST, _CHECKPOINT):
                for partial in self.path.glob(f"{name}.*.partial"):
                    partial.unlink()
            make_folder(self.path / _SAMPLES)
            files = self._files(manifest)
            for samples in files:
                samples.cut_to(manifest.draws_after(start.steps))
            sync_folder(self.path / _SAMPLES)
            anchor = stack.enter_context(open(self.path / _MANIFEST, "rb"))
            writer = RunWriter(self.path, manifest, files, anchor)
            if new:
                writer.save(start)
            yield writer

    def _remove_steps(self) -> None:
        """Removes the samples and the checkpoint. An earlier `Run` keeps the files that it maps."""
        self.check_may_overwrite()
        for path in (self.path / _SAMPLES).glob("*.npy"):
            if path.stem.isdecimal():
                path.unlink()
        (self.path / _CHECKPOINT).unlink(missing_ok=True)

    def _files(self, manifest: Manifest) -> list["_SampleFile"]:
        leaves = leaves_of(manifest.output)
        checked = max(_CHECKED_BYTES // max(1, len(leaves)), _LEAST_CHECKED_BYTES)
        return [
            _SampleFile(self.path / _SAMPLES / f"{number}.npy", leaf, checked)
            for number, leaf in enumerate(leaves)
        ]

    def _steps_on_disk(self) -> int | None:
        with contextlib.suppress(FileNotFoundError), self._open_checkpoint() as saved:
            return int(saved["steps"])
        return None

    @contextlib.contextmanager
    def _open_checkpoint(self) -> Iterator[Any]:
        with open(self.path / _CHECKPOINT, "rb") as file, np.lib.npyio.NpzFile(file) as saved:
            yield saved

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise self._damaged(f"its {name} cannot be read ({error!r:.200})") from error

    def _damaged(self, reason: str) -> ValueError:
        return ValueError(
            f"the run in {self.path} is damaged: {reason}. If it is a copy, copy it again while "
            "nothing writes to it. To start afresh, pass overwrite=True to run."
        )

    def _busy(self) -> BlockingIOError:
        return BlockingIOError(
            f"another process or thread is writing the run in {self.path}. Wait for it to end, "
            "read the run with open_run, or name another folder."
        )


class RunWriter:
    """Writes a run's folder, for whoever holds its lock.

    Someone may remove the folder and start another run at its path. So the writer holds on to its
    manifest, the `anchor`, and writes to a file only if that is still in place once it is open.
    """

    def __init__(
        self, path: Path, manifest: Manifest, files: list["_SampleFile"], anchor: IO[bytes]
    ) -> None:
        self._path = path
        self._manifest = manifest
        self._files = files
        self._anchor = anchor

    def add(self, steps: int, draws: Sequence[np.ndarray]) -> None:
        """Writes the latest draws after `steps` steps, given as `[draw, ...]` for each output."""
        for file, values in zip(self._files, draws, strict=True):
            with self._opened(file) as opened:
                file.write(opened, self._manifest.draws_after(steps) - len(values), values)

    def save(self, checkpoint: Checkpoint) -> None:
        """Makes `checkpoint` the last one. All draws up to it have been added."""
        draws, checksums = self._manifest.draws_after(checkpoint.steps), []
        for file in self._files:
            with self._opened(file) as opened:
                os.fsync(opened.fileno())
                checksums.append(file.checksum(opened, draws))
        leaves = zip(leaves_of(self._manifest.carry), checkpoint.carry, strict=True)
        entries: dict[str, Any] = {
            f"carry_{number}": x.view(leaf.stored_dtype) for number, (leaf, x) in enumerate(leaves)
        }
        entries |= {"not_finite": checkpoint.not_finite, "checksums": np.uint32(checksums)}  # type: ignore[arg-type]
        if checkpoint.recipe:
            entries["recipe"] = np.frombuffer(checkpoint.recipe.encode(), np.uint8)
        self._check_in_place()
        with replacing(str(self._path / _CHECKPOINT)) as new:
            self._check_in_place()
            np.savez(new, steps=np.int64(checkpoint.steps), **entries)
        for file in self._files:
            with self._opened(file) as opened:
                file.announce(opened, draws)

    def samples(self, steps: int) -> list[np.ndarray]:
        """As for `RunFolder`."""
        found = [file.mapped(self._manifest.draws_after(steps)) for file in self._files]
        self._check_in_place()
        return found

    @contextlib.contextmanager
    def _opened(self, file: "_SampleFile") -> Iterator[IO[bytes]]:
        self._check_in_place()
        with open(file.path, "r+b") as opened:
            self._check_in_place()
            yield opened

    def _check_in_place(self) -> None:
        if not is_at(self._path / _MANIFEST, self._anchor):
            raise RuntimeError(
                f"the run in {self._path} was removed, moved or replaced while this job was "
                "writing it. The job stops, and leaves whatever is there now alone."
            )


class _SampleFile:
    """A `.npy` file that grows along its first axis. Its header keeps one length as it does."""

    def __init__(self, path: Path, draw: Leaf, checked_bytes: int) -> None:
        self.path = path
        self._checked_bytes = checked_bytes
        self._draw = draw
        self._offset = len(self._header(0))

    def has_draws(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > self._offset

    def fault(self, draws: int, checksum: int | None) -> str | None:
        """Why the file does not hold `draws` draws, if it does not."""
        if not self.path.exists():
            return "is missing"
        if (size := self.path.stat().st_size) < self._size(draws):
            return f"is truncated: it has {size} bytes, but {draws} draws take {self._size(draws)}"
        # The count can lag behind the checkpoint, or be changing just now.
        before, _, after = self._header(0).partition(_count(0).encode())
        with open(self.path, "rb") as file:
            found = file.read(self._offset)
            if not (found.startswith(before) and found.endswith(after)):
                return "has another header"
            if checksum is not None and checksum != self.checksum(file, draws):
                return "does not hold the draws that were written to it"
        return None

    def checksum(self, file: IO[bytes], draws: int) -> int:
        """That of all draws or, of many, of stretches from their start to their end."""
        size = self._size(draws) - self._offset
        length = -(-min(size, self._checked_bytes) // _STRETCHES)
        checksum = 0
        for stretch in range(_STRETCHES):
            file.seek(self._offset + (size - length) * stretch // (_STRETCHES - 1))
            checksum = zlib.crc32(file.read(length), checksum)
        return checksum

    def mapped(self, draws: int) -> np.ndarray:
        memory = np.memmap(self.path, np.uint8, "r", shape=self._size(draws))[self._offset :]
        return memory.view(self._draw.dtype).reshape(draws, *self._draw.shape)

    def cut_to(self, draws: int) -> None:
        """Makes the file if need be, and drops what an earlier writer left after `draws` draws."""
        if not self.path.exists():
            self.path.touch()
        with open(self.path, "r+b") as file:
            self.announce(file, draws)
        if self.path.stat().st_size > self._size(draws):
            os.truncate(self.path, self._size(draws))

    def write(self, file: IO[bytes], first: int, values: np.ndarray) -> None:
        file.seek(self._size(first))
        file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def announce(self, file: IO[bytes], draws: int) -> None:
        """Lets NumPy see `draws` draws."""
        if file.read(self._offset) != self._header(draws):
            file.seek(0)
            file.write(self._header(draws))

    def _size(self, draws: int) -> int:
        return self._offset + draws * math.prod(self._draw.shape) * self._draw.dtype.itemsize

    def _header(self, draws: int) -> bytes:
        shape = "".join(f"{size}, " for size in (_count(draws), *self._draw.shape))
        dtype = self._draw.stored_dtype.str
        text = f"{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape})}}"
        magic = np.lib.format.magic(1, 0)
        # With its length and its newline, the header ends at a multiple of 64 bytes.
        text += " " * (-(len(magic) + 2 + len(text) + 1) % 64) + "\n"
        return magic + len(text).to_bytes(2, "little") + text.encode()


def _count(draws: int) -> str:
    return f"{draws:20}"


def _difference(found: Manifest, wanted: Manifest) -> str | None:
    """How the run that was found differs, in words. It leaves out what follows from a cause."""
    settings = [
        _IN_WORDS.get(name, f"{name}={found.settings.get(name)}, not {value}")
        for name, value in {**dict.fromkeys(found.settings), **wanted.settings}.items()
        if found.settings.get(name) != value
    ]
    if settings:
        return ", and ".join(settings)
    for tree in ("batch", "carry", "output"):
        old, new = (leaves_of(getattr(manifest, tree)) for manifest in (found, wanted))
        old_names, new_names = ([leaf.name for leaf in leaves] for leaves in (old, new))
        if old_names != new_names:
            return f"another structure of the {tree}: its arrays are {old_names}, not {new_names}"
        for before, now in zip(old, new, strict=True):
            if before != now:
                where = f"{tree} {now.name!r}" if now.name else f"the {tree}"
                return f"another shape or type: {where} is {before}, not {now}"
    return None
