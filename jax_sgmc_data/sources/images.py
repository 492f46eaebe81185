"""Image files as a table: which files there are, and how each becomes an array of one size."""

import dataclasses
import functools
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_sgmc_data.base.arguments import one_of
from jax_sgmc_data.base.extras import import_extra
from jax_sgmc_data.base.fields import PyTree, narrow_all
from jax_sgmc_data.base.frozen import replaced
from jax_sgmc_data.base.image_sizes import centered, height_and_width
from jax_sgmc_data.base.warning import warn
from jax_sgmc_data.sources.files import expand_paths, natural_order
from jax_sgmc_data.sources.legends import Legend
from jax_sgmc_data.sources.reading import Reading
from jax_sgmc_data.sources.source import FIRST_ROWS_FROM_PYTHON, Table, read_once_each
from jax_sgmc_data.sources.stamps import ABSENT, check_stamp, stamp

# Pillow's own list would also take in HDF5, PDF and video files. It needs a plugin for the last
# three, and a photo that cannot be decoded must be an error, not a file that is passed over.
EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp", ".heic", ".heif", ".jxl"),
)
# Beside the names that start with a dot, these are where systems keep copies of a user's files.
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_CHANNELS = {"RGB": (3,), "RGBA": (4,), "L": ()}
# A JPEG is shrunk while it is decoded, but to no less than this many times the final size.
_DRAFT_MARGIN = 2
_PAGE_KIND_TAG, _BITS_TAG, _PHOTOMETRY_TAG, _WHITE_IS_ZERO = 254, 258, 262, 0
_ORIENTATION_TAG = 0x0112


@dataclasses.dataclass(frozen=True)
class Listing:
    """The images that `from_images` reads, in the order of its rows.

    Attributes:
        labels: For each path, the number of its subfolder in `categories`, if it has one.
        other_files: What is passed over because it is no image. Hidden files are not listed.
        unlabelled: The images that are left out because they lie beside the subfolders.
        empty_folders: The subfolders that are no label because they hold no image.
    """

    paths: list[str]
    labels: np.ndarray | None = None
    categories: tuple[str, ...] = ()
    other_files: tuple[str, ...] = ()
    unlabelled: tuple[str, ...] = ()
    empty_folders: tuple[str, ...] = ()


def list_images(folder_or_paths: Any) -> Listing:
    """Finds the images of a folder, a glob or a list. It opens none of them."""
    is_one = isinstance(folder_or_paths, str | os.PathLike)
    if is_one and os.path.isdir(folder := os.path.expanduser(folder_or_paths)):
        return _list_folder(os.path.abspath(folder))
    if hasattr(folder_or_paths, "__array__"):  # A column, whose order pairs it with others.
        folder_or_paths = np.asarray(folder_or_paths).tolist()
    named = expand_paths(folder_or_paths, "from_images")
    paths = list(map(os.path.abspath, named))
    images, others = _sort_out(paths)
    if is_one and named != [folder]:  # A glob.
        if not images:
            raise _no_images(f"the glob {folder}", others)
        return Listing(images, other_files=tuple(others))
    if folders := list(filter(os.path.isdir, others)):
        raise IsADirectoryError(
            f"{folders[0]} is a folder, but a list must name image files. For labels, pass the "
            "folder that holds the subfolders."
        )
    return Listing(paths)


def _list_folder(folder: str) -> Listing:
    files, folders = _contents(folder)
    loose, others = _sort_out(files)
    classes = {}
    for path in sorted(folders):
        classes[os.path.basename(path)], strays = _sort_out(list(_files_under(path, {folder})))
        others += strays
    empty = tuple(name for name, images in classes.items() if not images)
    classes = {name: images for name, images in classes.items() if images}
    paths = [path for images in classes.values() for path in images]
    if not paths:
        if not loose:
            raise _no_images(folder, others)
        return Listing(loose, other_files=tuple(others))
    if len(loose) >= len(paths):
        raise ValueError(
            f"{folder} has {len(loose)} images of its own, and {len(paths)} in the subfolders "
            f"{list(classes)!r:.200}, so it is unclear whether those are labels. Move each image "
            f"into a subfolder, or pass a glob such as {os.path.join(folder, '*')!r}."
        )
    counts = [len(images) for images in classes.values()]
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), counts)
    return Listing(paths, labels, tuple(classes), tuple(others), tuple(loose), empty)


def _contents(folder: str) -> tuple[list[str], list[str]]:
    """The files and the folders in `folder` that are not hidden."""
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_FOLDERS]
    shown.sort(key=lambda entry: natural_order(entry.name))
    return [e.path for e in shown if not e.is_dir()], [e.path for e in shown if e.is_dir()]


def _files_under(folder: str, ancestors: set[str]) -> Iterator[str]:
    """Follows links, except those that lead back to a folder on the way here."""
    if not any(os.path.samefile(folder, ancestor) for ancestor in ancestors):
        files, folders = _contents(folder)
        yield from files
        for inner in folders:
            yield from _files_under(inner, ancestors | {folder})


def _sort_out(paths: list[str]) -> tuple[list[str], list[str]]:
    """The images, and the rest."""
    images = [path for path in paths if path.lower().endswith(EXTENSIONS)]
    return images, [path for path in paths if not path.lower().endswith(EXTENSIONS)]


def _no_images(place: str, others: list[str]) -> ValueError:
    found = f" It has {len(others)} other entries, such as {others[0]}." if others else ""
    return ValueError(
        f"{place} has no images: no name ends in {', '.join(EXTENSIONS)}.{found} For images with "
        "other names, pass a list of their paths."
    )


class Images(Table):
    """The body of `from_images`. Each read decodes its files, on several threads."""

    first_rows = FIRST_ROWS_FROM_PYTHON
    _skips_images = False

    def __init__(self, folder_or_paths: Any, size: Any, mode: str) -> None:
        import_extra("PIL.Image", "images", "from_images")
        self._size, self._mode = height_and_width(size), one_of("mode", mode, *_CHANNELS)
        listing = list_images(folder_or_paths)
        self._paths, self._labels = listing.paths, listing.labels
        self._stamps = np.fromiter(map(stamp, self._paths), np.int64, len(self._paths))
        if len(absent := np.flatnonzero(self._stamps == ABSENT)):
            raise FileNotFoundError(
                f"{self._paths[absent[0]]}: there is no such file or folder, or it is a broken "
                f"link. {len(absent)} of the {len(self._paths)} paths are missing."
            )
        _warn_of_layout(listing)
        self.spec = {"image": jax.ShapeDtypeStruct(self._size + _CHANNELS[mode], np.uint8)}
        if self._labels is not None:
            self.spec["label"] = jax.ShapeDtypeStruct((), np.int32)
            self.legends = {"label": Legend(listing.categories)}

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, indices: np.ndarray) -> PyTree:
        return self.read_as(indices, self.spec, Reading())

    def read_as(self, indices: np.ndarray, spec: PyTree, reading: Reading) -> PyTree:
        rows = {"image": read_once_each(functools.partial(self._images, reading), indices)}
        return narrow_all(
            rows if self._labels is None else rows | {"label": self._labels[indices]}, spec
        )

    def witness(self) -> np.ndarray:
        return self._stamps

    def only(self, fields: Collection[int]) -> Table:
        return self if 0 in fields else replaced(self, _skips_images=True)

    def _images(self, reading: Reading, indices: np.ndarray) -> np.ndarray:
        images = np.zeros((len(indices), *self.spec["image"].shape), np.uint8)
        if self._skips_images:
            return images

        def fill(place: int) -> None:
            images[place] = self._image(int(indices[place]))

        reading.side_by_side(fill, range(len(indices)), self.threads)
        return images

    def _image(self, row: int) -> np.ndarray:
        path = self._paths[row]
        try:
            return _decode(path, self._size, self._mode)
        except Exception as error:  # Pillow's decoders raise errors of many types.
            raise OSError(
                f"{path}, which is row {row}, cannot be read as an image: {error}. Replace or "
                "remove the file. The dataset's check() finds all such rows."
            ) from error
        finally:
            check_stamp(f"row {row}", path, int(self._stamps[row]))


def _warn_of_layout(listing: Listing) -> None:
    if listing.categories and {name.lower() for name in listing.categories} <= _SPLITS:
        warn(
            f"the labels are the subfolders {list(listing.categories)}, which look like splits. To "
            "get the classes within one as labels, name that subfolder."
        )
    if listing.unlabelled:
        warn(
            f"{len(listing.unlabelled)} image(s), such as {listing.unlabelled[0]}, are left out, "
            "because they lie in no subfolder and so have no label."
        )
    if listing.empty_folders:
        warn(
            f"the subfolders {list(listing.empty_folders)!r:.200} hold no images, so they get no "
            "label. If they do in another split, its labels are numbered differently: compare the "
            "categories of both."
        )


class _Turn(NamedTuple):
    """What sets a stored image upright: first swapping its axes, and then reversing some."""

    swap: bool
    flips: tuple[int, ...]


# By the value of EXIF's orientation tag.
_TURNS = {
    2: _Turn(False, (1,)),
    3: _Turn(False, (0, 1)),
    4: _Turn(False, (0,)),
    5: _Turn(True, ()),
    6: _Turn(True, (1,)),
    7: _Turn(True, (0, 1)),
    8: _Turn(True, (0,)),
}


def _decode(path: str, size: tuple[int, ...], mode: str) -> np.ndarray:
    """Scales only the part that is kept, and turns it last, when it is small."""
    pillow = import_extra("PIL.Image", "images", "from_images")
    with pillow.open(path) as image:
        if image.format == "TIFF":
            _check_one_page(image)
            image.load()  # Pillow sets these upright itself, and then drops the tag.
        swap, flips = _TURNS.get(image.getexif().get(_ORIENTATION_TAG), _Turn(False, ()))
        # Pillow puts the width first, so its order is that of the upright axes if they swap.
        step = 1 if swap else -1
        scaled = _covering(image.size[::step], size)
        starts = [centered(side, kept) for side, kept in zip(scaled, size, strict=True)]
        for axis in flips:
            starts[axis] = scaled[axis] - size[axis] - starts[axis]
        scaled, starts, size = scaled[::step], starts[::step], size[::step]
        drafted = image.draft(None, tuple(_DRAFT_MARGIN * side for side in scaled))
        extent = drafted[1][2:] if drafted else image.size
        corners = starts, np.add(starts, size)
        box = [extent[i] * corner[i] / scaled[i] for corner in corners for i in (0, 1)]
        converted = _in_mode(image, mode)
        if scaled == image.size:  # Even at this scale, `resize` would round translucent colours.
            pixels = np.asarray(converted.crop(box))
        else:
            pixels = np.asarray(converted.resize(size, pillow.Resampling.BILINEAR, box))
    return np.flip(pixels.swapaxes(0, 1) if swap else pixels, flips)


def _check_one_page(image: Any) -> None:
    """A TIFF's further pages are data too, unless they are marked as previews."""
    for page in range(1, image.n_frames):
        image.seek(page)
        if not image.tag_v2.get(_PAGE_KIND_TAG, 0) & 1:
            raise ValueError(f"it has {image.n_frames} pages. Save each as a file of its own")
    image.seek(0)


def _covering(shape: tuple[int, ...], size: tuple[int, ...]) -> tuple[int, ...]:
    """The smallest size with the proportions of `shape` that covers `size`."""
    (height, width), (least_height, least_width) = shape, size
    return (
        max(least_height, height * least_width // width),
        max(least_width, width * least_height // height),
    )


def _in_mode(image: Any, mode: str) -> Any:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        # Pillow's own conversion would cut off all above 255, and it heeds neither of these tags.
        tags = getattr(image, "tag_v2", {})
        levels, white = np.asarray(image).astype(np.uint32), 2 ** tags.get(_BITS_TAG, (16,))[0] - 1
        if white == 2**16 - 1 and 0 < levels.max() <= 255:
            raise ValueError(
                f"it has 16 bits, but no value above {levels.max()}, so it would come out black. "
                "Save it with 8 bits, or decode such files yourself for from_indexable"
            )
        levels = white - levels if tags.get(_PHOTOMETRY_TAG) == _WHITE_IS_ZERO else levels
        pixels = ((levels * 255 + white // 2) // white).astype(np.uint8)
        image = import_extra("PIL.Image", "images", "from_images").fromarray(pixels)
    elif image.mode in ("I", "F"):
        raise ValueError(
            "it has signed, 32-bit or floating-point pixels, which have no fixed white. Save it "
            "with 8 or 16 bits, or decode such files yourself for from_indexable"
        )
    elif image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if transparency is dropped in one step.
    return image if image.mode == mode else image.convert(mode)
