"""`from_images`, against Pillow used step by step."""

import os
import struct
import threading

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from PIL import Image, ImageOps

import jax_sgmc_data as jsd
from jax_sgmc_data.sources import images
from tests.sources.contract import ROWS, SourceContract

NOISE = np.random.default_rng(0).integers(256, size=(ROWS, 4, 6, 3), dtype=np.uint8)
PHOTO = Image.fromarray(NOISE[:5].reshape(10, 12, 3)).resize((403, 301), Image.Resampling.BICUBIC)


def save(path, image=PHOTO, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def flat(level):
    return Image.new("L", (3, 2), level)


def only(path, size, **options):
    return jsd.from_images([path], size, **options).read([0])["image"][0]


def levels(data):
    return data.read(range(len(data)))["image"][:, 0, 0, 0].tolist()


def step_by_step(path, size, scaled):
    """Upright, scaled to the height and width `scaled`, and cropped."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(upright.resize(scaled[::-1], Image.Resampling.BILINEAR), int)
    top, left = (round((side - kept) / 2) for side, kept in zip(scaled, size, strict=True))
    return pixels[top : top + size[0], left : left + size[1]]


class TestImages(SourceContract):
    expected = {"image": NOISE, "label": np.arange(ROWS, dtype=np.int32) // 25}  # noqa: RUF012

    def make(self, folder):
        for row, pixels in enumerate(NOISE):
            save(folder / "abc"[row // 25] / f"{row}.png", Image.fromarray(pixels))
        return jsd.from_images(folder, (4, 6))


@pytest.mark.parametrize(
    ("size", "scaled"),
    [((30, 30), (30, 40)), ((20, 50), (37, 50)), ((301, 300), (301, 403)), ((400, 9), (400, 535))],
)
def test_an_image_is_scaled_to_cover_the_size_and_then_cropped(tmp_path, size, scaled):
    path = save(tmp_path / "a.png")
    np.testing.assert_allclose(only(path, size), step_by_step(path, size, scaled), atol=1)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["jpg", "png", "tiff", "webp"])
def test_each_orientation_is_set_upright(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    if kind == "tiff" and orientation in (0, 9):
        exif[0x0112] = 1  # libtiff writes no invalid one.
    path = save(tmp_path / f"a.{kind}", PHOTO.resize((44, 30)), exif=exif)
    size, scaled = ((13, 20), (29, 20)) if 5 <= orientation <= 8 else ((16, 20), (16, 23))
    np.testing.assert_allclose(only(path, size), step_by_step(path, size, scaled), atol=2)


@pytest.mark.parametrize(("orientation", "scaled"), [(1, (18, 24)), (3, (18, 24)), (6, (24, 18))])
def test_a_jpeg_that_is_shrunk_while_decoded_stays_faithful(tmp_path, orientation, scaled):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "a.jpg", exif=exif, quality=95)
    error = abs(only(path, 18) - step_by_step(path, (18, 18), scaled))
    assert 0 < error.mean() < 1.5
    assert error.max() <= 8


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize(
    ("stored", "kind"),
    [("1", "png"), ("L", "jpg"), ("LA", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "jpg")],
)
def test_each_mode_is_converted_as_pillow_does(tmp_path, stored, kind, mode):
    image = Image.fromarray(np.dstack([NOISE[0], NOISE[1, ..., 0]]))
    path = save(tmp_path / f"a.{kind}", image.convert(stored))
    with Image.open(path) as image:
        np.testing.assert_array_equal(only(path, (4, 6), mode=mode), image.convert(mode))


@pytest.mark.filterwarnings("error")
def test_a_palette_is_applied_before_scaling(tmp_path):
    image = Image.fromarray(np.uint8([[0, 2], [2, 0]]))
    image.putpalette([200, 0, 0, 0, 255, 0, 0, 0, 100])
    path = save(tmp_path / "a.png", image, transparency=bytes([255, 9, 128]))
    assert only(path, 1).tolist() == [[[100, 0, 50]]]


@pytest.mark.parametrize(("kind", "dtype"), [("png", "<u2"), ("tiff", ">u2"), ("pgm", "<u2")])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, kind, dtype):
    path = save(tmp_path / f"a.{kind}", Image.fromarray(np.array([[0, 300, 32896, 65535]], dtype)))
    assert only(path, (1, 4), mode="L").tolist() == [[0, 1, 128, 255]]
    assert only(path, (1, 4))[0, 2].tolist() == [128] * 3


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_with_no_fixed_white_are_refused(tmp_path, dtype):
    with pytest.raises(OSError, match=r"a\.tif.*no fixed white"):
        only(save(tmp_path / "a.tif", Image.fromarray(np.ones((2, 2), dtype))), 2)


def test_a_folder_as_people_keep_it(tmp_path):
    root = tmp_path / "pets [2]"
    names = ["Zebra/1.PNG", "cat/2.png", "cat/10.Bmp", "cat/indoor/1.tiff", "../elsewhere/1.gif"]
    for level, name in enumerate(names):
        save(root / name, flat(level))
    save(root / "Zebra/2.jpg", flat(9), format="png")
    for hidden in ("cat/._2.png", ".thumbs/1.png", "cat/.old/1.png", "__MACOSX/cat/1.png"):
        save(root / hidden, flat(99))
    for stray in ("labels.csv", "cat/Thumbs.db", "cat/features.h5", ".DS_Store"):
        (root / stray).write_text("no image")
    (root / "dög").symlink_to(tmp_path / "elsewhere")
    (root / "cat/up").symlink_to(root)
    data = jsd.from_images(root, 2)
    assert levels(data) == [0, 9, 1, 2, 3, 4]
    assert data.read(range(6))["label"].tolist() == [0, 0, 1, 1, 1, 2]
    assert data.categories == {"label": ["Zebra", "cat", "dög"]}
    passed_over = sorted(map(os.path.basename, images.list_images(root).other_files))
    assert passed_over == ["Thumbs.db", "features.h5", "labels.csv"]


def test_what_gets_no_label_is_reported(tmp_path):
    for name in ("b/1.png", "b/2.png", "cover.png"):
        save(tmp_path / name, flat(0))
    (tmp_path / "a").mkdir()
    with pytest.warns(UserWarning, match=r"cover\.png, are left out|\['a'\] hold no") as caught:
        data = jsd.from_images(tmp_path, 2)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert (len(data), data.categories) == (2, {"label": ["b"]})
    save(tmp_path / "more.png", flat(0))
    with pytest.raises(ValueError, match="unclear whether those are labels"):
        jsd.from_images(tmp_path, 2)


def test_paths_have_no_label_and_a_list_keeps_its_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [save(tmp_path / f"{level}.png", flat(level)).name for level in (10, 2, 3)]
    (tmp_path / "notes.txt").write_text("no image")
    sorted_ones = [jsd.from_images(x, 2) for x in (".", "*", tmp_path.glob("*.png"))]
    listed = [jsd.from_images(kind(names), 2) for kind in (list, np.array, pd.Series)]
    monkeypatch.chdir("/")
    assert list(map(levels, sorted_ones + listed)) == [[2, 3, 10]] * 3 + [[10, 2, 3]] * 3
    assert {tuple(data.spec) for data in sorted_ones + listed} == {("image",)}


@pytest.mark.parametrize("kind", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_broken_image_is_an_error_with_its_path(tmp_path, kind, kept):
    good, broken = save(tmp_path / f"a.{kind}"), save(tmp_path / f"b.{kind}")
    os.truncate(broken, int(kept * broken.stat().st_size))
    data = jsd.from_images([good, broken], 8)
    assert data.read([0])["image"].any()
    with pytest.raises(OSError, match=rf"b\.{kind}, which is row 1, cannot be read"):
        data.read([0, 1])


def test_a_file_that_changes_is_an_error(tmp_path):
    paths = [save(tmp_path / name) for name in ("a.png", "b.png")]
    data = jsd.from_images(tmp_path, 8)
    save(paths[0], flat(0))
    paths[1].unlink()
    for row, message in enumerate([r"a\.png was modified", r"b\.png was deleted"]):
        with pytest.raises(OSError, match=message):
            data.read([row])


@pytest.mark.parametrize(
    ("paths", "size", "mode", "message"),
    [
        ("a/absent", 2, "RGB", "absent: there is no such file or folder"),
        (["a/1.png", "a/2.png"], 2, "RGB", r"2\.png: there is no such file.*1 of the 2"),
        (["a"], 2, "RGB", "is a folder, but a list must name image files"),
        ("b", 2, "RGB", r"has no images.*such as .*notes\.txt"),
        ("b/*", 2, "RGB", r"glob b/\* has no images"),
        ([], 2, "RGB", "got no files"),
        ("a", 0, "RGB", "size must be at least 1"),
        ("a", (2, 2, 3), "RGB", r"one int or \(height, width\)"),
        ("a", 2, "grey", "mode must be one of"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, monkeypatch, paths, size, mode, message):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a/1.png", flat(0))
    save(tmp_path / "b/notes.txt", flat(0), format="png")
    with pytest.raises((OSError, ValueError), match=message):
        jsd.from_images(paths, size, mode=mode)


def test_files_are_decoded_side_by_side_and_once_each(tmp_path, monkeypatch):
    data = jsd.from_images([save(tmp_path / f"{level}.png", flat(level)) for level in (5, 6)], 2)
    both, opened, original = threading.Barrier(2, timeout=20), [], Image.open

    def open_together(path):
        opened.append(path)
        both.wait()
        return original(path)

    monkeypatch.setattr(images.Images, "threads", 2)
    monkeypatch.setattr(Image, "open", open_together)
    assert data.read([1, 0, 1, 1])["image"][:, 0, 0, 0].tolist() == [6, 5, 6, 6]
    assert len(opened) == 2


def test_splits_that_would_be_labels_get_a_warning(tmp_path):
    for split in ("Train", "val"):
        save(tmp_path / split / "cat" / "a.png", flat(1))
    with pytest.warns(UserWarning, match="look like splits"):
        assert jsd.from_images(tmp_path, 2).categories == {"label": ["Train", "val"]}
    assert jsd.from_images(tmp_path / "val", 2).categories == {"label": ["cat"]}


def test_splitting_by_label_decodes_no_image(tmp_path):
    for name in ("cat/1.png", "cat/2.png", "dog/1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Decoding this would be an error.")
    data = jsd.from_images(tmp_path, 4).shuffle(0)
    mapped = data.map(lambda row: {"x": row["image"] / 255, "label": row["label"] + 1})
    for each, name in ((data, "label"), (mapped, "label"), (jsd.zip(data, data), "1/label")):
        assert sorted(map(len, each.split([0.5, 0.5], 0, groups=name))) == [1, 2]


def test_a_tiff_of_12_bits_has_its_own_white(tmp_path):
    """Pillow writes no such file, so the tag of a 16-bit one is changed. It then has 8 pixels."""
    path = tmp_path / "a.tif"
    PIL.Image.fromarray(np.full((2, 4), 0xFFFF, np.uint16)).save(path)
    bits = struct.pack("<HHIH", 258, 3, 1, 16)
    path.write_bytes(path.read_bytes().replace(bits, struct.pack("<HHIH", 258, 3, 1, 12)))
    assert jsd.from_images([path], 2, mode="L").read([0])["image"].tolist() == [[[255] * 2] * 2]


def test_a_tiff_of_16_bits_whose_white_is_zero(tmp_path):
    path = tmp_path / "a.tif"
    PIL.Image.fromarray(np.uint16([[0, 0xFFFF]])).save(path)
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)
    path.write_bytes(path.read_bytes().replace(black_is_zero, struct.pack("<HHIH", 262, 3, 1, 0)))
    assert jsd.from_images([path], (1, 2), mode="L").read([0])["image"].tolist() == [[[255, 0]]]


def test_further_pages_and_a_mask_in_16_bits_are_refused(tmp_path):
    page = PIL.Image.new("L", (2, 2))
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page, page])
    PIL.Image.fromarray(np.uint16([[0, 126]])).save(tmp_path / "a.png")
    for name, message in {"a.tif": "has 3 pages", "a.png": "no value above 126"}.items():
        with pytest.raises(OSError, match=message):
            jsd.from_images([tmp_path / name], 1).read([0])
