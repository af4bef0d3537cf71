"""The scans that `predict` takes: `reconstruction.npz`, or one PLY file for each state."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from trimesh.exchange.ply import load_ply

import treadle
from treadle.errors import brief
from treadle.media.folders import by_number
from treadle.recipes.famos.settings import MAX_STATES

ARCHIVE = "reconstruction.npz"
FEWEST = 16
MOST = 50_000_000


class Clouds(NamedTuple):
    states: list[np.ndarray]
    """(P, 3) float64 each."""
    features: list[np.ndarray] | None
    files: list[Path]


def _numbers(array: np.ndarray, what: str, columns: int) -> np.ndarray:
    if array.ndim != 2 or array.shape[1] != columns or array.dtype.kind not in "iuf":
        raise treadle.InputError(
            f"{what} must be numbers in {columns} columns, not {array.dtype} of shape {array.shape}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(array).all(1))):
        raise treadle.InputError(
            f"{what}: {len(bad):,} of {len(array):,} rows are NaN or infinite, first row {bad[0]}, counting from 0. "
            "Remove those points."
        )
    return array


def _state(points: np.ndarray, what: str) -> np.ndarray:
    if not FEWEST <= len(points) <= MOST:
        size = f"has {len(points):,} points" if len(points) else "is empty"
        raise treadle.InputError(f"{what} {size}, but a state needs {FEWEST} to {MOST:,} points.")
    if (points == points[0]).all():
        raise treadle.InputError(f"{what} has all its points in one place. Export the scan again.")
    return points.astype(float)


def _check_count(count: int, source: Path) -> None:
    if count > MAX_STATES:
        raise treadle.InputError(
            f"{source} holds {count} states, but the model takes 1 to {MAX_STATES}. Leave some out."
        )


def _read_archive(path: Path, features: int | None) -> Clouds:
    keys = ["points", "state_offsets", *(["features"] if features else [])]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {key: np.asarray(archive[key]) for key in keys if key in archive}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise treadle.InputError(f"Cannot read {path} ({brief(error)}). Save plain arrays with numpy.savez.") from None
    if missing := [key for key in keys if key not in arrays]:
        raise treadle.InputError(f"{path} lacks the array '{missing[0]}'. It needs {', '.join(keys)}.")
    if not arrays["points"].size:
        raise treadle.InputError(f"{path}: 'points' is empty. Export the scans again.")
    points, offsets = _numbers(arrays["points"], f"{path}, 'points'", 3), arrays["state_offsets"]
    whole = (
        offsets.ndim == 1 and len(offsets) > 1 and offsets.dtype.kind in "iuf" and (offsets.round() == offsets).all()
    )
    if not whole or offsets[0] != 0 or offsets[-1] != len(points) or (offsets[1:] < offsets[:-1]).any():
        raise treadle.InputError(
            f"{path}: 'state_offsets' is {np.array2string(offsets, threshold=8)}, but must be whole numbers that "
            f"rise from 0 to {len(points)}, the number of points: one more of them than there are states."
        )
    _check_count(len(offsets) - 1, path)
    cuts = offsets[1:-1].astype(int)
    states = [_state(state, f"{path}: state {number}") for number, state in enumerate(np.split(points, cuts), 1)]
    if not features:
        return Clouds(states, None, [path])
    if len(own := _numbers(arrays["features"], f"{path}, 'features'", features)) != len(points):
        raise treadle.InputError(
            f"{path} has {len(own):,} rows of 'features' for {len(points):,} points. Give one each."
        )
    return Clouds(states, np.split(own.astype(np.float32), cuts), [path])


def _read_ply(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            loaded = load_ply(file, fix_texture=False, skip_materials=True)
        points = np.asarray(loaded.get("vertices", np.empty((0, 3))), float)
        declared = loaded["metadata"]["_ply_raw"]["vertex"]["length"] if len(points) else 0
    except Exception as error:  # trimesh raises whatever a damaged file happens to cause.
        raise treadle.InputError(
            f"Cannot read {path} as a PLY file with x, y and z ({brief(error)}). Export it again."
        ) from None
    if len(points) != declared:
        raise treadle.InputError(f"{path} is cut short: it has {len(points):,} of {declared:,} points. Copy it again.")
    return _state(_numbers(points, str(path), 3), str(path))


def read_clouds(source: Path, features: int | None = None) -> Clouds:
    """From an .npz or .ply file, or a folder of either. `features` is the size of precomputed ones to read too."""
    if not source.exists():
        raise treadle.InputError(f"{source} does not exist. Check the path.")
    if (source / ARCHIVE).is_file() or (source.is_file() and source.suffix.lower() == ".npz"):
        return _read_archive(source / ARCHIVE if source.is_dir() else source, features)
    found = sorted(source.glob("[!.]*"), key=by_number) if source.is_dir() else [source]
    if not (files := [file for file in found if file.suffix.lower() == ".ply"]):
        raise treadle.InputError(f"{source} is not, and does not hold, {ARCHIVE} or a PLY file for each state.")
    if features:
        raise treadle.InputError(
            f"This model needs precomputed features. Give {ARCHIVE} with 'features', not {source}."
        )
    _check_count(len(files), source)
    return Clouds([_read_ply(file) for file in files], None, files)
