"""Time a step in compiled loops, beside a gather by precomputed indices and beside peers."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from benchmarks import peers
from benchmarks.measure import Case, interleave, plot_times, print_machine, print_ratio, print_times
from benchmarks.workload import COVERTYPE_SHAPE, get_batch_loop, scan_loop, table, update

SETTINGS = {
    "narrow-32": (COVERTYPE_SHAPE, 32, 20_000),
    "narrow-256": (COVERTYPE_SHAPE, 256, 4_000),
    "wide-256": ((100_000, 512), 256, 1_000),
}
RATIOS = [
    ("device Shuffle", "reference", "at most 1.25"),
    ("device Replacement", "reference", "at most 1.15"),
    ("device scan", "reference", "at most 1.0"),
    ("host scan", "reference", ""),
    ("host Shuffle", "device Shuffle", "at most 1.0"),
    ("datarax", "device Shuffle", "at least 2"),
    ("datarax", "device scan", ""),
    ("cyreal", "device Shuffle", ""),
    ("jax-sgmc device, replacement", "device Replacement", ""),
    ("jax-sgmc host, shuffled", "host Shuffle", "at least 3.5"),
    ("jax-sgmc host, replacement", "host Replacement", "at least 20"),
]


def reference(data: dict[str, np.ndarray], batch_size: int, steps: int) -> Case:
    """The loop that gathers by precomputed indices."""

    @jax.jit
    def run(rows: Any, indices: jax.Array) -> jax.Array:
        def step(weights: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            return update(weights, jax.tree.map(lambda x: x[index], rows)), None

        return jax.lax.scan(step, jnp.zeros(rows["x"].shape[1]), indices)[0]

    indices = np.random.default_rng(0).integers(len(data["y"]), size=(steps, batch_size))
    arguments = jax.device_put((data, indices))
    return Case(lambda: run(*arguments), steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--plot", metavar="FILE", help="draw the first setting's times")
    options = parser.parse_args()
    print_machine()
    for name in options.settings:
        shape, batch_size, steps = SETTINGS[name]
        data = table(*shape)
        cases = {"reference": reference(data, batch_size, steps)}
        for place, make in (("device", jsd.DeviceLoader), ("host", jsd.HostLoader)):
            for order in (jsd.Shuffle, jsd.Replacement):
                loader = make(data, batch_size, order=order())
                cases[f"{place} {order.__name__}"] = get_batch_loop(loader, steps)
            cases[f"{place} scan"] = scan_loop(make(data, batch_size), steps)
        if not options.no_peers:
            cases |= peers.cases(data, batch_size, steps)
        times = interleave(cases, options.repeats)
        title = f"{shape[0]} x {shape[1]} float32, batch {batch_size}"
        print_times(title, times)
        if options.plot and name == options.settings[0]:
            plot_times(f"{title}, jax {jax.__version__}", times, options.plot, ("device", "host"))
        for top, bottom, target in RATIOS:
            print_ratio(times, top, bottom, target if batch_size == 32 else "")


if __name__ == "__main__":
    main()
