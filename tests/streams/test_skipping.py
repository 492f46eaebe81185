"""`skip_errors`."""

import itertools
import re

import pytest

from jax_sgmc_data.streams import Stream, from_generator, from_iterable
from tests.streams.work import fails_on_sevens

GOOD = [x for x in range(30) if x % 7 != 6]


def test_bad_items_cost_no_good_ones_in_any_later_step():
    stream = from_iterable(range(30)).map(fails_on_sevens).shuffle(4, 0).batch(4).prefetch()
    stream = stream.skip_errors().map(list)
    batches = list(stream)
    assert sorted(itertools.chain(*batches)) == GOOD
    assert [len(batch) for batch in batches] == [4] * 6 + [2]
    ((label, count),) = stream.skipped.items()
    assert re.fullmatch(r"KeyError at work\.py:\d+", label)
    assert count == 4


def test_take_and_skip_count_only_good_items():
    stream = from_iterable(range(30)).map(fails_on_sevens).skip(7).take(7).skip_errors()
    assert list(stream) == GOOD[7:14]


def test_subclass_goes_on_after_its_own_error():
    class Flaky(Stream):
        numbers = iter(range(30))

        def next(self):
            return fails_on_sevens(next(self.numbers))

    assert list(Flaky().skip_errors()) == GOOD


def test_generators_own_error_is_raised_since_it_ended_the_generator():
    stream = from_generator(lambda: (fails_on_sevens(x) for x in range(30))).skip_errors()
    with pytest.raises(KeyError, match="into map"):
        list(stream)


def test_other_types_and_later_steps_are_not_skipped():
    with pytest.raises(KeyError):
        list(from_iterable(range(30)).map(fails_on_sevens).skip_errors((OSError, ValueError)))
    with pytest.raises(KeyError):
        list(from_iterable(range(30)).skip_errors().map(fails_on_sevens))


def test_broken_source_stops_at_the_limit():
    stream = from_generator(lambda: itertools.repeat(6)).map(fails_on_sevens)
    stream = stream.skip_errors(max_in_a_row=5).skip_errors()
    with pytest.raises(RuntimeError, match=r"more than 5 errors in a row.*KeyError") as caught:
        list(stream)
    assert isinstance(caught.value.__cause__, KeyError)
    assert stream.skipped.total() == 5
    assert list(from_iterable(range(30)).map(fails_on_sevens).skip_errors(max_in_a_row=1)) == GOOD


@pytest.mark.parametrize(("seconds", "counts"), [(0, "1111"), (3600, "13"), (None, "")])
def test_summaries_are_periodic_and_leave_nothing_out(caplog, seconds, counts):
    list(from_iterable(range(30)).map(fails_on_sevens).skip_errors(log_seconds=seconds))
    logged = [record.getMessage() for record in caplog.records if record.name == "absl"]
    assert [re.search(r"(\d+) x KeyError at work\.py", text)[1] for text in logged] == list(counts)


def test_a_wrapped_generators_error_is_not_taken_for_one_bad_item():
    stream = from_generator(lambda: enumerate(fails_on_sevens(x) for x in range(30)))
    with pytest.raises(KeyError, match="into map"):
        list(stream.skip_errors())
