"""Pieces of user code that the tests share."""

import jax
import numpy as np

RANDOM_OPTIONS = [{}, {"shuffle": True}, {"shuffle": True, "in_epochs": True}]


def arrays(count=10):
    """Rows whose `x` is their number, with fields that JAX narrows and one that it keeps."""
    x = np.arange(count)
    return {"x": x, "y": x[:, None, None] + np.eye(2, 3) / 2, "odd": x % 2 == 1}


def run(batch_fn, state, steps, **options):
    """The state after a compiled loop, and the `x` and masks of its batches."""

    def step(state, _):
        state, (batch, info) = batch_fn(state, information=True, **options)
        return state, (batch["x"], info.mask)

    return jax.block_until_ready(jax.lax.scan(step, state, length=steps))


def blocks(loader, chain, count):
    """The `x` and masks of the batches in the chain's next blocks."""
    batches, masks = zip(*(loader.get_batches(chain) for _ in range(count)), strict=True)
    return np.concatenate([batch["x"] for batch in batches]), np.concatenate(masks)


def stack(states):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *states)


def counter(lib, count=10, width=1):
    """A stateful host loader. Its chains go through the rows in order, and give no masks."""

    class Counter(lib.HostDataLoader):
        static_information = {"observation_count": count}  # noqa: RUF012
        _format = {"x": jax.ShapeDtypeStruct((width,), np.int32)}  # noqa: RUF012

        def __init__(self):
            self.chains, self.calls = [], 0

        def register_random_pipeline(self, cache_size=1, mb_size=None, first=0):
            self.chains.append([first, cache_size, mb_size])
            return len(self.chains) - 1

        register_ordered_pipeline = register_random_pipeline

        def get_batches(self, chain_id):
            first, cache_size, mb_size = chain = self.chains[chain_id]
            chain[0] += cache_size
            self.calls += 1
            starts = np.arange(first, first + cache_size) % -(-count // mb_size) * mb_size
            x = (starts[:, None] + np.arange(mb_size)) % count
            return {"x": np.repeat(x[..., None], width, -1).astype(np.int32)}, None

    return Counter()
