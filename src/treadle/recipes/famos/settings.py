"""The recipe's `model.*` and `data.*` settings. The defaults are those of the default preset."""

from pathlib import Path
from typing import Annotated, Any, Literal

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
from treadle.names import comma_list

MAX_STATES = 4
Share = Annotated[float, Field(ge=0, le=1)]
Points = Annotated[int, Field(ge=16, le=100_000)]
Pixels = Annotated[int, Field(ge=16, le=2048)]


class Loss(treadle.Section):
    """The weight of each term. The last two exist only with `model.voting`."""

    segmentation: NonNegativeFloat = 1
    type: NonNegativeFloat = 1
    revolute: NonNegativeFloat = 1
    prismatic: NonNegativeFloat = 1
    span: NonNegativeFloat = 0.2
    moving: NonNegativeFloat = 1
    vote: NonNegativeFloat = 5


class Model(treadle.Section):
    """The network, its loss and its decoding."""

    width: PositiveInt = 64
    layers: PositiveInt = 3
    heads: PositiveInt = 4
    expansion: Annotated[int, Field(ge=1)] = 2
    """The feed-forward networks' and the joint heads' hidden size, in widths. The other two heads have half."""
    octaves: NonNegativeInt = 6
    """Frequencies that encode a position or a normal."""
    encoder: str = "learned"
    """Point features: `learned`, `precomputed`, or the import path of a function that makes a frozen module."""
    features: PositiveInt = 48
    """The size of a point's features."""
    neighbours: Annotated[int, Field(ge=3, le=256)] = 10
    """The points from which a normal is estimated."""
    align: bool = True
    """Turn each object upright, by its normals, before the network sees it."""
    locality: bool = True
    """Let attention prefer near points."""
    voting: bool = True
    """Start the queries at clusters of the points' votes."""
    balance: Share = 0.5
    """A point's weight is its part's size to the power of minus this: 0 weighs points alike, and 1 parts."""
    loss: Loss = Loss()
    min_confidence: Share = 0.4
    """The least mean probability over its points at which a query becomes a part."""

    @model_validator(mode="after")
    def _check_shape(self) -> "Model":
        least = 8 if self.locality else 2
        if self.width % self.heads or self.width < least * self.heads:
            raise ValueError(f"model.width must be a multiple of model.heads, and at least {least} for each head.")
        if self.voting and self.layers < 2:
            raise ValueError("model.voting needs at least 2 layers. Add one, or set model.voting=false.")
        return self


class Source(treadle.Section):
    """A set of the user's objects."""

    path: Path
    """An HDF5 file in the published layout, a URDF file, or a folder with URDF files anywhere below it."""
    weight: PositiveFloat = 1
    """Its share of the steps that are not procedural, relative to the other sets."""
    split: Path | None = None
    """A file that lists the objects to take: HDF5 groups, or URDF files' paths within the folder."""
    states: Path | None = None
    """A JSON file of fixed joint values for validation: object -> joint -> list."""
    up: Literal["y", "z"] | None = None
    """The axis that points up. By default `z`, but `y` for HDF5 files of PartNet-Mobility and ACD."""
    yaw: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """Degrees, anticlockwise from above, that turn the front to -Y. By default 0, but 90 for GRScenes."""


def _by_name(value: Any) -> Any:
    """Lets a path stand for a set, and one set for a mapping of them."""
    if value is None:
        return {}
    if not isinstance(value, dict) or value.keys() & Source.model_fields.keys():
        value = {"own": value}
    return {name: {"path": each} if isinstance(each, str | Path) else each for name, each in value.items()}


def _chances(value: Any) -> Any:
    """One number stands for always that many states."""
    if isinstance(value, int | float):
        return [float(states == value) for states in range(1, MAX_STATES + 1)]
    return comma_list(value)


Sources = Annotated[dict[str, Source], BeforeValidator(_by_name)]
Families = Annotated[list[str], BeforeValidator(comma_list), Field(min_length=1)]


class Data(treadle.Section):
    """The objects, and how they are scanned."""

    train: Sources = Field(default_factory=dict)
    """The user's training objects: a path, one set, or several sets by name."""
    val: Sources = Field(default_factory=dict)
    """The user's validation objects. Without any, validation is on procedural ones."""
    procedural: Share = 0.5
    """With `train`, the share of the steps that take procedural objects."""
    families: Families | None = None
    """The procedural families to train on; by default all."""
    val_families: Families | None = None
    """Those to validate on; by default `families`."""
    states: Annotated[list[NonNegativeFloat], BeforeValidator(_chances)] = Field(default=[0.1, 0.6, 0.2, 0.1])
    """How likely a step is to have 1, 2, 3 and 4 states, or the one number of states that all have."""
    points: Points = 128
    """Tokens for each state in training."""
    cloud: Points = 768
    """The points of each state that the encoder sees."""
    resolution: Pixels = 76
    """The side of the depth image, in pixels."""
    noise: Share = 0.3
    """The share of training objects that get sensor noise."""
    tries: Annotated[int, Field(ge=1, le=100)] = 1
    """The most views of a training state that are tried for one that shows every part."""

    val_objects: PositiveInt = 224
    """Procedural objects in validation."""
    val_seed: NonNegativeInt = 0
    """Seeds the validation objects and their views. It is apart from `seed`, so that runs share them."""
    val_states: Annotated[int, Field(ge=1, le=MAX_STATES)] = 2
    val_points: Points = 512
    """Tokens for each state in validation and prediction."""
    val_resolution: Pixels | None = None
    """By default `resolution`."""
    val_noise: Share = 0
    val_all_states: bool = False
    """Score the points of all states, not only those of the first."""

    @model_validator(mode="after")
    def _check_sizes(self) -> "Data":
        if not 1 <= len(self.states) <= MAX_STATES or not sum(self.states):
            raise ValueError("data.states must be a number from 1 to 4, or up to four weights that are not all 0.")
        if max(self.points, self.val_points) > self.cloud:
            raise ValueError("data.points and data.val_points are taken from data.cloud, so cannot exceed it.")
        return self


class FamosSettings(treadle.Settings):
    """The core's settings, with the recipe's own."""

    model: Model = Model()
    data: Data = Data()

    @model_validator(mode="after")
    def _check_features(self) -> "FamosSettings":
        if self.model.neighbours > self.data.cloud:
            raise ValueError("model.neighbours cannot exceed data.cloud.")
        if self.model.encoder == "precomputed" and (self.data.procedural or not self.data.train):
            raise ValueError(
                "Procedural objects have no precomputed features. Give data.train and set data.procedural=0."
            )
        return self
