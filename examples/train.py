"""A Fashion-MNIST classifier, trained with Optax on augmented images in a plain Python loop.

A checkpoint is written in the middle of each epoch. At the end, training resumes from the last one
and must reach the very same parameters.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando SE, MIT licence,
arXiv:1708.07747). Files that --data-dir lacks are downloaded.
"""

import argparse
import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_sgmc_data as jsd
from jax_sgmc_data import augment

BATCH_SIZE = 128
WIDTHS = (256, 10)

Rows = dict[str, jax.Array]
Layers = list[tuple[jax.Array, jax.Array]]
Model = tuple[Layers, optax.OptState]


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        splits = jsd.load("fashion_mnist", data_dir=args.data_dir)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    checkpoint = args.out / "train.npz"

    distort = augment.compose(
        augment.random_flip(), augment.random_crop(padding=1), probability=0.5, field="image"
    )
    scale = augment.compose(augment.normalize(mean=0.29, std=0.35), field="image")
    train = splits["train"].random_map(distort).map(scale)
    loader = jsd.DeviceLoader(train, BATCH_SIZE, order=jsd.Shuffle("drop"))
    test = jsd.DeviceLoader(splits["test"].map(scale), BATCH_SIZE, order=jsd.Sequential())
    print(train)

    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, args.epochs * loader.steps_per_epoch))
    layers = init_layers(jax.random.key(0), math.prod(train.spec["image"].shape))
    model = start = layers, optimizer.init(layers)

    @jax.jit
    def step(model: Model, batch: Rows) -> Model:
        layers, moments = model
        updates, moments = optimizer.update(jax.grad(loss)(layers, batch), moments)
        return optax.apply_updates(layers, updates), moments

    with loader.iterate(0) as batches:
        for epoch in range(1, args.epochs + 1):
            for done, batch in enumerate(batches, 1):
                model = step(model, batch)
                if done == loader.steps_per_epoch // 2:
                    save(checkpoint, model, loader.save_state(batches.state))
            # sum_all counts each test image once, although the last batch is not full.
            correct = int(test.sum_all(is_correct, model[0]))
            print(f"Epoch {epoch}: {correct} of {test.observation_count} test images are right")
    accuracy = correct / test.observation_count
    print(f"Test accuracy: {accuracy:.2%}")

    resumed, position = restore(checkpoint, like=start)
    for batch in loader.iterate(loader.load_state(position)):
        resumed = step(resumed, batch)
    if not jax.tree.all(jax.tree.map(np.array_equal, resumed, model)):
        sys.exit(f"Resumed from {checkpoint}: the parameters differ.")
    print(f"Resumed from {checkpoint}: the same parameters")
    if accuracy < args.min_accuracy:
        sys.exit(f"The accuracy is below {args.min_accuracy:.1%}.")


def init_layers(key: jax.Array, pixels: int) -> Layers:
    shapes = itertools.pairwise((pixels, *WIDTHS))
    return [
        (jax.nn.initializers.lecun_normal()(own, shape), jnp.zeros(shape[1]))
        for own, shape in zip(jax.random.split(key, len(WIDTHS)), shapes, strict=True)
    ]


def logits(layers: Layers, image: jax.Array) -> jax.Array:
    x = image.ravel()
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


def loss(layers: Layers, batch: Rows) -> jax.Array:
    scores = jax.vmap(logits, (None, 0))(layers, batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"]).mean()


def is_correct(row: Rows, layers: Layers) -> jax.Array:
    return jnp.int32(logits(layers, row["image"]).argmax() == row["label"])


def save(path: Path, model: Model, position: dict[str, Any]) -> None:
    """One file, renamed into place, so that a kill cannot part the model from its position."""
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, *jax.tree.leaves(model), position=json.dumps(position))
    partial.replace(path)


def restore(path: Path, like: Model) -> tuple[Model, dict[str, Any]]:
    structure = jax.tree.structure(like)
    with np.load(path) as file:
        leaves = [jnp.asarray(file[f"arr_{i}"]) for i in range(structure.num_leaves)]
        return structure.unflatten(leaves), json.loads(file["position"].item())


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, help="by default, a folder in your cache")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--min-accuracy", type=float, default=0, help="fail below this fraction")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for all output")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be at least 1.")
    return args


if __name__ == "__main__":
    main()
