"""The ways people write numbers and dates, as SQL expressions over a column of text."""

from dataclasses import dataclass, field

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", r"\N")
"""Cells that mean "no value" in any column."""

_EXPONENT = r"([eE][+-]?\d\d?)?"
PLAIN_NUMBER = r"-?\d+(\.\d+)?" + _EXPONENT

# These can be real categories, so they mean "no value" only among numbers and dates.
_PLACEHOLDER = r"(?i)n\.?/?a\.?|-?nan|nat|null|none|nil|missing|\?|\.|\p{Pd}+|#[a-z/0]+[!?]?"
_FULL_WIDTH = "".join(chr(0xFF00 + ord(char) - 0x20) for char in "0123456789.,+-")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%y", "%d-%b-%Y")


@dataclass(frozen=True)
class Notation:
    """What settles the cells that a file leaves ambiguous. The file's own evidence comes first."""

    missing: list[str] = field(default_factory=lambda: list(MISSING))
    decimal: str | None = None
    """The decimal mark, "." or ",": is 1,234 about one or about a thousand?"""
    date_order: str | None = None
    """Either "day_first" or "month_first": is 01/02/2024 in February or in January?"""
    separator: str | None = None
    """If set, `decimal` was learned from a file with this separator, and says nothing about other files."""


def is_placeholder(text: str) -> str:
    """Whether the cell stands in for a number or date: a dash, a question mark, a spreadsheet's error."""
    return f"regexp_full_match({text}, '{_PLACEHOLDER}')"


def number(text: str, decimal: str) -> str:
    """The cell as a DOUBLE if it is a number written with this decimal mark, else NULL.

    Takes grouped thousands, currency signs, full-width digits and percentages (12% is 0.12).
    """
    group = "," if decimal == "." else "."
    narrow = f"translate({text}, '{_FULL_WIDTH}\u2212', '0123456789.,+--')"
    bare = rf"regexp_replace({narrow}, '[\s\pZ]*[\p{{Sc}}%][\s\pZ]*', '', 'g')"
    marks = rf"[{group}\pZ''\x{{2019}}]"
    grouped = rf"[1-9]\d{{0,2}}({marks}\d{{3}})+|[1-9]\d?({marks}\d\d)+{marks}\d{{3}}"
    shape = rf"(?i)[+-]?((\d*|{grouped})([{decimal}]\d*)?(e[+-]?\d+)?|inf|infinity)"
    digits = f"replace(regexp_replace({bare}, '{marks}', '', 'g'), ',', '.')"
    # The first branch is the common case, at a tenth of the cost. DuckDB alone would read 1_000 too.
    return f"""CASE
        WHEN regexp_full_match({text}, '-?\\d+([{decimal}]\\d+)?')
            THEN try_cast(replace({text}, ',', '.') AS DOUBLE)
        WHEN regexp_full_match({text}, '-?\\d+[{group}](\\d\\d?|\\d{{4,}})|[a-hj-zA-HJ-Z].*') THEN NULL
        WHEN regexp_full_match({bare}, '{shape}')
            THEN try_cast({digits} AS DOUBLE) / if(contains({text}, '%'), 100, 1)
        END"""


def plain_readings(text: str) -> str:
    """What `number` gives for each decimal mark, for cells known to match `PLAIN_NUMBER`."""
    fits = rf"regexp_full_match({text}, '-?(\d+|[1-9]\d{{0,2}}\.\d{{3}}){_EXPONENT}')"
    return f"{text}::DOUBLE AS point, CASE WHEN {fits} THEN replace({text}, '.', '')::DOUBLE END AS comma"


def date(text: str, order: str) -> str:
    """The cell as seconds since 1970, by the clock time as written, if it is a date in this order."""
    first, second = ("%d", "%m") if order == "day_first" else ("%m", "%d")
    # %y must come first: %Y would read 24 as the year 24.
    numeric = [f"{first}/{second}/{year}" for year in ("%y", "%Y")]

    def parse(cell: str, days: list[str]) -> str:
        return f"try_strptime({cell}, {[day + clock for day in days for clock in _CLOCKS]})"

    return rf"""epoch(CASE
        WHEN regexp_matches({text}, '^\d{{4}}[-/]\d\d?[-/]\d') THEN try_cast({text} AS TIMESTAMP)
        WHEN regexp_matches({text}, '^\d\d?([-/]\d\d?[-/]\d\d|\.\d\d?\.\d{{4}})')
            THEN {parse(f"translate({text}, '.-', '//')", numeric)}
        WHEN regexp_matches({text}, '^(\d\d?[ -]\pL+[ -]|\pL+ \d\d?, )\d\d')
            THEN {parse(text, list(_NAMED_MONTHS))}
        END)"""
