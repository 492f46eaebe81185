"""The meshes, orders and data that the tests of many devices share."""

import functools
import math

import jax
import numpy as np
from jax.sharding import AxisType

import jax_sgmc_data as jsd
from tests.support import draw

ROWS = 37
LABELS = np.arange(ROWS) % 3
ORDERS = {
    "replacement": jsd.Replacement(),
    "shuffle": jsd.Shuffle(),
    "shuffle-pad": jsd.Shuffle("pad"),
    "shuffle-drop": jsd.Shuffle("drop"),
    "sequential": jsd.Sequential(),
    "block": jsd.BlockShuffle(5, 2),
    "symmetric": jsd.Symmetric(),
    "weighted": jsd.Weighted(1.0 + np.arange(ROWS)),
    "stratified": jsd.Stratified(LABELS),
    "mixture": jsd.Mixture([5, ROWS - 7, 2], [2, 1, 1]),
    "poisson": jsd.Poisson(0.005),
}
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# The size and type of each axis, and the axes that split the batch.
MESHES = {
    "4-auto": ({"data": (4, AUTO)}, "data"),
    "8-explicit": ({"data": (8, EXPLICIT)}, "data"),
    "4x2-auto": ({"data": (4, AUTO), "model": (2, AUTO)}, "data"),
    "2x4-explicit": ({"model": (2, EXPLICIT), "data": (4, EXPLICIT)}, "data"),
    "2x2-mixed": ({"data": (2, EXPLICIT), "model": (2, AUTO)}, "data"),
    "2x2-both": ({"a": (2, EXPLICIT), "b": (2, EXPLICIT)}, ("a", "b")),
    "2x2-reversed": ({"a": (2, AUTO), "b": (2, AUTO)}, ("b", "a")),
    "4-replicated": ({"data": (4, EXPLICIT)}, None),
}


def make_mesh(**axes):
    sizes, types = zip(*axes.values(), strict=True)
    return jax.make_mesh(sizes, tuple(axes), types, devices=jax.devices("cpu")[: math.prod(sizes)])


def make_sharding(name):
    axes, split = MESHES[name]
    return jax.NamedSharding(make_mesh(**axes), jax.P(split))


def noisy_data(on_host=False):
    """Rows with a random map in JAX, and one before it `on_host`."""
    data = plain_data().random_map_host(_host_noise) if on_host else plain_data()
    return data.random_map(jax_noise)


@functools.cache
def unsharded(order, batch_size, steps, on_host=False):
    """What one device draws from `noisy_data`. Many tests compare with it, so it compiles once."""
    kind = jsd.HostLoader if on_host else jsd.DeviceLoader
    return draw(kind(noisy_data(on_host), batch_size, order=ORDERS[order]), steps)


def plain_data():
    return jsd.from_arrays({"i": np.arange(ROWS), "x": np.arange(2.0 * ROWS).reshape(ROWS, 2)})


def jax_noise(key, row):
    return {**row, "jax": jax.random.bits(key)}


def _host_noise(generator, row):
    return {**row, "host": generator.integers(2**30)}


def assert_split(tree, sharding):
    for leaf in jax.tree.leaves(tree):
        if np.ndim(leaf):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


class Failing:
    """Row `i` is `i`, but one row cannot be read."""

    spec = jax.ShapeDtypeStruct((), np.int32)

    def __init__(self, length, bad):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def read(self, indices):
        if self.bad in indices:
            raise OSError(f"row {self.bad} is on a bad sector")
        return indices
