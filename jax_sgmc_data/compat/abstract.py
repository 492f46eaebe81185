"""The classes that a user's own loader derives from."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.loaders.state import MiniBatchInformation
from jax_sgmc_data.sources.fields import PyTree, device_spec


class DataLoader(abc.ABC):
    """Knows how many rows there are, and what one looks like."""

    @property
    @abc.abstractmethod
    def static_information(self) -> dict[str, Any]:
        """A dict with the number of rows as `"observation_count"`."""

    @property
    @abc.abstractmethod
    def _format(self) -> PyTree:
        """One row, as a pytree of `jax.ShapeDtypeStruct`."""

    def initializer_batch(self, mb_size: int | None = None) -> PyTree:
        """Zeros in the shape of a batch or, without `mb_size`, of one row."""
        spec = _stacked(self._format, () if mb_size is None else (mb_size,))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), device_spec(spec))


class DeviceDataLoader(DataLoader):
    """A loader whose rows are on the device, and whose draws are pure JAX functions."""

    @abc.abstractmethod
    def init_random_data(self, *args: Any, **kwargs: Any) -> PyTree:
        """The state at the start of a chain."""

    @abc.abstractmethod
    def get_random_data(
        self, state: PyTree, batch_size: int
    ) -> tuple[PyTree, tuple[PyTree, MiniBatchInformation]]:
        """Returns `(state, (batch, info))`."""

    @abc.abstractmethod
    def get_full_data(self) -> PyTree:
        """All rows."""


class HostDataLoader(DataLoader):
    """A loader that keeps numbered chains on the host, and gives their batches in blocks."""

    @abc.abstractmethod
    def register_random_pipeline(
        self, cache_size: int = 1, mb_size: int | None = None, **kwargs: Any
    ) -> int:
        """Starts a random chain with blocks of `cache_size` batches, and returns its id."""

    @abc.abstractmethod
    def register_ordered_pipeline(
        self, cache_size: int = 1, mb_size: int | None = None, **kwargs: Any
    ) -> int:
        """Starts a chain in row order that pads each epoch's last batch, and returns its id."""

    @abc.abstractmethod
    def get_batches(self, chain_id: int) -> tuple[PyTree, Any]:
        """The chain's next block, and its mask or None. Both start with `cache_size x mb_size`."""

    def save_state(self, chain_id: int) -> Any:
        """A checkpoint of the chain."""
        raise NotImplementedError(f"{type(self).__name__} must define save_state to checkpoint.")

    def load_state(self, chain_id: int, data: Any) -> Any:
        """Moves the chain to a checkpoint."""
        raise NotImplementedError(f"{type(self).__name__} must define load_state to resume.")

    def batch_format(self, cache_size: int, mb_size: int) -> tuple[PyTree, MiniBatchInformation]:
        """The shapes and stored types of a block, and the information of a full batch."""
        count = self.static_information["observation_count"]
        info = MiniBatchInformation(count, np.ones(mb_size, bool), mb_size)
        return _stacked(self._format, (cache_size, mb_size)), info


def _stacked(spec: PyTree, leading: tuple[int, ...]) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(tuple(map(int, (*leading, *x.shape))), x.dtype), spec
    )
