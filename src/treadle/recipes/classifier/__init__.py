"""Classification and regression on tables, and classification of images."""

from typing import Any

import treadle
from treadle.recipes.classifier.settings import ClassifierSettings


def build(settings: ClassifierSettings, assets: dict[str, Any] | None, evaluating: bool = False) -> "treadle.Job":
    """The job for `data.train`, or for generated rows without it. Stored `assets` replace all fitting."""
    # Imported late so that a mistake in the settings is reported without waiting for torch.
    from treadle.recipes.classifier.data import make_job

    return make_job(settings, assets, evaluating)
