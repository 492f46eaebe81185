"""Streams on worker processes, beside dpshdl's Dataloader and PyTorch's DataLoader."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.measure import Case, interleave, print_machine, print_ratio, print_times
from jax_sgmc_data import streams

Make = Callable[[int], dict[str, Any]]


def tiny(i: int) -> dict[str, Any]:
    return {"x": np.full(4, i, np.float32), "y": i}


def megabyte(i: int) -> dict[str, Any]:
    return {"x": np.full(2**18, i, np.float32), "y": i}


def python_work(i: int) -> dict[str, Any]:
    return tiny(sum(k * k % 7 for k in range(i, i + 20_000)))


@dataclasses.dataclass(frozen=True)
class Workload:
    """`batches` is how many make one run: far more than a stream reads ahead."""

    title: str
    make: Make
    batch_size: int
    batches: int


TINY = Workload("Tiny items", tiny, 32, 8000)
LARGE = Workload("Items of 1 MB", megabyte, 4, 1000)
PYTHON = Workload("CPU-bound Python", python_work, 8, 150)
# The peers get shorter runs, to save time. What they have read ahead then counts in their favour.
SHORTER = {"dpshdl": 100, "PyTorch": 8}


def part(make: Make, index: int, count: int) -> Iterator[dict[str, Any]]:
    return map(make, itertools.count(index, count))


def workers_part(make: Make, worker: streams.Worker) -> Iterator[dict[str, Any]]:
    return part(make, worker.index, worker.count)


def ours(work: Workload, workers: int) -> streams.Stream:
    items = streams.from_generator(functools.partial(workers_part, work.make))
    return items.batch(work.batch_size).workers(workers)


def ours_dealt(work: Workload, workers: int) -> streams.Stream:
    items = streams.from_generator(itertools.count).map(work.make)
    return items.batch(work.batch_size).workers(workers)


def pytorch(work: Workload, workers: int) -> Any:
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Items(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            info = get_worker_info()
            return part(work.make, *((info.id, info.num_workers) if info else (0, 1)))

    context = "fork" if workers else None
    loader = DataLoader(
        Items(), work.batch_size, num_workers=workers, multiprocessing_context=context
    )
    return contextlib.nullcontext(loader)


def dpshdl(work: Workload, workers: int) -> Any:
    import multiprocessing

    from dpshdl.dataloader import Dataloader
    from dpshdl.dataset import Dataset

    class Items(Dataset):
        def worker_init(self, worker_id: int, num_workers: int) -> None:
            self.items = part(work.make, worker_id, num_workers)

        def next(self) -> Any:
            return next(self.items)

    return Dataloader(
        Items(), workers, work.batch_size, mp_context=multiprocessing.get_context("fork")
    )


def case(batches: Iterator[Any], count: int, batch_size: int) -> Case:
    def run() -> None:
        items = sum(len(batch["y"]) for batch in itertools.islice(batches, count))
        if items != count * batch_size:
            raise RuntimeError(
                f"a loader gave {items} items, but should give {count * batch_size}."
            )

    return Case(run, count * batch_size)


def compare(work: Workload, loaders: dict[str, Any], counts: list[int], repeats: int) -> Any:
    """Times loaders that are already running, so their start does not count."""
    cases = {}
    with contextlib.ExitStack() as stack:
        for (name, make), workers in itertools.product(loaders.items(), counts):
            batches = iter(stack.enter_context(make(work, workers)))
            count = work.batches // SHORTER.get(name, 1)
            cases[f"{name}, {workers} workers"] = case(batches, count, work.batch_size)
        times = interleave(cases, repeats)
        cases.clear()
    print_times(f"{work.title}, batch {work.batch_size}", times, "row")
    return times


def compare_with_peers(work: Workload, peers: bool, repeats: int) -> None:
    # The peers come first: they fork, and would hold on to the descriptors of our workers.
    loaders = {"dpshdl": dpshdl, "PyTorch": pytorch} if peers else {}
    times = compare(work, loaders | {"stream": ours}, [0, 2], repeats)
    for workers in (0, 2) if peers else ():
        names = [f"{name}, {workers} workers" for name in loaders]
        faster = min(names, key=lambda name: statistics.median(times[name]))
        print_ratio(times, faster, f"stream, {workers} workers", "at least 1")


def compare_scaling(repeats: int) -> None:
    loaders = {"own parts": ours, "dealt": ours_dealt}
    times = compare(PYTHON, loaders, [1, 2], repeats)
    for name in loaders:
        print_ratio(times, f"{name}, 1 workers", f"{name}, 2 workers", "at least 1.6")


def family_megabytes() -> float:
    """The memory of this process and its children, with shared pages counted once. Linux only."""
    total = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
            if os.getpid() in (int(pid), int(stat.read().rpartition(")")[2].split()[1])):
                with open(f"/proc/{pid}/smaps_rollup") as sizes:
                    total += sum(int(line.split()[1]) for line in sizes if line.startswith("Pss:"))
    return total / 1024


def watch_memory(seconds: float) -> None:
    print("\nMemory of all processes, with items of 1 MB and a consumer that takes 50 ms a batch")
    count = max(2, int(seconds / 0.05 / 4))
    with ours(LARGE, 2).prefetch(2) as stream:
        for number, _ in enumerate(itertools.islice(stream, 4 * count), 1):
            time.sleep(0.05)
            if number % count == 0:
                print(f"  after {number:4} batches {family_megabytes():10.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10, help="how long to watch the memory")
    args = parser.parse_args()
    watch_memory(args.seconds)
    for work in (TINY, LARGE):
        compare_with_peers(work, not args.no_peers, args.repeats)
    compare_scaling(args.repeats)
    print()
    print_machine()  # Last, since it starts JAX's threads, which the peers must not fork.


if __name__ == "__main__":
    main()
