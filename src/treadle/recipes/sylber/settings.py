"""The recipe's `model.*` and `data.*` settings."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

import treadle


def _weighted(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [entry if isinstance(entry, list | tuple) else (1, entry) for entry in value]


Share = Annotated[float, Field(ge=0, le=1)]
Folders = Path | Annotated[list[Path], Field(min_length=1)]
Manifests = Annotated[list[tuple[PositiveFloat, Path]], Field(min_length=1)]
Sources = Annotated[Path | Manifests, BeforeValidator(_weighted)]


class Model(treadle.Section):
    """The encoder, its teacher and the segmenter's thresholds."""

    encoder: str | None = None
    """A HuBERT or wav2vec2 model of transformers, by name or folder. Unset: the small encoder."""
    weights: str | None = None
    """A file in the layout of `sylber.ckpt`, for `encoder`'s architecture or else HuBERT-base's."""
    layers: Annotated[int, Field(ge=1, le=96)] | None = None
    """How many of the encoder's layers to keep; by default all. The small encoder has 6."""
    width: Annotated[int, Field(ge=8, le=4096)] | None = None
    """The small encoder's channels; by default 64."""

    own_segments: bool = False
    """Stage 2: train on the segments that the teacher finds in each batch."""
    teacher_decay: Share = 1.0
    """The share of the teacher that each step keeps. With 1, it is frozen within a stage."""
    norm_threshold: PositiveFloat | None = None
    """Frames of at least this norm are speech. Unset: fitted, and adapted in training."""
    norm_decay: Share = 0.98
    """The share of the norms' statistics that each step keeps."""
    merge_threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Frames of at least this cosine merge. Unset: fitted to give as many segments as the first ones."""
    merge_spread: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Stage 2 draws each step's merge threshold from up to this share of the way to 1."""

    tokens: Annotated[int, Field(ge=2, le=65536)] | None = None
    """Prediction: cluster the input's embeddings into this many tokens."""
    codebook: Path | None = None
    """Prediction: take the tokens from the `codebook.npy` of an earlier prediction."""

    @property
    def pretrained(self) -> bool:
        return self.encoder is not None or self.weights is not None

    @model_validator(mode="after")
    def _check(self) -> "Model":
        if self.pretrained and self.width is not None:
            raise ValueError("model.width is the small encoder's, so leave it out with model.encoder or model.weights")
        if self.tokens and self.codebook:
            raise ValueError("give either model.tokens, to fit a codebook, or model.codebook")
        return self


class Data(treadle.Section):
    """The speech, its first segments, the noise, and the syllables to score against."""

    train: Sources | None = None
    """A folder of audio, a manifest of tags, or a list of [weight, manifest or folder]. Unset: generated audio."""
    val: Sources | None = None
    """The same, with weights ignored. Unset: a twentieth of `train` is held out."""
    audio: Folders | None = None
    """Where the tags' audio lies: one folder, or one for each manifest. Unset: beside the manifest."""
    val_audio: Folders | None = None
    """The same for `val`, if it differs."""
    segments: Path | None = None
    """A folder of `<tag>.npy` with stage 1's segments. Unset: they are found from the envelope."""
    crop: Annotated[float, Field(ge=0.2, le=30)] = 5.0
    """The most seconds that a training example has."""

    noise: Path | None = None
    """A folder of noise recordings. Unset: generated noise."""
    mix_prob: Share = 0.2
    """The share of examples that the student hears with something added."""
    utterance_share: Share = 0.25
    """The share of those that get another utterance instead of noise."""

    syllables: Path | None = None
    """A JSON or JSON-lines file with the true syllables of the validation audio. Training never reads them."""
    offset: Annotated[float, Field(ge=-0.2, le=0.2)] | None = None
    """Seconds added to the true boundaries. Unset: the best by R-value."""
    clusters: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The clusters for purity. Unset: one for each 10 segments, up to 256."""

    @model_validator(mode="after")
    def _check(self) -> "Data":
        for key in ("audio", "segments") if self.train is None else ():
            if getattr(self, key) is not None:
                raise ValueError(f"data.{key} needs data.train")
        if self.val is None and self.val_audio is not None:
            raise ValueError("data.val_audio needs data.val")
        if self.syllables is not None and self.train is None and self.val is None:
            raise ValueError("data.syllables needs data.val or data.train")
        return self


class SylberSettings(treadle.Settings):
    """The core's settings, with the recipe's own."""

    model: Model = Model()
    data: Data = Data()
