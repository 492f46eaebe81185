"""Bayesian softmax regression on Fashion-MNIST, sampled with SGLD from compressed HDF5.

The images stay in the file. `BlockShuffle` mixes the rows of a few chunks at a time, so an epoch
decompresses each chunk about once, however little of the file fits in memory.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando SE, MIT licence,
arXiv:1708.07747). Its files come from --data-dir, or else from Debian's dataset-fashion-mnist if
that is installed, or else from a download.
"""

import argparse
import sys
from pathlib import Path

import blackjax
import h5py
import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd
from jax_sgmc_data.estimators import grad_estimator

CLASSES = 10
CHUNK_ROWS = 256
SAMPLES = 50
DEBIAN_DIR = Path("/usr/share/datasets/fashion-mnist")

Rows = dict[str, jax.Array]
Parameters = dict[str, jax.Array]


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "fashion_mnist.h5"
    try:
        write_hdf5(jsd.load("fashion_mnist", data_dir=args.data_dir), path)
        train, test = (
            jsd.from_hdf5(path, ["image", "label"], group=group) for group in ("train", "test")
        )
        order = jsd.BlockShuffle(train.chunk_rows, args.window)
        loader = jsd.HostLoader(train, args.batch_size, order=order)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(f"{path}: {len(train)} + {len(test)} images in {path.stat().st_size / 1e6:.1f} MB")
    print(loader)

    with loader:
        mean_image = loader.sum_all(lambda row: row["image"] / 255) / len(train)

        def log_probabilities(parameters: Parameters, image: jax.Array) -> jax.Array:
            logits = jnp.tensordot(image / 255 - mean_image, parameters["weights"], axes=2)
            return jax.nn.log_softmax(logits + parameters["bias"])

        def log_likelihood(parameters: Parameters, row: Rows) -> jax.Array:
            return log_probabilities(parameters, row["image"])[row["label"]]

        def log_prior(parameters: Parameters) -> jax.Array:
            return -sum(jnp.sum(value**2) for value in parameters.values()) / 2

        sgld = blackjax.sgld(grad_estimator(log_prior, log_likelihood))

        def step(
            parameters: Parameters, batch: Rows, info: jsd.MiniBatchInformation, key: jax.Array
        ) -> tuple[Parameters, Parameters]:
            parameters = sgld.step(key, parameters, (batch, info), 0.2 / len(train))
            return parameters, parameters

        start = {"weights": jnp.zeros((*mean_image.shape, CLASSES)), "bias": jnp.zeros(CLASSES)}
        keys = jax.random.split(jax.random.key(args.seed), args.epochs * loader.steps_per_epoch)
        thin = max(1, len(keys) // (2 * SAMPLES))
        _, _, chain = loader.scan(
            step, loader.init_state(args.seed), start, keys, thin=thin, progress=sys.stderr.isatty()
        )
        samples = jax.block_until_ready(jax.tree.map(lambda x: x[len(x) // 2 :], chain))
    print(f"SGLD: {len(keys)} steps, {len(samples['bias'])} samples from the second half")

    def score(row: Rows, samples: Parameters) -> tuple[jax.Array, jax.Array]:
        """Whether the posterior's prediction for a row is right, and the label's log-loss."""
        predicted = jnp.exp(jax.vmap(log_probabilities, (0, None))(samples, row["image"])).mean(0)
        return jnp.float32(predicted.argmax() == row["label"]), -jnp.log(predicted[row["label"]])

    with jsd.HostLoader(test, args.batch_size, order=jsd.Sequential()) as loader:
        accuracy, loss = (float(total) / len(test) for total in loader.sum_all(score, samples))
    print(f"Test accuracy: {accuracy:.1%}, log-loss: {loss:.3f}")
    if accuracy < args.min_accuracy:
        sys.exit(f"The accuracy is below {args.min_accuracy:.1%}.")


def write_hdf5(splits: dict[str, jsd.Dataset], path: Path) -> None:
    """Stores the images and labels in gzip-compressed chunks of whole rows."""
    with h5py.File(path, "w") as file:
        for group, data in splits.items():
            for name, array in data.read(np.arange(len(data))).items():
                chunks = (min(CHUNK_ROWS, len(array)), *array.shape[1:])
                file.create_dataset(
                    f"{group}/{name}", data=array, chunks=chunks, compression="gzip"
                )


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data-dir", type=Path, default=DEBIAN_DIR if DEBIAN_DIR.is_dir() else None
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--window", type=int, default=16, help="the chunks to mix at a time")
    parser.add_argument("--min-accuracy", type=float, default=0, help="fail below this fraction")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for all output")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be at least 1.")
    return args


if __name__ == "__main__":
    main()
