"""`key=value` words, in Hydra's grammar wherever a value is valid in it, and as plain text elsewhere."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError


@dataclass(frozen=True)
class Override:
    sign: str
    """`+` or `++` to add, `~` to delete, or empty."""
    key: str
    text: str

    @classmethod
    def parse(cls, word: str) -> "Override":
        match = re.fullmatch(r"(\+\+|\+|~|)([^\s=+~-][^\s=]*)(?:=(.*))?", word, re.DOTALL)
        if not match or (match[3] is None and match[1] != "~"):
            raise InputError(f"'{word}' is not a setting. Write key=value, as in epochs=3 or optimizer.lr=1e-4.")
        return cls(match[1], match[2], match[3] or "")

    def _parsed(self) -> Any:
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        # Hydra reads a backslash as an escape, which would mangle a Windows path.
        if "\\" in self.text and self.text[0] not in "'\"":
            return None
        try:
            return OverridesParser.create().parse_overrides([f"key={self.text}"])[0]
        except HydraException:
            return None

    @property
    def value(self) -> Any:
        parsed = self._parsed()
        return self.text if parsed is None or parsed.is_sweep_override() else parsed.value()

    def choices(self) -> list[str]:
        """The words that this one stands for in a sweep."""
        parsed = self._parsed()
        texts = [self.text]
        if parsed is not None and parsed.is_sweep_override():
            if not parsed.is_discrete_sweep():
                raise InputError(f"{self.key}={self.text}: a sweep takes a list of values or a range().")
            texts = list(parsed.sweep_string_iterator())
        return [f"{self.sign}{self.key}={text}" for text in texts]


def sweep(words: Sequence[str]) -> list[list[str]]:
    """The overrides of each run in a sweep."""
    return [list(run) for run in itertools.product(*(Override.parse(word).choices() for word in words))]
