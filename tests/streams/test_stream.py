"""Origins, and the steps on single items."""

import dataclasses
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sgmc_data.streams import Stream, from_generator, from_iterable
from tests.streams.work import eventually
from tests.support import run_python, worker_threads


def test_steps_agree_with_plain_python():
    stream = from_generator(itertools.count).map(lambda x: x * x).filter(lambda x: x % 2)
    expected = [x * x for x in range(20) if x % 2][2:7]
    assert list(stream.skip(2).take(5)) == expected
    assert list(stream.take(7).skip(2)) == expected


@pytest.mark.parametrize("count", [0, 3])
def test_take_reads_no_further(count):
    numbers = iter(range(10))
    assert list(from_iterable(numbers).take(count)) == list(range(count))
    assert next(numbers) == count


def test_subclass_needs_only_next_and_goes_on_where_it_was():
    @dataclasses.dataclass
    class Counter(Stream):
        start: int = 0

        def next(self):
            self.start += 1
            return self.start

    stream = Counter().take(2)
    assert [list(stream), list(stream)] == [[1, 2], [3, 4]]
    assert [stream.next(), stream.next()] == [5, 6]


def test_start_runs_before_each_pass():
    class Letters(Stream):
        def start(self):
            self.left = iter("ab")

        def next(self):
            return next(self.left)

    stream = Letters()
    assert list(stream) + list(stream) == list("abab")


def test_worker_rng_follows_the_seed_and_the_pass():
    def draws(seed):
        stream = from_generator(lambda worker: [worker.rng.random()]).workers(0, seed=seed)
        return list(stream) + list(stream)

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 4


def test_second_pass_over_an_iterator_is_an_error_and_not_empty():
    stream = from_iterable(x for x in range(3))
    assert list(stream) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="from_generator"):
        list(stream)


def test_stop_iteration_in_a_map_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(from_iterable([[1], []]).map(lambda x: next(iter(x))))


def test_jax_arrays_become_numpy_and_the_rest_stays():
    tokens = list(range(40))
    (item,) = from_iterable([{"x": (jnp.arange(3), "name"), "tokens": tokens}])
    assert type(item["x"][0]) is np.ndarray
    assert (item["x"][0].tolist(), item["x"][1], item["tokens"]) == ([0, 1, 2], "name", tokens)


def test_anything_with_dlpack_is_shared():
    array = np.arange(3)

    class Tensor:
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    (item,) = from_iterable([Tensor()])
    assert type(item) is np.ndarray
    assert np.shares_memory(item, array)


def test_shuffle_is_seeded_and_new_in_each_pass():
    def passes(seed):
        stream = from_iterable(range(50)).shuffle(10, seed)
        return [tuple(stream), tuple(stream)]

    assert passes(0) == passes(0)
    assert len({*passes(0), *passes(1)}) == 4
    for order in passes(0):
        assert sorted(order) == list(range(50))
        assert max(item - place for place, item in enumerate(order)) < 10


@pytest.mark.parametrize("buffer_size", [3, 100])
def test_shuffle_with_room_for_all_items_is_uniform(buffer_size):
    stream = from_iterable([0, 1, 2]).shuffle(buffer_size, seed=0)
    _, counts = np.unique([list(stream) for _ in range(1200)], axis=0, return_counts=True)
    assert len(counts) == 6
    assert np.abs(counts - 200).max() < 55  # Four standard deviations.


def test_prefetch_keeps_the_order_and_transfers_on_its_thread():
    def transfer(x):
        return jax.device_put(x), threading.current_thread()

    batches = list(from_iterable(range(6)).batch(2).prefetch(2, to_device=transfer))
    assert [x.tolist() for x, _ in batches] == [[0, 1], [2, 3], [4, 5]]
    assert all(isinstance(x, jax.Array) for x, _ in batches)
    assert threading.current_thread() not in {thread for _, thread in batches}


def test_prefetch_runs_only_n_ahead_and_ends_with_the_stream():
    made, before = [], worker_threads()
    with from_generator(itertools.count).map(made.append).prefetch(3) as stream:
        items = iter(stream)
        next(items)
        assert eventually(lambda: len(made) == 4)
        assert not eventually(lambda: len(made) > 4, seconds=0.2)
    assert worker_threads() <= before
    assert list(items) == []


def test_dropped_pass_runs_the_generators_cleanup():
    closed = []

    def numbers():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    for _ in from_generator(numbers).prefetch(2):
        break
    assert eventually(lambda: closed)


def test_prefetched_error_keeps_its_type_and_its_place():
    items = iter(from_iterable([2, 1, 0, 4]).map(lambda x: 2 // x).prefetch(4))
    assert [next(items), next(items)] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_blocked_prefetch_does_not_hold_up_the_exit():
    code = """
        import threading
        def stuck():
            yield 1
            threading.Event().wait()
        items = iter(jsd.streams.from_generator(stuck).prefetch(2))
        print(next(items))
    """
    assert run_python(code) == "1\n"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: from_generator(x for x in "a"), "without calling it"),
        (lambda s: from_generator(lambda a, b: []), "functools.partial"),
        (lambda s: list(from_generator(lambda: 3)), "must yield"),
        (lambda s: from_iterable(itertools.count().__next__), "from_generator"),
        (lambda s: from_iterable({"x": [1]}), "from_arrays"),
        (lambda s: s.map(3), "map takes a function"),
        (lambda s: s.take(-1), "n must be at least 0"),
        (lambda s: s.shuffle(0, 0), "buffer_size"),
        (lambda s: s.shuffle(5, None), "seed"),
        (lambda s: s.batch(2, remainder="carry"), "remainder"),
        (lambda s: s.batch(2, padding=True), "no option 'padding'"),
        (lambda s: s.batch(2, collate=list, pad=True), "takes the place"),
        (lambda s: s.prefetch(2, to_device="gpu"), "to_device takes a function"),
        (lambda s: s.skip_errors(10), "type of exception"),
        (lambda s: s.map(lambda x: x).workers(2), "cannot be sent to a worker.*top level"),
        (lambda s: s.map(abs).prefetch().workers(2), "Put it after workers"),
    ],
)
def test_misuse_is_refused_with_its_fix(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(from_iterable([1, 2]))


def refilled():
    item = {"x": np.zeros(1), "list": [0]}
    for number in range(4):
        item["x"][0] = item["list"][0] = number
        yield item


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_generator(refilled),
        lambda: from_iterable(refilled()).prefetch(4),
        lambda: from_iterable(range(4)).map(lambda _, items=refilled(): next(items)),  # noqa: B008
    ],
)
def test_items_in_a_buffer_that_is_filled_again_keep_their_values(make):
    (batch,) = make().batch(4)
    assert batch["x"].ravel().tolist() == batch["list"].ravel().tolist() == [0, 1, 2, 3]
    assert [item["x"][0] for item in list(make())] == [0, 1, 2, 3]
