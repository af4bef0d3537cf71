"""The recipe's `model.*` and `data.*` settings. The defaults are the default preset's."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

import treadle


def _as_sides(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


Box = tuple[PositiveInt, PositiveInt, PositiveInt]
Side = Annotated[int, Field(ge=8, le=2048)]


class Model(treadle.Section):
    """The network, its losses and its score."""

    frames: Annotated[int, Field(ge=2, le=256)] = 8
    """Frames in a clip."""
    patch: Box = (4, 4, 4)
    """Frames, rows and columns of a token."""
    width: PositiveInt = 24
    """Channels of the encoder's first stage. Each further stage doubles them."""
    depths: Annotated[list[PositiveInt], Field(min_length=1)] = Field(default=[1, 1, 1])
    """Blocks in each stage."""
    heads: PositiveInt = 1
    """Attention heads of the first stage. Each further stage doubles them."""
    window: Box = (2, 4, 4)
    """Tokens of an attention window, in time, height and width."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Stochastic depth of the last block."""
    lora_rank: NonNegativeInt = 0
    """Above 0, the encoder is frozen but for updates of this rank to its queries and values."""
    phases: Annotated[int, Field(ge=4)] = 32
    """Classes that the cycle is divided into."""
    phase_hidden: list[PositiveInt] = Field(default=[128])
    """Widths of the phase head's hidden layers."""
    mem_dim: NonNegativeInt = 256
    """Slots of the memory; 0 leaves it out."""
    decoder: list[PositiveInt] = Field(default=[48, 24])
    """Channels of the decoder's hidden layers."""
    background: bool = True
    """Rebuild how a clip differs from the mean training frame, instead of the clip itself."""

    entropy_weight: NonNegativeFloat = 0.0002
    """Weight of the entropy of the memory's addressing."""
    phase_weight: NonNegativeFloat = 0.2
    """Weight of the phase's cross-entropy."""
    motion: Annotated[float, Field(ge=0, le=1)] | None = None
    """Above 0, each pixel's speed is one more channel, with this share of the error. By default, 0.9 for footage
    without a cycle, which has no other check of its timing, and else 0."""

    region: NonNegativeInt = 12
    """A frame's error is that of its worst square of this many pixels a side; with 0, of the whole frame."""
    smoothing: Annotated[int, Field(ge=1, le=1001)] = 9
    """Frames over which the median of that error is taken."""
    period_window: Annotated[int, Field(ge=0, le=10_001)] | None = None
    """Frames of the period check: by default a fifth of the cycle, and at least 5. With 0, there is no check."""
    false_alarms: Annotated[float, Field(ge=0, le=0.5)] = 0.005
    """The share of held-out normal frames that may score above the threshold."""

    @model_validator(mode="after")
    def _check(self) -> "Model":
        if self.width % self.heads:
            raise ValueError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).")
        if self.period_window == 1:
            raise ValueError("model.period_window must be at least 2 frames, or 0 for no period check.")
        return self

    def motion_share(self, periodic: bool) -> float:
        return (0.0 if periodic else 0.9) if self.motion is None else self.motion


class Data(treadle.Section):
    """The footage, and how to read it. With no path, a production line is generated."""

    root: Path | None = None
    """A data set in IPAD's layout: the folder of all devices, or that of one."""
    device: Annotated[str, BeforeValidator(str)] | None = None
    """The machine's folder in `root`, such as S01."""
    train: Path | None = None
    """Normal footage: a video file, a folder of frames, or a folder of either."""
    val: Path | None = None
    """Held-out normal footage, which sets the threshold. Without it, part of the training footage is held out."""
    val_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    """The share held out."""
    test: Path | None = None
    """Footage with faults, to measure the AUC on."""
    labels: Path | None = None
    """Its labels: a folder with an .npy file for each video, or one .npy file for all."""
    size: Annotated[tuple[Side, Side], BeforeValidator(_as_sides)] = (48, 64)
    """The height and width that frames are stretched to."""
    colour: bool | None = None
    """Use colour. By default, if the first training frame has any."""
    period: Literal["auto", "video", "none"] | Annotated[float, Field(ge=4)] = "auto"
    """The cycle's rough length in frames; `video` if each video is one cycle; `none` if nothing repeats."""
    any_rate: bool = False
    """Take videos whose stated frame rate is not that of the first training video."""
    line: NonNegativeInt = 0
    """Seeds the generated line: its machine, its footage and its faults."""

    @model_validator(mode="after")
    def _check(self) -> "Data":
        if self.root and self.train:
            raise ValueError("Give data.root or data.train, not both.")
        if self.device and not self.root:
            raise ValueError("data.device needs data.root, the folder that holds the devices.")
        if self.line and not self.generated:
            raise ValueError("data.line applies only to the generated line. Remove it.")
        if self.test and not self.labels:
            raise ValueError("data.test needs data.labels. To score footage that has none, use treadle predict.")
        return self

    @property
    def generated(self) -> bool:
        return not (self.root or self.train)


class IpadSettings(treadle.Settings):
    """The core's settings, with the recipe's own."""

    model: Model = Model()
    data: Data = Data()

    @model_validator(mode="after")
    def _check_evaluation(self) -> "IpadSettings":
        if self.eval_batches:
            raise ValueError("The scores need every frame in order, so remove eval_batches. Raise eval_every instead.")
        return self
