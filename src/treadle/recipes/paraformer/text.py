"""Transcripts as tokens and back, and the errors between two of them.

A *unit* is a word, or one character of a script that is written without spaces. A token that ends in `@@`
is continued by the next. A given token list may instead mark where words start, with `<space>` or SentencePiece's `▁`.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rapidfuzz.distance import Levenshtein

import treadle
from treadle.media.text import read_lines, read_text

BLANK, START, END = range(3)
SPECIAL = ("<blank>", "<s>", "</s>")
UNKNOWN = "<unk>"
_SPACE, _START = "<space>", "▁"
_UNSPACED = "\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff"
_UNIT = re.compile(f"[{_UNSPACED}]|[^{_UNSPACED}]+")
_INNER_SPACE = re.compile(f"(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])")
_MOST_WORDS = 2000
_REMEMBERED_WORDS = 100_000


def units(text: str) -> list[str]:
    return [unit for word in unicodedata.normalize("NFC", text).split() for unit in _UNIT.findall(word)]


def join(texts: Iterable[str]) -> str:
    """With spaces, where the script has them."""
    return _INNER_SPACE.sub("", " ".join(filter(None, texts)))


def _spelled(unit: str) -> list[str]:
    return [unit] if unit == UNKNOWN else [*(letter + "@@" for letter in unit[:-1]), unit[-1]]


@dataclass
class Vocabulary:
    tokens: list[str]
    pieces: dict[str, str] = field(default_factory=dict)
    """FunASR's `seg_dict`: a word's tokens, with spaces between them."""

    def __post_init__(self) -> None:
        self._ids = {token: index for index, token in enumerate(self.tokens) if index > END}
        self.unknown = self._ids[UNKNOWN]
        self._marks_starts = _SPACE in self._ids or any(token.startswith(_START) for token in self.tokens)
        self._encoded: dict[str, list[int]] = {}

    @classmethod
    def derive(cls, texts: Iterable[str], kind: str) -> "Vocabulary":
        seen = Counter(unit for text in texts for unit in units(text))
        # The share of words that occur once estimates how often a new text has an unknown one.
        closed = len(seen) <= _MOST_WORDS and sum(count == 1 for count in seen.values()) <= 0.01 * seen.total()
        whole = kind == "words" or (kind == "auto" and closed)
        symbols = set(seen) if whole else {token for unit in seen for token in _spelled(unit)}
        return cls([*SPECIAL, *sorted(symbols - {*SPECIAL, UNKNOWN}), UNKNOWN])

    @classmethod
    def read(cls, path: Path, seg_dict: Path | None = None) -> "Vocabulary":
        """A list without FunASR's first three tokens, or without `<unk>`, gets them."""
        tokens = _json_tokens(path) if path.suffix.lower() == ".json" else _listed_tokens(path)
        if twice := [token for token, count in Counter(tokens).items() if count > 1]:
            raise treadle.InputError(f"{path} lists '{twice[0]}' twice. List each token once.")
        if not set(tokens) & set(SPECIAL):
            tokens = [*SPECIAL, *tokens]
        if tuple(tokens[:3]) != SPECIAL or len(tokens) == 3:
            raise treadle.InputError(
                f"{path} must list tokens, and start with {', '.join(SPECIAL)} in that order or have none of those."
            )
        entries = (line.split() for _, line in read_lines(seg_dict)) if seg_dict else ()
        pieces = {word: " ".join(rest) for word, *rest in entries if rest}
        return cls(tokens if UNKNOWN in tokens else [*tokens, UNKNOWN], pieces)

    def tokenize(self, unit: str) -> list[str]:
        """By the `seg_dict`, as a whole word, or letter by letter; in its own case, or else in the list's."""
        forms = (unit, unit.lower(), unit.upper())
        if listed := next(filter(None, map(self.pieces.get, forms)), None):
            return [piece if piece in self._ids else UNKNOWN for piece in listed.split()]
        ways: list[Callable[[str], list[str]]] = [lambda form: [form], _spelled, list]
        options = (way(form) for way in ([self._longest_first] if self._marks_starts else ways) for form in forms)
        return next((tokens for tokens in options if all(token in self._ids for token in tokens)), [UNKNOWN])

    def _longest_first(self, unit: str) -> list[str]:
        rest = unit if _SPACE in self._ids else _START + unit
        tokens = [_SPACE] if _SPACE in self._ids and not re.match(f"[{_UNSPACED}]", unit) else []
        if re.match(f"[{_UNSPACED}]", unit) and rest not in self._ids:
            rest = unit
        while rest:
            tokens.append(next((rest[:end] for end in range(len(rest), 0, -1) if rest[:end] in self._ids), rest))
            rest = rest[len(tokens[-1]) :]
        return tokens

    def as_spelled(self, text: str) -> str:
        """The text as a faultless model gives it: a list of bare letters cannot keep those of a word together."""
        return " ".join(
            unit if self.unknown in (ids := self.encode(unit)) else self.decode(ids) for unit in units(text)
        )

    def encode(self, text: str) -> list[int]:
        ids = []
        for word in text.split():
            if (known := self._encoded.get(word)) is None:
                known = [self._ids[token] for unit in units(word) for token in self.tokenize(unit)]
                if len(self._encoded) < _REMEMBERED_WORDS:
                    self._encoded[word] = known
            ids += known
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        tokens = [self.tokens[index] for index in ids if index > END]
        if self._marks_starts:
            return join(units("".join(tokens).replace(_SPACE, " ").replace(_START, " ")))
        return join(re.sub("@@( |$)", "", " ".join(tokens)).split())


def _json_tokens(path: Path) -> list[str]:
    try:
        tokens = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise treadle.InputError(f"{path}, line {error.lineno}, is not JSON: {error.msg}. Mend it.") from None
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise treadle.InputError(f'{path} must hold a list of tokens, such as ["<blank>", "<s>", "</s>", "a"].')
    return tokens


def _listed_tokens(path: Path) -> list[str]:
    lines = read_lines(path)
    for number, line in lines:
        if len(line.split()) > 1:
            raise treadle.InputError(f"{path}, line {number}: '{line[:80]}' is not one token. Put one on each line.")
    return [unicodedata.normalize("NFC", line) for _, line in lines]


def error_rates(said: Sequence[str], heard: Sequence[str]) -> dict[str, float]:
    """Edits over the reference's length, totalled over the set and without regard to case."""

    def rate(split: Callable[[str], Sequence[str]]) -> float:
        pairs = [(split(one.lower()), split(other.lower())) for one, other in zip(said, heard, strict=True)]
        return sum(Levenshtein.distance(*pair) for pair in pairs) / max(1, sum(len(one) for one, _ in pairs))

    return {"wer": rate(units), "cer": rate(lambda text: "".join(units(text.replace(UNKNOWN, "\ufffd"))))}
