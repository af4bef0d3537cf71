"""Syllable segments and embeddings from raw speech, after Cho et al., "Sylber" (ICLR 2025)."""

from typing import Any

import treadle
from treadle.imports import require
from treadle.recipes.sylber.settings import SylberSettings


def build(settings: SylberSettings, assets: dict[str, Any] | None, evaluating: bool = False) -> "treadle.Job":
    """One stage's job. With `assets`, the weights come from a run, so nothing is downloaded or fitted."""
    require("sylber", "soundfile", "soxr", "scipy")
    # Imported late so that a mistake in the settings is reported without waiting for torch.
    from treadle.recipes.sylber.job import make_job

    return make_job(settings, assets, evaluating)
