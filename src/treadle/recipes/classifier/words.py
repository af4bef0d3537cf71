"""When two spellings are the same category or class."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from treadle.media.table import Text

_WHOLE = re.compile(r"(-?\d+)(\.0+|,00?)")


def canonical(text: str) -> str:
    """Without differences that carry no meaning: Unicode form, spacing, and the tail of 5.0."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text


def loose(text: str) -> str:
    """Also without differences that rarely carry any: letter case and a final period."""
    return canonical(text).casefold().removesuffix(".")


def tidy(text: Text) -> Text:
    """The column with each value in its canonical form."""
    words = [canonical(value) for value in text.values]
    if words == text.values:
        return text
    values = sorted(set(words))
    position = {word: code for code, word in enumerate(values)}
    return Text(values, np.array([*(position[word] for word in words), -1], np.int32)[text.codes])


class Vocabulary:
    """Finds words by their canonical form, or else by their loose form where that names only one."""

    def __init__(self, words: Sequence[str]) -> None:
        self._exact = {canonical(word): index for index, word in enumerate(words)}
        self._loose: dict[str, int] = {}
        for index, key in enumerate(map(loose, words)):
            self._loose[key] = -1 if key in self._loose else index

    def index(self, word: str) -> int:
        """The word's position, or -1."""
        exact = self._exact.get(canonical(word))
        return self._loose.get(loose(word), -1) if exact is None else exact

    def look_up(self, text: Text) -> np.ndarray:
        """Each row's position, or -1. Rows without a value get that of the column's last value."""
        return np.array([self.index(value) for value in text.values], np.int64)[text.codes]
