"""Time a step of `random_reference_data`, beside the native loaders and jax-sgmc's own."""

import argparse
import importlib
import importlib.util
from typing import Any

import jax_sgmc_data as jsd
from benchmarks.measure import Case, interleave, print_machine, print_ratio, print_times
from benchmarks.workload import COVERTYPE_SHAPE, get_batch_loop, next_batch_loop, table

ORDERS = {"Replacement": {}, "Shuffle": {"shuffle": True}}


def reference_data_loop(
    package: str, kind: str, data: Any, cache: int, batch_size: int, steps: int, **options: bool
) -> Case:
    """The same script, for either package."""
    loader = getattr(importlib.import_module(f"{package}.numpy_loader"), kind)(**data)
    functions = importlib.import_module(package).random_reference_data(loader, cache, batch_size)
    init_fn, batch_fn, _ = functions
    width = data["x"].shape[1]
    return next_batch_loop(lambda _, state: batch_fn(state), None, init_fn(**options), width, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--caches", nargs="+", type=int, default=[16, 128, 1024])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    packages = {"compat": "jax_sgmc_data.compat"}
    if not options.no_peers and importlib.util.find_spec("jax_sgmc"):
        packages["jax-sgmc"] = "jax_sgmc.data"
    data, size, steps = table(*COVERTYPE_SHAPE), options.batch_size, options.steps

    def compare(title: str, native: Any, kind: str, cache: int, target: str, **flags: bool) -> None:
        cases = {"native": get_batch_loop(native, steps)}
        for name, package in packages.items():
            # jax-sgmc builds all row numbers for each batch that it draws with replacement.
            slow = name == "jax-sgmc" and kind == "NumpyDataLoader" and not flags
            length = cache * max(1, steps // 16 // cache) if slow else steps
            cases[name] = reference_data_loop(package, kind, data, cache, size, length, **flags)
        times = interleave(cases, options.repeats)
        print_times(f"{title}, batch {size}", times)
        print_ratio(times, "compat", "native", target)
        print_ratio(times, "jax-sgmc", "compat")

    print_machine()
    for cache in options.caches:
        for order, flags in ORDERS.items():
            host = jsd.HostLoader(data, size, order=getattr(jsd, order)(), cached_batches=cache)
            title = f"host, {order}, cache {cache}"
            compare(title, host, "NumpyDataLoader", cache, "at most 1.2", **flags)
    device = jsd.DeviceLoader(data, size, order=jsd.Replacement())
    compare("device, Replacement", device, "DeviceNumpyDataLoader", 1, "")


if __name__ == "__main__":
    main()
