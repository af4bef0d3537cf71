"""Which entries of a folder are data, and in what order people number them."""

import re
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import InputError


def is_hidden(name: str) -> bool:
    """As are the leftovers of a Mac's zip file."""
    return name.startswith(".") or name == "__MACOSX"


def entries(folder: Path) -> list[Path]:
    """Those that are not hidden, by name."""
    try:
        return sorted((path for path in folder.iterdir() if not is_hidden(path.name)), key=lambda path: path.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed ({error.strerror}). Check its permissions.") from None


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """At any depth, by name. Links are followed, unless they point back up."""
    if (real := folder.resolve()) not in above:
        for path in entries(folder):
            yield from files_below(path, above | {real}) if path.is_dir() else [path]


def by_number(path: Path) -> list[str | int]:
    """A key that sorts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name.lower()))]
