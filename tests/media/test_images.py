import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from treadle.errors import InputError
from treadle.media import images

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 5), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 1], np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def read(name, splits=("train", "")):
    return images.read_arrays(Path(name), splits, labelled=True)


def test_idx_finds_its_labels():
    Path("a-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    with pytest.raises(InputError, match="a-labels-idx1-ubyte"):
        read("a-images-idx3-ubyte.gz")
    Path("a-labels-idx1-ubyte").write_bytes(idx(LABELS))
    pixels, labels = read("a-images-idx3-ubyte.gz")
    np.testing.assert_array_equal(pixels[:, 0], PIXELS)
    np.testing.assert_array_equal(labels, LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx(PIXELS)[:-1], "does not hold the 120 values"),
        (b"<html>", "not an IDX file"),
        (idx(LABELS), "not images"),
        (bytes([0, 0, 8, 3]) + b"\x01" * 12, "the limit is"),
    ],
    ids=range(4),
)
def test_a_broken_idx_file_is_refused(content, message):
    Path("images-idx3-ubyte").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read("images-idx3-ubyte")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"images": PIXELS[..., None] / 255, "labels": LABELS[:, None]},
        {"X_train": PIXELS[:, None].astype(np.float32), "y_train": np.eye(3)[LABELS]},
        {"train_images": PIXELS.astype(int), "train_labels": LABELS.astype(float)},
    ],
)
def test_npz_layouts_agree(arrays):
    np.savez("a.npz", **arrays)
    pixels, labels = read("a.npz")
    np.testing.assert_array_equal(pixels[:, 0], PIXELS)
    assert labels.tolist() == [0, 1, 2, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": LABELS.astype(object)}, "pickled"),
        ({"x": PIXELS, "y": LABELS[:3]}, "4 images but labels of shape"),
        ({"x": PIXELS - 128.0, "y": LABELS}, "outside 0 to 255"),
        ({"x": PIXELS, "y": LABELS / 2}, "not whole numbers"),
        ({"pictures": PIXELS}, "labels as 'y'"),
    ],
)
def test_a_bad_npz_is_refused(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read("a.npz")


def test_modes_and_rotation_give_the_same_pixels():
    grey = Image.fromarray(PIXELS[0])
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    grey.convert("RGB").save("colour.BMP")
    grey.convert("P").save("palette.gif")
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(np.dstack([0 * PIXELS[0], 255 - PIXELS[0]])).save("ink.png")
    files = images.list_folder(Path(), [])
    assert {shape[1:] for shape in images.measure(files)} == {(6, 5)}
    np.testing.assert_array_equal(images.read_files(files, (1, 6, 5))[:, 0], [PIXELS[0]] * 5)


def test_stray_files_are_noted_and_broken_images_refused():
    for name in ("notes.txt", "._cat.png", "cat.png"):
        Path(name).write_text("not an image")
    Path("loop").symlink_to(".")
    notes = []
    assert images.list_folder(Path(), notes) == [Path("cat.png")]
    assert notes == ["Left out 1 files that are not images, such as notes.txt."]
    with pytest.raises(InputError, match=r"cat\.png cannot be read"):
        images.read_files([Path("cat.png")], (1, 4, 4))
