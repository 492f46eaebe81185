"""From the seeds that users give to the keys of chains."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.orders.hashing import Domain, fold, in_domain, mix
from jax_sgmc_data.orders.words import Pair, Word, namespace, pack, unpack, word


def seed_key(seed: Any, domain: Domain = Domain.SEED) -> Word:
    """The two-word key of an int, an integer scalar or a JAX key."""
    zero = np.zeros(1, np.uint32)
    return pack(fold(in_domain((zero, zero), domain), *_seed_bits(seed)))


def chain_keys(key: Word, chains: int) -> Word:
    """Independent keys, one a row. A chain's key does not depend on how many there are."""
    high, low = unpack(key[None])
    numbers = np.arange(chains, dtype=np.uint32)[:, None]
    return pack(fold(in_domain((high, low), Domain.CHAIN), 0, numbers))


def _seed_bits(seed: Any) -> Pair:
    if not isinstance(seed, jax.Array | np.ndarray):
        seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        return word(seed >> 32), word(seed)
    typed = isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if typed and seed.shape == ():
        return _key_bits(jax.random.key_data(seed))
    if not typed and seed.shape == (2,) and seed.dtype == np.uint32:
        return _key_bits(seed)
    if not typed and seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer):
        seed = seed[None]
        if seed.dtype.itemsize == 8:
            return word(seed >> 32), word(seed)
        return -word(seed < 0), word(seed)
    raise TypeError(
        f"seed must be one integer or one JAX key, but has type {seed.dtype} and shape "
        f"{seed.shape}. For several chains use chains=, or jax.vmap(loader.init_state)."
    )


def _key_bits(data: Word) -> Pair:
    words = [namespace(data).zeros(1, np.uint32)] * (2 - len(data)) + unpack(data)
    bits = words[:2]
    # Wider keys repeat their seed, and mix(0) is 0, so those agree with the seed too.
    for i, extra in enumerate(words[2:]):
        bits[i % 2] = bits[i % 2] ^ mix(extra ^ words[i % 2])
    return bits[0], bits[1]
