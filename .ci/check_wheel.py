"""Uses the installed wheel as a user would: outside the checkout, and with no extra."""

import importlib
import importlib.metadata
import pkgutil
import sys
from pathlib import Path

import h5py
import jax
import numpy as np

import jax_sgmc_data as jsd

package = Path(jsd.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
assert (package / "py.typed").is_file(), "the wheel lacks py.typed"
assert importlib.metadata.version("jax-sgmc-data") == jsd.__version__
for module in pkgutil.walk_packages(jsd.__path__, "jax_sgmc_data."):
    if not module.name.endswith(".__main__"):
        importlib.import_module(module.name)

rows = np.arange(12, dtype=np.int32)
with h5py.File("rows.h5", "w") as file:
    file.create_dataset("x", data=rows, chunks=(5,), compression="gzip")


def step(count: int, batch: dict, info: jsd.MiniBatchInformation, x: None) -> tuple[int, jax.Array]:
    return count + 1, batch["x"]


device = jsd.DeviceLoader({"x": rows}, batch_size=3)
state, _, first = device.scan(step, device.init_state(0), 0, steps=2)
device.save_state(state, "state.json")
with jsd.HostLoader(jsd.from_hdf5("rows.h5", ["x"]), batch_size=3) as host:
    _, _, second = host.scan(step, host.load_state("state.json"), 0, steps=2)
np.testing.assert_array_equal(np.sort([first, second], axis=None), rows)
print(f"jax_sgmc_data {jsd.__version__} works from {package}")
