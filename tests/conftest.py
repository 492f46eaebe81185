import functools

import pytest

import jax_sgmc_data as jsd


@pytest.fixture(params=["device", "host"])
def make_loader(request):
    """Either loader. The host's blocks are short, so that small tests cross their ends."""
    if request.param == "device":
        return jsd.DeviceLoader
    return functools.partial(jsd.HostLoader, cached_batches=3)
