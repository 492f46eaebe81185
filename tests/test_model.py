"""Random pipelines, orders, sizes and resume points, compared with plain NumPy."""

import itertools

import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.support import run_batches, sequences

STEPS = 14


def numbers(count):
    return jsd.from_arrays(np.arange(count))


def everything(data):
    return data.read(np.arange(len(data)))


def random_step(rng, data, model, after_jax):
    """One more step of a pipeline, on the dataset and on the array that stands for it."""
    count, seed = len(model), int(rng.integers(100))
    some = int(rng.integers(1, count + 1))
    match rng.choice(
        [
            *("take", "skip", "select", "shuffle", "split", "filter", "windows", "zip"),
            *("concatenate", "map", "map_host", "cache"),
        ]
    ):
        case "take":
            return data.take(some), model[:some], after_jax
        case "skip":
            return data.skip(some // 2), model[some // 2 :], after_jax
        case "select":
            rows = rng.integers(count, size=count)
            return data.select(rows), model[rows], after_jax
        case "shuffle":
            rows = everything(numbers(count).shuffle(seed))
            assert sorted(rows) == list(range(count))
            return data.shuffle(seed), model[rows], after_jax
        case "split":
            rows, others = map(everything, numbers(count).split([0.75, 0.25], seed))
            assert sorted([*rows, *others]) == list(range(count))
            return data.split([0.75, 0.25], seed)[0], model[rows], after_jax
        case "filter":
            least = int(np.median(model))
            return data.filter(lambda x: x >= least), model[model >= least], after_jax
        case "windows" if count >= 3:
            sums = np.convolve(model, [3, 2, 1], "valid")[::2]
            return data.windows(3, 2).map(lambda x: x[0] + 2 * x[1] + 3 * x[2]), sums, True
        case "zip":
            zipped = jsd.zip(data, numbers(count)).map(lambda pair: pair[0] - pair[1])
            return zipped, model - np.arange(count), True
        case "concatenate":
            return jsd.concatenate([data, data.take(some)]), np.r_[model, model[:some]], after_jax
        case "map":
            return data.map(lambda x: 2 * x + 1), 2 * model + 1, True
        case "map_host" if not after_jax:
            return data.map_host(lambda x: x + 7), model + 7, False
    return data.cache(), model, False


def random_order(rng, count, seed):
    """An order, the rows of each of its epochs, and the chance of each row."""
    remainder, chance = str(rng.choice(["carry", "pad", "drop"])), np.full(count, 1 / count)
    shares = rng.uniform(0.1, 1, count)
    order = [
        jsd.Sequential(remainder),
        jsd.Shuffle(remainder),
        jsd.BlockShuffle(int(rng.integers(1, 9)), int(rng.integers(1, 4)), remainder),
        jsd.Symmetric(),
        jsd.Replacement(),
        jsd.Weighted(shares),
    ][seed % 6]
    # The hash is the one thing that the model takes from the library, one whole epoch at a time.
    epochs = sequences(order, count, count, STEPS + 2, [seed])[0]
    if isinstance(order, jsd.Sequential):
        epochs = np.tile(np.arange(count), (STEPS + 2, 1))
    if not isinstance(order, jsd.Replacement | jsd.Weighted):
        assert (np.sort(epochs) == np.arange(count)).all()
    return order, epochs, shares / shares.sum() if isinstance(order, jsd.Weighted) else chance


def model_batches(order, epochs, size):
    """The real rows of each batch."""
    if order.remainder == "carry":
        epochs = [epochs.ravel()]
    for number, rows in enumerate(epochs):
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        if isinstance(order, jsd.Symmetric) and number % 2:
            batches.reverse()
        yield from (rows for rows in batches if len(rows) == size or order.remainder == "pad")


def random_loader(rng, data, size, order):
    devices = int(rng.choice([n for n in (1, 1, 2, 3, 4) if size % n == 0]))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("data",))
    options = {
        "order": order,
        "sharding": jax.NamedSharding(mesh, jax.P("data")) if devices > 1 else None,
    }
    if rng.random() < 0.5:
        return jsd.DeviceLoader(data, size, **options)
    blocks = {"cached_batches": int(rng.integers(1, 7)), "prefetch": int(rng.integers(3))}
    return jsd.HostLoader(data, size, **options, **blocks)


def random_loop(rng, loader, state, steps):
    """The state after `steps` batches, and each `(batch, info)`."""
    kind = rng.integers(3)
    if kind == 0:
        with loader.iterate(state, information=True) as epochs:
            batches = list(itertools.islice(itertools.chain(*[epochs] * steps), steps))
        return epochs.state, batches
    if kind == 1:
        state, stacked = run_batches(loader, state, steps)
    else:
        state, _, stacked = loader.scan(lambda c, *x: (c, x[:2]), state, None, steps=steps)
    stacked = jax.device_get(stacked)
    return state, [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(steps)]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_pipeline_stopped_and_resumed_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    model = rng.integers(1000, size=rng.integers(1, 90), dtype=np.int32)
    data, after_jax = jsd.from_arrays(model), False
    for _ in range(rng.integers(5)):
        data, model, after_jax = random_step(rng, data, model, after_jax)
    order, epochs, chance = random_order(rng, len(model), seed)
    size, stop = int(rng.integers(1, min(12, len(model)) + 1)), int(rng.integers(1, STEPS))

    with random_loader(rng, data, size, order) as first:
        state, before = random_loop(rng, first, first.init_state(seed), stop)
    with random_loader(rng, data, size, order) as second:
        state = second.load_state(first.save_state(state))
        _, after = random_loop(rng, second, state, STEPS - stop)

    expected = itertools.islice(model_batches(order, epochs, size), STEPS)
    for (batch, info), rows in zip(jax.device_get(before + after), expected, strict=True):
        padding = size - len(rows)
        assert info.mask.tolist() == [True] * len(rows) + [False] * padding
        np.testing.assert_array_equal(info.index[info.mask], rows)
        np.testing.assert_array_equal(batch, model[info.index])
        weight = np.pad(1 / (chance[rows] * len(rows)), (0, padding))
        np.testing.assert_allclose(info.weight, weight, rtol=1e-5)
