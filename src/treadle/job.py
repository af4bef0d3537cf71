"""What a `build` function returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.task import Task


@dataclass
class Job:
    """A task with its data."""

    task: Task
    train: Any
    """A map-style dataset."""
    val: Any = None
    """A map-style dataset, or a dict of them by name."""
    collate: Callable[[list[Any]], Any] | None = None
    lengths: Any = None
    """One integer for each training example."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that suit this data. They apply wherever the user gave none."""
    assets: Mapping[str, Any] = field(default_factory=dict)
    """JSON data that the weights need to be of use, such as a vocabulary. Each checkpoint holds it, and
    `build` gets it back whenever its weights will come from another run or stage."""
    notes: Sequence[str] = ()
    """Lines to print when the run, or `treadle eval`, starts."""
