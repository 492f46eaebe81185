"""One epoch in a Python loop that ends in JAX arrays, beside PyTorch, tf.data and Grain."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from benchmarks.measure import Case, Times, interleave, print_machine, print_ratio, print_times

WIDTH, BATCH = 512, 256
# Two of the defaults take many seconds an epoch, so they get only this many of the rows.
SLOW_ROWS = 8192
NUMPY, HOST, DEVICE = "NumPy indexing with device_put", "HostLoader", "DeviceLoader"

Loop = Callable[[], Iterable[Any]]


def epoch(loop: Loop, rows: int) -> Case:
    """Times `loop()`, whose batches are pairs of JAX arrays."""

    def run() -> None:
        count = 0
        for x, y in loop():
            # Waiting for each batch keeps work from being left over for the next case.
            x.block_until_ready()
            count += len(y)
        if count != rows:
            raise RuntimeError(f"a loop gave {count} rows, but should give {rows}.")

    return Case(run, rows)


def placed(loop: Loop, to_numpy: Callable[[Any], np.ndarray] = np.asarray) -> Loop:
    """`loop` with its batches moved into JAX."""
    return lambda: (jax.device_put((to_numpy(x), to_numpy(y))) for x, y in loop())


def index_batches(rng: np.random.Generator, rows: int) -> list[np.ndarray]:
    return np.split(rng.permutation(rows), range(BATCH, rows, BATCH))


def our_cases(data: jsd.Dataset, order: jsd.Order) -> dict[str, Case]:
    def case(loader: Any) -> Case:
        batches = loader.iterate(0)
        return epoch(lambda: batches, len(data))

    return {
        HOST: case(jsd.HostLoader(data, BATCH, order=order)),
        DEVICE: case(jsd.DeviceLoader(data, BATCH, order=order)),
    }


def plain_cases(x: np.ndarray, y: np.ndarray) -> dict[str, Case]:
    rng, targets = np.random.default_rng(0), (np.empty_like(x), np.empty_like(y))

    def copy() -> None:
        np.copyto(targets[0], x)
        np.copyto(targets[1], y)

    indexing = placed(lambda: ((x[i], y[i]) for i in index_batches(rng, len(x))))
    return {"memory copy": Case(copy, len(x)), NUMPY: epoch(indexing, len(x))}


def torch_cases(x: np.ndarray, y: np.ndarray) -> dict[str, Case]:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    class Selected(TensorDataset):
        def __getitem__(self, index: Any) -> tuple[Any, ...]:
            return tuple(tensor.index_select(0, index) for tensor in self.tensors)

    class Batches:
        def __iter__(self) -> Iterator[Any]:
            return iter(torch.randperm(len(x)).split(BATCH))

    # Worker processes would copy each batch once more, through shared memory.
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    loaders = {
        "default": DataLoader(TensorDataset(*tensors), BATCH, shuffle=True),
        "batched indexing": DataLoader(TensorDataset(*tensors), None, sampler=Batches()),
        "batched index_select": DataLoader(Selected(*tensors), None, sampler=Batches()),
    }
    usual = torch.get_num_threads()

    def case(name: str, threads: int) -> Case:
        def loop() -> Iterable[Any]:
            torch.set_num_threads(threads)
            return loaders[name]

        return epoch(placed(loop, torch.Tensor.numpy), len(x))

    cases = {f"PyTorch, {name}": case(name, usual) for name in loaders}
    return cases | {"PyTorch, index_select on one thread": case("batched index_select", 1)}


def tf_cases(pipelines: dict[str, Any], rows: int) -> dict[str, Case]:
    return {
        f"tf.data, {name}": epoch(placed(pipeline.as_numpy_iterator), rows)
        for name, pipeline in pipelines.items()
    }


def tf_shuffled(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    import tensorflow as tf

    rows, tensors = len(x), (tf.constant(x), tf.constant(y))

    def gather(indices: Any) -> Any:
        return tuple(tf.gather(tensor, indices) for tensor in tensors)

    def batches(_: Any) -> Any:
        order, starts = tf.random.shuffle(tf.range(rows)), tf.data.Dataset.range(0, rows, BATCH)
        return starts.map(lambda start: order[start : start + BATCH])

    indices = tf.data.Dataset.range(1).flat_map(batches)
    return {
        "default": tf.data.Dataset.from_tensor_slices(tensors).shuffle(rows).batch(BATCH),
        "batched gather": indices.map(gather),
        "parallel batched gather": indices.map(gather, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE),
    }


def grain_cases(x: np.ndarray, y: np.ndarray) -> dict[str, Case]:
    import grain

    class Rows:
        def __len__(self) -> int:
            return min(len(x), SLOW_ROWS)

        def __getitem__(self, index: Any) -> tuple[Any, Any]:
            return x[index], y[index]

    rng = np.random.default_rng(0)

    def batched(threads: int) -> Iterable[Any]:
        indices = grain.MapDataset.source(index_batches(rng, len(x)))
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=8 * threads)
        return indices.map(lambda i: (x.take(i, axis=0), y.take(i))).to_iter_dataset(options)

    default = grain.MapDataset.source(Rows()).shuffle(0).batch(BATCH).to_iter_dataset
    return {
        "Grain, default": epoch(placed(default), len(Rows())),
        "Grain, batched indexing": epoch(placed(functools.partial(batched, 0)), len(x)),
        "Grain, batched indexing on a thread": epoch(placed(functools.partial(batched, 1)), len(x)),
    }


def print_peer(times: Times, peer: str) -> None:
    """Prints the ratios of a library's default, and of the fastest of its settings."""
    names = [name for name in times if name.startswith(peer)]
    if names:
        best = min(names, key=lambda name: statistics.median(times[name]))
        for ours in (HOST, DEVICE):
            print_ratio(times, f"{peer}, default", ours)
            print_ratio(times, best, ours, "at least 2")


def compare_shuffled(rows: int, peers: bool, repeats: int) -> None:
    rng = np.random.default_rng(0)
    x, y = rng.random((rows, WIDTH), np.float32), rng.integers(10, size=rows, dtype=np.int32)
    cases = plain_cases(x, y) | our_cases(jsd.from_arrays((x, y)), jsd.Shuffle("pad"))
    if peers:
        cases |= torch_cases(x, y) | tf_cases(tf_shuffled(x, y), rows) | grain_cases(x, y)
    times = interleave(cases, repeats)
    print_times(f"A shuffled epoch of {rows} x {WIDTH} float32, batch {BATCH}", times, "row")
    print_ratio(times, NUMPY, HOST, "at least 1.8")
    print_ratio(times, NUMPY, DEVICE, "at least 2.2")
    for ours in (HOST, DEVICE):
        print_ratio(times, ours, "memory copy")
    for peer in ("PyTorch", "tf.data", "Grain"):
        print_peer(times, peer)


def tf_mapped(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    import tensorflow as tf

    def embed(images: Any, labels: Any) -> Any:
        flat = tf.reshape(tf.cast(images, tf.float32) / 255, (-1, len(weights)))
        return tf.nn.relu(flat @ weights), labels

    def embed_row(image: Any, label: Any) -> Any:
        return embed(image, label)[0][0], label

    shuffled, tune = tf_shuffled(x, y), tf.data.AUTOTUNE
    rows = tf.data.Dataset.from_tensor_slices((x[:SLOW_ROWS], y[:SLOW_ROWS])).shuffle(SLOW_ROWS)
    return {
        "default": rows.map(embed_row).batch(BATCH),
        "map after batch": shuffled["default"].map(embed, tune).prefetch(tune),
        "map after batched gather": shuffled["batched gather"].map(embed, tune).prefetch(tune),
    }


def compare_mapped(data_dir: str, rows: int, peers: bool, repeats: int) -> None:
    train = jsd.load("fashion_mnist", data_dir=data_dir)["train"].take(rows)
    stored = train.read(np.arange(len(train)))
    x, y = stored["image"], stored["label"]
    weights = np.random.default_rng(0).standard_normal((784, 256), np.float32)

    def embed(row: Any) -> Any:
        return jax.nn.relu(jnp.ravel(row[0] / 255) @ weights), row[1]

    cases = our_cases(jsd.from_arrays((x, y)).map(embed), jsd.Shuffle("pad"))
    if peers:
        pipelines = tf_mapped(x, y, weights)
        cases |= tf_cases({"default": pipelines.pop("default")}, min(len(x), SLOW_ROWS))
        cases |= tf_cases(pipelines, len(x))
    times = interleave(cases, repeats)
    print_times("Fashion-MNIST, shuffled, scaled, times 784 x 256, through ReLU", times, "row")
    print_peer(times, "tf.data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print_machine()
    compare_shuffled(args.rows, not args.no_peers, args.repeats)
    compare_mapped(args.data_dir, args.rows, not args.no_peers, args.repeats)


if __name__ == "__main__":
    main()
