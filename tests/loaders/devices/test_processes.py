"""Two real processes with two devices each, on `jax.distributed`."""

import json
import socket

import h5py
import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from tests.loaders.devices.meshes import ROWS, jax_noise, make_sharding
from tests.support import draw, finish, run_batches, start_python

START = """
import json
rank, port, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

from jax.experimental.multihost_utils import process_allgather
from tests.loaders.devices.meshes import *
from tests.support import Counting, run_batches

sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
"""

JOB = """
found = {}
whole = lambda tree: jax.tree.map(lambda x: process_allgather(x, tiled=True).tolist(), tree)
collect = lambda carry, batch, info, x: (carry, (batch, info.weight))

def refusal(name, build):
    try:
        jax.block_until_ready(build())
    except Exception as error:
        found[name] = str(error)

rows = jsd.from_hdf5(f"{folder}/rows.h5", ["i"])
for name, kind in {"host": jsd.HostLoader, "device": jsd.DeviceLoader}.items():
    loader = kind(rows.random_map(jax_noise), 8, sharding=sharding)
    state, batches = run_batches(loader, loader.init_state(0), 3)
    loader.save_state(state, f"{folder}/{name}.json")
    found[name] = whole([batches[0], loader.scan(collect, state, None, steps=4)[2][0]])
    epoch = kind(rows, 8, order=jsd.Sequential()).iterate(0, sharding=sharding)
    found[f"{name} iterate"] = whole([batch["i"] for batch in epoch])
    loader = kind(rows, 8, sharding=sharding)
    found[f"{name} passes"] = [
        full_pass(lambda row: row["i"]).tolist() for full_pass in (loader.sum_all, loader.map_all)
    ]

with jax.set_mesh(sharding.mesh):
    loader = jsd.DeviceLoader(rows, 8, sharding=sharding, split_rows=True)
    found["split"] = whole(loader.scan(collect, loader.init_state(0), None, steps=6)[2][0]["i"])
    plain = jsd.HostLoader(rows, 8)
    chains = jax.shard_map(jax.vmap(plain.get_batch), out_specs=jax.P("data"))
    states, _ = jax.jit(lambda: chains(jax.reshard(plain.init_state(0, chains=4), jax.P("data"))))()
    found["chains"] = plain.save_state(states)

grids = {"data": (4, 1), "model within": (2, 2), "model across": (2, 2)}
for name, shape in grids.items():
    devices = np.reshape(jax.devices(), shape)
    mesh = jax.sharding.Mesh(devices.T if name == "model across" else devices, ("data", "model"))
    source, on_mesh = Counting(1000), jax.NamedSharding(mesh, jax.P("data"))
    loader = jsd.HostLoader(source, 8, sharding=on_mesh, cached_batches=5, prefetch=0)
    source.reads.clear()
    jax.block_until_ready(run_batches(loader, loader.init_state(0), 20))
    found[f"read, {name}"] = np.concatenate(source.reads).tolist()

source = Counting(1000)
jsd.DeviceLoader(source, 8, sharding=sharding, split_rows=True)
found["read, split"] = np.concatenate([x for x in source.reads if len(x) > 4]).tolist()

for name, kind in {"host": jsd.HostLoader, "device": jsd.DeviceLoader}.items():
    refusal(f"{name} length", lambda: kind(np.arange(40 + rank), 8, sharding=sharding))
    refusal(f"{name} values", lambda: kind(np.arange(80)[rank::2], 8, sharding=sharding))
    refusal(f"{name} views", lambda: kind(rows.shuffle(rank), 8, sharding=sharding))
    refusal(f"{name} seeds", lambda: kind(rows, 8, sharding=sharding).init_state(rank))
refusal("first read", lambda: jsd.HostLoader(Failing(80, 79 if rank else -1), 8, sharding=sharding))
refusal("upload", lambda: jsd.DeviceLoader(Failing(80, 47), 8, sharding=sharding, split_rows=True))
refusal("maps", lambda: jsd.HostLoader(rows.map(lambda row: row["i"] + rank), 8, sharding=sharding))
path = f"{folder}/{'missing' if rank else 'host'}.json"
refusal("checkpoint", lambda: jsd.HostLoader(rows, 8, sharding=sharding).load_state(path))
print("found", json.dumps(found))
"""

FAILING = """
source, order = Failing(80, 47), jsd.Sequential()
loader = jsd.HostLoader(source, 8, order=order, sharding=sharding, cached_batches=2)
if sys.argv[4] == "scan":
    loader.scan(lambda total, x, *_: (total + x.sum(), None), loader.init_state(0), 0, steps=10)
else:
    for batch in loader.iterate(0):
        int(batch.sum())
"""


def run_pair(code, *args):
    """The exit status, output and errors of each process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [start_python(START + code, rank, port, *args) for rank in range(2)]
    try:
        return [(*finish(process, timeout=300), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def single():
    return jsd.DeviceLoader(jsd.from_arrays({"i": np.arange(ROWS)}).random_map(jax_noise), 8)


def check_batches(found):
    batches = draw(single(), 7)[0]
    expected = [{name: x[part].tolist() for name, x in batches.items()} for part in np.s_[:3, 3:]]
    for name in ("host", "device"):
        assert found[name] == expected
        assert found[f"{name} iterate"] == [
            list(range(i, min(i + 8, ROWS))) for i in range(0, ROWS, 8)
        ]
        assert found[f"{name} passes"] == [sum(range(ROWS)), list(range(ROWS))]
    split = jsd.DeviceLoader(np.arange(ROWS), 8, sharding=make_sharding("4-auto"), split_rows=True)
    assert found["split"] == draw(split, 6)[0].tolist()
    assert found["chains"] == single().save_state(single().seek(single().init_state(0, 4), 1))


def check_reads(found, rank):
    batches = draw(jsd.DeviceLoader(np.arange(1000), 8), 20)[0]
    own = sorted(batches[:, 4 * rank : 4 * rank + 4].ravel())
    assert sorted(found["read, data"]) == sorted(found["read, model within"]) == own
    assert sorted(found["read, model across"]) == sorted(batches.ravel())
    assert sorted(found["read, split"]) == list(range(500 * rank, 500 * rank + 500))


def check_refusals(found):
    for name in ("host", "device"):
        assert (
            "processes 0 and 1 differ in their row count, which is 40 and 41"
            in found[f"{name} length"]
        )
        assert "differ in their rows, which have other values" in found[f"{name} values"]
        assert "differ in their views" in found[f"{name} views"]
        assert "different seeds" in found[f"{name} seeds"]
    assert "differ in their rows, which have other values" in found["maps"]
    assert "row 79 is on a bad sector" in found["first read"]
    assert "row 47 is on a bad sector" in found["upload"]
    assert "missing.json" in found["checkpoint"]


def check_resume(path):
    data = jsd.from_arrays({"i": np.arange(ROWS)}).random_map(jax_noise)
    expected = draw(single(), 7)[0]
    for sharding in (make_sharding("4-auto"), None):
        loader = jsd.HostLoader(data, 8, sharding=sharding)
        batches = run_batches(loader, loader.load_state(path), 4)[1][0]
        jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y[3:]), batches, expected)


def test_two_processes_read_their_own_rows_of_the_same_batches(tmp_path):
    """One job for all checks, since starting the processes takes most of the time."""
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("i", data=np.arange(ROWS), chunks=5, compression="gzip")
    for rank, (output, errors, status) in enumerate(run_pair(JOB, tmp_path)):
        assert status == 0, errors
        found = json.loads(output.rpartition("found ")[2])
        check_batches(found)
        check_reads(found, rank)
        check_refusals(found)
    check_resume(tmp_path / "host.json")
    check_resume(tmp_path / "device.json")


@pytest.mark.parametrize("loop", ["scan", "iterate"])
def test_a_read_that_fails_in_one_process_ends_both_with_its_message(tmp_path, loop):
    for _, errors, status in run_pair(FAILING, tmp_path, loop):
        assert status != 0
        assert "a read failed in process 1. OSError: row 47 is on a bad sector" in errors
