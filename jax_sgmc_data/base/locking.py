"""One writer for a folder, among all threads and processes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jax_sgmc_data.base.replacing import make_folder

LOCK_NAME = ".lock"


@contextlib.contextmanager
def folder_lock(folder: str | os.PathLike[str], wait: bool) -> Iterator[bool]:
    """Holds the folder's lock, which the system frees if the process dies.

    It gives False on Windows, and on a file system that has no locks. Unless it may `wait`, it
    raises `BlockingIOError` while another holds the lock.
    """
    if sys.platform == "win32":
        make_folder(folder)
        yield False
        return
    import fcntl

    path = Path(folder, LOCK_NAME)
    while True:
        make_folder(folder)
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, "ab"))
            except FileNotFoundError:  # A writer that failed has just removed the folder.
                continue
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not free it while a fork still has the file open.
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                locked = True
            except BlockingIOError as error:
                raise BlockingIOError(f"{folder} has another writer") from error
            except OSError:
                locked = False
            # While the file is open, no new one can get its inode and so pass for it.
            if not is_at(path, file):
                continue  # The last holder has removed the file, so this lock keeps nobody out.
            stack.callback(_remove, path, file)
            yield locked
            return


def is_at(path: Path, file: IO[bytes]) -> bool:
    """Whether an open file is still the one at `path`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove(path: Path, lock: IO[bytes]) -> None:
    if is_at(path, lock):  # If the folder was removed, the file there now is another writer's.
        path.unlink(missing_ok=True)
