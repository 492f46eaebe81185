"""One writer for a folder, among all threads and processes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

LOCK_NAME = ".lock"


@contextlib.contextmanager
def folder_lock(folder: str | os.PathLike[str], wait: bool) -> Iterator[bool]:
    """Holds the folder's lock, which the system frees if the process dies.

    It gives False on Windows, and on a file system that has no locks. Unless it may `wait`, it
    raises `BlockingIOError` while another holds the lock.
    """
    if sys.platform == "win32":
        os.makedirs(folder, exist_ok=True)
        yield False
        return
    import fcntl

    path = Path(folder, LOCK_NAME)
    while True:
        os.makedirs(folder, exist_ok=True)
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
            if not _is_at(path, os.fstat(file.fileno())):
                continue  # The last holder has removed the file, so this lock keeps nobody out.
            stack.callback(path.unlink, missing_ok=True)
            yield locked
            return


def _is_at(path: Path, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(opened, path.stat())
    except FileNotFoundError:
        return False
