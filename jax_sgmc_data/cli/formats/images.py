"""Surveys image files, and chooses a size for them."""

import collections
import contextlib
import dataclasses
import os

from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.cli.formats.format import Format
from jax_sgmc_data.cli.survey import Request, Survey, call
from jax_sgmc_data.sources.catalog.entries import Storage
from jax_sgmc_data.sources.images import EXTENSIONS, Listing, list_images

# The sizes of this many images are looked at.
_SAMPLE = 64
# Images of one size keep it, up to the first of these. Others get at most the second.
_LARGEST_KEPT, _USUAL = 512, 224
_ORIENTATION_TAG, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


class ImageFiles(Format):
    """Images have no catalogue, since there is nothing to choose among."""

    name, suffixes, flags = "images", EXTENSIONS, ("size", "mode")

    def survey(self, request: Request) -> Survey:
        """A folder, a glob, or the images among the paths."""
        given: str | list[str] = request.patterns[0]
        strays = []
        if request.patterns[1:]:
            is_kept = {x: x.lower().endswith(EXTENSIONS) or os.path.isdir(x) for x in request.paths}
            given = [path for path in request.paths if is_kept[path]]
            strays = [path for path in request.paths if not is_kept[path]]
        listing = list_images(given)
        sample = listing.paths[:: -(-len(listing.paths) // _SAMPLE)]
        sizes = _sizes(sample)
        height, width = request.size or _suitable_size(sizes)
        found = Survey(
            request, self.attributes, left_out=_left_out(listing, strays), depends_on=listing.paths
        )
        size = repr(height if height == width else (height, width))
        mode = [f"mode={request.mode!r}"] * (request.mode != "RGB")
        found.load(call("jsd.from_images", repr(given), size, *mode))
        kinds = tuple(sorted({os.path.splitext(path)[1][1:].lower() for path in listing.paths}))
        image, *label = found.fields
        found.fields = [
            dataclasses.replace(image, read_by="Pillow", storage=Storage(codecs=kinds)),
            *(dataclasses.replace(field, read_by="memory") for field in label),
        ]
        found.notes.append(
            f"Each image is set upright, scaled and cropped to {height} x {width} pixels, in the "
            f"mode {request.mode}; --size and --mode change that.{_size_note(sizes, len(sample))}"
        )
        found.loading_notes.append(
            "An image is decoded each time that it is read. To decode each only once, run convert "
            "or use data.cache()."
        )
        return found


def _sizes(paths: list[str]) -> list[tuple[int, int]]:
    """The upright height and width of those images that open."""
    pillow = import_extra("PIL.Image", "images", "from_images")
    sizes = []
    for path in paths:
        # Pillow raises errors of many types. Reading the row will report them in full.
        with contextlib.suppress(Exception), pillow.open(path) as image:
            is_sideways = image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS
            sizes.append(image.size if is_sideways and image.format != "TIFF" else image.size[::-1])
    return sizes


def _suitable_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_KEPT:
        return sizes[0]
    shorter_sides = sorted(map(min, sizes)) or [_USUAL]
    side = min(_USUAL, shorter_sides[len(shorter_sides) // 2])
    return side, side


def _size_note(sizes: list[tuple[int, int]], count: int) -> str:
    note = ""
    if sizes:
        least, most = (" x ".join(map(str, pick(sizes, key=sum))) for pick in (min, max))
        span = f"is {least}" if len(set(sizes)) == 1 else f"ranges from {least} to {most}"
        note = f" Their size {span} in a sample of {len(sizes)}."
    if broken := count - len(sizes):
        note += f" {broken} of {count} tried do not open; data.check() finds all such rows."
    return note


def _left_out(listing: Listing, strays: list[str]) -> dict[str, str]:
    """Files of one kind share a line, since there may be one beside each image."""
    kinds = collections.defaultdict(list)
    for path in (*listing.other_files, *strays):
        kinds["is no image", os.path.splitext(path)[1].lower()].append(path)
    for path in listing.unlabelled:
        kinds["lies in no subfolder, so it has no label", ""].append(path)
    left_out = {
        os.path.relpath(first): reason + f" (and {len(more):,} more like it)" * bool(more)
        for (reason, _), (first, *more) in kinds.items()
    }
    return left_out | {f"{name}/": "holds no images" for name in listing.empty_folders}
