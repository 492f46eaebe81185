"""Data-parallel SGLD from an HDF5 file, on several processes.

`python examples/data_parallel.py` writes a file and starts 2 local processes with 2 CPU devices
each. On a cluster, start `python examples/data_parallel.py --cluster FILE` on every machine.

The model is linear regression with unit noise and a standard normal prior, so the exact posterior
is known, and the run fails if the samples miss it. FILE holds a matrix `x` and a vector `y`.
"""

import argparse
import socket
import subprocess
import sys
import time
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np

import jax_sgmc_data as jsd

Row = dict[str, jax.Array]


def log_prior(beta: jax.Array) -> jax.Array:
    return -beta @ beta / 2


def log_likelihood(beta: jax.Array, row: Row) -> jax.Array:
    return -((row["y"] - row["x"] @ beta) ** 2) / 2


def sample(path: Path, steps: int, batch_size: int) -> None:
    """Every process runs this, with the same arguments."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    jax.set_mesh(mesh)
    data = jsd.from_hdf5(path, ["x", "y"])
    loader = jsd.HostLoader(data, batch_size, sharding=jax.NamedSharding(mesh, jax.P("data")))

    gram, moment = loader.sum_all(lambda row: (jnp.outer(row["x"], row["x"]), row["x"] * row["y"]))
    precision = np.asarray(gram, float) + np.eye(len(moment))
    mean, spread = np.linalg.solve(precision, moment), np.diag(np.linalg.inv(precision)) ** 0.5
    step_size = float(min(0.1, 0.4 * batch_size / len(data)) / np.linalg.norm(precision, 2))

    # The batch is split over the devices, and JAX adds up their parts of the gradient.
    gradient = jsd.estimators.grad_estimator(log_prior, log_likelihood)

    def step(
        beta: jax.Array, batch: Row, info: jsd.MiniBatchInformation, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        noise = (2 * step_size) ** 0.5 * jax.random.normal(key, beta.shape)
        beta = beta + step_size * gradient(beta, (batch, info)) + noise
        return beta, beta

    keys, before = jax.random.split(jax.random.key(0), steps), loader.stats().rows_read
    state, _, samples = loader.scan(step, loader.init_state(0), jnp.zeros(len(mean)), keys, thin=2)
    loader.save_state(state, path.with_suffix(".json"))
    read = loader.stats().rows_read - before
    print(f"Process {jax.process_index()} read {read:,} of the {steps * batch_size:,} rows drawn")

    samples = np.asarray(samples)[len(samples) // 4 :]  # After burn-in.
    gap = np.abs((samples.mean(axis=0) - mean) / spread).max()
    if jax.process_index() == 0:
        print(f"{jax.device_count()} devices in {jax.process_count()} processes, {steps} steps")
        print(f"Largest error of a posterior mean: {gap:.2f} posterior standard deviations")
        print(f"Spread of the samples over the exact one: {np.mean(samples.std(0) / spread):.2f}")
    if not gap < 1:
        sys.exit("The samples miss the exact posterior. Take more --steps.")


def write_file(path: Path) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((10_000, 8), np.float32)
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = x, (x @ np.linspace(-1, 1, 8) + rng.normal(size=len(x))).astype("f")


def start_local_processes(count: int) -> int:
    """Runs this script once for each rank. If one fails, the others are stopped."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, *sys.argv, f"--port={port}"]
    processes = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(count)]
    try:
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.1)
        return int(any(statuses))
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cluster", type=Path, metavar="FILE", help="join a cluster's job")
    parser.add_argument("--processes", type=int, default=2, help="how many to start here")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=2400, help="over all devices")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for all output")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    path = args.cluster or args.out / "regression.h5"
    if args.cluster:
        jax.distributed.initialize()  # It finds its settings in Slurm, Open MPI or a TPU pod.
    elif args.rank is None:
        args.out.mkdir(parents=True, exist_ok=True)
        write_file(path)
        sys.exit(start_local_processes(args.processes))
    else:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        address = f"127.0.0.1:{args.port}"
        jax.distributed.initialize(
            address, args.processes, args.rank, coordinator_bind_address=address
        )
    sample(path, args.steps, args.batch_size)


if __name__ == "__main__":
    main()
