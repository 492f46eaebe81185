"""A NumPyro plate that runs over a loader's batch.

Left alone, a plate draws its own rows and gives each the scale `size / subsample_size`. Each
statement of a model is a message, which passes through the enclosing handlers from the innermost
outwards, gets its value, and passes back in. The handler here encloses the whole model, so it sees
a message after the plates on the way out, and before them on the way back.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.traces import holds_tracer
from jax_sgmc_data.inference.estimators import if_same_row_count, mask_and_weight
from jax_sgmc_data.loaders.state import MiniBatchInformation

_Message = dict[str, Any]


def subsample(fn: Callable[..., Any], plate: str, info: MiniBatchInformation) -> Callable[..., Any]:
    """Wraps a model or guide so that a plate has the batch's indices, mask and weights.

    Wrap both the model and the guide, with the same `info`. Inside the plate, `numpyro.param` and
    `numpyro.subsample` with an `event_dim` take the batch's rows of a full-sized array.

    Args:
        fn: A NumPyro model or guide.
        plate: The name of a plate whose size is the number of rows in the dataset. It needs no
            `subsample_size`; if it has one, that must be the batch size.
        info: The information of one batch.

    >>> import numpyro
    >>> def model():
    ...     with numpyro.plate("rows", 10) as index:
    ...         return index
    >>> loader = jsd.DeviceLoader(np.ones(10), batch_size=4, order=jsd.Sequential())
    >>> _, (batch, info) = loader.get_batch(loader.seek(loader.init_state(0), 1), information=True)
    >>> subsample(model, "rows", info)().tolist()
    [4, 5, 6, 7]
    """
    primitives = import_extra("numpyro.primitives", "numpyro", "subsample")
    if not callable(fn):
        raise TypeError(f"fn must be a NumPyro model or guide, but is {fn!r:.200}.")
    if not isinstance(plate, str):
        raise TypeError(f"plate must be the name of a plate, but is {plate!r:.200}.")
    shape = mask_and_weight(info)[0].shape
    if not hasattr(getattr(info, "index", None), "shape") or info.index.shape != shape:
        raise ValueError(
            "subsample needs info.index, an array with the number of each row of the batch. Take "
            "the batch from a DeviceLoader or a HostLoader."
        )

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        batch = _BatchPlate(plate, info, primitives.apply_stack)
        # A subclass of Messenger would need NumPyro as soon as this file is imported.
        handler = primitives.Messenger()
        handler.process_message, handler.postprocess_message = batch.outwards, batch.inwards
        with handler:
            result = fn(*args, **kwargs)
        batch.check_found()
        return result

    return wrapped


class _BatchPlate:
    """The handler of one run of a model or guide."""

    def __init__(
        self, name: str, info: MiniBatchInformation, send: Callable[[_Message], Any]
    ) -> None:
        self._name = name
        self._info = info
        self._send = send
        self._mask, self._weight = mask_and_weight(info)
        with jax.ensure_compile_time_eval():  # Known indices stay known, to be compared later.
            self._index = info.index if holds_tracer(info.index) else jnp.asarray(info.index)
        self._plates: dict[str, _Message] = {}
        self._observes = False

    def outwards(self, message: _Message) -> None:
        if message.get("asked_by") is self:
            message["stop"] = True
        elif message["type"] == "plate":
            self._plates[message["name"]] = message
            if message["name"] == self._name:
                self._give_rows(message)
        elif message["type"] == "sample":
            self._observes |= message["is_observed"]
            for frame in message["cond_indep_stack"]:
                if frame.name == self._name:
                    self._weigh(message, frame.dim)

    def inwards(self, message: _Message) -> None:
        if message is self._plates.get(self._name):
            self._check_rows_kept(message["value"])
        elif message["type"] in ("param", "subsample") and self._name in self._plates:
            whole = len(self._index) >= self._size
            if whole and message["kwargs"].get("event_dim") is not None:
                self._take_rows(message)

    def check_found(self) -> None:
        """Raises if the plate never came, unless this is a guide with nothing for each row."""
        if self._name in self._plates:
            return
        sizes = {name: message["args"][0] for name, message in self._plates.items()}
        count = self._info.observation_count
        row_sizes = [len(self._index), *([] if holds_tracer(count) else [count])]
        subsampled = any(len(m["value"]) != m["args"][0] for m in self._plates.values())
        if self._observes or subsampled or any(size in row_sizes for size in sizes.values()):
            raise self._not_found()

    @property
    def _size(self) -> int:
        return self._plates[self._name]["args"][0]

    def _not_found(self) -> ValueError:
        return ValueError(
            f"subsample found no plate {self._name!r}, only {list(self._plates)}. Pass the name of "
            "the plate over the rows, and create that plate outside NumPyro's scan and cond. A "
            "guide with no latent for each row needs no subsample."
        )

    def _give_rows(self, message: _Message) -> None:
        (size, subsample_size), batch_size = message["args"], len(self._index)
        self._weight = if_same_row_count(
            self._weight,
            self._info,
            size,
            f"the plate {self._name!r} has size {size}",
            "Give it the size of the whole dataset, not that of a batch.",
        )
        if subsample_size not in (None, batch_size):
            raise ValueError(
                f"the plate {self._name!r} has subsample_size={subsample_size}, but the batch has "
                f"{batch_size} rows. Make them equal. For an autoguide, do that in its model."
            )
        message["args"], message["value"] = (size, batch_size), self._index

    def _check_rows_kept(self, index: jax.Array) -> None:
        """SVI overwrites the model's indices with the guide's, and those may be its own draw."""
        if index is self._index:
            return
        if holds_tracer((index, self._index)) or not np.array_equal(index, self._index):
            raise ValueError(
                f"the plate {self._name!r} was given other rows than those of the batch, most "
                "likely by the guide. Wrap the guide in subsample too, with the same info."
            )

    def _weigh(self, site: _Message, dim: int) -> None:
        if self._name not in self._plates:
            raise self._not_found()
        weighed = site.setdefault("weighed_plates", [])
        if self._name in weighed:  # A part of the model has a `subsample` of its own.
            return
        weighed.append(self._name)
        along_plate = (-1,) + (1,) * (-dim - 1)
        # The plate has already scaled the site as if all rows weighed the same.
        relative = self._weight.reshape(along_plate) * (len(self._index) / self._size)
        site["scale"] = relative if site["scale"] is None else site["scale"] * relative
        site["fn"] = site["fn"].mask(self._mask.reshape(along_plate))

    def _take_rows(self, message: _Message) -> None:
        """Indexes a full-sized array for the open plates, in their stead.

        A plate does that itself only if the batch is smaller than the dataset. Otherwise it assumes
        that it has all rows in order, which is false of a shuffled or padded batch.
        """
        value, event_dim = message["value"], message["kwargs"]["event_dim"]
        for frame in self._open_plates():
            plate, axis = self._plates[frame.name], frame.dim - event_dim
            if jnp.ndim(value) < -axis or jnp.shape(value)[axis] == 1:
                continue
            if jnp.shape(value)[axis] != plate["args"][0]:
                raise ValueError(
                    f"{message.get('name', 'the subsampled array')} has shape {jnp.shape(value)}, "
                    f"but the plate {frame.name!r} needs {plate['args'][0]} entries on axis {axis}."
                )
            value = jnp.take(value, plate["value"], axis)
        message["value"], message["kwargs"] = value, {**message["kwargs"], "event_dim": None}

    def _open_plates(self) -> list[Any]:
        """The plates around the present statement, which `numpyro.subsample` does not record."""
        # A new plate learns of those around it by the same message.
        probe = {"type": "plate", "name": "_probe", "value": 0, "scale": 1, "cond_indep_stack": []}
        return self._send({**probe, "asked_by": self})["cond_indep_stack"]
