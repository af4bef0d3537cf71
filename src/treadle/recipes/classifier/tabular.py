"""The job for a table: read, split, fit the encoding to the training rows, encode."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

import treadle
from treadle.media.delimited import fold
from treadle.media.notation import MISSING, Notation
from treadle.media.table import Table
from treadle.recipes.classifier import columns, presets, split
from treadle.recipes.classifier.columns import Column, Feature
from treadle.recipes.classifier.settings import ClassifierSettings, Data, Model, model_shape, refuse_unused
from treadle.recipes.classifier.target import Target, from_table
from treadle.recipes.classifier.task import make_task
from treadle.recipes.classifier.words import tidy

_USED = {*Data.model_fields, *Model.model_fields} - {"image_size", "channels"}


def check_table_settings(settings: ClassifierSettings, assets: dict[str, Any] | None) -> None:
    """Refuse settings that do not suit a table, or the stored weights."""
    refuse_unused(settings, _USED, "a table. Remove it")
    if assets and (task := settings.data.task) != "auto":
        target = Target(**assets["target"])
        if (task == "classification") != bool(target.classes):
            raise treadle.InputError(f"These weights are for {target.describe()}. Train a new run for {task}.")


def table_job(settings: ClassifierSettings, path: Path, assets: dict[str, Any] | None) -> treadle.Job:
    """Train on the table at `path`. With `assets`, its columns and classes are encoded as they say."""
    data = settings.data
    target_name = _target_name(data, path)
    notes: list[str] = []
    table = Table(path, [target_name], _notation(data, assets))
    if assets:
        target = Target(**assets["target"])
        read = [columns.read(table, name, kind) for name, kind in assets["columns"]]
    else:
        target = from_table(table, target_name, data)
        read = columns.choose(table, data, notes)
    y, present = _targets(target, table, target_name, notes)
    target.check_known(y[present], path, notes, training=True)
    if not read:
        raise _nothing_to_learn(path, notes)

    held = np.zeros(table.rows, bool)
    keys = _split_keys(table, read, present, data, notes)
    held[present] = split.hold_out(keys, y[present], data, classes=bool(target.classes))
    trained = present & ~held
    if not assets:
        assets = _fit(table, read, trained, target.with_statistics(y[trained]), data, notes)
    assets = assets | {"model": model_shape(settings, assets["model"])}
    target, features = Target(**assets["target"]), stored_features(assets)

    by_name = {column.name: column for column in read}
    inputs = columns.encode(features, (by_name[feature.name] for feature in features), table.rows, notes)
    train = _dataset(inputs, y, trained, target)
    train.fingerprint = treadle.fingerprint(path)  # type: ignore[attr-defined]
    val = _dataset(inputs, y, held, target) if held.any() else None
    if data.val is not None:
        val = table_validation(data.val, data, assets, notes)

    hint = " (data.task changes that)" if data.task == "auto" and (target.values or not target.classes) else ""
    notes.insert(0, f"Predicting {data.target!r} from {len(features):,} columns: {target.describe()}{hint}.")
    defaults = presets.table_training(len(train))
    return treadle.Job(make_task(assets), train, val, defaults=defaults, assets=assets, notes=notes)


def table_validation(path: Path, data: Data, assets: dict[str, Any], notes: list[str]) -> TensorDataset:
    """All rows of a table that was not fitted to."""
    name, target, features = _target_name(data, path), Target(**assets["target"]), stored_features(assets)
    table = Table(path, [name, *(feature.name for feature in features)], _notation(data, assets))
    y, present = _targets(target, table, name, notes)
    target.check_known(y[present], path, notes, training=False)
    return _dataset(columns.encode_table(features, table, notes), y, present, target)


def _target_name(data: Data, path: Path) -> str:
    if data.target is None:
        raise treadle.InputError(f"Say which column of {path} to predict, with data.target=COLUMN.")
    return data.target


def stored_features(assets: dict[str, Any]) -> list[Feature]:
    """The fitted columns, in the order of the network's inputs."""
    return [Feature(**feature) for feature in assets["features"]]


def _notation(data: Data, assets: dict[str, Any] | None) -> Notation:
    if assets and not (data.decimal or data.date_order or data.missing is not None):
        return Notation(**assets["notation"])
    missing = list(MISSING) if data.missing is None else data.missing
    return Notation(missing, data.decimal and {"point": ".", "comma": ","}[data.decimal], data.date_order)


def _targets(target: Target, table: Table, name: str, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    y, present = target.read(table, name)
    if not present.all():
        first = table.where(table.find(name), int(present.argmin()))
        notes.append(f"Left out {(~present).sum():,} rows without a target (see data.missing), first {first}.")
    return y, present


def _split_keys(table: Table, read: list[Column], present: np.ndarray, data: Data, notes: list[str]) -> np.ndarray:
    """For each row that has a target, a key that it shares with the rows it must stay with."""
    alone = np.arange(present.sum())
    if data.val is not None or data.val_fraction == 0:
        return alone
    if data.group is not None:
        codes = tidy(table.text(table.find(data.group))).codes[present]
        return np.where(codes >= 0, codes, -1 - alone)
    keys = split.row_keys(column.identity()[present] for column in read)
    if split.are_few(keys):
        notes.append(f"The rows repeat fewer than {split.FEW_INPUTS} distinct inputs, so they are split one by one.")
        return alone
    return keys


def _fit(
    table: Table, read: list[Column], trained: np.ndarray, target: Target, data: Data, notes: list[str]
) -> dict[str, Any]:
    features = []
    categorical = {fold(name) for name in data.categorical}
    for column in read:
        if feature := columns.fit(column, trained, keep_rare=fold(column.name) in categorical):
            features.append(feature)
        else:
            notes.append(f"Left out {column.name!r}: it does not tell the training rows apart.")
    if not features:
        raise _nothing_to_learn(table.path, notes)
    numbers = sum(feature.width for feature in features)
    shape = {
        "numbers": numbers,
        "categories": [len(feature.categories) for feature in features if feature.kind == "text"],
        "outputs": len(target.classes) or 1,
    }
    return {
        "kind": "table",
        "model": shape | presets.table_model(int(trained.sum()), numbers),
        "target": asdict(target),
        "features": [asdict(feature) for feature in features],
        # The split depends on every column that was read, also on those that were then left out.
        "columns": [[column.name, column.kind] for column in read],
        "notation": asdict(table.learned()),
    }


def _nothing_to_learn(path: Path, notes: list[str]) -> treadle.InputError:
    return treadle.InputError(" ".join([f"{path} has no column to learn from besides the target.", *notes]))


def _dataset(inputs: tuple[np.ndarray, ...], y: np.ndarray, rows: np.ndarray, target: Target) -> TensorDataset:
    y = y[rows] if target.classes else ((y[rows] - target.mean) / target.scale).astype(np.float32)
    return TensorDataset(*(torch.from_numpy(array[rows]) for array in inputs), torch.from_numpy(y))
