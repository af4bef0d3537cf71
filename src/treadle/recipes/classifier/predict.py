"""Predictions from a run folder: one output row for each row or image of the input, in its order."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import treadle
from treadle.media import images
from treadle.media.export import check_destination, write_table
from treadle.media.notation import Notation
from treadle.media.table import Table, Text
from treadle.recipes.classifier.columns import encode_table
from treadle.recipes.classifier.data import require_kind
from treadle.recipes.classifier.tabular import stored_features
from treadle.recipes.classifier.target import Target
from treadle.recipes.classifier.task import make_task

ROWS_PER_PASS = 2048
PIXELS_PER_PASS = 2**18

Batches = Iterator[list[np.ndarray]]


def predict(run: treadle.Run, source: Path, output: Path | None) -> None:
    """Write `prediction`, with its `probability` for classes and, first, the `file` for image files."""
    assets = run.assets
    require_kind(source, assets["kind"])
    check_destination(output, source)
    notes: list[str] = []
    columns: dict[str, np.ndarray | Text] = {}
    if assets["kind"] == "table":
        batches = _table_batches(source, assets, notes)
    else:
        files = _image_files(source, notes)
        batches = _image_batches(source, files, tuple(assets["model"]["shape"]))
        if files:
            names = [file.name if file == source else file.relative_to(source).as_posix() for file in files]
            printable = [name.encode(errors="replace").decode() for name in names]
            columns["file"] = Text(printable, np.arange(len(files)))

    task, target = make_task(assets).eval(), Target(**assets["target"])
    task.load_state_dict(run.weights())
    with torch.inference_mode():
        results = (task.predict(*map(torch.from_numpy, batch)) for batch in batches)
        if target.classes:
            scores, classes = map(torch.cat, zip(*(result.max(1) for result in results), strict=True))
            columns["prediction"] = Text(target.classes, classes.numpy())
            columns["probability"] = scores.double().exp().numpy().round(4)
        else:
            values = torch.cat(list(results)).double().numpy() * target.scale + target.mean
            # The network has some seven digits of the target's spread. More would be noise.
            columns["prediction"] = values.round(6 - math.floor(math.log10(target.scale)))
    for note in notes:
        print(note, file=sys.stderr)
    write_table(columns, output)


def _table_batches(source: Path, assets: dict[str, Any], notes: list[str]) -> Batches:
    features = stored_features(assets)
    table = Table(source, [feature.name for feature in features], Notation(**assets["notation"]))
    inputs = encode_table(features, table, notes)
    for start in range(0, table.rows, ROWS_PER_PASS):
        yield [array[start : start + ROWS_PER_PASS] for array in inputs]


def _image_files(source: Path, notes: list[str]) -> list[Path]:
    if not source.is_dir():
        return [] if images.is_array_file(source) else [source]
    return images.list_folder(source, notes)


def _image_batches(source: Path, files: list[Path], shape: images.Shape) -> Batches:
    count = max(1, PIXELS_PER_PASS // (shape[1] * shape[2]))
    if files:
        for start in range(0, len(files), count):
            yield [images.read_files(files[start : start + count], shape)]
    else:
        pixels, _ = images.read_arrays(source, ("", "test", "val", "train"), labelled=False)
        for start in range(0, len(pixels), count):
            yield [images.reshape(pixels[start : start + count], shape)]
