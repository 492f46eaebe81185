"""Data without row numbers: generators, simulators and ragged items. A stream is not pure."""

from jax_sgmc_data.streams.collating import collate
from jax_sgmc_data.streams.loader import StreamLoader
from jax_sgmc_data.streams.passes import Worker
from jax_sgmc_data.streams.stream import Stream, from_generator, from_iterable

__all__ = ["Stream", "StreamLoader", "Worker", "collate", "from_generator", "from_iterable"]
