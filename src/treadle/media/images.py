"""Images from folders, `.npz` archives and IDX files, as uint8 (images, channels, height, width)."""

import contextlib
import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from treadle.errors import InputError, brief
from treadle.media.folders import files_below

MAX_BYTES = 16 * 2**30
"""The most that a set of decoded images may take."""

# Pillow would hand some other formats, such as EPS, to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".dcm", ".dng", ".cr2", ".nef"}

_IDX_NAME = re.compile(r"(idx\d-ubyte|\.idx\d?)(\.gz)?$", re.IGNORECASE)
_NPZ_KEYS = (("x{}", "y{}"), ("images{}", "labels{}"), ("{}images", "{}labels"), ("{}x", "{}y"))
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")

Shape = tuple[int, int, int]
"""Channels, height and width."""


def is_array_file(path: Path) -> bool:
    """Whether the name is that of an `.npz` or IDX file."""
    return path.suffix.lower() == ".npz" or bool(_IDX_NAME.search(path.name))


def is_image_file(path: Path) -> bool:
    """Whether the name is that of a single picture."""
    return path.suffix.lower() in SUFFIXES | UNSUPPORTED_SUFFIXES


def list_folder(folder: Path, notes: list[str]) -> list[Path]:
    """The pictures at any depth of a folder, in a fixed order. Other files, unless hidden, get a note."""
    pictures: list[Path] = []
    others: list[Path] = []
    for path in files_below(folder):
        (pictures if is_image_file(path) else others).append(path)
    if not pictures:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))}). Check the path.")
    if others:
        notes.append(f"Left out {len(others):,} files that are not images, such as {others[0]}.")
    return pictures


def measure(files: Sequence[Path]) -> set[Shape]:
    """The distinct shapes of the pictures, upright, from their headers alone."""
    shapes = set()
    for file in files:
        with _opened(file) as image:
            width, height = image.size
            if image.getexif().get(0x0112, 1) in (5, 6, 7, 8):
                width, height = height, width
            shapes.add((1 if image.mode in _GREY_MODES else 3, height, width))
    return shapes


def read_files(files: Sequence[Path], shape: Shape) -> np.ndarray:
    """The pictures turned upright, laid on white where transparent, and stretched to `shape`."""
    pixels = _allocate(len(files), shape)
    for index, file in enumerate(files):
        with _opened(file) as image:
            side = 2 * max(shape[1:])
            image.draft(None, (side, side))  # JPEG decodes much faster at a fraction of its size.
            pixels[index] = _fit(ImageOps.exif_transpose(image), shape)
    return pixels


def reshape(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """Images from an array file, converted just as `read_files` would convert them."""
    if pixels.shape[1:] == shape:
        return pixels
    result = _allocate(len(pixels), shape)
    for index, image in enumerate(pixels):
        result[index] = _fit(Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)), shape)
    return result


def read_arrays(path: Path, splits: Sequence[str], labelled: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The images of an `.npz` or IDX file, and their labels if `labelled`.

    `splits` are the parts of an archive to look for, best first: "train" finds `x_train`, and "" plain `x`.
    """
    try:
        if path.suffix.lower() == ".npz":
            pixels, labels = _read_npz(path, splits, labelled)
        else:
            pixels, labels = _read_idx(path), None
        pixels = _to_bytes(path, _channels_first(path, pixels))
        if labelled and labels is None:
            labels = _read_idx(idx_labels(path))
    except InputError:
        raise
    except (OSError, EOFError, ValueError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read ({brief(error)}). Save or download it again.") from None
    return pixels, None if labels is None else _flat_labels(path, labels, len(pixels))


def idx_labels(images: Path) -> Path:
    """The labels that belong to an IDX file: train-labels-idx1-ubyte for train-images-idx3-ubyte."""
    name = re.sub(r"idx[34]", "idx1", images.name.replace("images", "labels")).removesuffix(".gz")
    for path in (images.with_name(name + ".gz"), images.with_name(name)):
        if path != images and path.is_file():
            return path
    raise InputError(f"{images} has no labels beside it. Put them in {images.with_name(name)}.")


def npz_splits(path: Path) -> set[str]:
    """The named parts of an archive, such as "train" and "test"; none for other files."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        keys = {name.lower().removesuffix(".npy") for name in archive.namelist()}
    return {split for split in ("train", "val", "test") if any(x in keys for x, _ in _npz_names(split))}


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    if file.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{file} is in a format that cannot be read. Convert it to JPEG or PNG.")
    try:
        with Image.open(file, formats=FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image ({brief(error)}). Replace or remove it.") from None


def _check_size(what: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:,.0f} GiB of memory, and the limit is {MAX_BYTES // 2**30}. "
            "Use fewer or smaller images."
        )


def _allocate(count: int, shape: Shape) -> np.ndarray:
    _check_size(f"{count:,} images of {shape[2]}x{shape[1]}", count * math.prod(shape))
    return np.empty((count, *shape), np.uint8)


def _fit(image: Image.Image, shape: Shape) -> np.ndarray:
    channels, height, width = shape
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _read_idx(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise InputError(f"{path} is not an IDX file of unsigned bytes. If it is gzipped, name it *.gz.")
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        size = math.prod(shape)
        _check_size(path, size)
        content = file.read(size + 1)
    if len(content) != size:
        raise InputError(f"{path} does not hold the {size:,} values that its header names. Download it again.")
    return np.frombuffer(content, np.uint8).reshape(shape).copy()


def _npz_names(split: str) -> list[tuple[str, str]]:
    names = []
    for images, labels in _NPZ_KEYS:
        affix = split and (f"{split}_" if images.startswith("{") else f"_{split}")
        names.append((images.format(affix), labels.format(affix)))
    return names if split else [*names, ("arr_0", "arr_1")]


def _read_npz(path: Path, splits: Sequence[str], labelled: bool) -> tuple[np.ndarray, np.ndarray | None]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.lower().removesuffix(".npy"): member for member in archive.infolist()}

        def read(key: str) -> np.ndarray:
            _check_size(path, members[key].file_size)
            try:
                with archive.open(members[key]) as file:
                    return np.lib.format.read_array(file, allow_pickle=False)
            except ValueError as error:
                if "pickle" not in str(error):
                    raise
                raise InputError(
                    f"{path}: {key!r} holds pickled Python objects, which are never loaded. "
                    "Save it as an array of numbers or strings."
                ) from None

        for split in splits:
            for images, labels in _npz_names(split):
                if images in members and (labels in members or not labelled):
                    return read(images), read(labels) if labelled else None
    wanted = "images as 'x' and labels as 'y'" if labelled else "images as 'x'"
    raise InputError(f"{path} holds the arrays {sorted(members)}. Save the {wanted}.")


def _channels_first(path: Path, pixels: np.ndarray) -> np.ndarray:
    if pixels.size and pixels.ndim == 3:
        return pixels[:, None]
    if pixels.size and pixels.ndim == 4 and pixels.shape[3] in (1, 3):
        return pixels.transpose(0, 3, 1, 2)
    if pixels.size and pixels.ndim == 4 and pixels.shape[1] in (1, 3):
        return pixels
    raise InputError(
        f"{path} holds an array of shape {pixels.shape}, not images. Give (images, height, width), "
        "with 1 or 3 channels if any; save rows of features as CSV or Parquet."
    )


def _to_bytes(path: Path, pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "biuf" or not 0 <= pixels.min() <= pixels.max() <= 255:
            raise InputError(f"{path} has pixels outside 0 to 255. Save them as uint8, or as floats from 0 to 1.")
        # Resampling leaves floats a little above 1, and these must not be rounded to black.
        is_fraction = pixels.dtype.kind in "bf" and pixels.max() < 2
        pixels = np.rint(pixels.clip(0, 1) * 255.0 if is_fraction else pixels)
    return np.ascontiguousarray(pixels, np.uint8)


def _flat_labels(path: Path, labels: np.ndarray, count: int) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise InputError(f"{path} has {count:,} images but labels of shape {labels.shape}. Give one for each.")
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise InputError(f"{path} has labels that are not whole numbers. Give each image a class.")
        labels = labels.astype(np.int64)
    return np.char.decode(labels) if labels.dtype.kind == "S" else labels
