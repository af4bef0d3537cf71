"""Anomalies in videos of repeating machine cycles, after IPAD (Liu et al., 2024)."""

from typing import Any

import treadle
from treadle.imports import require
from treadle.recipes.ipad.settings import IpadSettings


def build(
    settings: IpadSettings,
    assets: dict[str, Any] | None,
    evaluating: bool = False,
    metrics: dict[str, float] | None = None,
) -> "treadle.Job":
    """The job for the footage that `data.*` names, or for a generated production line."""
    require("ipad", "av", "matplotlib")
    # Imported late so that a mistake in the settings is reported without waiting for torch.
    from treadle.recipes.ipad.job import evaluation_job, training_job

    if evaluating and assets:
        return evaluation_job(settings, assets, metrics)
    return training_job(settings, continued=assets is not None)
