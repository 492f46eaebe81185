"""Interleaved timing, and the tables that the benchmarks print."""

import argparse
import dataclasses
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

Times = dict[str, list[float]]


@dataclasses.dataclass(frozen=True)
class Case:
    """Something to time. `run` does `units` of work, such as steps or rows."""

    run: Callable[[], Any]
    units: int


def interleave(
    cases: Mapping[str, Case], repeats: int, before: Callable[[], None] = lambda: None
) -> Times:
    """Seconds a unit in each round. After a warm-up, a round runs each case once, in any order."""
    for case in cases.values():
        jax.block_until_ready(case.run())
    times: Times = {name: [] for name in cases}
    rng = np.random.default_rng(0)
    for _ in range(repeats):
        for name in rng.permutation(list(cases)):
            time.sleep(0.02)  # Lets the previous case's read-ahead end.
            before()
            start = time.perf_counter()
            jax.block_until_ready(cases[name].run())
            times[name].append((time.perf_counter() - start) / cases[name].units)
    return times


def anonymous_bytes() -> int:
    """The memory of this process that no file backs. Linux only."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


class PeakMemory:
    """Samples anonymous memory on a thread. `extra` is its peak above the start."""

    def __enter__(self) -> "PeakMemory":
        self.start = self.peak = anonymous_bytes()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    @property
    def extra(self) -> int:
        return self.peak - self.start

    def _sample(self) -> None:
        while not self._done.wait(0.005):
            self.peak = max(self.peak, anonymous_bytes())


def print_machine() -> None:
    """Prints what the figures were measured on."""
    print(
        f"jax {jax.__version__}, numpy {np.__version__}, Python {platform.python_version()}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}"
    )


def run_parts(
    description: str | None, parts: Mapping[str, Callable[[int], None]], repeats: int
) -> None:
    """The command line of a benchmark whose `parts` each take the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=repeats)
    options = parser.parse_args()
    print_machine()
    for name in options.parts:
        parts[name](options.repeats)


def print_times(title: str, times: Times, unit: str = "step") -> None:
    """Prints the median time of each case."""
    print(f"\n{title}")
    for name, seconds in times.items():
        print(f"  {name:58} {statistics.median(seconds) * 1e6:10.3f} us a {unit}")


def print_ratio(times: Times, top: str, bottom: str, target: str = "") -> None:
    """Prints the median and quartiles of the ratio within a round, if both cases ran."""
    if top in times and bottom in times:
        low, middle, high = np.percentile(np.divide(times[top], times[bottom]), [25, 50, 75])
        goal = f"  target {target}" if target else ""
        print(f"  {top + ' / ' + bottom:76} {middle:8.2f} ({low:.2f} to {high:.2f}){goal}")


def plot_times(title: str, times: Times, path: str, ours: tuple[str, ...]) -> None:
    """Draws the median and quartiles of each case. Names that start with `ours` stand out."""
    from matplotlib.figure import Figure

    names = sorted(times, key=lambda name: -statistics.median(times[name]))
    low, middle, high = np.percentile([times[name] for name in names], [25, 50, 75], axis=1) * 1e6
    colors = ["tab:blue" if name.startswith(ours) else "darkgray" for name in names]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, middle, xerr=[middle - low, high - middle], color=colors, log=True)
    axes.bar_label(bars, [f"{x:,.1f}" for x in middle], padding=3)
    axes.set(title=title, xlabel="µs a step (log scale)", xlim=(1, 4 * high.max()))
    figure.savefig(path, dpi=100)
