"""The recipe's `model.*` and `data.*` settings."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

import treadle
from treadle.names import comma_list


def _as_text(value: Any) -> Any:
    # YAML reads a column named 2024 as a number.
    return str(value) if isinstance(value, int | float) else value


Name = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[list[Name], BeforeValidator(comma_list)]
Widths = Annotated[list[PositiveInt], BeforeValidator(comma_list)]


class Model(treadle.Section):
    """The network. What is left unset follows from the data."""

    hidden: Widths | None = None
    """Widths of the fully connected hidden layers. With [], a table gets a linear model."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Share of activations dropped in training."""
    members: PositiveInt | None = None
    """Tables: how many networks train side by side, to be averaged."""
    channels: Annotated[Widths, Field(min_length=1)] | None = None
    """Images: channels of each convolution."""


class Data(treadle.Section):
    """What to train on, and how to read it."""

    train: Path | None = None
    """A CSV, TSV or Parquet table, a folder with a subfolder of images per class, an .npz or an IDX file."""
    val: Path | None = None
    """Validation data of the same kind. Without it, part of `train` is held out."""
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The share held out: by default a fifth, up to 50,000 examples. With 0, there is no validation."""
    fold: Annotated[int, Field(ge=0)] = 0
    """Which of the disjoint held-out parts to use: 0 to 4 for a fifth."""
    split_seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the split. It is apart from `seed`, so that runs and their branches hold out the same rows."""

    target: Name | None = None
    """Tables: the column to predict."""
    task: Literal["auto", "classification", "regression"] = "auto"
    """`auto` classifies text, two values, or up to 20 distinct whole numbers; other numbers are regressed."""
    group: Name | None = None
    """Tables: a column, such as a patient's number, whose rows stay on one side of the split."""
    ignore: Names = Field(default_factory=list)
    """Tables: columns to leave out."""
    categorical: Names = Field(default_factory=list)
    """Tables: columns to use as categories, even if they look like numbers or identifiers."""
    numeric: Names = Field(default_factory=list)
    """Tables: columns to use as numbers, even if they look like text or identifiers."""
    missing: Names | None = None
    """Tables: the cells that mean "no value" besides empty ones, in place of NA, N/A, NaN, NULL and so on."""
    decimal: Literal["point", "comma"] | None = None
    """Tables: the decimal mark, for a file whose numbers can all be read with either."""
    date_order: Literal["day_first", "month_first"] | None = None
    """Tables: the order of dates like 01/02/2024, for a file in which no date shows it."""
    exact_labels: bool = False
    """Take labels that differ only in case or a final period (`AA`, `Aa`) for different classes."""

    image_size: Annotated[int, Field(ge=4, le=512)] | None = None
    """Images: the side of the square they are resized to. By default, small images of one size stay as is."""

    @model_validator(mode="after")
    def _check_split(self) -> "Data":
        if self.val is not None and self.train is None:
            raise ValueError("data.val needs data.train.")
        return self


class ClassifierSettings(treadle.Settings):
    """The core's settings, with the recipe's own."""

    model: Model = Model()
    data: Data = Data()


def refuse_unused(settings: ClassifierSettings, used: set[str], data: str) -> None:
    """Refuse a `model.*` or `data.*` key that is set but not in `used`: it would silently do nothing."""
    for section, given, default in (("data", settings.data, Data()), ("model", settings.model, Model())):
        for key, value in given:
            if key not in used and value != getattr(default, key):
                raise treadle.InputError(f"{section}.{key} does not apply to {data}.")


def model_shape(settings: ClassifierSettings, shape: dict[str, Any]) -> dict[str, Any]:
    """The network's arguments: `shape`, with the `model.*` keys that the user set."""
    return shape | settings.model.model_dump(exclude_none=True)
