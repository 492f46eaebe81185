"""Functions and streams for worker processes, which must be able to import them."""

import os
import pathlib
import time

import jax.numpy as jnp
import numpy as np

from jax_sgmc_data import streams


def is_alive(pid):
    """Whether a process runs. One that has ended but was not waited for does not."""
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def with_pid(x):
    return x, os.getpid()


def is_not_threefold(pair):
    return pair[0] % 3 != 0


def fails_on_sevens(x):
    if x % 7 == 6:
        raise KeyError(int(x))
    return x


def noisy(generator, x):
    return {"x": x + generator.random(), "pid": os.getpid()}


def misbehaves(how):
    return jnp.ones(3) if how == "jax" else lambda: None


class Numbers(streams.Stream):
    """Its worker's part of `range(count)`, with random numbers, at a pace that differs each run."""

    def __init__(self, count):
        self.count = count

    def start(self, worker):
        self.left, self.rng = iter(range(worker.index, self.count, worker.count)), worker.rng

    def next(self):
        time.sleep(os.urandom(1)[0] / 2e5)
        return {"i": next(self.left), "own": self.rng.random(), "global": np.random.rand()}  # noqa: NPY002


def megabytes(log, worker):
    """Endless large items. Appends a byte to the file `log` for each."""
    for i in range(worker.index, 2**40, worker.count):
        with open(log, "ab") as file:
            file.write(b".")
        yield {"x": np.full(2**18, i, np.float32), "pid": os.getpid()}
