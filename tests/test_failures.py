"""Errors that cross between processes."""

import pickle

from jax_sgmc_data.base.failures import attempt


class Awkward(Exception):
    """Pickles, but does not unpickle."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_error_that_does_not_unpickle_keeps_its_name_text_and_traceback():
    def fails():
        raise Awkward(1, 2)

    failure = pickle.loads(pickle.dumps(attempt(fails)))
    assert str(failure.error) == "Awkward: 1 and 2"
    assert failure.label.startswith("Awkward at test_failures.py:")
    assert "in fails" in failure.error.__notes__[0]
