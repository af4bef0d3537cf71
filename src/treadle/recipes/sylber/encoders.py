"""Choosing the encoder. Each maps (batch, samples) and each row's real frames to (batch, time, width)."""

from typing import Any

from torch import nn

from treadle.imports import require
from treadle.recipes.sylber.settings import Model
from treadle.recipes.sylber.small import SmallEncoder


def make_encoder(settings: Model, assets: dict[str, Any] | None) -> tuple[nn.Module, dict[str, Any]]:
    """The encoder, and the assets that rebuild it. Given those, its weights are left for the caller to load."""
    if not (assets["architecture"] if assets else settings.pretrained):
        shape = settings.model_dump(include={"width", "layers"}, exclude_none=True)
        return SmallEncoder(**shape), {"architecture": None}
    require("sylber", "transformers")
    from treadle.recipes.sylber import pretrained

    if assets:
        return pretrained.rebuild(assets["architecture"]), assets
    encoder = pretrained.load_pretrained(settings)
    return encoder, {"architecture": pretrained.describe(encoder)}
