"""Speech recognition with Paraformer, in exchange with FunASR."""

from typing import Any

import treadle
from treadle.imports import require
from treadle.recipes.paraformer.settings import ParaformerSettings

require("paraformer", "soundfile", "soxr", "rapidfuzz")


def build(settings: ParaformerSettings, assets: dict[str, Any] | None, evaluating: bool = False) -> "treadle.Job":
    """The job for `data.train`, or for generated speech without it. Stored `assets` replace all fitting."""
    from treadle.recipes.paraformer.job import make_job

    return make_job(settings, assets, evaluating)
