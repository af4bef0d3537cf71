"""What is predicted: classes under the names that the user gave them, or a number in its own units."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import treadle
from treadle.errors import listed
from treadle.media.table import BadCellError, Table, Text
from treadle.recipes.classifier.settings import Data
from treadle.recipes.classifier.words import Vocabulary, canonical, loose

MAX_AUTO_CLASSES = 20
MAX_CLASSES = 10_000
UNSEEN = -1
"""The index of a class that the model does not have. Such an example counts as wrong."""


@dataclass(frozen=True)
class Target:
    """It is stored in checkpoints as JSON. Without `classes`, the task is regression."""

    classes: list[str] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    """The number that each class stands for, if they are numbers: 5, 5.0 and 5,0 are then one class."""
    majority: int = 0
    mean: float = 0.0
    scale: float = 1.0

    def with_statistics(self, train: np.ndarray) -> "Target":
        """With the constant predictor, and the scale, of these encoded training targets."""
        if self.classes:
            return replace(self, majority=int(np.bincount(train).argmax()))
        return replace(self, mean=float(train.mean()), scale=float(train.std()) or 1.0)

    def describe(self) -> str:
        """For the notes at the start of a run."""
        shown = listed(self.classes, 10)
        return f"{len(self.classes):,} classes ({shown})" if self.classes else "regression"

    def read(self, table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A table's targets, as int64 classes or float64 values, and which rows have one."""
        column = table.find(name)
        if self.classes and not self.values:
            text = table.text(column)
            present = _some(table, column, text.codes >= 0)
            return Vocabulary(self.classes).look_up(text), present
        numbers, present = _numbers(table, column)
        if not self.classes:
            return numbers, present
        nearest = np.searchsorted(self.values, numbers).clip(max=len(self.values) - 1)
        return np.where(np.array(self.values)[nearest] == numbers, nearest, UNSEEN), present

    def check_known(self, classes: np.ndarray, source: Path, notes: list[str], *, training: bool) -> None:
        """Refuse classes that cannot be trained on, and say how many validation examples cannot be right."""
        unseen = int((classes == UNSEEN).sum()) if self.classes else 0
        if unseen and (training or unseen == len(classes)):
            raise treadle.InputError(
                f"{source}: {unseen:,} of {len(classes):,} labels are not among the model's "
                f"{self.describe()}. Name the classes alike, or train a new run on them."
            )
        if unseen:
            notes.append(f"{source}: {unseen:,} examples have a class that training lacks, and count as wrong.")


def from_table(table: Table, name: str, data: Data) -> Target:
    """Decide between classification and regression, and find the classes."""
    column = table.find(name)
    if data.task != "regression" and (data.exact_labels or table.kind(column) != "number"):
        text = table.text(column)
        _some(table, column, text.codes >= 0)
        return from_labels(text, f"{table.path}, column {name!r}", exact=data.exact_labels)

    numbers, present = _numbers(table, column)
    values, first = np.unique(numbers[present], return_index=True)
    is_whole = np.array_equal(values, values.round())
    few = len(values) <= 2 or (is_whole and len(values) <= min(MAX_AUTO_CLASSES, present.sum() / 2))
    if len(values) > 1 and (data.task == "regression" or (data.task == "auto" and not few)):
        return Target()
    _check_count(len(values), int(present.sum()), f"{table.path}, column {name!r}")
    text = table.text(column)
    return Target([text.values[code] for code in text.codes[present][first]], values.tolist())


def from_labels(labels: Text, where: str, *, exact: bool) -> Target:
    """The classes among these labels, each under its most frequent spelling."""
    counts = np.bincount(labels.codes[labels.codes >= 0], minlength=len(labels.values))
    spellings: dict[str, str] = {}
    for code in np.argsort(-counts, kind="stable"):
        spellings.setdefault(canonical(labels.values[code]), labels.values[code])
    _check_count(len(spellings), int(counts.sum()), where)
    seen: dict[str, str] = {}
    for label in spellings.values():
        other = seen.setdefault(loose(label), label)
        if other != label and not exact:
            raise treadle.InputError(
                f"{where} has the labels {other!r} and {label!r}. Spell them alike, "
                "or set data.exact_labels=true if they are different classes."
            )
    return Target([spellings[key] for key in sorted(spellings, key=lambda key: (loose(key), key))])


def _numbers(table: Table, column: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        numbers = table.numbers(column)
    except BadCellError as error:
        raise treadle.InputError(f"{error} If the labels are names, set data.exact_labels=true.") from None
    if (huge := np.abs(numbers) > 1e30).any():
        raise treadle.InputError(f"{table.where(column, int(huge.argmax()))} is too large for a target. Empty it.")
    return numbers, _some(table, column, ~np.isnan(numbers))


def _some(table: Table, column: int, present: np.ndarray) -> np.ndarray:
    if not present.any():
        raise treadle.InputError(f"{table.path}: the target {table.names[column]!r} has no values. Fill it in.")
    return present


def _check_count(classes: int, examples: int, where: str) -> None:
    if classes < 2:
        raise treadle.InputError(f"{where} has only one label, so there is nothing to learn. Add others.")
    if classes > MAX_CLASSES or (classes > MAX_AUTO_CLASSES and 2 * classes > examples):
        raise treadle.InputError(
            f"{where} has {classes:,} different labels in {examples:,} examples. Classification takes up to "
            f"{MAX_CLASSES:,} classes that each recur: check the target, or set data.task=regression."
        )
