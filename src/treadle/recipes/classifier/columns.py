"""Turns a table's columns into the network's inputs, in the same way for training and for prediction."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

import treadle
from treadle.media.delimited import fold
from treadle.media.table import BadCellError, Table, Text
from treadle.recipes.classifier.settings import Data
from treadle.recipes.classifier.words import Vocabulary, loose, tidy

MAX_CATEGORIES = 10_000
MAX_SCORE = 15.0
"""Bound on a scaled number, which only infinities and gross errors reach."""

_DAY = 86_400
_PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|key|index|row|rownumber|unnamed: \d+))$|[a-z](Id|ID)$|^(?i:id)[\W_]")
_QUANTITY = re.compile(r"[-+]?\d[\d.,]*\s*([^\d\s.,]\D{0,11})")

Kind = Literal["number", "date", "text"]


@dataclass(frozen=True)
class Column:
    """A column as read, before anything is fitted: float64 for numbers and dates."""

    name: str
    kind: Kind
    cells: np.ndarray | Text

    def identity(self) -> np.ndarray:
        """Numbers that are equal where the cells are."""
        return self.cells.codes if isinstance(self.cells, Text) else self.cells


@dataclass(frozen=True)
class Feature:
    """What was fitted to one column's training rows. It is stored in checkpoints as JSON."""

    name: str
    kind: Kind
    center: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False
    periods: list[float] = field(default_factory=list)
    """Dates: the cycles, in seconds, over which the training rows vary."""
    categories: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        """How many of the network's real-valued inputs it fills."""
        return 0 if self.kind == "text" else 1 + self.has_gaps + 2 * len(self.periods)


def read(table: Table, name: str, kind: Kind) -> Column:
    """One column, as the given kind."""
    index = table.find(name)
    if kind == "text":
        return Column(name, kind, tidy(table.text(index)))
    return Column(name, kind, table.numbers(index) if kind == "number" else table.dates(index))


def choose(table: Table, data: Data, notes: list[str]) -> list[Column]:
    """The columns to learn from, ordered by name so that their order in the file does not matter."""
    roles: dict[int, str] = {}
    for key in ("target", "group", "ignore", "categorical", "numeric"):
        names = getattr(data, key)
        for name in [names] if isinstance(names, str) else names or []:
            other = roles.setdefault(table.find(name), key)
            if other != key and (other, key) != ("group", "ignore"):
                hint = " (data.task says how to treat the target)" if other == "target" else ""
                raise treadle.InputError(f"{name!r} is in data.{other} and data.{key}. Keep one{hint}.")

    columns = []
    for index, name in sorted(enumerate(table.names), key=lambda item: fold(item[1])):
        role = roles.get(index)
        if role in ("target", "group", "ignore"):
            continue
        if not name:
            notes.append(f"Left out column {index + 1}: it has no name.")
            continue
        try:
            kind = table.kind(index) if role is None else "text" if role == "categorical" else "number"
            column = None if kind == "empty" else read(table, name, kind)
        except BadCellError as error:
            raise treadle.InputError(
                f"{error} Or list its text in data.missing, or the column in data.categorical or data.ignore."
            ) from None
        reason = "it is empty" if column is None else None if role else _why_useless(table, column)
        if column is None or reason:
            notes.append(f"Left out {name!r}: {reason}.")
        else:
            columns.append(column)
    return columns


def fit(column: Column, rows: np.ndarray, *, keep_rare: bool) -> Feature | None:
    """Fit to the training `rows` (a mask). None if the column tells none of them apart."""
    if isinstance(column.cells, Text):
        counts = np.bincount(column.cells.codes[rows] + 1, minlength=len(column.cells.values) + 1)
        # A value seen once can only be memorised, unless there are so few values that each is a fact.
        least = 1 if keep_rare or np.count_nonzero(counts) <= 20 else 2
        common = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        words = ["", *column.cells.values]
        categories = sorted((words[code] for code in common if counts[code] >= least), key=_by_meaning)
        varies = np.count_nonzero(counts) > 1 and categories
        return Feature(column.name, "text", categories=categories) if varies else None

    values = column.cells[rows]
    has_gaps = bool(np.isnan(values).any())
    finite = values[np.isfinite(values)]
    if not len(finite) or (finite.min() == finite.max() and len(finite) == len(values)):
        return None
    low, center, high = np.quantile(finite, [0.01, 0.5, 0.99], method="nearest")
    # Outliers must not squeeze the other values together, but in a sparse column they are all there is.
    scale = (finite.clip(low, high) if low < high else finite).std() or 1.0
    periods = []
    if column.kind == "date":
        periods = [period for period in _PERIODS if np.ptp(finite) >= period and np.ptp(finite % period) > 0]
    return Feature(column.name, column.kind, float(center), float(scale), has_gaps, periods)


def encode(
    features: Sequence[Feature], columns: Iterator[Column], rows: int, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Scaled numbers, (rows, total width) float32, and category indices, (rows, text features) int32.

    Category 0 stands for every value that training saw too rarely or never.
    """
    numbers = np.empty((rows, sum(feature.width for feature in features)), np.float32)
    categories = np.empty((rows, sum(feature.kind == "text" for feature in features)), np.int32)
    number_slots, category_slots = iter(numbers.T), iter(categories.T)
    for feature, column in zip(features, columns, strict=True):
        if isinstance(column.cells, Text):
            cells = Text([*column.cells.values, ""], column.cells.codes)  # Code -1 now picks "".
            indices = Vocabulary(feature.categories).look_up(cells)
            next(category_slots)[:] = indices + 1
            if (unknown := indices < 0).any():
                example = cells.values[cells.codes[unknown.argmax()]]
                notes.append(
                    f"{feature.name!r}: {unknown.sum():,} of {rows:,} rows have a value that was rare or "
                    f"absent in training, such as {example[:40]!r}. It counts as unknown."
                )
        else:
            for values in _expand(feature, column.cells):
                next(number_slots)[:] = values
            if not feature.has_gaps and (gaps := np.isnan(column.cells).sum()):
                notes.append(f"{feature.name!r}: {gaps:,} of {rows:,} rows have no value and get the median.")
    return numbers, categories


def encode_table(features: Sequence[Feature], table: Table, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """`encode` for a table that was not fitted to. Its other columns are not looked at."""
    return encode(features, (read(table, feature.name, feature.kind) for feature in features), table.rows, notes)


def _expand(feature: Feature, values: np.ndarray) -> Iterator[np.ndarray]:
    # Nearly linear within three deviations and logarithmic beyond, so that no outlier swamps a batch.
    with np.errstate(over="ignore"):
        score = 3 * np.arcsinh((values - feature.center) / feature.scale / 3)
    yield np.nan_to_num(score.clip(-MAX_SCORE, MAX_SCORE))
    if feature.has_gaps:
        yield np.isnan(values)
    for period in feature.periods:
        angle = 2 * np.pi * (values % period) / period
        yield np.nan_to_num(np.sin(angle))
        yield np.nan_to_num(np.cos(angle))


def _by_meaning(word: str) -> tuple[str, str]:
    return loose(word), word


def _why_useless(table: Table, column: Column) -> str | None:
    """Identifiers say nothing about new rows, leak the order of a sorted file, and hide duplicate rows."""
    if isinstance(column.cells, Text):
        values = column.cells.values
        if len(values) <= 20:
            return None
        units = {match and match[1] for match in map(_QUANTITY.fullmatch, values[:1000])}
        if len(units) == 1 and None not in units:
            raise treadle.InputError(
                f"{table.path}: column {column.name!r} holds numbers with a unit, such as {values[0]!r}. "
                "Remove the unit, or list the column in data.categorical or data.ignore."
            )
        if 2 * len(values) > np.count_nonzero(column.cells.codes >= 0):
            return "most of its values differ, like names or free text (data.categorical keeps it)"
    elif column.kind == "number" and len(column.cells) > 20:
        numbers, start = column.cells, column.cells[0]
        if start in (0, 1) and np.array_equal(numbers, start + np.arange(len(numbers))):
            return "it numbers the rows (data.numeric keeps it)"
        is_whole = np.array_equal(numbers, numbers.round())
        if is_whole and _ID_NAME.search(column.name) and len(np.unique(numbers)) > 0.95 * len(numbers):
            return "it looks like an identifier (data.numeric keeps it)"
    return None
