"""What `BlockShuffle` costs in gradient noise when the rows are sorted by label."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from benchmarks.workload import COVERTYPE_SHAPE, table

BATCH, BLOCK, STEPS, CHAINS = 256, 1024, 2250, 16
RUN = 50


def gradient_noise(data: dict[str, np.ndarray], order: jsd.Order) -> tuple[float, float]:
    """The total variance of one batch's gradient at zero, and of the mean of `RUN` in a row."""
    loader = jsd.DeviceLoader((0.5 - data["y"])[:, None] * data["x"], BATCH, order=order)

    def chain(state: object) -> jax.Array:
        return loader.scan(lambda _, rows, *__: (None, rows.mean(0)), state, None, steps=STEPS)[2]

    errors = jax.vmap(chain)(loader.init_state(0, CHAINS))
    errors -= loader.sum_all(jnp.positive) / loader.observation_count
    runs = errors.reshape(CHAINS, -1, RUN, errors.shape[-1]).mean(2)
    return float(jnp.square(errors).sum(-1).mean()), float(jnp.square(runs).sum(-1).mean())


def main() -> None:
    mixed = table(*COVERTYPE_SHAPE)
    mixed["x"][:, 0] = 1  # The intercept, whose gradient is the batch's mix of labels.
    by_label = {name: x[np.argsort(mixed["y"])] for name, x in mixed.items()}
    print(f"Variance over that of Shuffle, blocks of {BLOCK}: one batch, and {RUN} in a row")
    for name, data in (("sorted by label", by_label), ("stored at random", mixed)):
        base = gradient_noise(data, jsd.Shuffle())
        for window in (1, 4, 16, 64, 256):
            one, run = np.divide(gradient_noise(data, jsd.BlockShuffle(BLOCK, window)), base)
            print(f"  {name}, window {window:3}: {one:6.2f} {run:6.2f}")


if __name__ == "__main__":
    main()
