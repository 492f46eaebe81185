"""What checkpoints and caches call an order, a dataset and a stream.

Each fixture was written by the first release of its format. If a test here fails, what users have
stored would no longer open, or would go on with other rows. Mend the code, never the fixture.
"""

import dataclasses
import functools
import json
import sys

import jax
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data import streams
from tests.support import ROOT, run_batches

STORED = json.loads((ROOT / "tests/fixtures/identities_v1.json").read_text())
MADE_FROM = json.loads((ROOT / "tests/fixtures/caches_v2.json").read_text())
if sys.version_info >= (3, 12):  # An iterator is known by its pickle, which changed for ranges.
    MADE_FROM["stream caches"]["iterator"] = MADE_FROM["stream caches"][
        "iterator, from Python 3.12"
    ]
N = 24


class Backwards(jsd.Order):
    def rows(self, key, position, row_count):
        return row_count - 1 - position


class PaddedBackwards(Backwards):
    remainder = "pad"


@dataclasses.dataclass(frozen=True)
class Strided(jsd.Order):
    stride: int
    label: tuple = ("a", 1.5, None)
    remainder: str = "drop"

    def rows(self, key, position, row_count):
        return key.permute(position, row_count) * self.stride % row_count


class Tabled(jsd.Order):
    def __init__(self):
        self.zeta, self.table = np.int64(3), np.arange(N)[::-1]
        self.inner, self.alpha = jsd.BlockShuffle(4, 2), "x"
        self.flags = np.arange(N) % 2 == 0

    def rows(self, key, position, row_count):
        return position.__array_namespace__().take(
            self.table, self.inner.rows(key, position, row_count)
        )


class NamedBlocks(jsd.BlockShuffle):
    def __init__(self):
        self.first = 1
        super().__init__(5, 2, "pad")
        self.last = "z"


class Mirrored(jsd.Shuffle):
    def rows(self, key, position, row_count):
        return row_count - 1 - super().rows(key, position, row_count)


class OwnWeighted(jsd.Weighted):
    pass


class OwnStratified(jsd.Stratified):
    pass


class OwnPoisson(jsd.Poisson):
    pass


ORDERS = {
    "replacement": jsd.Replacement(),
    "sequential": jsd.Sequential("drop"),
    "shuffle": jsd.Shuffle("pad"),
    "blocks": jsd.BlockShuffle(5, 2, "drop"),
    "symmetric": jsd.Symmetric(),
    "poisson": jsd.Poisson(0.001),
    "weighted": jsd.Weighted(np.arange(N)),
    "stratified": jsd.Stratified(np.arange(N) % 3, [1, 2, 3]),
    "own": Backwards(),
    "own with a class's remainder": PaddedBackwards(),
    "own dataclass": Strided(5),
    "own with tables": Tabled(),
    "subclass with attributes": NamedBlocks(),
    "subclass with rows": Mirrored(),
    "subclass of Weighted": OwnWeighted(np.arange(N)),
    "subclass of Stratified": OwnStratified(np.arange(N) % 3),
    "subclass of Poisson": OwnPoisson(0.001),
}


def key_words(key, row):
    return jax.random.key_data(key)[0] // 4 + row.astype(np.uint32)


def host_words(generator, row):
    return generator.bit_generator.seed_seq.entropy[0] // 4 + row


def even(row):
    return row % 2 == 0


DATA = jsd.from_arrays(np.arange(N, dtype=np.int32))
NOISY, HOST_NOISY = DATA.random_map(key_words), DATA.random_map_host(host_words)
DATASETS = {
    "take and skip": lambda: DATA.take(20).skip(3),
    "select": lambda: DATA.select([5, 1, 1, 7, 9, 2, 0, 3]),
    "filter": lambda: DATA.filter(even),
    "shuffle and split": lambda: DATA.shuffle(3).split([0.25, 0.75], 4)[1],
    "windows": lambda: DATA.skip(1).windows(3, 2),
    "plain zip": lambda: jsd.zip(DATA, DATA.map(abs)),
    "zip of views": lambda: jsd.zip(DATA.shuffle(1), DATA),
    "concatenate": lambda: jsd.concatenate([DATA.take(4), DATA]),
    "nested concatenate": lambda: jsd.concatenate([jsd.concatenate([DATA, DATA.skip(9)]), DATA]),
    "host map and cast": lambda: DATA.shuffle(2).map_host(abs).astype(np.int16),
    "cache": lambda: DATA.shuffle(2).map(abs).cache().skip(1),
    "random windows": lambda: NOISY.windows(2),
    "random host windows": lambda: HOST_NOISY.windows(2),
    "random zip": lambda: jsd.zip(NOISY, HOST_NOISY, NOISY, HOST_NOISY),
    "random concatenate": lambda: jsd.concatenate([NOISY.take(5), NOISY.skip(20)]),
    "own random maps": lambda: jsd.concatenate([NOISY.take(5), NOISY.random_map(key_words)]),
    "own maps over random host maps": lambda: jsd.concatenate(
        [HOST_NOISY.take(5).map(abs), HOST_NOISY.take(6).map(lambda x: x + 1)]
    ),
}


def pairs():
    return ([i, i + 1] for i in range(8))


def pairs_of(worker):
    return pairs()


class Counter(streams.Stream):
    def start(self):
        self.count = 0

    def next(self):
        self.count += 1
        if self.count > 8:
            raise StopIteration
        return self.count


PAIRS = streams.from_generator(pairs)
STREAMS = {
    "iterable": lambda: streams.from_iterable(range(8)),
    "iterator": lambda: streams.from_iterable(iter(range(8))),
    "subclass": lambda: Counter().filter(even),
    "partial": lambda: streams.from_generator(functools.partial(pairs)).map(lambda x: x),
    "counting": lambda: PAIRS.skip(1).take(6).shuffle(3, 7),
    "batch": lambda: PAIRS.batch(2, remainder="drop", pad_to=3, pad_value=-1),
    "collate": lambda: PAIRS.batch(2, collate=np.array),
    "buckets": lambda: PAIRS.bucket_by_length([2, 4], [2, 1], pad_side="left"),
    "pack": lambda: PAIRS.pack(4, pad_value={"values": 1}),
    "prefetch": lambda: PAIRS.prefetch(3, to_device=np.array).skip_errors(),
    "workers": lambda: streams.from_generator(pairs_of).workers(0, seed=5),
}


def chain(loader, stored=None):
    """The checkpoint after five steps, and the rows that follow it or a `stored` one."""
    checkpoint = loader.save_state(loader.seek(loader.init_state(7), 5))
    batches, _ = run_batches(loader, loader.load_state(stored or checkpoint), 2)[1]
    return {"checkpoint": checkpoint, "rows": [x.tolist() for x in jax.tree.leaves(batches)]}


def check_manifest(data, folder, kind, name):
    """Version 2 has all the entries of version 1, by which such a cache is found too."""
    data.cache(folder, version="v")
    with open(folder / "jax_sgmc_data.cache", "rb") as file:
        found = json.loads(file.readline())
    assert found.pop("made_from") == MADE_FROM[kind][name]
    assert json.dumps(found | {"jax_sgmc_data_cache": 1}) + "\n" == STORED[kind][name]


@pytest.mark.parametrize("name", ORDERS)
def test_an_order_keeps_its_digest_and_its_rows(name):
    stored, loader = STORED["orders"][name], jsd.HostLoader(DATA, 7, order=ORDERS[name])
    assert chain(loader, stored["checkpoint"]) == stored


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_keeps_its_digest_and_its_rows(name):
    stored, loader = STORED["datasets"][name], jsd.HostLoader(DATASETS[name](), 7)
    assert chain(loader, stored["checkpoint"]) == stored


@pytest.mark.parametrize("name", [name for name in DATASETS if "random" not in name])
def test_a_datasets_cache_keeps_its_manifest(name, tmp_path):
    check_manifest(DATASETS[name](), tmp_path, "dataset caches", name)


@pytest.mark.parametrize("name", STREAMS)
def test_a_streams_cache_keeps_its_manifest(name, tmp_path):
    check_manifest(STREAMS[name](), tmp_path, "stream caches", name)
