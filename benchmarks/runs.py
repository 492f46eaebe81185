"""Time `jsd.run` beside `loader.scan` with the same step, and its memory at ten times the steps.

A run's time includes tracing its step, making its folder and flushing its samples to disk. `scan`
gets its keys ready made, and keeps its outputs in memory. Linux only.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jax_sgmc_data as jsd
from benchmarks.measure import (
    Case,
    PeakMemory,
    interleave,
    print_machine,
    print_ratio,
    print_times,
)
from benchmarks.workload import COVERTYPE_SHAPE, table, update

WIDTH = COVERTYPE_SHAPE[1]
# The batch size, chains, thin and steps.
SETTINGS = {
    "one-chain": (32, None, 1, 100_000),
    "long": (32, None, 1, 500_000),
    "thinned": (32, None, 10, 100_000),
    "four-chains": (128, 4, 10, 20_000),
}
LOADERS = {"device": jsd.DeviceLoader, "host": jsd.HostLoader}


def langevin(weights: jax.Array, batch: Any, info: Any, key: jax.Array) -> tuple[Any, Any]:
    weights = update(weights, batch) + 1e-3 * jax.random.normal(key, weights.shape)
    return weights, weights


def cases(
    loader: Any, folder: Path, chains: int | None, thin: int, steps: int
) -> tuple[Case, Case]:
    """`scan` and `run`. Each call takes a new seed, so that none finds its rows in a CPU cache."""
    leading = (chains,) if chains else ()
    start = jnp.zeros((*leading, WIDTH))
    keys = jax.random.split(jax.random.key(0), (*leading, steps))
    seeds = itertools.count()

    def one_chain(loader: Any, state: Any, weights: jax.Array, keys: jax.Array) -> Any:
        return loader.scan(langevin, state, weights, keys, thin=thin)[1:]

    all_chains = jax.jit(jax.vmap(one_chain, (None, 0, 0, 0))) if chains else one_chain

    def scan() -> Any:
        return all_chains(loader, loader.init_state(next(seeds), chains), start, keys)

    def run() -> Any:
        options = {"steps": steps, "seed": (seed := next(seeds)), "chains": chains, "thin": thin}
        return jsd.run(loader, langevin, start, folder / str(seed), **options).carry

    return Case(scan, steps), Case(run, steps)


def print_memory(name: str, loader: Any, folder: Path, steps: int) -> None:
    start, peaks = jnp.zeros((4, WIDTH)), []
    for number, length in enumerate((steps, steps, 10 * steps)):  # The first compiles.
        with PeakMemory() as memory:
            run = jsd.run(loader, langevin, start, folder / str(number), steps=length, chains=4)
        peaks.append(memory.peak / 1e6)
    print(
        f"  {name}: {peaks[1]:.0f} MB at {steps:,} steps, and {peaks[2]:.0f} MB at {10 * steps:,}, "
        f"which wrote {run.samples.nbytes / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--quick", action="store_true", help="a fiftieth of the work, as a check")
    options = parser.parse_args()
    share = 50 if options.quick else 1
    print_machine()
    data = table(COVERTYPE_SHAPE[0] // share, WIDTH)
    for name in options.settings:
        batch_size, chains, thin, steps = SETTINGS[name]
        with tempfile.TemporaryDirectory() as folder:
            timed = {}
            for place, make in LOADERS.items():
                pair = cases(
                    make(data, batch_size), Path(folder, place), chains, thin, steps // share
                )
                timed[f"{place} scan"], timed[f"{place} run"] = pair
            times = interleave(timed, options.repeats)
        print_times(f"{chains or 1} chain(s), batch {batch_size}, thin {thin}", times)
        for place in LOADERS:
            print_ratio(times, f"{place} run", f"{place} scan", "at most 1.1")
    print("\nThe process's peak memory, with 4 chains and batch 32")
    for place, make in LOADERS.items():
        with tempfile.TemporaryDirectory() as folder, make(data, 32) as loader:
            print_memory(place, loader, Path(folder), 100_000 // share)


if __name__ == "__main__":
    main()
