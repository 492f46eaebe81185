"""What a worker process does, from its start to its end."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing import spawn
from typing import Any

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.workers.channel import Channel

NO_BACKEND = "none_in_a_worker_process"
"""A worker's `JAX_PLATFORMS`. There is no such platform, so JAX can start no backend."""

is_worker = False


def describe_script() -> dict[str, Any]:
    """How a worker finds the parent's main module, in the terms of `multiprocessing`."""
    main = sys.modules["__main__"]
    script: dict[str, Any] = {"sys_argv": sys.argv}
    if getattr(main, "__spec__", None) is not None:
        script["init_main_from_name"] = main.__spec__.name  # type: ignore[union-attr]
    elif os.path.isfile(path := getattr(main, "__file__", None) or ""):
        script["init_main_from_path"] = os.path.abspath(path)
    return script


def main() -> None:
    """Loads the job, says so, and lets it answer requests until the parent ends this process."""
    global is_worker
    is_worker = True
    parent, *descriptors = map(int, sys.argv[1:])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    _end_with(parent)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    channel = Channel(descriptors)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            script, pickled = channel.receive()
            _import_when_needed(script)
            job = _load(pickled)
            del pickled
            channel.send(None)
            job(channel)
        except Exception as error:
            channel.send(Failure(explained(error), fatal=True))
        while True:  # To exit now would look like a crash.
            channel.connection.recv_bytes()


def explained(error: BaseException) -> BaseException:
    """`error`, with a note if it came from an attempt to use JAX."""
    if NO_BACKEND in str(error):
        error.add_note(
            "A worker process starts no JAX backend. Use NumPy in its functions and their "
            "arguments, and move a script's own JAX work under `if __name__ == '__main__':`."
        )
    return error


def _load(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except (AttributeError, ImportError) as error:
        raise TypeError(
            f"a worker process cannot import its work: {error}. Define functions and classes at "
            "the top level of a module or script, not in a notebook or under "
            "`if __name__ == '__main__':`."
        ) from error


def _import_when_needed(script: dict[str, Any]) -> None:
    """Runs the parent's script only if pickle asks for one of its names."""
    placeholder = vars(sys.modules["__main__"])

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        del placeholder["__getattr__"]
        spawn.prepare(script)
        return getattr(sys.modules["__main__"], name)

    placeholder["__getattr__"] = find


def _end_with(parent: int) -> None:
    import fcntl

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    # That thread cannot run while native code holds the GIL. So the closing of standard input,
    # a pipe from the parent, also sends SIGIO, which ends the process on Linux.
    with contextlib.suppress(OSError):
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
