"""The recipe's `model.*` and `data.*` settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

import treadle

Share = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Shape:
    """What the weights are made for. The defaults are the `small` preset's."""

    width: int = 64
    heads: int = 2
    hidden: int = 128
    encoder_blocks: int = 4
    decoder_blocks: int = 1
    kernel: int = 5
    lfr_m: int = 9
    lfr_n: int = 8
    bins: int = 32
    dither: float = 1.0
    end_token: bool = True
    """FunASR's `predictor_bias`."""
    tail: float = 0.45


@dataclass(frozen=True)
class Objective:
    """How they are trained."""

    dropout: float = 0.0
    attention_dropout: float = 0.0
    ctc_weight: float = 0.4
    count_weight: float = 1.0
    sampling_ratio: float = 0.4
    label_smoothing: float = 0.1
    per_token: bool = False


class Model(treadle.Section):
    """What is left unset comes from the model that the run starts from, or else is the `small` preset's."""

    funasr: Path | None = None
    """A FunASR model folder to fine-tune: its shape, weights, tokens and CMVN."""
    width: PositiveInt | None = None
    heads: PositiveInt | None = None
    hidden: PositiveInt | None = None
    """The width of the feed-forward layers."""
    encoder_blocks: PositiveInt | None = None
    decoder_blocks: PositiveInt | None = None
    kernel: PositiveInt | None = None
    """Of the FSMN memory."""
    lfr_m: PositiveInt | None = None
    """The 10 ms frames that are stacked into one input."""
    lfr_n: PositiveInt | None = None
    """The frames from one input to the next. By default up to 8, while there are two inputs for each token."""
    bins: Annotated[int, Field(ge=8, le=128, multiple_of=2)] | None = None
    """Of the mel filter bank."""
    dither: NonNegativeFloat | None = None
    """Kaldi's, applied as its mean energy, so features are repeatable."""
    dropout: Share | None = None
    attention_dropout: Share | None = None
    ctc_weight: Share | None = None
    """The CTC loss's share; the decoder's loss has the rest."""
    count_weight: NonNegativeFloat | None = None
    """FunASR's `predictor_weight`."""
    sampling_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The tokens that the decoder may glance at, for each one that it gets wrong."""
    label_smoothing: Share | None = None
    per_token: bool | None = None
    """Whether the decoder's and the count's losses are means over tokens, or else over utterances."""


class Augment(treadle.Section):
    speed: Annotated[float, Field(ge=0, le=0.5)] = 0.12
    """Play up to this much faster or slower, with the pitch following."""
    tempo: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The same again, with the pitch kept."""
    colour: NonNegativeFloat = 0.7
    """The spread of a random gain and a smooth random equaliser, in units of log energy (4.3 dB)."""
    frequency_masks: NonNegativeInt = 2
    frequency_width: Annotated[float, Field(gt=0, le=1)] = 0.18
    """A mask covers less than this share of the bins."""
    time_masks: NonNegativeInt = 2
    time_width: PositiveInt = 10
    """A mask covers fewer 10 ms frames than this, and at most a fifth of the utterance."""


class Data(treadle.Section):
    train: Path | None = None
    """A .jsonl file, a list or folder of them, a wav.scp, or its folder. Without it, speech is generated."""
    val: Path | None = None
    """Of the same kinds. Without it, part of `train` is held out."""
    val_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The share held out, up to 2,000 utterances."""
    train_text: Path | None = None
    """The transcripts of a wav.scp; by default `text` beside it, or `X_text.txt` beside `X_wav.scp`."""
    val_text: Path | None = None
    root: Path | None = None
    """Where relative audio paths start; by default beside the manifest, or else in the working directory."""
    fetch: bool = False
    """Download the audio that a manifest names by an http or https URL."""
    tokens: Literal["auto", "characters", "words"] | Path = "auto"
    """How to derive the vocabulary, or a tokens.txt or tokens.json. `auto` takes words if they are few and common."""
    seg_dict: Path | None = None
    """With a token list: lines of a word and then its pieces."""
    cmvn: Path | None = None
    """An am.mvn file; by default the training set's statistics."""
    max_seconds: Annotated[PositiveFloat, Field(ge=1, le=600)] = 60
    """A longer training or validation file is refused. `predict` cuts its input into pieces of at most this."""
    skip_long: bool = False
    """Leave such files out of training instead, and say how many."""
    splits: PositiveInt = 1
    """Go through the manifests in this many groups, as FunASR's `data_split_num` does."""
    augment: Annotated[Augment | None, BeforeValidator(lambda v: ({} if v else None) if isinstance(v, bool) else v)] = (
        Augment()
    )
    """`false` turns all of it off."""

    @model_validator(mode="after")
    def _consistent(self) -> "Data":
        if self.seg_dict and not isinstance(self.tokens, Path):
            raise ValueError("data.seg_dict needs the token list that goes with it, as data.tokens=FILE")
        return self


class ParaformerSettings(treadle.Settings):
    model: Model = Model()
    data: Data = Data()
