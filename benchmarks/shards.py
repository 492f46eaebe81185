"""A simulation: one process's work as a shard of many, at a fixed local batch.

No other process runs, so this shows that a shard's cost does not grow with the number of shards.
It says nothing about a network or a shared file system.
"""

import numpy as np

import jax_sgmc_data as jsd
from benchmarks.measure import interleave, print_machine, print_ratio, print_times
from benchmarks.workload import COVERTYPE_SHAPE, get_batch_loop, scan_loop, table

COUNTS = (1, 8, 64, 1024)
LOCAL_BATCH = 32
STEPS = 20_480


def main() -> None:
    print_machine()
    data = table(*COVERTYPE_SHAPE)
    orders = {
        "Shuffle": jsd.Shuffle(),
        "Weighted": jsd.Weighted(1 + np.abs(data["x"][:, 0])),
        "Stratified": jsd.Stratified(data["y"]),
    }
    settings = [
        (kind, name, scan_loop) for kind in (jsd.DeviceLoader, jsd.HostLoader) for name in orders
    ]
    settings += [(kind, "Shuffle", get_batch_loop) for kind in (jsd.DeviceLoader, jsd.HostLoader)]
    for kind, name, loop in settings:
        cases = {}
        for count in COUNTS:
            loader = kind(data, LOCAL_BATCH * count, order=orders[name])
            cases[f"one of {count}"] = loop(loader.shard(count // 2, count), STEPS)
        times = interleave(cases, repeats=15)
        print_times(f"Simulation: {kind.__name__}, {name}, {loop.__name__}", times)
        for count in COUNTS[1:]:
            print_ratio(times, f"one of {count}", "one of 1", "at most 1.2")


if __name__ == "__main__":
    main()
