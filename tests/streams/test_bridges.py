"""From a stream to a dataset, and into compiled code."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sgmc_data as jsd
from jax_sgmc_data.streams import StreamLoader, from_generator, from_iterable
from jax_sgmc_data.transforms.cache import FILE_NAME
from tests.support import ROOT, assert_same, draw, run_batches, worker_threads


def assert_fails(message, fn, *args):
    # On jax 0.10, a failed ordered callback can fail all later ones of its thread.
    with ThreadPoolExecutor(1) as thread, pytest.raises((RuntimeError, ValueError), match=message):
        thread.submit(lambda: jax.block_until_ready(fn(*args))).result()


def rows(count):
    return {"x": np.arange(3.0 * count).reshape(count, 3), "y": (np.arange(count, dtype=np.int16),)}


def items(count):
    whole = rows(count)
    return [{"x": x, "y": (y,)} for x, y in zip(whole["x"], whole["y"][0], strict=True)]


@pytest.mark.parametrize("on_disk", [False, True])
def test_cache_is_a_dataset_of_all_items(tmp_path, on_disk):
    count = 2**14 + 5  # More than one block.
    data = from_iterable(items(count)).cache(tmp_path / "new" if on_disk else None)
    assert_same(data.read(np.arange(count)), rows(count))
    assert data.spec == jsd.from_arrays(rows(count)).spec
    assert_same(draw(jsd.HostLoader(data, 4), 3), draw(jsd.HostLoader(rows(count), 4), 3))


def test_cache_has_the_format_of_a_datasets(tmp_path):
    from_iterable(items(9)).cache(tmp_path / "a")
    jsd.from_arrays(rows(9)).cache(tmp_path / "b")
    a, b = ((tmp_path / name / "jax_sgmc_data.cache").read_bytes() for name in "ab")
    assert a[4096:] == b[4096:]
    unlike = {"fingerprint": None, "made_from": None}
    manifests = [json.loads(x.partition(b"\n")[0]) | unlike for x in (a, b)]
    assert manifests[0] == manifests[1]


def test_cache_is_used_again_until_steps_or_version_change(tmp_path):
    made = []

    def noted(x):
        made.append(x)
        return x

    def reads(count, **options):
        made.clear()
        data = from_generator(itertools.count).map(noted).take(count).cache(tmp_path, **options)
        assert data.read(np.arange(len(data))).tolist() == list(range(count))
        return len(made)

    assert [reads(5), reads(5), reads(7), reads(7, version=2), reads(7, version=2)] == [
        5,
        1,
        7,
        7,
        1,
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "no items"),
        ([{"x": [1]}, {"x": [1, 2]}], r"'x' has shape.*need one shape"),
        ([[1]] * 2**14 + [[1, 2]], r"int64\[2\], but the first was int64\[1\]"),
        ([1, 1.5], "first item set, holds 1.5"),
        ([{"name": "a"}], "'name' holds strings"),
    ],
)
def test_failed_cache_leaves_the_old_one(tmp_path, bad, message):
    old = from_iterable(range(3)).cache(tmp_path)
    with pytest.raises(ValueError, match=message):
        from_iterable(bad).cache(tmp_path)
    assert old.read([2, 0]).tolist() == [2, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["jax_sgmc_data.cache"]


@pytest.mark.parametrize("cached_batches", [1, 2, None])
def test_compiled_loop_gets_each_item_once_and_then_masks(cached_batches):
    stream = from_iterable(items(11)).skip(1)
    loader = StreamLoader(stream, 3, cached_batches=cached_batches, observation_count=10)
    batches, info = draw(loader, steps=7)
    assert info.mask.sum(1).tolist() == [3, 3, 3, 1, 0, 0, 0]
    assert_same(
        jax.tree.map(lambda x: x[info.mask], batches), jax.tree.map(lambda x: x[1:], rows(11))
    )
    assert batches["y"][0].min() == 1  # Padding repeats real rows.
    np.testing.assert_allclose(info.weight.sum(1), [10] * 4 + [0] * 3, rtol=1e-6)


def test_while_loop_runs_to_the_end_and_eager_calls_go_on_from_compiled_ones():
    loader = StreamLoader(from_iterable(range(100)), 8, cached_batches=2)
    state, _ = run_batches(loader, loader.init_state(), 2)
    state, batch = loader.get_batch(state)
    assert batch.tolist() == list(range(16, 24))

    def step(carry):
        state, (batch, info) = loader.get_batch(carry[0], information=True)
        assert info.weight is None
        return state, carry[1] + jnp.sum(batch, where=info.mask), info.mask.all()

    assert jax.lax.while_loop(lambda c: c[2], step, (state, 0, True))[1] == sum(range(24, 100))


def test_loop_is_differentiated():
    loader = StreamLoader(from_iterable(np.arange(6.0)), 2, cached_batches=1)

    def total(t, state):
        return jnp.sum(t**2 * run_batches(loader, state, 3)[1][0])

    assert jax.jit(jax.grad(total))(2.0, loader.init_state()) == 60


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("cached_batches", [2, 3])
def test_padding_without_information_is_an_error_only_when_drawn(compiled, cached_batches):
    loader = StreamLoader(from_iterable(range(5)), 2, cached_batches=cached_batches)
    get_batch = jax.jit(loader.get_batch) if compiled else loader.get_batch
    state, batch = get_batch(get_batch(loader.init_state())[0])
    assert batch.tolist() == [2, 3]
    assert_fails("information=True", get_batch, state)


def test_seed_varies_the_pass():
    loader = StreamLoader(from_iterable(range(40)).shuffle(20, 0), 40)
    a, b, c = (loader.get_batch(loader.init_state(seed))[1].tolist() for seed in (1, 1, 2))
    assert a == b != c


def test_pass_cannot_start_in_compiled_code():
    with pytest.raises(TypeError, match="Call it outside"):
        jax.jit(StreamLoader(from_iterable(range(9)), 1).init_state, static_argnums=0)(0)


def test_old_and_foreign_states_are_refused():
    loader, other = (StreamLoader(from_iterable(range(9)), 1, cached_batches=1) for _ in "ab")
    spent, _ = loader.get_batch(loader.init_state())
    loader.get_batch(spent)
    with pytest.raises(RuntimeError, match="cannot replay"):
        loader.get_batch(spent)
    with pytest.raises(RuntimeError, match="another loader's"):
        other.get_batch(spent)


def test_error_in_the_stream_never_passes_for_its_end():
    loader = StreamLoader(from_iterable([1, 2**40, 3]), 1, cached_batches=1)
    state = loader.init_state()
    assert_fails("does not fit int32", run_batches, loader, state, 3)
    assert_fails("ended with an error", run_batches, loader, state, 3)


def test_close_ends_the_threads():
    before = worker_threads()
    with StreamLoader(from_generator(itertools.count).prefetch(), 2) as loader:
        loader.init_state()
        assert worker_threads() - before
    assert worker_threads() <= before


def test_values_of_64_bits_reach_compiled_code_whole():
    values = [2**60 + i for i in range(6)]
    with jax.enable_x64():
        loader = jsd.streams.StreamLoader(jsd.streams.from_iterable(values), 2, cached_batches=1)
        _, batches = jax.lax.scan(lambda s, _: loader.get_batch(s), loader.init_state(), length=3)
        assert batches.ravel().tolist() == values


def test_streams_made_from_one_simulator_never_repeat_each_other():
    simulator = from_generator(lambda worker: iter(worker.rng.integers(2**30, size=4)))
    loader = StreamLoader(simulator, 4)
    passes = [list(simulator.take(4)), list(simulator.take(4))]
    passes += [simulator.take(4).cache().read(range(4)), simulator.take(4).cache().read(range(4))]
    passes.append(loader.get_batch(loader.init_state(0))[1])
    assert len(np.unique(passes)) == 20


def test_a_new_version_or_collate_function_reaches_later_caches(tmp_path):
    for values in ([1, 2], [7, 8]):
        data = from_iterable(values).cache(tmp_path / "first", version=values[0])
        assert data.map(jnp.negative).cache(tmp_path / "second").read([0]) == -values[0]
    for pick in (min, max):
        data = from_iterable([1, 2]).batch(2, collate=pick).cache(tmp_path / "picked")
        assert data.read([0]) == pick(1, 2)


def test_a_second_start_ends_the_first_pass_instead_of_repeating_its_items():
    class Counter(jsd.streams.Stream):
        def start(self):
            self.numbers = iter(range(8))

        def next(self):
            return next(self.numbers)

    counter = Counter()
    with pytest.raises(RuntimeError, match="its own object"):
        list(zip(counter, counter.skip_errors(), strict=True))
    assert list(counter) == list(range(8))


@pytest.mark.parametrize("pad", [False, True])
def test_integers_from_2_to_the_63_are_not_rounded(pad):
    ids = [[2**63 + 1, 5], [6, 7], [2**63 + 3, 2**64 - 1]]
    batch = jsd.streams.collate(ids, pad=pad)
    assert (batch[0] if pad else batch).tolist() == ids
    with pytest.raises(OverflowError, match="-1"):
        jsd.streams.collate([[2**63], [-1]], pad=pad)


def test_a_streams_cache_of_format_1_is_used_unless_its_rows_are_stale(tmp_path):
    def cached(items, fn=np.int16):
        path = shutil.copy(ROOT / "tests/fixtures/cache_v1_stream.bin", tmp_path / FILE_NAME)
        data = from_iterable(items).map(fn).batch(1).cache(tmp_path, version="a")
        return data.read(range(5)).ravel().tolist(), b'_cache": 1' in path.read_bytes()

    def int16(_):
        return np.random.default_rng().integers(2**15, dtype=np.int16)

    assert cached([3, 1, 4, 1, 6]) == ([3, 1, 4, 1, 6], False)
    assert cached([3, 1, 4, 1, 5]) == cached([0] * 5, int16) == ([3, 1, 4, 1, 5], True)
