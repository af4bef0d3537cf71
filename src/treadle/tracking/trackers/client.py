"""What each tracker's module provides, as a class called `Tracker` that takes a `Start`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

Row = tuple[int, Mapping[str, float]]
"""A step, and some of its values."""


@dataclass(frozen=True)
class Start:
    folder: Path
    """The tracker's own folder, inside the run's."""
    run_id: str
    settings: dict[str, Any]
    step: int
    options: dict[str, Any]
    """The user's keys for the client."""
    tell: Callable[[int, str], None]
    """Logs a line in the trainer, at a level of `logging`."""

    @property
    def run_name(self) -> str:
        return self.folder.parent.name


class Client(Protocol):
    def log(self, rows: list[Row]) -> None: ...

    def rewind(self, step: int) -> None: ...

    def send_code(self, archive: Path) -> None: ...

    def close(self, finished: bool) -> None: ...
