"""Time data that does not fit in `memory_limit`, beside its format's own library. Linux only.

The compressed files are in the page cache. The uncompressed ones are taken out of it before each
round. Every loader is new in each round, so its time includes its start.
"""

import argparse
import functools
import itertools
import mmap
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jax import lax

import jax_sgmc_data as jsd
from benchmarks.measure import Case, PeakMemory, interleave, print_machine, print_ratio, print_times
from benchmarks.workload import table, update

WIDTH, BATCH, CHAINS = 54, 256, 16
ROW_BYTES = 4 * (WIDTH + 1)
NAMES = [f"c{i}" for i in range(WIDTH)]


def write_hdf5(path: Path, data: dict[str, np.ndarray], **options: Any) -> None:
    with h5py.File(path, "w") as file:
        for name, x in data.items():
            chunks = (1024, *x.shape[1:]) if options else None
            file.create_dataset(name, data=x, chunks=chunks, **options)


def write(kind: str, path: Path, data: dict[str, np.ndarray]) -> None:
    data = data | {"x": np.round(data["x"], 1)}  # Random bits would not compress.
    if kind == "parquet":
        columns = dict(zip(NAMES, data["x"].T, strict=True)) | {"y": data["y"]}
        pq.write_table(pa.table(columns), path, row_group_size=16_384)
    elif kind == "zarr":
        import zarr

        group = zarr.open_group(path, mode="w")
        for name, x in data.items():
            group.create_array(name, data=x, chunks=(4096, *x.shape[1:]))
    elif kind == "h5ad":
        import anndata
        import scipy.sparse

        x = scipy.sparse.csr_matrix(np.where(np.abs(data["x"]) > 0.675, data["x"], 0))
        anndata.AnnData(x, obs={"y": data["y"]}).write_h5ad(path, compression="gzip")
    else:
        write_hdf5(path, data, **(hdf5plugin.Zstd() if kind == "zstd" else {"compression": "gzip"}))


def opened(kind: str, path: Path) -> jsd.Dataset:
    if kind == "parquet":
        return jsd.from_parquet(path, {"x": jsd.matrix(*NAMES), "y": "y"})
    if kind == "h5ad":
        return jsd.from_hdf5(path, {"x": "X", "y": "obs/y"})
    return (jsd.from_zarr if kind == "zarr" else jsd.from_hdf5)(path)


def by_hand(kind: str, path: Path, rows: int) -> Case:
    """A sequential read. pyarrow's also shuffles within each row group, and takes the steps."""
    plain_step, rng = jax.jit(update), np.random.default_rng(0)

    def parquet() -> jax.Array:
        weights, file = jnp.zeros(WIDTH), pq.ParquetFile(path)
        for group in range(rows // 16_384):
            part = np.column_stack([x.to_numpy() for x in file.read_row_group(group).columns])
            part = part[rng.permutation(len(part))]
            for batch in part.reshape(-1, BATCH, WIDTH + 1):
                weights = plain_step(weights, {"x": batch[:, :WIDTH], "y": batch[:, WIDTH]})
        return weights

    def arrays() -> Any:
        if kind == "zarr":
            import zarr

            return [zarr.open_group(path)[name][:rows] for name in "xy"]
        with h5py.File(path) as file:
            if kind == "h5ad":
                end = file["X/indptr"][rows]
                return [file["X/data"][:end], file["X/indices"][:end], file["obs/y"][:rows]]
            return [file[name][:rows] for name in "xy"]

    return Case(parquet if kind == "parquet" else arrays, rows)


def step(weights: jax.Array, batch: Any, info: Any, _: Any) -> tuple[jax.Array, None]:
    if batch["x"].ndim > 2:  # Windows.
        batch = jax.tree.map(lambda x: lax.collapse(x, 0, 2), batch)
    return update(weights, batch), None


def with_loader(loader: Any, loop: str, rows: int, stored_rows: int = 1) -> Case:
    """A loop over about `rows` stored rows. Closing the loader drops all that it has read."""
    seeds, chains = itertools.count(), CHAINS if loop == "chains" else 1
    steps = rows // (BATCH * chains * stored_rows)

    @jax.jit
    def get_batch(state: Any) -> jax.Array:
        def one(carry: Any, _: None) -> Any:
            state, batch = loader.get_batch(carry[0])
            return (state, update(carry[1], batch)), None

        return lax.scan(one, (state, jnp.zeros(WIDTH)), length=steps)[0][1]

    def scan(state: Any) -> jax.Array:
        return loader.scan(step, state, jnp.zeros(WIDTH), steps=steps)[1]

    run = {"scan": scan, "get_batch": get_batch, "chains": jax.jit(jax.vmap(scan))}[loop]

    def go() -> Any:
        with loader:
            state = loader.init_state(next(seeds), chains if chains > 1 else None)
            return jax.block_until_ready(run(state))

    return Case(go, steps * BATCH * chains * stored_rows)


def compressed(kind: str, path: Path, options: Any) -> None:
    data, rows = opened(kind, path), options.rows // 2
    host = functools.partial(jsd.HostLoader, batch_size=BATCH, memory_limit=options.limit)
    cases = {
        "by hand": by_hand(kind, path, rows // 2),
        "Shuffle": with_loader(host(data), "scan", rows),
    }
    if kind in ("zstd", "parquet") and not options.plain:
        weighted = jsd.Weighted(np.random.default_rng(0).uniform(0.5, 1.5, len(data)))
        block = data.chunk_rows or 1
        blocks = jsd.BlockShuffle(block, max(1, min(32_768, options.rows // 128) // block))
        cases |= {
            "get_batch in lax.scan": with_loader(host(data), "get_batch", rows),
            "Weighted": with_loader(host(data, order=weighted), "scan", rows),
            "16 chains": with_loader(host(data), "chains", rows),
            "windows(3)": with_loader(host(data.windows(3)), "scan", rows, 3),
            "BlockShuffle": with_loader(host(data, order=blocks), "scan", rows),
        }
    times = interleave(cases, options.repeats)
    print_times(
        f"{kind}, {len(data) * ROW_BYTES / options.limit:.1f} times the limit", times, "row"
    )
    is_parquet, has_target = kind == "parquet", "BlockShuffle" in cases
    print_ratio(times, "Shuffle", "by hand", f"at most {3 if is_parquet else 4.5}" * has_target)
    for name in ("get_batch in lax.scan", "Weighted", "16 chains", "windows(3)"):
        print_ratio(times, name, "by hand", f"at most {4.5 if is_parquet else 6.75}")
    print_ratio(times, "by hand", "BlockShuffle", f"at least {1.5 if is_parquet else 1.2}")
    with multiprocessing.get_context("spawn").Pool(1) as process:
        first, peak = process.apply(start_and_memory, (kind, path, options.limit, rows))
    print(f"  first batch after {1e3 * first:.0f} ms; peak memory / limit {peak:.2f}  target 1.2")


def start_and_memory(kind: str, path: Path, limit: int, rows: int) -> tuple[float, float]:
    """In a new process, after a loader of a few rows has made JAX and the format take their own."""
    data = opened(kind, path)
    with_loader(jsd.HostLoader(data.select(np.arange(BATCH)), BATCH), "scan", 1024 * BATCH).run()
    with PeakMemory() as memory, jsd.HostLoader(data, BATCH, memory_limit=limit) as loader:
        started = time.perf_counter()
        next(loader.iterate(0, device="numpy"))
        first = time.perf_counter() - started
        loader.close()
        with_loader(loader, "scan", rows).run()
    return first, memory.extra / limit


def write_uncompressed(folder: Path, rows: int, kinds: list[str]) -> dict[str, Callable[[], Any]]:
    part = np.random.default_rng(0).standard_normal((min(rows, 2**20), WIDTH + 1), np.float32)
    with open(folder / "rows.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, WIDTH + 1)}
        np.lib.format.write_array_header_1_0(file, header)
        for number in range(rows // len(part)):
            file.write(part + np.float32(number))
    source = functools.partial(jsd.from_npy, folder / "rows.npy")
    if "hdf5" in kinds:
        write_hdf5(folder / "rows.h5", {"rows": np.load(folder / "rows.npy", mmap_mode="r")})
    if "cache" in kinds:
        source().cache(folder / "cache")
    sources = {
        "npy": source,
        "hdf5": functools.partial(jsd.from_hdf5, folder / "rows.h5", "rows"),
        "cache": lambda: source().cache(folder / "cache"),
    }
    os.sync()
    return {kind: sources[kind] for kind in kinds}


def evict(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def announced(path: Path, row_count: int, rows: int) -> None:
    """By hand: tells the system of each of 4,096 random rows, and then gathers them."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
        memory.madvise(mmap.MADV_RANDOM)
        start = len(memory) - row_count * ROW_BYTES
        values = np.frombuffer(memory, "f4", offset=start).reshape(row_count, -1)
        for part in np.random.default_rng().integers(row_count, size=(-(-rows // 4096), 4096)):
            for offset in (start + np.sort(part) * ROW_BYTES).tolist():
                os.posix_fadvise(file.fileno(), offset, ROW_BYTES, os.POSIX_FADV_WILLNEED)
            values.take(part, 0)
        del values


def split(row: jax.Array) -> dict[str, jax.Array]:
    return {"x": row[:WIDTH], "y": row[WIDTH]}


def uncompressed(folder: Path, options: Any) -> None:
    count, rows = options.cold_rows, options.cold_reads // BATCH * BATCH
    sources = write_uncompressed(folder, count, options.cold)

    loaders = {kind: jsd.HostLoader(make().map(split), BATCH) for kind, make in sources.items()}
    seeds = itertools.count()

    def ours(loader: Any) -> jax.Array:
        state = loader.init_state(next(seeds))
        return loader.scan(step, state, jnp.zeros(WIDTH), steps=rows // BATCH)[1]

    def forget() -> None:
        for loader in loaders.values():
            loader.close()  # A mapped file would stay in the page cache.
        evict(folder)

    cases = {kind: Case(functools.partial(ours, x), rows) for kind, x in loaders.items()}
    cases["WILLNEED"] = Case(functools.partial(announced, folder / "rows.npy", count, rows), rows)
    times = interleave(cases, options.repeats, before=forget)
    print_times(f"{rows:,} rows of {count * ROW_BYTES / 1e9:.1f} GB, from the disk", times, "row")
    for kind in sources:
        print_ratio(times, kind, "WILLNEED", "at most 1.5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    formats, cold = ["zstd", "parquet", "gzip", "zarr", "h5ad"], ["npy", "hdf5", "cache"]
    parser.add_argument("--formats", nargs="*", choices=formats, default=formats[:2])
    parser.add_argument("--cold", nargs="*", choices=cold, default=cold)
    parser.add_argument("--rows", type=int, default=2**22)
    parser.add_argument("--limit", type=int, default=2**28, help="memory_limit")
    parser.add_argument("--cold_rows", type=int, default=2**25, help="2**27 make 29 GB")
    parser.add_argument("--cold_reads", type=int, default=200_000)
    parser.add_argument("--plain", action="store_true", help="only Shuffle in scan")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write the files; it must be on a disk")
    parser.add_argument("--quick", action="store_true", help="a 32nd of the work, as a check")
    options = parser.parse_args()
    for name in ("rows", "limit", "cold_rows", "cold_reads") * options.quick:
        setattr(options, name, getattr(options, name) // 32)
    print_machine()
    for kind in options.formats:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = Path(folder, f"data.{kind}")
            write(kind, path, table(options.rows, WIDTH))
            compressed(kind, path, options)
    if options.cold:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            uncompressed(Path(folder), options)


if __name__ == "__main__":
    main()
