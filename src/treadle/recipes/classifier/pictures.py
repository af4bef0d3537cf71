"""The job for images: a folder with a subfolder for each class, an .npz archive or an IDX file."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import TensorDataset

import treadle
from treadle.media import images
from treadle.media.table import Text
from treadle.recipes.classifier import presets, split
from treadle.recipes.classifier.settings import ClassifierSettings, model_shape, refuse_unused
from treadle.recipes.classifier.target import Target, from_labels
from treadle.recipes.classifier.task import make_task
from treadle.recipes.classifier.words import Vocabulary

MAX_NATIVE_SIDE = 64
SMOOTHING = 0.1

_USED = {"train", "val", "val_fraction", "fold", "split_seed", "exact_labels", "image_size"}
_USED |= {"hidden", "dropout", "channels"}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def check_image_settings(settings: ClassifierSettings, assets: dict[str, Any] | None) -> None:
    """Refuse settings that do not suit images, or the stored weights."""
    data = settings.data
    refuse_unused(settings, _USED | ({"task"} if data.task == "classification" else set()), "images. Remove it")
    if assets and data.image_size:
        _, height, width = assets["model"]["shape"]
        if (height, width) != (data.image_size,) * 2:
            raise treadle.InputError(f"These weights are for {width}x{height} images. Remove data.image_size.")


def image_job(settings: ClassifierSettings, path: Path, assets: dict[str, Any] | None) -> treadle.Job:
    """Train on the images at `path`. With `assets`, their size and classes are as those say."""
    data = settings.data
    notes: list[str] = []
    shape = tuple(assets["model"]["shape"]) if assets else None
    pixels, labels, sources = _read(path, ("train", ""), shape, data.image_size, notes)
    target = Target(**assets["target"]) if assets else from_labels(labels, str(path), exact=data.exact_labels)
    y = Vocabulary(target.classes).look_up(labels)
    target.check_known(y, path, notes, training=True)

    val_path = data.val
    if val_path is None and data.val_fraction is None and not data.fold and images.npz_splits(path) > {"train"}:
        val_path = path
        notes.append(f"Validating on the held-out arrays of {path}.")
    val = None
    if val_path is not None:
        val = image_validation(val_path, pixels.shape[1:], target, notes)
    elif (held := split.hold_out(split.image_keys(pixels), y, data, classes=True)).any():
        val = _dataset(pixels[held], y[held])
        pixels, y = pixels[~held], y[~held]

    assets = assets or _fit(pixels, target.with_statistics(y))
    assets = assets | {"model": model_shape(settings, assets["model"])}
    train = _dataset(pixels, y)
    labelling = xxhash.xxh3_64_hexdigest(repr(target.classes).encode() + y.tobytes())  # Folders name the classes.
    train.fingerprint = treadle.fingerprint(*sources) + labelling  # type: ignore[attr-defined]
    _, colours, height, width = pixels.shape
    notes.insert(0, f"{'Grey' if colours == 1 else 'Colour'} images of {width}x{height}: {target.describe()}.")
    defaults = presets.image_training(len(train))
    return treadle.Job(make_task(assets), train, val, defaults=defaults, assets=assets, notes=notes)


def image_validation(path: Path, shape: tuple[int, ...], target: Target, notes: list[str]) -> TensorDataset:
    """Images that were not fitted to: of an archive, its held-out arrays."""
    pixels, labels, _ = _read(path, ("val", "test", ""), shape, None, notes)
    y = Vocabulary(target.classes).look_up(labels)
    target.check_known(y, path, notes, training=False)
    return _dataset(pixels, y)


def _read(
    path: Path, splits: tuple[str, ...], shape: Any, side: int | None, notes: list[str]
) -> tuple[np.ndarray, Text, list[Path]]:
    """The images in `shape`, or in one that suits them, their labels, and the paths that they came from."""
    if images.is_array_file(path) and not path.is_dir():
        pixels, labels = images.read_arrays(path, splits, labelled=True)
        pixels = images.reshape(pixels, shape or _common_shape({pixels.shape[1:]}, side))
        return (pixels, _as_text(labels), [path] if path.suffix.lower() == ".npz" else [path, images.idx_labels(path)])
    if not path.is_dir():
        raise treadle.InputError(f"{path} is one image. Give a folder with a subfolder for each class.")

    files = images.list_folder(path, notes)
    if loose := [file for file in files if file.parent == path]:
        raise treadle.InputError(f"{loose[0]} has no class. Put each image in a subfolder named after its class.")
    text = _as_text([file.relative_to(path).parts[0] for file in files])
    if {name.lower() for name in text.values} <= _SPLIT_NAMES:
        raise treadle.InputError(
            f"{path} holds {', '.join(text.values)}, which are parts of a data set and not classes. "
            "Give those folders as data.train and data.val."
        )
    return images.read_files(files, shape or _common_shape(images.measure(files), side)), text, files


def _as_text(labels: Any) -> Text:
    values, codes = np.unique(labels, return_inverse=True)
    return Text([str(value) for value in values.tolist()], codes)


def _common_shape(shapes: set[Any], side: int | None) -> images.Shape:
    colours, height, width = map(max, zip(*shapes, strict=True))
    if side is None and len({shape[1:] for shape in shapes}) == 1 and max(height, width) <= MAX_NATIVE_SIDE:
        return colours, height, width
    side = side or min(MAX_NATIVE_SIDE, max(height, width))
    return colours, side, side


def _fit(pixels: np.ndarray, target: Target) -> dict[str, Any]:
    sample = pixels[:: max(1, pixels.size // 2**23)]
    shape = {
        "shape": list(pixels.shape[1:]),
        "classes": len(target.classes),
        "mean": sample.mean((0, 2, 3)).tolist(),
        "std": sample.std((0, 2, 3)).clip(min=0.1).tolist(),
    }
    model = shape | presets.image_model(pixels.shape[1:])
    return {"kind": "images", "model": model, "target": asdict(target), "smoothing": SMOOTHING}


def _dataset(pixels: np.ndarray, y: np.ndarray) -> TensorDataset:
    return TensorDataset(torch.from_numpy(pixels), torch.from_numpy(y))
