"""How the first call, memory and a step depend on the number of rows."""

import json
import statistics
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from benchmarks.measure import Case, PeakMemory, interleave, print_machine, print_ratio, print_times
from benchmarks.workload import COVERTYPE_SHAPE, get_batch_loop, next_batch_loop, scan_loop, table

ROWS, WIDTH = COVERTYPE_SHAPE


class Computed:
    """Rows that are a function of their number."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.spec = {
            "x": jax.ShapeDtypeStruct((WIDTH,), np.float32),
            "y": jax.ShapeDtypeStruct((), np.float32),
        }

    def __len__(self) -> int:
        return self.length

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        x = (indices % 7).astype(np.float32)[:, None] * np.linspace(-1, 1, WIDTH, dtype=np.float32)
        return {"x": x, "y": (indices % 2).astype(np.float32)}


def closed_over(loader: Any, steps: int) -> Case:
    state = loader.init_state(0)
    return next_batch_loop(lambda _, state: loader.get_batch(state), None, state, WIDTH, steps)


LOOPS = {"loader.scan": scan_loop, "jit argument": get_batch_loop, "closed over": closed_over}


def in_new_process(loader: str, loop: str, rows: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scaling", loader, loop, str(rows)]
    return json.loads(subprocess.check_output(command))


def first_call(loader_name: str, loop: str, rows: int) -> dict[str, float]:
    """The seconds and extra bytes of a first call. It needs a process of its own."""
    loader = getattr(jsd, loader_name)(table(rows, WIDTH), 32)
    jax.block_until_ready(jnp.zeros(3) + 1)
    with PeakMemory() as memory:
        start = time.perf_counter()
        jax.block_until_ready(LOOPS[loop](loader, 1000).run())
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "bytes": memory.extra}


def compare_first_calls(repeats: int = 3) -> None:
    print(f"\nFirst call with {10 * ROWS} rows, over that with {ROWS} (target at most 1.2)")
    for loader in ("DeviceLoader", "HostLoader"):
        for loop in ("loader.scan", "jit argument"):
            runs: dict[int, list[Any]] = {ROWS: [], 10 * ROWS: []}
            for rows in [*runs] * repeats:
                runs[rows].append(in_new_process(loader, loop, rows))
            for figure in ("seconds", "bytes"):
                small, large = (statistics.median(r[figure] for r in runs[n]) for n in runs)
                name = f"{loader}, {loop}, {figure}"
                print(f"  {name:40} {large:10.3g} / {small:<10.3g} = {large / small:.2f}")
    print(
        f"  DeviceLoader closed over, {ROWS} rows:",
        in_new_process("DeviceLoader", "closed over", ROWS),
    )


def compare_computed_sources() -> None:
    cases = {}
    for name, rows in (("2**31 - 1", 2**31 - 1), ("10**6", 10**6)):
        loader = jsd.HostLoader(Computed(rows), 32)
        state = loader.init_state(0)
        cases[f"init_state, {name}"] = Case(lambda loader=loader: loader.init_state(0), 1)
        cases[f"seek, {name}"] = Case(lambda x=(loader, state): x[0].seek(x[1], 10**15), 1)
        cases[f"step, {name}"] = get_batch_loop(loader, 20_000)
    with PeakMemory() as memory:
        times = interleave(cases, repeats=25)
    print_times("A computed source", times, unit="call")
    for call in ("init_state", "seek", "step"):
        print_ratio(times, f"{call}, 2**31 - 1", f"{call}, 10**6", "at most 1.5")
    print(f"  extra memory of all this: {memory.extra / 1e6:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(first_call(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
    else:
        print_machine()
        compare_computed_sources()
        compare_first_calls()
