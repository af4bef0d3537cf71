"""Which entries of a folder are data, and in what order people number them."""

import re
from pathlib import Path


def is_hidden(name: str) -> bool:
    """As are the leftovers of a Mac's zip file."""
    return name.startswith(".") or name == "__MACOSX"


def by_number(path: Path) -> list[str | int]:
    """A key that sorts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name.lower()))]
