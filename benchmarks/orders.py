"""Time a step with each order beside Shuffle's, and Weighted beside jax.random.choice."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from benchmarks.measure import Case, interleave, print_ratio, print_times, run_parts
from benchmarks.workload import COVERTYPE_SHAPE, chained, next_batch_loop, table

# A batch size, the steps of a run, and a mean count for Poisson that nearly exhausts the capacity.
SETTINGS = [(32, 10_000, 9), (256, 2_000, 170)]
CHOICE_ROWS, CHOICE_BATCH = 10**6, 32
BUILD_ROWS = 10**7


def skewed_weights(rows: int) -> np.ndarray:
    """Weights over several orders of magnitude."""
    return np.random.default_rng(0).lognormal(0, 1.5, rows)


def skewed_labels(rows: int) -> np.ndarray:
    """Seven classes that halve in size, and one of three rows."""
    labels = np.minimum(np.random.default_rng(0).geometric(0.5, rows), 7)
    labels[:3] = 0
    return labels


def weighted_batch(loader: Any, state: Any) -> tuple[Any, Any]:
    """A batch that depends on its weights, so that XLA cannot leave their computation out."""
    state, (batch, info) = loader.get_batch(state, information=True)
    relative = info.weight * (loader.batch_size / loader.observation_count)
    return state, batch | {"y": batch["y"] * relative}


def time_steps(repeats: int) -> None:
    """One gradient a step, in both loaders."""
    rows, width = COVERTYPE_SHAPE
    data = table(rows, width)
    for batch_size, steps, mean in SETTINGS:
        orders = [
            jsd.Shuffle(),
            jsd.Symmetric(),
            jsd.Weighted(skewed_weights(rows)),
            jsd.Stratified(skewed_labels(rows)),
            jsd.Poisson(mean / rows),
            jsd.Mixture([rows - 3000, 1000, 1000, 1000], [0.865, 0.045, 0.045, 0.045]),
        ]
        named = {type(order).__name__: order for order in orders}
        sizes = np.diff(np.linspace(0, rows, 1001).astype(int))
        named["Mixture of 1,000"] = jsd.Mixture(sizes, skewed_weights(1000))
        for make in (jsd.DeviceLoader, jsd.HostLoader):
            loaders = {name: make(data, batch_size, order=x) for name, x in named.items()}
            cases = {
                name: next_batch_loop(weighted_batch, loader, loader.init_state(0), width, steps)
                for name, loader in loaders.items()
            }
            times = interleave(cases, repeats)
            print_times(f"{make.__name__}, {rows} x {width} float32, batch {batch_size}", times)
            for name in list(cases)[1:]:
                print_ratio(times, name, "Shuffle", "at most 1.5")
            for loader in loaders.values():
                loader.close()


def draw_weighted(loader: Any, state: Any) -> tuple[Any, jax.Array]:
    """Row numbers from a loader."""
    state, (_, info) = loader.get_batch(state, information=True)
    return state, info.index


def draw_choice(probabilities: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Row numbers from `jax.random.choice`."""
    key, subkey = jax.random.split(key)
    return key, jax.random.choice(subkey, CHOICE_ROWS, (CHOICE_BATCH,), p=probabilities)


@functools.partial(jax.jit, static_argnums=(0, 1))
def draw_many(draw: Any, steps: int, argument: Any, state: Any) -> tuple[Any, jax.Array]:
    """`steps` draws in a compiled loop."""
    return jax.lax.scan(lambda state, _: draw(argument, state), state, length=steps)


def time_draws(repeats: int) -> None:
    """Row numbers alone. In a loop, XLA may compute the running sum of `choice` only once."""
    weights = skewed_weights(CHOICE_ROWS)
    rows = np.zeros(CHOICE_ROWS, np.uint8)
    loader = jsd.DeviceLoader(rows, CHOICE_BATCH, order=jsd.Weighted(weights))
    ways = {
        "Weighted": (draw_weighted, loader, loader.init_state(0)),
        "jax.random.choice": (draw_choice, jnp.asarray(weights / weights.sum()), jax.random.key(0)),
    }
    for steps in (1, 1000):
        cases = {
            name: chained(functools.partial(draw_many, draw, steps, argument), state, steps)
            for name, (draw, argument, state) in ways.items()
        }
        times = interleave(cases, repeats)
        print_times(f"{CHOICE_BATCH} of {CHOICE_ROWS} rows, {steps} at each call", times, "draw")
        print_ratio(times, "jax.random.choice", "Weighted", "at least 10")


def time_tables(repeats: int) -> None:
    """Building an order and a loader with it."""
    rows = np.zeros(BUILD_ROWS, np.uint8)

    def build(order: Any, argument: np.ndarray) -> Case:
        return Case(lambda: jsd.DeviceLoader(rows, 32, order=order(argument)), BUILD_ROWS)

    cases = {
        "Weighted": build(jsd.Weighted, skewed_weights(BUILD_ROWS)),
        "Stratified": build(jsd.Stratified, skewed_labels(BUILD_ROWS)),
    }
    print_times(f"building a loader of {BUILD_ROWS} rows", interleave(cases, repeats), "row")


def main() -> None:
    parts = {"steps": time_steps, "draws": time_draws, "tables": time_tables}
    run_parts(__doc__, parts, repeats=9)


if __name__ == "__main__":
    main()
