import jax.numpy as jnp
import numpy as np
import pytest

from jax_sgmc_data.orders import words

EDGES = [0, 1, 2**16 - 1, 2**16, 2**31 - 1, 2**31, 2**32 - 1]
A, B = (
    np.concatenate([grid.ravel(), np.random.default_rng(i).integers(2**32, size=500)]).astype("u4")
    for i, grid in enumerate(np.meshgrid(EDGES, EDGES))
)


@pytest.fixture(params=[np.asarray, jnp.asarray], ids=["numpy", "jax"])
def array(request):
    return request.param


def test_multiply_high_matches_python(array):
    expected = A.astype(object) * B.astype(object) >> 32
    assert words.multiply_high(array(A), array(B)).tolist() == expected.tolist()


@pytest.mark.parametrize("size", [1, 3, 1_500_000_000, 2**31 - 1])
def test_scale_and_multiply_divide_match_python(array, size):
    bits = A.astype(object) << 32 | B.astype(object)
    scaled = words.scale((array(A), array(B)), np.uint32(size))
    assert scaled.tolist() == (bits * size >> 64).tolist()
    for factor in (size // 3, size - 1):
        result = words.multiply_divide(array(A), factor, size, (factor << 32) // size)
        expected = [divmod(a * factor, size) for a in A.tolist()]
        assert list(zip(*(part.tolist() for part in result), strict=True)) == expected
