"""Other libraries on the same workload. Each offers several settings, and the fastest counts."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.measure import Case, interleave
from benchmarks.workload import chained, next_batch_loop, update


def cases(data: dict[str, Any], batch_size: int, steps: int) -> dict[str, Case]:
    """The fastest setting of each installed peer."""
    peers: dict[str, Callable[..., dict[str, dict[str, Case]]]] = {
        "jax_sgmc": _jax_sgmc,
        "cyreal": _cyreal,
        "datarax": _datarax,
    }
    best = {}
    for module, build in peers.items():
        if importlib.util.find_spec(module) is None:
            print(f"{module} is not installed")
            continue
        for name, settings in build(data, batch_size, steps).items():
            times = interleave(settings, repeats=2)
            setting = min(times, key=lambda setting: min(times[setting]))
            print(f"{name}: fastest with {setting}")
            best[name] = settings[setting]
    return best


def _jax_sgmc(data: dict[str, Any], batch_size: int, steps: int) -> dict[str, dict[str, Case]]:
    from jax_sgmc.data import random_reference_data
    from jax_sgmc.data.numpy_loader import DeviceNumpyDataLoader, NumpyDataLoader

    def case(loader: Any, cache: int, steps: int, **order: bool) -> Case:
        init, get, _ = random_reference_data(loader, cache, batch_size)
        width = data["x"].shape[1]
        return next_batch_loop(lambda _, state: get(state), None, init(**order), width, steps)

    host = NumpyDataLoader(copy=False, **data)
    caches = [n for n in (64, 256, 1024) if n <= steps]
    return {
        "jax-sgmc host, shuffled": {
            f"cache {n}, in_epochs={whole}": case(host, n, steps, shuffle=True, in_epochs=whole)
            for n in caches
            for whole in (False, True)
        },
        "jax-sgmc host, replacement": {f"cache {n}": case(host, n, caches[-1]) for n in caches},
        "jax-sgmc device, replacement": {"cache 1": case(DeviceNumpyDataLoader(**data), 1, steps)},
    }


def _cyreal(data: dict[str, Any], batch_size: int, steps: int) -> dict[str, dict[str, Case]]:
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    source = ArraySource(jax.device_put(data), ordering="shuffle")
    loader = DataLoader([source, BatchTransform(batch_size=batch_size)])
    state, width = loader.init_state(jax.random.key(0)), data["x"].shape[1]

    def next_batch(_: None, state: Any) -> tuple[Any, Any]:
        batch, state, _ = loader.next(state)
        return state, batch

    return {
        "cyreal": {"next in a scan": next_batch_loop(next_batch, None, state, width, steps // 64)}
    }


def _datarax(data: dict[str, Any], batch_size: int, steps: int) -> dict[str, dict[str, Case]]:
    from datarax import Pipeline
    from datarax.sources import MemorySource, MemorySourceConfig
    from flax import nnx

    def step(weights: jax.Array, batch: Any) -> tuple[jax.Array, None]:
        return update(weights, batch), None

    def case(drop_last: bool) -> Case:
        config = MemorySourceConfig(shuffle=True)
        source = MemorySource(config, data=jax.device_put(data), rngs=nnx.Rngs(0, shuffle=1))
        pipeline = Pipeline(
            source=source,
            stages=[],
            batch_size=batch_size,
            rngs=nnx.Rngs(0),
            drop_last=drop_last,
            num_epochs=None,
        )
        zeros = jnp.zeros(data["x"].shape[1])
        return chained(
            lambda _: (None, pipeline.scan(step, length=steps, init_carry=zeros)[0]), None, steps
        )

    return {"datarax": {f"scan, drop_last={drop}": case(drop) for drop in (False, True)}}
