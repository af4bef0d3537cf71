"""Model shapes and training settings by the size of the data, for whatever the user leaves unset."""

import math
from collections.abc import Sequence
from typing import Any

LARGE_TABLE = 50_000


def table_model(rows: int, numbers: int) -> dict[str, Any]:
    """A small table needs an ensemble and dropout against noise; a large one needs neither, and speed."""
    waves = 4 if rows >= 1000 and numbers <= 100 else 0
    if rows > LARGE_TABLE:
        return {"hidden": [256, 128], "dropout": 0.0, "members": 1, "waves": waves}
    return {"hidden": [128, 128], "dropout": 0.2, "members": 8 if rows <= 10_000 else 4, "waves": waves}


def table_training(rows: int) -> dict[str, Any]:
    """Batches grow with the table and epochs shrink, so that the time grows far more slowly than the rows."""
    batch_size = min(1024, max(32, 2 ** round(math.log2(2 * rows**0.5))))
    epochs = max(2, min(30, round(30 * (5000 / rows) ** 0.45)), math.ceil(300 * batch_size / rows))
    return _training(batch_size, epochs, lr=3e-3, weight_decay=0.01, schedule="cosine", warmup=0.05)


def image_model(shape: Sequence[int]) -> dict[str, Any]:
    """A convolution for each halving of the image down to 8 pixels or fewer, and at least two."""
    halvings = max(2, math.ceil(math.log2(max(shape[1:]) / 8)))
    channels = [min(128, 16 * 2**index) for index in range(halvings)]
    return {"channels": channels, "hidden": [128], "dropout": 0.3}


def image_training(images: int) -> dict[str, Any]:
    """A few hundred steps at least, and fewer epochs for a large set."""
    batch_size = 128 if images >= 4000 else 32
    epochs = max(4, min(14, round(14 * (12_000 / images) ** 0.5)), math.ceil(300 * batch_size / images))
    return _training(batch_size, epochs, lr=6e-3, weight_decay=0.05, schedule="linear", warmup=0.15)


def _training(
    batch_size: int, epochs: int, *, lr: float, weight_decay: float, schedule: str, warmup: float
) -> dict[str, Any]:
    return {
        "batch_size": batch_size,
        "epochs": epochs,
        "optimizer": {"name": "adamw", "lr": lr, "weight_decay": weight_decay},
        "schedule": {"name": schedule, "warmup": warmup},
        "eval_every": f"{math.ceil(epochs / 5)} epochs",
    }
