"""Checks that the processes of a mesh mean the same loader and the same state."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_sgmc_data.base.failures import describe_error
from jax_sgmc_data.loaders.placement import Placement, to_host
from jax_sgmc_data.loaders.plan import Plan
from jax_sgmc_data.orders.hashing import digest
from jax_sgmc_data.sources.source import Table
from jax_sgmc_data.transforms.pipeline import after_maps
from jax_sgmc_data.transforms.same_rows import KnownRows

_USUAL_BYTES = 4096
_SAMPLED_ROWS = 4

_SAME_DATA = (
    "Give every process the whole dataset and the same arguments. Each reads only its own rows."
)


def exchange(placement: Placement, value: Any) -> dict[int, Any]:
    """The JSON `value` of each process of the mesh. All of them must call this."""
    text = json.dumps(value).encode()
    size = _USUAL_BYTES
    while True:
        # A value that does not fit sends its size instead, and all try again with more room.
        sent = json.dumps({"size": len(text)}).encode() if len(text) + 2 > size else b"[%s]" % text
        found = _exchange_texts(placement, sent.ljust(size))
        if not (sizes := [x["size"] for x in found.values() if isinstance(x, dict)]):
            return {process: value for process, (value,) in found.items()}
        size = max(sizes) + 2


def _exchange_texts(placement: Placement, mine: bytes) -> dict[int, Any]:
    assert placement.mesh is not None
    everywhere = Placement(mesh=placement.mesh, axes=placement.mesh.axis_names)
    with jax.ensure_compile_time_eval():
        texts = to_host(everywhere.join(lambda *_: np.frombuffer(mine, np.uint8)[None]))
    found = zip(placement.mesh.devices.flat, texts, strict=True)
    by_process = {device.process_index: text for device, text in found}
    return {process: json.loads(by_process[process].tobytes()) for process in sorted(by_process)}


@contextlib.contextmanager
def together(placement: Placement) -> Iterator[None]:
    """Makes an error in one process's block an error in all, who would otherwise wait for it."""
    if not placement.spans_processes:
        yield
        return
    try:
        yield
    except Exception as error:
        exchange(placement, describe_error(error)[: _USUAL_BYTES // 4])
        raise
    for process, message in exchange(placement, None).items():
        if message is not None:
            raise RuntimeError(f"process {process} failed. {message}")


def check_loaders(plan: Plan, table: Table, **settings: int) -> None:
    """Refuses loaders that differ in their sizes, views, order or `settings`, or in a few rows."""
    if not plan.placement.spans_processes:
        return
    order, views = np.asarray(plan.digests).tolist()
    facts = {"row count": plan.whole.row_count, "batch_size": plan.width, **settings}
    mine: dict[str, Any] = {"facts": facts, "digests": {"order": order, "views": views}}
    with together(plan.placement):
        mine["rows"] = KnownRows.of(after_maps(table, plan.maps), _SAMPLED_ROWS)
    (first, expected), *others = exchange(plan.placement, mine).items()
    for process, report in others:
        if difference := _difference(expected, report):
            raise ValueError(f"processes {first} and {process} differ {difference}. {_SAME_DATA}")


def check_states(placement: Placement, key: Any, cursor: Any) -> None:
    """Refuses chains that differ between the processes."""
    if not placement.spans_processes:
        return
    digests = exchange(placement, digest(to_host(key).tobytes(), to_host(cursor).tobytes()))
    if len(set(digests.values())) > 1:
        raise ValueError(
            "the processes have different seeds or checkpoints. Give all of them the same one: "
            "each takes its own slice of the same batches."
        )


def _difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    for name, value in one["facts"].items():
        if value != other["facts"].get(name):
            return f"in their {name}, which is {value} and {other['facts'].get(name)}"
    for name, value in one["digests"].items():
        if value != other["digests"][name]:
            return f"in their {name}"
    change = KnownRows.from_json(one["rows"]).difference(KnownRows.from_json(other["rows"]))
    return change and f"in their rows, which have {change}"
