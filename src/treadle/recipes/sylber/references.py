"""True syllables, for scoring only."""

import json
import math
import re
from pathlib import Path
from typing import Any

import treadle
from treadle.errors import listed
from treadle.media.audio import SUFFIXES
from treadle.media.text import read_text
from treadle.recipes.sylber.frames import FRAME_RATE
from treadle.recipes.sylber.metrics import Syllable

_NAMES = ("file_name", "source", "key")
_NOT_BLANK = re.compile(r"\S")
_SLACK = 0.5
"""The seconds by which an alignment may run past the end of its audio."""


def _entries(path: Path) -> list[tuple[str, Any]]:
    """Each entry with its place, from a list, a dict of entries or one entry after another."""
    text, decoder, values = read_text(path), json.JSONDecoder(), []
    position, line = 0, 1
    while found := _NOT_BLANK.search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise treadle.InputError(f"{path}, line {error.lineno}, is not JSON: {error.msg}. Mend it.") from None
        if isinstance(value, list):
            values += [(f"entry {number}", entry) for number, entry in enumerate(value, 1)]
        elif isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values()):
            values += [(f"entry {key!r}", {"key": key} | entry) for key, entry in value.items()]
        else:
            values.append((f"line {line}", value))
        line += text.count("\n", found.start(), position)
    return values


def _syllable(value: Any) -> Syllable:
    start, end, *label = (value["start"], value["end"], value.get("label")) if isinstance(value, dict) else value
    if isinstance(value, str) or not 0 <= float(start) <= float(end) < math.inf:
        raise ValueError
    return float(start), float(end), "" if not label or label[0] is None else " ".join(str(label[0]).split())


class References:
    """An entry belongs to the recording whose tag its name ends with, or the reverse."""

    def __init__(self, path: Path) -> None:
        self._path = path = path.expanduser()
        self._by_stem: dict[str, list[tuple[list[str], str, list[Syllable]]]] = {}
        for where, entry in _entries(path):
            try:
                name = next(str(entry[key]) for key in _NAMES if key in entry).strip().replace("\\", "/")
                syllables = sorted(map(_syllable, entry["syllables"]))
            except (StopIteration, KeyError, TypeError, ValueError):
                raise treadle.InputError(
                    f"{path}, {where}: give a 'file_name', and 'syllables' as a list of start, end and label, "
                    "with times in seconds and no end before its start."
                ) from None
            parts = (name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name).split("/")[::-1]
            self._by_stem.setdefault(parts[0], []).append((parts, where, syllables))

    def of(self, tag: str, frames: int) -> list[Syllable]:
        parts = tag.split("/")[::-1]
        entries = self._by_stem.get(parts[0], [])
        found = [entry for entry in entries if entry[0] == parts] or [
            entry for entry in entries if all(a == b for a, b in zip(entry[0], parts, strict=False))
        ]
        if not found:
            raise treadle.InputError(
                f"{self._path} has no entry for {tag!r}. Add one, or name only labelled audio in data.val."
            )
        if len(found) > 1:
            places = listed([where for _, where, _ in found])
            raise treadle.InputError(f"{self._path} has several entries for {tag!r} ({places}). Keep one.")
        _, where, syllables = found[0]
        if (last := max((end for _, end, _ in syllables), default=0)) > frames / FRAME_RATE + _SLACK:
            raise treadle.InputError(
                f"{self._path}, {where}: a syllable ends at {last:g}, but {tag!r} lasts {frames / FRAME_RATE:g} "
                "seconds. Give times in seconds."
            )
        return syllables
