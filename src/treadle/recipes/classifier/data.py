"""Picks the job that suits `data.train`, and makes the generated rows that stand in when there is none."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

import treadle
from treadle.errors import suggest
from treadle.media import images
from treadle.recipes.classifier.pictures import check_image_settings, image_job, image_validation
from treadle.recipes.classifier.settings import ClassifierSettings, model_shape, refuse_unused
from treadle.recipes.classifier.tabular import check_table_settings, table_job, table_validation
from treadle.recipes.classifier.target import Target
from treadle.recipes.classifier.task import make_task

GENERATED_TRAIN = 50_000
GENERATED_VAL = 10_000
KINDS = {"generated": "generated rows", "table": "a table", "images": "images"}


def generated_rows(rows: int = GENERATED_TRAIN, features: int = 256, classes: int = 10, seed: int = 0) -> TensorDataset:
    """float32 (rows, features) and int64 labels. Each class is four overlapping Gaussian clusters."""
    generator = torch.Generator().manual_seed(seed)
    centers = torch.randn(4 * classes, features, generator=generator) * 4 / features**0.5
    cluster = torch.randint(len(centers), (rows,), generator=generator)
    return TensorDataset(torch.randn(rows, features, generator=generator).add_(centers[cluster]), cluster % classes)


def kind_of(path: Path) -> str:
    """Whether the path, which must exist, names a "table" or "images"."""
    if not path.exists():
        beside = [other.name for other in path.parent.glob("*")]
        raise treadle.InputError(f"{path} does not exist.{suggest(path.name, beside) or ' Check the path.'}")
    return "images" if path.is_dir() or images.is_array_file(path) or images.is_image_file(path) else "table"


def require_kind(path: Path, kind: str) -> None:
    """Refuse a file that a model for `kind` cannot take."""
    if (found := kind_of(path)) != kind:
        raise treadle.InputError(
            f"{path} is taken for {KINDS[found]}, but the model is for {KINDS[kind]}. "
            "Give data of the kind that it trains on, or train a run with data.train=FILE."
        )


def make_job(settings: ClassifierSettings, assets: dict[str, Any] | None, evaluating: bool) -> treadle.Job:
    """See `build`."""
    data = settings.data
    kind = "generated" if data.train is None else assets["kind"] if assets else kind_of(data.train)
    if settings.batch_size == 1 and kind != "table":
        raise treadle.InputError("This model has BatchNorm, which needs a batch_size of at least 2.")
    if data.train is None:
        if assets and assets["kind"] != "generated":
            raise treadle.InputError(f"These weights are for {KINDS[assets['kind']]}. Give data.train.")
        return _generated_job(settings)
    only_validates = evaluating and data.val is not None
    for path in filter(None, (None if only_validates else data.train, data.val)):
        require_kind(path, kind)
    (check_table_settings if kind == "table" else check_image_settings)(settings, assets)
    if only_validates and assets and data.val:
        return _validation_job(settings, data.val, assets)
    return (table_job if kind == "table" else image_job)(settings, data.train, assets)


def _validation_job(settings: ClassifierSettings, path: Path, assets: dict[str, Any]) -> treadle.Job:
    notes: list[str] = []
    if assets["kind"] == "table":
        val = table_validation(path, settings.data, assets, notes)
    else:
        val = image_validation(path, tuple(assets["model"]["shape"]), Target(**assets["target"]), notes)
    task = make_task(assets | {"model": model_shape(settings, assets["model"])})
    return treadle.Job(task, None, val, assets=assets, notes=notes)


def _generated_job(settings: ClassifierSettings) -> treadle.Job:
    refuse_unused(settings, {"hidden", "dropout"}, "generated rows. Give data.train=FILE, or remove it")
    x, y = generated_rows(GENERATED_TRAIN + GENERATED_VAL).tensors
    train, val = (TensorDataset(x[part], y[part]) for part in (slice(GENERATED_TRAIN), slice(GENERATED_TRAIN, None)))
    target = Target([str(index) for index in range(10)]).with_statistics(train.tensors[1].numpy())
    shape = model_shape(settings, {"hidden": [512, 512], "dropout": 0.2})
    assets = {"kind": "generated", "model": shape, "target": asdict(target)}
    return treadle.Job(
        make_task(assets),
        train,
        val,
        defaults={"batch_size": 256, "epochs": 5, "optimizer": {"name": "adamw", "lr": 1e-3, "weight_decay": 1e-4}},
        assets=assets,
        notes=[f"No data.train given: training on {GENERATED_TRAIN:,} generated rows."],
    )
