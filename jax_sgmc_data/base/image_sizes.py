"""Sizes of images, which `from_images` and the augmentations must understand alike."""

from typing import Any

from jax_sgmc_data.base.arguments import whole_number


def height_and_width(size: Any) -> tuple[int, int]:
    """The argument `size`, which is one int for a square, or a pair."""
    pair = size if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2:
        raise ValueError(f"size must be one int or (height, width), but is {size!r}.")
    return whole_number("size", pair[0]), whole_number("size", pair[1])


def centered(side: int, kept: int) -> int:
    """Where the middle `kept` pixels of `side` start. A half rounds to even, as in torchvision."""
    return round((side - kept) / 2)
