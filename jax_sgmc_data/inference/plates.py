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
from jax_sgmc_data.loaders.plan import giver_of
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
        batch = _BatchPlate(plate, info, primitives)
        with _handler(primitives, batch.outwards, batch.inwards):
            result = fn(*args, **kwargs)
        batch.check_found()
        return result

    return wrapped


def _handler(primitives: Any, outwards: Any, inwards: Any = lambda message: None) -> Any:
    # A subclass of Messenger would need NumPyro as soon as this file is imported.
    handler = primitives.Messenger()
    handler.process_message, handler.postprocess_message = outwards, inwards
    return handler


class _BatchPlate:
    """The handler of one run of a model or guide."""

    def __init__(self, name: str, info: MiniBatchInformation, primitives: Any) -> None:
        self._name = name
        self._info = info
        self._primitives = primitives
        self._equal_weight = _equal_weight(info)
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
        elif message["type"] == "control_flow":
            message["args"] = tuple(self._watched(x) if callable(x) else x for x in message["args"])
        elif message["type"] == "sample":
            self._observes |= message["is_observed"]
            for frame in message["cond_indep_stack"]:
                if frame.name == self._name:
                    self._weigh(message, frame.dim)

    def inwards(self, message: _Message) -> None:
        if message is self._plates.get(self._name):
            self._check_rows_kept(message["value"])
        elif message["type"] == "sample" and self._name in message.get("weighed_plates", ()):
            self._check_latent(message)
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

    def _watched(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """The body of NumPyro's `scan` or `cond`, whose plates no handler outside it sees."""

        def refuse_plate(message: _Message) -> None:
            if message["type"] == "plate" and message["name"] == self._name:
                raise ValueError(
                    f"the plate {self._name!r} is made inside NumPyro's scan or cond, where "
                    "subsample cannot reach it. Create it outside NumPyro's scan, as in "
                    "rows = numpyro.plate(...), and use `with rows:` inside."
                )

        def watched(*args: Any) -> Any:
            with _handler(self._primitives, refuse_plate):
                return body(*args)

        return watched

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
        site["before_drawing"] = site["intermediates"]  # Drawing a value replaces this list.
        weight = self._equal_weight or self._weight.reshape(along_plate)
        # The plate has already scaled the site as if all rows weighed the same.
        relative = weight * (len(self._index) / self._size)
        site["scale"] = relative if site["scale"] is None else site["scale"] * relative
        # Padding weighs 0. A latent needs no more, and `reparam` cannot see through a mask.
        if site["is_observed"] and not self._equal_weight:
            site["fn"] = site["fn"].mask(self._mask.reshape(along_plate))

    def _check_latent(self, site: _Message) -> None:
        """Refuses the two kinds of discrete latent whose estimates NumPyro would get wrong."""
        if site["is_observed"] or site["fn"].has_rsample:
            return
        if site["infer"].get("enumerate") == "parallel":
            if not self._equal_weight and site["intermediates"] is site["before_drawing"]:
                raise ValueError(
                    f"NumPyro enumerates {site['name']!r} only if all rows weigh the same. Use "
                    "Shuffle() or Replacement(). Under jit, also take the batch inside the jitted "
                    "function, or use loader.scan, since subsample cannot tell otherwise."
                )
        elif site["intermediates"] is not site["before_drawing"]:
            _without_derivative(site["name"])(jax.tree.leaves(site["fn"]))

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
        return self._primitives.apply_stack({**probe, "asked_by": self})["cond_indep_stack"]


def _equal_weight(info: MiniBatchInformation) -> float | None:
    """The weight of every row as a Python number, if it is known that they are the same."""
    if not holds_tracer((info.weight, info.mask, info.observation_count)):
        with jax.ensure_compile_time_eval():
            mask, weights = map(np.asarray, mask_and_weight(info))
        return float(weights[0]) if mask.all() and (weights == weights[0]).all() else None
    giver = giver_of(info)
    return giver.equal_weight if giver and giver.weight is info.weight else None


def _without_derivative(name: str) -> Callable[[Any], Any]:
    """An identity that refuses to be differentiated, for the parameters of the site `name`."""

    @jax.custom_jvp
    def identity(parameters: Any) -> Any:
        return parameters

    @identity.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError(
            f"the latent {name!r} is drawn for each row, and has no reparameterized gradient. "
            "TraceGraph_ELBO would apply each row's weight to its gradient twice. Enumerate it, "
            "with infer={'enumerate': 'parallel'} and TraceEnum_ELBO, or sum it out yourself."
        )

    return identity


def any_batch_size(model: Callable[..., Any], plate: str) -> Callable[..., Any]:
    """The model without the `subsample_size` of a plate, for a sampler that chooses its own."""
    from numpyro import primitives

    def forget_size(message: _Message) -> None:
        if message["type"] == "plate" and message["name"] == plate:
            message["args"] = message["args"][0], None

    def any_size(*args: Any) -> Any:
        with _handler(primitives, forget_size):
            return model(*args)

    return any_size
