"""Jittable image augmentations, for `Dataset.random_map`.

Each function here returns an `fn(key, image)` for one image of shape `(height, width)` or
`(height, width, channels)`, of type uint8 or floating point. Only `normalize` changes the type;
the others round uint8 to the nearest level. Outside a dataset, `jax.vmap` one over keys and images.
`resize`, `center_crop` and `random_resized_crop` mean what they do in torchvision.

>>> from jax_sgmc_data import augment
>>> data = jsd.from_arrays({"image": np.zeros((10, 28, 28), np.uint8), "label": np.arange(10)})
>>> shift = augment.compose(augment.random_flip(), augment.random_crop(padding=2), field="image")
>>> data.random_map(shift).spec["image"].shape
(28, 28)
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmc_data.base.arguments import whole_number
from jax_sgmc_data.base.image_sizes import centered, height_and_width

__all__ = [
    "center_crop",
    "color_jitter",
    "compose",
    "normalize",
    "random_crop",
    "random_flip",
    "random_resized_crop",
    "random_rotation",
    "resize",
]

_CROP_ATTEMPTS = 10  # As in torchvision.
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow.


@dataclasses.dataclass(frozen=True)
class _Augmentation:
    """A function with its settings. Equal ones compile once, and all can be pickled."""

    fn: Callable[..., Any]
    settings: tuple[Any, ...]
    random: bool = True

    @property
    def __name__(self) -> str:
        return self.fn.__name__.lstrip("_")

    def __call__(self, *key_and_image: Any) -> Any:
        if len(key_and_image) != 2 and (self.random or len(key_and_image) != 1):
            raise TypeError(f"{self.__name__} takes a key and an image. Use random_map, not map.")
        *key, image = key_and_image
        if self.fn is not _compose:
            image = _checked(self.__name__, image)
        return self.fn(key[0] if key else None, image, *self.settings)


def random_flip(axis: int = 1, probability: float = 0.5) -> _Augmentation:
    """Mirrors left and right or, with `axis=0`, top and bottom."""
    axis = whole_number("axis", axis, 0, 1)
    return _Augmentation(_random_flip, (axis, _amount("probability", probability, 1)))


def random_rotation(max_degrees: float, fill: float = 0) -> _Augmentation:
    """Turns about the centre by a uniform angle within ±`max_degrees`, interpolating linearly.

    What comes in from outside has the value `fill`.
    """
    degrees = _amount("max_degrees", max_degrees, 180)
    return _Augmentation(_random_rotation, (degrees, _fill(fill)))


def random_crop(
    size: int | tuple[int, int] | None = None, padding: int = 0, fill: float = 0
) -> _Augmentation:
    """Pads each side with `fill`, then cuts out `size`, by default the image's own, at random."""
    sides = None if size is None else height_and_width(size)
    return _Augmentation(_random_crop, (sides, whole_number("padding", padding, 0), _fill(fill)))


def resize(size: int | tuple[int, int]) -> _Augmentation:
    """Scales to `(height, width)` or, keeping the proportions, to a shorter side of `size`.

    It interpolates linearly, and averages when it shrinks. It needs no key, so it also suits
    `Dataset.map`. One NaN makes the whole result NaN, so fill any gaps first.

    >>> jsd.augment.resize(4)(np.zeros((8, 12, 3), np.uint8)).shape
    (4, 6, 3)
    """
    sides = height_and_width(size)
    wanted = sides if isinstance(size, tuple | list) else sides[0]
    return _Augmentation(_resize, (wanted,), random=False)


def center_crop(size: int | tuple[int, int]) -> _Augmentation:
    """Cuts `size` out of the middle. A smaller image is padded with zeros.

    It needs no key, so it also suits `Dataset.map`.

    >>> jsd.augment.center_crop(2)(np.arange(16, dtype=np.uint8).reshape(4, 4)).tolist()
    [[5, 6], [9, 10]]
    """
    return _Augmentation(_center_crop, (height_and_width(size),), random=False)


def random_resized_crop(
    size: int | tuple[int, int],
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> _Augmentation:
    """Cuts out a random box, and scales it to `size` as `resize` does.

    If none of ten boxes fits in the image, it takes the largest central one of an allowed ratio.

    Args:
        size: One int for a square, or `(height, width)`.
        scale: The range of the box's share of the area, which is uniform.
        ratio: The range of its width over its height, whose logarithm is uniform.

    >>> jsd.augment.random_resized_crop(4)(jax.random.key(0), np.zeros((8, 12), np.uint8)).shape
    (4, 4)
    """
    settings = height_and_width(size), _range("scale", scale), _range("ratio", ratio)
    return _Augmentation(_random_resized_crop, settings)


def color_jitter(
    brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
) -> _Augmentation:
    """Changes the colours of a grey or RGB image. Floating-point values must lie in [0, 1].

    The first three scale, in that order, by a uniform factor within `1 ± amount`. `hue` turns the
    colour wheel by up to that fraction of a circle.
    """
    amounts = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
    checked = (_amount(name, amount, 1) for name, amount in amounts.items())
    return _Augmentation(_color_jitter, (*checked, _amount("hue", hue, 0.5)))


def normalize(mean: Any = 0, std: Any = 1) -> _Augmentation:
    """`(image - mean) / std`, after scaling uint8 to [0, 1]. Each is one number or one a channel.

    It needs no key, so it also suits `Dataset.map`.
    """
    mean, std = (tuple(np.ravel(x).astype(float).tolist()) for x in (mean, std))
    if not (np.all(np.isfinite(mean + std)) and min(std, default=0) > 0):
        raise ValueError(f"mean must be finite and std positive, but they are {mean} and {std}.")
    return _Augmentation(_normalize, (mean, std), random=False)


def compose(
    *augmentations: Callable[[jax.Array, Any], Any], probability: float = 1, field: Any = None
) -> _Augmentation:
    """Applies several augmentations in turn, each with its own key.

    If none of them is random and `probability` is 1, the result also suits `Dataset.map`.

    Args:
        augmentations: Any functions of `(key, image)`.
        probability: The chance of applying them, all or none. They are computed for every row.
        field: For rows that are dicts or tuples, the key or index of the image.
    """
    if not all(map(callable, augmentations)):
        raise TypeError(f"compose takes functions as separate arguments, not {augmentations!r}.")
    probability = _amount("probability", probability, 1)
    fixed = all(isinstance(step, _Augmentation) and not step.random for step in augmentations)
    settings = augmentations, probability, field
    return _Augmentation(_compose, settings, random=probability < 1 or not fixed)


def _random_flip(key: jax.Array, image: jax.Array, axis: int, probability: float) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, probability), jnp.flip(image, axis), image)


def _random_rotation(key: jax.Array, image: jax.Array, degrees: float, fill: float) -> jax.Array:
    _check_fill(fill, image)
    values = _as_float(image)
    share = jax.random.uniform(key, (), jnp.float32, -1, 1).astype(values.dtype)
    angle = math.radians(degrees) * share
    middle = [(side - 1) / 2 for side in image.shape[:2]]
    y, x = jnp.indices(image.shape[:2], values.dtype)
    y, x = y - middle[0], x - middle[1]
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    places = [cos * y + sin * x + middle[0], cos * x - sin * y + middle[1]]

    def turn(plane: jax.Array) -> jax.Array:
        return jax.scipy.ndimage.map_coordinates(plane, places, order=1, cval=fill)

    return _like(image, turn(values) if image.ndim == 2 else jax.vmap(turn, 2, 2)(values))


def _random_crop(
    key: jax.Array, image: jax.Array, size: tuple[int, int] | None, padding: int, fill: float
) -> jax.Array:
    _check_fill(fill, image)
    shape = (*(size or image.shape[:2]), *image.shape[2:])
    sides = [(padding, padding)] * 2 + [(0, 0)] * (image.ndim - 2)
    padded = jnp.pad(image, sides, constant_values=jnp.asarray(fill, image.dtype))
    spare = np.subtract(padded.shape, shape)
    if spare.min() < 0:
        raise ValueError(
            f"random_crop cannot cut {size} from an image of {padded.shape[:2]}, padding included. "
            "Use a smaller size or more padding; channels belong on the last axis."
        )
    # randint hashes three times, which is slow to compile. The bias here is below side / 2**32.
    corner = jax.random.bits(key, (image.ndim,), jnp.uint32) % (spare + 1).astype(np.uint32)
    return lax.dynamic_slice(padded, list(corner), shape)


def _resize(_: Any, image: jax.Array, size: int | tuple[int, int]) -> jax.Array:
    shape = image.shape[:2]
    sides = [size * side // min(shape) for side in shape] if isinstance(size, int) else size
    return _scaled_box(image, (0, 0), shape, sides)


def _center_crop(_: Any, image: jax.Array, size: tuple[int, int]) -> jax.Array:
    edges = [(0, 0, 0)] * image.ndim
    for axis, (side, kept) in enumerate(zip(image.shape, size, strict=False)):
        before = (kept - side) // 2 if kept > side else -centered(side, kept)
        edges[axis] = before, kept - side - before, 0
    return lax.pad(image, jnp.zeros((), image.dtype), edges)  # Negative padding cuts.


def _random_resized_crop(
    key: jax.Array,
    image: jax.Array,
    size: tuple[int, int],
    scale: tuple[float, float],
    ratio: tuple[float, float],
) -> jax.Array:
    height, width = image.shape[:2]
    shape = jnp.array([[height, width]], jnp.float32)
    draws = jax.random.uniform(key, (_CROP_ATTEMPTS + 1, 2), jnp.float32)
    areas = height * width * (scale[0] + (scale[1] - scale[0]) * draws[1:, 0])
    ratios = ratio[0] * (ratio[1] / ratio[0]) ** draws[1:, 1]
    boxes = jnp.round(jnp.sqrt(jnp.stack([areas / ratios, areas * ratios], axis=1)))
    fits = ((boxes > 0) & (boxes <= shape)).all(axis=1)
    central = [min(height, round(width / ratio[0])), min(width, round(height * ratio[1]))]
    box = jnp.where(fits.any(), boxes[fits.argmax()], jnp.array(central, jnp.float32).clip(1))
    spare = shape[0] - box
    corner = jnp.where(fits.any(), jnp.minimum(draws[0] * (spare + 1) // 1, spare), spare // 2)
    return _scaled_box(image, corner, box, size)


def _scaled_box(image: jax.Array, corner: Any, box: Any, size: Any) -> jax.Array:
    """The `box` at `corner`, scaled to `size`. Those two may be traced.

    A new pixel is a mean of the old ones in the box, weighted by a triangle that reaches one old or
    one new pixel to each side, whichever is wider. That is Pillow's bilinear filter.
    """
    values = _as_float(image)
    for axis in (0, 1):
        start, step = corner[axis], box[axis] / size[axis]
        old = jnp.arange(image.shape[axis], dtype=values.dtype)[None, :] + 0.5 - start
        new = (jnp.arange(size[axis], dtype=values.dtype)[:, None] + 0.5) * step
        weights = jnp.maximum(0, 1 - abs(old - new) / jnp.maximum(step, 1))
        weights = jnp.where((old > 0) & (old < box[axis]), weights, 0)
        weights /= weights.sum(axis=1, keepdims=True)
        values = jnp.moveaxis(
            jnp.tensordot(weights, values, (1, axis), precision="highest"), 0, axis
        )
    return _like(image, values)


def _color_jitter(key: jax.Array, image: jax.Array, *amounts: float) -> jax.Array:
    colored = image.ndim == 3 and image.shape[2] == 3
    if image.ndim == 3 and image.shape[2] not in (1, 3):
        raise ValueError(
            f"color_jitter needs 1 or 3 channels on the last axis, but the image has shape "
            f"{image.shape}."
        )
    values, white = _as_float(image), 255 if image.dtype == jnp.uint8 else 1
    changes = jax.random.uniform(key, (4,), jnp.float32, -1, 1).astype(values.dtype)
    brightness, contrast, saturation, hue = amounts

    def grey(x: jax.Array) -> jax.Array:
        return (x * jnp.array(_LUMA, x.dtype, ndmin=3)).sum(-1, keepdims=True) if colored else x

    def away_from(base: Any, change: jax.Array) -> jax.Array:
        return jnp.clip(base + (1 + change) * (values - base), 0, white)

    if brightness:
        values = away_from(0, brightness * changes[0])
    if contrast:
        values = away_from(grey(values).mean(), contrast * changes[1])
    if saturation and colored:
        values = away_from(grey(values), saturation * changes[2])
    if hue and colored:
        values = _turn_hue(values, hue * changes[3])
    return _like(image, values)


def _turn_hue(rgb: jax.Array, turns: jax.Array) -> jax.Array:
    """Adds to the hue of HSV, which leaves each pixel's largest and smallest value as they are."""
    red, green, blue = jnp.moveaxis(rgb, -1, 0)
    high = rgb.max(-1)
    spread = high - rgb.min(-1)
    unit = jnp.where(spread > 0, spread, 1)
    sixths = jnp.select(
        [red == high, green == high],
        [(green - blue) / unit, 2 + (blue - red) / unit],
        4 + (red - green) / unit,
    )
    places = [(sixths + 6 * turns + start) % 6 for start in (5, 3, 1)]
    return jnp.stack([high - spread * jnp.clip(jnp.minimum(k, 4 - k), 0, 1) for k in places], -1)


def _normalize(_: Any, image: jax.Array, *moments: tuple[float, ...]) -> jax.Array:
    channels = image.shape[2] if image.ndim == 3 else 1
    if any(len(moment) not in (1, channels) for moment in moments):
        raise ValueError(
            f"normalize has mean {moments[0]} and std {moments[1]}, but the image has {channels} "
            "channel(s) on its last axis. Give one number, or one a channel."
        )
    values = _as_float(image) / 255 if image.dtype == jnp.uint8 else image
    mean, std = (jnp.array(x, values.dtype, ndmin=image.ndim) for x in moments)
    return (values - mean) / std


def _compose(
    key: jax.Array | None, row: Any, steps: tuple[Any, ...], probability: float, field: Any
) -> Any:
    if field is not None:
        image = _compose(key, _field_of(row, field), steps, probability, None)
        if isinstance(row, dict):
            return {**row, field: image}
        fields = list(row)
        fields[field] = image
        return getattr(row, "_make", type(row))(fields)
    if key is None:
        return functools.reduce(lambda image, step: step(image), steps, row)
    chance, *keys = jax.random.split(key, len(steps) + 1)
    result = row
    for step, own in zip(steps, keys, strict=True):
        result = step(own, result)
    if probability == 1:
        return result
    before, after = (
        jax.tree.map(lambda x: (x.shape, x.dtype), jax.device_put(x)) for x in (row, result)
    )
    if before != after:
        raise ValueError(
            f"compose with a probability must keep the shape and type, but turns {before} into "
            f"{after}. Move the step that changes them outside it."
        )
    applied = jax.random.bernoulli(chance, probability)
    return jax.tree.map(lambda new, old: jnp.where(applied, new, old), result, row)


def _field_of(row: Any, field: Any) -> Any:
    if not isinstance(row, dict | tuple | list):
        raise TypeError(
            f"compose has field={field!r}, but the row is not a dict or tuple. Leave field out."
        )
    try:
        return row[field]
    except (LookupError, TypeError):
        known = list(row if isinstance(row, dict) else range(len(row)))
        raise ValueError(f"the row has no field {field!r}. Use one of {known}.") from None


def _fill(value: Any) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ValueError(f"fill must be one finite number, but is {value!r}.")
    return float(value)


def _check_fill(fill: float, image: jax.Array) -> None:
    if image.dtype == jnp.uint8 and fill not in range(256):
        raise ValueError(f"fill is {fill}, but a uint8 image needs a whole number from 0 to 255.")


def _amount(name: str, value: Any, most: float) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= most):
        raise ValueError(f"{name} must be a number from 0 to {most}, but is {value!r}.")
    return float(value)


def _range(name: str, value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if is_pair and all(isinstance(end, numbers.Real) for end in value):
        low, high = map(float, value)
        if 0 <= low <= high < math.inf and (high if name == "scale" else low) > 0:
            return low, high
    raise ValueError(f"{name} must be two positive numbers, the lower first, but is {value!r}.")


def _checked(name: str, image: Any) -> jax.Array:
    if not hasattr(image, "shape"):
        raise TypeError(
            f"{name} needs an image, but got a {type(image).__name__}. Pick the image with "
            "compose(..., field=)."
        )
    if image.ndim not in (2, 3) or not (
        image.dtype == np.uint8 or jnp.issubdtype(image.dtype, jnp.floating)
    ):
        raise ValueError(
            f"{name} needs one uint8 or floating-point image of shape (height, width) or (height, "
            f"width, channels), but got {image.dtype}{list(image.shape)}."
        )
    return jnp.asarray(image)


def _as_float(image: jax.Array) -> jax.Array:
    return image if image.dtype.itemsize >= 4 else image.astype(jnp.float32)


def _like(image: jax.Array, values: jax.Array) -> jax.Array:
    if image.dtype == jnp.uint8:
        values = jnp.clip(jnp.round(values), 0, 255)
    return values.astype(image.dtype)
