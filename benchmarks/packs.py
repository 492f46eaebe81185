"""Packs: how full they are, how long packing takes, and their speed beside padding and Grain."""

import functools
import time
import tracemalloc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from benchmarks.measure import Case, interleave, print_ratio, print_times, run_parts
from benchmarks.workload import chained
from examples import molecules

CONTEXT, BATCH = 2048, 16


def of_lengths(**lengths: np.ndarray) -> jsd.Dataset:
    """Ragged fields whose values take no memory."""
    values = {name: np.broadcast_to(np.uint8(0), x.sum()) for name, x in lengths.items()}
    return jsd.from_arrays({name: jsd.ragged(values[name], x) for name, x in lengths.items()})


def graph_sizes(count: int, is_skewed: bool) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    nodes = rng.lognormal(3.3, 0.7, count).clip(3, 200) if is_skewed else rng.uniform(3, 201, count)
    nodes = nodes.astype(int)
    return {"nodes": nodes, "edges": (nodes * rng.uniform(1.5, 4, count)).astype(int)}


def document_lengths(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5.8, 0.9, count).clip(1, CONTEXT).astype(int)


def fill(_: int) -> None:
    print("\nThe fill of the tightest budget, for 100,000 rows (targets 95% and, split, 99.9%)")
    for is_skewed in (False, True):
        lengths = graph_sizes(100_000, is_skewed)
        for nodes, edges in ((200, 800), (256, 1024), (512, 1408), (1024, 2048)):
            sizes = {"nodes": nodes, "edges": edges}
            count = len(of_lengths(**lengths).pack(sizes))
            share = max(lengths[name].sum() / size / count for name, size in sizes.items())
            print(f"  {'skewed' if is_skewed else 'even'} graphs in {sizes}: {share:.2%}")
    tokens = document_lengths(100_000)
    for split in (False, True):
        count = len(of_lengths(x=tokens).pack(CONTEXT, split=split))
        print(f"  tokens with split={split}: {tokens.sum() / CONTEXT / count:.3%}")


def scaling(_: int) -> None:
    print("\nPacking graphs")
    for count in (10**6, 10**7):
        data = of_lengths(**graph_sizes(count, is_skewed=True))
        started = time.perf_counter()
        data.pack({"nodes": 512, "edges": 2048})
        seconds = time.perf_counter() - started
        tracemalloc.start()
        packs = data.pack({"nodes": 512, "edges": 2048})
        kept = tracemalloc.get_traced_memory()[0] / count
        tracemalloc.stop()
        print(f"  {count:,} rows in {len(packs):,} packs: {seconds:.2f} s, {kept:.1f} bytes a row")


def padded_loss(weights: Any, row: Any) -> jax.Array:
    receivers = jnp.where(row["receivers_mask"], row["receivers"], len(row["elements"]))
    of_atoms = molecules.atom_energies(weights, {**row, "receivers": receivers})
    return jnp.square(jnp.sum(of_atoms, where=row["elements_mask"]) - row["energy"])


def graphs(repeats: int) -> None:
    data, weights = molecules.random_molecules(5000), molecules.first_weights(jax.random.key(0))
    packs = data.pack(molecules.SIZES, offsets=molecules.OFFSETS)

    def training(rows: jsd.Dataset, batch_size: int, loss: Any) -> Case:
        loader = jsd.DeviceLoader(rows, batch_size)

        def step(weights: Any, batch: Any, *_: Any) -> Any:
            gradient = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, batch).mean())(weights)
            return jax.tree.map(lambda w, g: w - 1e-6 * g, weights, gradient), None

        steps = len(rows) // 5 // batch_size
        return chained(
            lambda state: loader.scan(step, state, weights, steps=steps)[:2],
            loader.init_state(0),
            round(steps * batch_size * len(data) / len(rows)),
        )

    cases = {
        "packs": training(packs, 4, molecules.pack_loss),
        "padding, as many molecules a step": training(
            data, round(4 * len(data) / len(packs)), padded_loss
        ),
        "padding, as many rows a step": training(data, 4, padded_loss),
    }
    times = interleave(cases, repeats)
    print_times("Training the graph network of examples/molecules.py", times, "molecule")
    for name in list(cases)[1:]:
        print_ratio(times, name, "packs", "at least 4")


def tokens(repeats: int) -> None:
    import grain

    lengths = document_lengths(20_000)
    values = np.random.default_rng(0).integers(50_000, size=lengths.sum(), dtype=np.int32)
    documents = [{"x": x} for x in np.split(values, lengths.cumsum()[:-1])]
    data = jsd.from_arrays({"x": jsd.ragged(values, lengths)})

    def ours() -> None:
        with data.pack(CONTEXT).batch(BATCH, order=jsd.Shuffle()) as batches:
            for batch in batches:
                jax.block_until_ready(batch)

    def first_fit(bins: int) -> None:
        rows = grain.MapDataset.source(documents).shuffle(0)
        rows = rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        packs = grain.experimental.FirstFitPackIterDataset(
            rows, length_struct={"x": CONTEXT}, num_packing_bins=bins
        )
        for batch in packs.batch(BATCH):
            jax.block_until_ready(jax.device_put(batch))

    cases = {f"Grain, {n} bins": functools.partial(first_fit, n) for n in (16, 64, 256, 1024)}
    cases["pack"] = ours
    times = interleave({name: Case(x, len(values) // 1000) for name, x in cases.items()}, repeats)
    print_times("An epoch of tokens in JAX arrays, with the packing", times, "thousand")
    for name in list(cases)[:-1]:
        print_ratio(times, name, "pack", "at least 5")


def main() -> None:
    parts = {"fill": fill, "scaling": scaling, "graphs": graphs, "tokens": tokens}
    run_parts(__doc__, parts, repeats=5)


if __name__ == "__main__":
    main()
