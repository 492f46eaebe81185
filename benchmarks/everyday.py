"""The loops that users write: a jitted step called from Python, and many chains under `vmap`."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from benchmarks.measure import Case, interleave, print_ratio, print_times, run_parts
from benchmarks.workload import COVERTYPE_SHAPE, chained, scan_loop, scan_step, table, update

WIDE_SHAPE = (100_000, 512)
LOADERS = {"device": jsd.DeviceLoader, "host": jsd.HostLoader}
Rows = dict[str, np.ndarray]


def by_hand(data: Rows, batch_size: int, steps: int, queue: int = 0) -> Case:
    """NumPy indexing by a ready-made permutation, with `queue` batches sent ahead."""
    step = jax.jit(update)
    order = np.random.default_rng(0).permutation(len(data["y"]))
    x, y, last = data["x"], data["y"], len(order) - batch_size

    def run(start: int) -> tuple[int, jax.Array]:
        weights, waiting = jnp.zeros(x.shape[1]), collections.deque()
        for _ in range(steps + queue):
            start = (start + batch_size) % last
            rows = order[start : start + batch_size]
            batch = {"x": x[rows], "y": y[rows]}
            if queue:
                waiting.append(jax.device_put(batch))
                if len(waiting) <= queue:
                    continue
                batch = waiting.popleft()
            weights = step(weights, batch)
        return start, weights

    return chained(run, 0, steps)


def from_python(loader: Any, steps: int, as_argument: bool) -> Case:
    """`get_batch` inside a jitted step, with default options and no donation."""

    def step(loader: Any, state: Any, weights: jax.Array) -> tuple[Any, jax.Array]:
        state, batch = loader.get_batch(state)
        return state, update(weights, batch)

    if as_argument:
        compiled = functools.partial(jax.jit(step), loader)
    else:
        compiled = jax.jit(functools.partial(step, loader))

    def run(state: Any) -> tuple[Any, jax.Array]:
        weights = jnp.zeros(loader.spec["x"].shape[1])
        for _ in range(steps):
            state, weights = compiled(state, weights)
        return state, weights

    return chained(run, loader.init_state(0), steps)


def python_steps(repeats: int) -> None:
    for shape, batch_size, steps, host_target in (
        (COVERTYPE_SHAPE, 32, 4000, 1.1),
        (COVERTYPE_SHAPE, 256, 2000, 1.1),
        (WIDE_SHAPE, 256, 600, 1.5),
    ):
        data = table(*shape)
        cases = {"by hand": by_hand(data, batch_size, steps)}
        if jax.default_backend() != "cpu":
            cases["by hand, with a device_put queue"] = by_hand(data, batch_size, steps, queue=2)
        for place, make in LOADERS.items():
            cases[f"{place}, closed over"] = from_python(make(data, batch_size), steps, False)
            cases[f"{place}, an argument"] = from_python(make(data, batch_size), steps, True)
        times = interleave(cases, repeats)
        print_times(
            f"A jitted step from Python: {shape[0]} x {shape[1]}, batch {batch_size}", times
        )
        for name in list(cases)[1:]:
            target = {"host": f"at most {host_target}", "device": "at most 1.0"}
            print_ratio(times, name, "by hand", target.get(name.partition(",")[0], ""))


def over_chains(run: Callable[[Any, Any], Any], loader: Any, chains: int, steps: int) -> Case:
    """`run(loader, state)` for one chain, or for several under `vmap`."""
    compiled = jax.jit(run if chains == 1 else jax.vmap(run, (None, 0)))
    state = loader.init_state(0, chains=None if chains == 1 else chains)
    return chained(functools.partial(compiled, loader), state, steps)


def both_loops(data: Rows, batch_size: int, chains: int, steps: int) -> dict[str, Case]:
    """`loader.scan`, and `get_batch` in `lax.scan`, for each loader."""
    zeros = jnp.zeros(data["x"].shape[1])

    def scan(loader: Any, state: Any) -> Any:
        return loader.scan(scan_step, state, zeros, steps=steps)[:2]

    def get_batch(loader: Any, state: Any) -> Any:
        def step(carry: Any, _: None) -> tuple[Any, None]:
            state, batch = loader.get_batch(carry[0])
            return (state, update(carry[1], batch)), None

        return jax.lax.scan(step, (state, zeros), length=steps)[0]

    return {
        f"{place} {loop.__name__}": over_chains(loop, make(data, batch_size), chains, steps)
        for place, make in LOADERS.items()
        for loop in (scan, get_batch)
    }


def precomputed(data: Rows, batch_size: int, chains: int, steps: int) -> Case:
    """Chains that gather by ready-made indices."""

    def chain(rows: Any, indices: jax.Array) -> jax.Array:
        def step(weights: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            return update(weights, jax.tree.map(lambda x: x[index], rows)), None

        return jax.lax.scan(step, jnp.zeros(rows["x"].shape[1]), indices)[0]

    indices = np.random.default_rng(0).integers(len(data["y"]), size=(steps, chains, batch_size))
    run = jax.jit(jax.vmap(chain, (None, 1)))
    return Case(functools.partial(run, *jax.device_put((data, indices))), steps)


def many_chains(repeats: int) -> None:
    data = table(*COVERTYPE_SHAPE)
    for batch_size in (32, 256):
        for chains in (1, 16, 256):
            steps = 2**20 // (chains * batch_size)
            cases = {"precomputed": precomputed(data, batch_size, chains, steps)}
            cases |= both_loops(data, batch_size, chains, steps)
            times = interleave(cases, repeats)
            print_times(f"{chains} chain(s), batch {batch_size}", times)
            for place, target in (("device", "at most 1.1"), ("host", "at most 1.5")):
                print_ratio(times, f"{place} scan", "precomputed", target * (chains == 256))
                print_ratio(times, f"{place} scan", f"{place} get_batch", "at most 1.1")


def wide_scan(repeats: int) -> None:
    data = table(*WIDE_SHAPE)
    cases = {f"{place} scan": scan_loop(make(data, 256), 1200) for place, make in LOADERS.items()}
    times = interleave(cases, repeats)
    print_times(f"loader.scan: {WIDE_SHAPE[0]} x {WIDE_SHAPE[1]}, batch 256", times)
    print_ratio(times, "host scan", "device scan", "at most 1.2")


PARTS = {"python": python_steps, "chains": many_chains, "wide": wide_scan}


def main() -> None:
    run_parts(__doc__, PARTS, repeats=11)


if __name__ == "__main__":
    main()
