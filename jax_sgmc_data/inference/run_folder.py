"""The folder of a run, whose format docs/formats.md describes.

Draws are only ever added to the ends of their files. They count once a checkpoint that covers them
has replaced the last one, which happens in one step. So a reader needs no lock, and whatever a kill
leaves behind lies past the part of a file that anyone reads.
"""

import contextlib
import json
import math
import os
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_sgmc_data.base.locking import LOCK_NAME, folder_lock
from jax_sgmc_data.base.replacing import replacing
from jax_sgmc_data.inference.data_summary import Summary, agree
from jax_sgmc_data.inference.stored_trees import Leaf, Outline, leaves_of

VERSION = 1
_VERSION_ENTRY = "jax_sgmc_data_run"
_MANIFEST, _CHECKPOINT, _SAMPLES = "run.json", "checkpoint.npz", "samples"
# What a folder can hold before its run begins: our own lock and leftovers, and the Finder's.
_LITTER = (LOCK_NAME, f"{_MANIFEST}.*.partial", ".DS_Store")

_IN_WORDS = {
    "key": "another seed",
    "dataset": "a dataset with other views",
    "order": "another order",
}


class Manifest(NamedTuple):
    """What decides a run's samples, as far as the library can know. It never changes.

    Attributes:
        settings: The arguments of `run`, and the sizes and digests of its loader.
        batch: The outline of a batch.
        batch_values: A summary of each field of some batches, by which other data is noticed.
        carry: The outline of the carry.
        output: The outline of one draw: the output of one step of all chains.
    """

    settings: dict[str, Any]
    batch: Outline
    batch_values: list[Summary]
    carry: Outline
    output: Outline

    def draws_after(self, steps: int) -> int:
        return max(0, steps - self.settings["burn_in"]) // self.settings["thin"]


class Checkpoint(NamedTuple):
    """Where a run stands.

    Attributes:
        steps: The steps done.
        carry: The plain arrays of the carry after them.
        not_finite: For each chain, the first step whose output was not finite, or -1.
    """

    steps: int
    carry: list[np.ndarray]
    not_finite: np.ndarray


class RunFolder:
    """Reads a run's folder, and gives one caller at a time the right to write it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))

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
        if found[_VERSION_ENTRY] != VERSION:
            raise ValueError(
                f"{self.path} has format version {found[_VERSION_ENTRY]}, but this release reads "
                f"up to version {VERSION}. Upgrade jax_sgmc_data."
            )
        with self._reading(_MANIFEST):
            manifest = Manifest(*(found[name] for name in Manifest._fields))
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
            checkpoint = Checkpoint(int(saved["steps"]), carry, saved["not_finite"])
        for file in self._files(manifest):
            if fault := file.fault(manifest.draws_after(checkpoint.steps)):
                raise self._damaged(f"{_SAMPLES}/{file.path.name} {fault}")
        return checkpoint

    def samples(self, manifest: Manifest, steps: int) -> list[np.ndarray]:
        """Each output's draws from a checkpoint's `steps`, as `[draw, ...]`, left on disk."""
        return [file.mapped(manifest.draws_after(steps)) for file in self._files(manifest)]

    def check(self, found: Manifest, wanted: Manifest) -> None:
        """Refuses a call that would not go on with the run that is here."""
        if difference := _difference(found, wanted):
            raise ValueError(
                f"{self.path} holds a run with {difference}. Call run as before to go on with it, "
                "or name another folder for a new one."
            )

    @contextlib.contextmanager
    def writing(self, manifest: Manifest, start: Checkpoint, new: bool) -> Iterator["RunWriter"]:
        """Takes the lock, and makes the folder hold the run as at `start`, and nothing after it.

        Unless the run is `new`, `start` is the checkpoint that was read before the lock was taken.
        """
        with contextlib.ExitStack() as stack:
            try:
                locked = stack.enter_context(folder_lock(self.path, wait=False))
            except BlockingIOError as error:
                raise self._busy() from error
            if not locked:
                warnings.warn(
                    f"{self.path} cannot be locked, so a second writer would go unnoticed. Make "
                    "sure that only one job runs in it at a time.",
                    stacklevel=1,
                )
            if self._steps_on_disk() != (None if new else start.steps):
                raise self._busy()
            if found := self.manifest():
                self.check(found, manifest)
            else:
                with replacing(str(self.path / _MANIFEST)) as file:
                    entries = {_VERSION_ENTRY: VERSION, **manifest._asdict()}
                    file.write(json.dumps(entries).encode() + b"\n")
            for name in (_MANIFEST, _CHECKPOINT):
                for partial in self.path.glob(f"{name}.*.partial"):
                    partial.unlink()
            (self.path / _SAMPLES).mkdir(exist_ok=True)
            files = self._files(manifest)
            for samples in files:
                samples.cut_to(manifest.draws_after(start.steps))
            writer = RunWriter(self.path, manifest, files)
            if new:
                writer.save(start)
            yield writer

    def _files(self, manifest: Manifest) -> list["_SampleFile"]:
        return [
            _SampleFile(self.path / _SAMPLES / f"{number}.npy", leaf)
            for number, leaf in enumerate(leaves_of(manifest.output))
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
            "nothing writes to it."
        )

    def _busy(self) -> BlockingIOError:
        return BlockingIOError(
            f"another process or thread is writing the run in {self.path}. Wait for it to end, "
            "read the run with open_run, or name another folder."
        )


class RunWriter:
    """Writes a run's folder, for whoever holds its lock."""

    def __init__(self, path: Path, manifest: Manifest, files: list["_SampleFile"]) -> None:
        self._path = path
        self._manifest = manifest
        self._files = files

    def add(self, steps: int, draws: Sequence[np.ndarray]) -> None:
        """Writes the latest draws after `steps` steps, given as `[draw, ...]` for each output."""
        for file, values in zip(self._files, draws, strict=True):
            file.write(self._manifest.draws_after(steps) - len(values), values)

    def save(self, checkpoint: Checkpoint) -> None:
        """Makes `checkpoint` the last one. All draws up to it have been added."""
        for file in self._files:
            file.sync()
        leaves = zip(leaves_of(self._manifest.carry), checkpoint.carry, strict=True)
        carry: dict[str, Any] = {
            f"carry_{number}": x.view(leaf.stored_dtype) for number, (leaf, x) in enumerate(leaves)
        }
        with replacing(str(self._path / _CHECKPOINT)) as new:
            steps = np.int64(checkpoint.steps)
            np.savez(new, steps=steps, not_finite=checkpoint.not_finite, **carry)
        for file in self._files:
            file.announce(self._manifest.draws_after(checkpoint.steps))


class _SampleFile:
    """A `.npy` file that grows along its first axis. Its header keeps one length as it does."""

    def __init__(self, path: Path, draw: Leaf) -> None:
        self.path = path
        self._draw = draw
        self._offset = len(self._header(0))

    def has_draws(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > self._offset

    def fault(self, draws: int) -> str | None:
        """Why the file does not hold `draws` draws, if it does not."""
        if not self.path.exists():
            return "is missing"
        if (size := self.path.stat().st_size) < self._size(draws):
            return f"is truncated: it has {size} bytes, but {draws} draws take {self._size(draws)}"
        with open(self.path, "rb") as file:
            found = file.read(self._offset)
        # The count can lag behind the checkpoint, or be changing just now.
        before, _, after = self._header(0).partition(_count(0).encode())
        return None if found.startswith(before) and found.endswith(after) else "has another header"

    def mapped(self, draws: int) -> np.ndarray:
        memory = np.memmap(self.path, np.uint8, "r", shape=self._size(draws))[self._offset :]
        return memory.view(self._draw.dtype).reshape(draws, *self._draw.shape)

    def cut_to(self, draws: int) -> None:
        """Makes the file if need be, and drops what an earlier writer left after `draws` draws."""
        if not self.path.exists():
            self.path.touch()
        self.announce(draws)
        if self.path.stat().st_size > self._size(draws):
            os.truncate(self.path, self._size(draws))

    def write(self, first: int, values: np.ndarray) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self._size(first))
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def sync(self) -> None:
        with open(self.path, "r+b") as file:
            os.fsync(file.fileno())

    def announce(self, draws: int) -> None:
        """Lets NumPy see `draws` draws."""
        with open(self.path, "r+b") as file:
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
        for name, value in wanted.settings.items()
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
    fields = zip(leaves_of(found.batch), found.batch_values, wanted.batch_values, strict=True)
    for field, values, others in fields:
        if not agree(values, others):
            where = f" in field {field.name!r}" if field.name else ""
            return f"another dataset: its rows or its maps gave other values{where}"
    return None
