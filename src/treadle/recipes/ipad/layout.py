"""Where the footage and its labels lie: IPAD's layout, or the paths that the settings name."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from treadle.errors import InputError, brief, suggest
from treadle.media.frames import Footage
from treadle.recipes.ipad.settings import Data


def training_path(data: Data) -> Path | None:
    return _machine(data.root, data.device) / "training/frames" if data.root else data.train


def test_paths(data: Data) -> tuple[Path, Path] | None:
    """The test footage and its labels. `data.test` and `data.labels` replace those of `data.root`."""
    test, labels = data.test, data.labels
    if data.root and not test and ((machine := _machine(data.root, data.device)) / "testing/frames").is_dir():
        test = machine / "testing/frames"
        joined, above = f"frame_labels_{machine.resolve().name}.npy", machine.resolve().parent
        places = [machine / "test_label", machine / "testing/labels"]
        places += [folder / joined for folder in (machine, above, above / "data", above.parent / "data")]
        if not (labels := labels or next(filter(Path.exists, places), None)):
            raise InputError(
                f"{test} has no labels: there is no {places[0]} or {above / joined}. Name them with data.labels, "
                f"or train without a test by giving data.train={training_path(data)} in place of data.root."
            )
    if labels and not test:
        raise InputError("data.labels needs data.test, the footage that they describe.")
    return (test, labels) if test and labels else None


def _machine(root: Path, device: str | None) -> Path:
    if not root.is_dir():
        raise InputError(f"data.root: {root} is not a folder. Check the path.")
    machine = root / device if device else root
    if (machine / "training/frames").is_dir():
        return machine
    if devices := sorted(path.parent.parent.name for path in root.glob("*/training/frames")):
        problem = f"has no device {device}.{suggest(device, devices)}" if device else "holds several machines' folders."
        raise InputError(f"{root} {problem} Set data.device to one of {', '.join(devices)}.")
    raise InputError(
        f"There is no folder {machine / 'training/frames'}. For footage in another layout, use data.train."
    )


def read_labels(path: Path, videos: Sequence[Footage], lengths: Sequence[int], notes: list[str]) -> list[np.ndarray]:
    """For each video, whether each frame is faulty. `path` is a folder of a file for each, or one file for all."""
    if not path.is_dir():
        if (order := [video.path for video in videos]) != sorted(order):
            raise InputError(
                f"{path} joins the labels of all videos, but their names sort differently as text and as numbers. "
                "Pad the names with zeros, or give a folder with a label file for each video."
            )
        return np.split(_read(path, sum(lengths), "the test footage", notes), np.cumsum(lengths)[:-1])
    files = _by_key([(file.stem, file) for file in sorted(path.glob("[!.]*.npy"))])
    wanted = _by_key([(video.name, video.path) for video in videos])
    if unlabelled := [video for key, video in wanted.items() if key not in files]:
        raise InputError(f"{path} has no labels for {unlabelled[0]}. Add an .npy file of that name or number.")
    if spare := [file for key, file in files.items() if key not in wanted]:
        notes.append(f"Left out {len(spare)} label files that have no video, such as {spare[0]}.")
    return [_read(files[key], n, video, notes) for (key, video), n in zip(wanted.items(), lengths, strict=True)]


def _by_key(named: Sequence[tuple[str, Path]]) -> dict[str | int, Path]:
    """The published videos are named like 01, and their labels like 001."""
    paths: dict[str | int, Path] = {}
    for name, path in named:
        if (first := paths.setdefault(int(name) if name.isdecimal() else name, path)) != path:
            raise InputError(f"{first} and {path} cannot be told apart when videos are paired with labels. Rename one.")
    return paths


def _read(path: Path, frames: int, what: object, notes: list[str]) -> np.ndarray:
    try:
        labels = np.lib.format.open_memmap(path, "r").squeeze()  # Mapping never unpickles.
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as labels ({brief(error)}). Save a 0 or 1 for each frame with numpy.save."
        ) from None
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {labels.dtype} of shape {labels.shape}. Save a 0 or 1 for each frame.")
    counts = f"{path} has {len(labels):,} labels, and {what} has {frames:,} frames."
    if abs(len(labels) - frames) > 1:
        raise InputError(f"{counts} Give one label for each frame.")
    if len(odd := np.flatnonzero(~np.isin(labels, (0, 1)))):
        raise InputError(f"{path} has the label {labels[odd[0]]} at frame {odd[0]}. Use 0 for normal and 1 for faulty.")
    if len(labels) != frames:  # As in three of the published files.
        notes.append(f"{counts} The last label is {'repeated' if len(labels) < frames else 'left out'}.")
    return np.append(labels, labels[-1])[:frames] == 1
