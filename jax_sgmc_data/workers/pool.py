"""Starts, talks to and ends worker processes.

They are new interpreters, since a fork of JAX's threads can deadlock. `multiprocessing` would run
the user's script in them before anything could keep it from taking the accelerator.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jax_sgmc_data.base.failures import Failure
from jax_sgmc_data.workers import child
from jax_sgmc_data.workers.channel import Channel

Job = Callable[[Channel], None]
"""Runs in a worker, and answers each request on its channel with one reply."""

_START = f"__import__('importlib').import_module('{child.__name__}').main()"
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1.0


def pickled(name: str, work: Any) -> bytes:
    """`work` as it is sent to a worker."""
    try:
        return pickle.dumps(work, 5)
    except Exception as error:
        raise TypeError(
            f"{name} cannot be sent to a worker process: {error}. Use a function or class from "
            "the top level of a module, with functools.partial for its arguments, and open files "
            "inside the worker."
        ) from error


class Pool:
    """One process for each of `jobs`, ready to work. `name` is for errors."""

    def __init__(self, name: str, jobs: Sequence[Job]) -> None:
        if child.is_worker:
            raise RuntimeError(
                f"{name} starts worker processes from within one. A worker imports your script to "
                "find its functions, so put the script's work under `if __name__ == '__main__':`."
            )
        if os.name != "posix":
            raise NotImplementedError("worker processes need Linux or macOS.")
        self._name, self._lock = name, threading.RLock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._end = weakref.finalize(self, _end, self._processes)
        try:
            for index, job in enumerate(jobs):
                request = child.describe_script(), pickled(name, job)
                self._start()
                self.send(index, request)
            for index in range(len(jobs)):
                self.receive(index)
        except BaseException:
            self.close()
            raise

    @property
    def bytes_moved(self) -> int:
        """The size of all requests and replies so far."""
        return sum(channel.bytes_moved for channel in self._channels)

    def send(self, index: int, request: Any) -> None:
        """Asks a worker, which may owe fewer than `DEPTH` replies."""
        with self._lock, contextlib.suppress(ConnectionError):  # `receive` tells why.
            self._channel(index).send(request)

    def receive(self, index: int) -> Any:
        """A worker's next reply. Raises if its job failed, or if any worker has died."""
        with self._lock:
            channel = self._channel(index)
            try:
                while not channel.connection.poll(_POLL_SECONDS):
                    for other, process in enumerate(self._processes):
                        if process.poll() is not None:
                            raise self._death(other)
                reply = channel.receive()
            except (EOFError, ConnectionError):
                raise self._death(index) from None
        if isinstance(reply, Failure):
            raise reply.error
        return reply

    def close(self) -> None:
        """Ends the processes. Another thread that waits for a reply gets an error."""
        self._end()
        with self._lock:
            for channel in self._channels:
                channel.close()

    def _channel(self, index: int) -> Channel:
        if not self._end.alive:
            raise RuntimeError(f"the worker processes of {self._name} were closed.")
        return self._channels[index]

    def _start(self) -> None:
        channel, descriptors = Channel.open()
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, [os.getpid(), *descriptors])],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": child.NO_BACKEND},
                process_group=0,  # Ctrl-C is for the parent to handle.
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._processes.append(process)
        self._channels.append(channel)

    def _death(self, index: int) -> RuntimeError:
        process = self._processes[index]
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        code = process.returncode
        how = "stopped answering" if code is None else f"exited with status {code}"
        if code is not None and code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        advice = "Run the work without processes to find the cause."
        if code == -signal.SIGKILL:
            advice = "If memory ran out, use fewer processes or smaller items."
        return RuntimeError(f"worker process {index} of {self._name} {how}. {advice}")


def _end(processes: list["subprocess.Popen[bytes]"]) -> None:
    """Lets the workers run their `finally` blocks, briefly."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()
        if process.stdin:
            process.stdin.close()
