"""Trains a small graph network on molecules of 3 to 200 atoms, packed without waste.

The molecules are made up: random chains of atoms, whose energy is a sum over neighbouring pairs.

    python examples/molecules.py --epochs 20
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_sgmc_data as jsd

ELEMENTS, WIDTH, LAYERS = 5, 32, 2
SIZES = {"elements": 256, "positions": 256, "senders": 1024, "receivers": 1024}
OFFSETS = {"senders": "positions", "receivers": "positions"}


def random_molecules(count: int) -> jsd.Dataset:
    """Most are small. Each atom has an edge to the two before it and the two after it."""
    rng = np.random.default_rng(0)
    fields: dict[str, list[Any]] = {name: [] for name in SIZES}
    energies = []
    for atoms in rng.lognormal(3.3, 0.7, count).clip(3, 200).astype(int):
        elements = rng.integers(ELEMENTS, size=atoms, dtype=np.int8)
        positions = rng.normal(0, 0.6, (atoms, 3)).cumsum(axis=0, dtype=np.float32)
        steps = np.abs(np.subtract.outer(np.arange(atoms), np.arange(atoms)))
        senders, receivers = np.int16(np.nonzero((steps > 0) & (steps <= 2)))
        squares = np.square(positions[senders] - positions[receivers]).sum(axis=1)
        energies.append(np.sum((elements[senders] - 2) * np.exp(-squares)))
        for name, values in zip(SIZES, (elements, positions, senders, receivers), strict=True):
            fields[name].append(values)
    ragged = {name: jsd.ragged(rows) for name, rows in fields.items()}
    return jsd.from_arrays({**ragged, "energy": np.float32(energies)})


def first_weights(key: jax.Array) -> dict[str, jax.Array]:
    shapes = {
        "embedding": (ELEMENTS, WIDTH),
        "filters": (LAYERS, WIDTH, WIDTH),
        "updates": (LAYERS, WIDTH, WIDTH),
        "readout": (WIDTH,),
    }
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    return {name: jax.random.normal(keys[name], x) / WIDTH**0.5 for name, x in shapes.items()}


def atom_energies(weights: Any, graph: Any) -> jax.Array:
    """An edge of padding points past the last atom, so `segment_sum` drops its message."""
    positions, senders = jnp.asarray(graph["positions"]), graph["senders"]
    # Such an edge has the length 0, where a square root would have no gradient.
    squares = jnp.square(positions[senders] - positions[graph["receivers"]]).sum(axis=1)
    basis = jnp.exp(-squares[:, None] * jnp.geomspace(0.1, 10, WIDTH))
    state = weights["embedding"][graph["elements"]]
    for filters, updates in zip(weights["filters"], weights["updates"], strict=True):
        messages = state[senders] * (basis @ filters)
        state += jax.nn.silu(
            jax.ops.segment_sum(messages, graph["receivers"], len(state)) @ updates
        )
    return state @ weights["readout"]


def pack_loss(weights: Any, pack: jsd.Pack) -> jax.Array:
    """The squared errors of a pack's molecules, summed."""
    of_atoms = atom_energies(weights, pack.rows)
    energies = jax.ops.segment_sum(of_atoms, pack.slot["positions"], len(pack.mask))
    return jnp.sum(jnp.square(energies - pack.rows["energy"]), where=pack.mask)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--molecules", type=int, default=5000)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(argv)
    train, test = random_molecules(args.molecules).split([0.9, 0.1], seed=0)
    loader, held_out = (jsd.DeviceLoader(x.pack(SIZES, offsets=OFFSETS), 4) for x in (train, test))
    print(f"{len(train):,} molecules in {loader.observation_count:,} packs")
    optimizer = optax.adam(3e-3)

    def step(carry: Any, packs: jsd.Pack, info: jsd.MiniBatchInformation, _: None) -> Any:
        def mean_loss(weights: Any) -> jax.Array:
            return info.weight @ jax.vmap(pack_loss, (None, 0))(weights, packs) / len(train)

        updates, moments = optimizer.update(jax.grad(mean_loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), moments), None

    def loss_of(pack: jsd.Pack, weights: Any) -> jax.Array:
        return pack_loss(weights, pack)

    weights = first_weights(jax.random.key(0))
    state, carry = loader.init_state(0), (weights, optimizer.init(weights))
    for epoch in range(args.epochs):
        state, carry, _ = loader.scan(step, state, carry, steps=loader.steps_per_epoch)
        error = np.sqrt(held_out.sum_all(loss_of, carry[0]) / len(test))
        print(f"epoch {epoch + 1}: test error {error:.3f}")


if __name__ == "__main__":
    main()
