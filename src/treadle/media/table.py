"""A CSV, TSV or Parquet file as columns of numbers, dates or text, in the file's row order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import duckdb
import numpy as np

from treadle.errors import InputError, listed, suggest
from treadle.media import delimited, notation
from treadle.media.delimited import MAX_COLUMNS, fold
from treadle.media.notation import Notation
from treadle.media.sql import connect, literal, only_file

MAX_CELLS = 1_000_000_000
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
KIND_SAMPLE = 20_000

_NUMERIC_TYPES = ("INT", "FLOAT", "DOUBLE", "DECIMAL")
_READINGS = {"number": (".", ","), "date": ("day_first", "month_first")}

Kind = Literal["empty", "number", "date", "text"]


class BadCellError(InputError):
    """A cell is not a number, or not a date, like the rest of its column."""


@dataclass(frozen=True)
class Text:
    """A column as its distinct values, sorted, and each row's index into them (-1 where it has no value)."""

    values: list[str]
    codes: np.ndarray


class Table:
    """A table in memory. Columns are addressed by position, which `find` gives for a name.

    `expected` are names that the header should hold; they tell it from the rows above it. Check them with
    `find`. Rows without any value are not rows. Messages count data rows from 1.
    """

    def __init__(self, path: Path, expected: Sequence[str] = (), written: Notation | None = None) -> None:
        self.path = path
        self.separator = ""
        self._written = written or Notation()
        self._missing = f"[{', '.join(literal(text) for text in ['', *self._written.missing])}]"
        self._plain: dict[int, bool] = {}
        self._shown: dict[str, set[str]] = {"number": set(), "date": set()}
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give a CSV, TSV or Parquet file.")
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            raise InputError(f"{path} is a workbook. Save the sheet as 'CSV UTF-8'.")
        self._db = connect()
        try:
            is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
            self.names = self._load_parquet() if is_parquet else self._load_text(expected)
        except duckdb.OutOfMemoryException:
            raise InputError(f"{path} does not fit in memory. Use fewer rows or columns.") from None
        except duckdb.Error as error:
            if "utf-8" in str(error):
                raise delimited.not_utf8(path) from None
            cause = str(error).splitlines()[0]
            raise InputError(f"{path} cannot be read as a table ({cause}). Export it again.") from None
        self._types = [row[1] for row in self._db.sql("DESCRIBE cells").fetchall()]
        self.rows: int = self._db.sql("SELECT count(*) FROM cells").fetchall()[0][0]
        if not self.rows:
            raise InputError(f"{path} has no rows below its header. Export the table again.")
        if self.rows * len(self.names) > MAX_CELLS:
            raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Use fewer rows or columns.")

    def find(self, name: str) -> int:
        """The position of a column. Letter case and spacing matter only where they tell two names apart."""
        found = [index for index, own in enumerate(self.names) if own == name]
        found = found or [index for index, own in enumerate(self._folded) if own == fold(name)]
        if len(found) > 1:
            raise InputError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        if not found:
            held = listed([repr(own[:40]) for own in self.names], 30)
            raise InputError(f"{self.path} has no column {name!r}.{suggest(name, self.names)} Its header holds {held}.")
        return found[0]

    def kind(self, column: int) -> Kind:
        """What most of the column's values are, judged by its first `KIND_SAMPLE` values."""
        if self._is_numeric(column) or self._is_plain(column):
            return "number"
        if self._types[column].endswith(("]", ")")) or self._types[column] == "BLOB":
            raise BadCellError(f"{self.path}: column {self.names[column]!r} holds lists, records or bytes.")
        sample = f"FROM ({self._cells(column)}) WHERE v NOT NULL LIMIT {KIND_SAMPLE}"
        counted = f"SELECT v, count(*) AS n FROM ({sample}) WHERE NOT {notation.is_placeholder('v')} GROUP BY v"
        for kind in ("number", "date"):
            either = f"coalesce({', '.join(_read(kind, way) for way in _READINGS[kind])})"
            query = f"""SELECT sum(n), sum(if(fits, n, 0)), count(*), count_if(fits)
                FROM (SELECT n, {either} NOT NULL AS fits FROM ({counted}))"""
            cells, fitting_cells, values, fitting_values = self._db.sql(query).fetchall()[0]
            if not cells:
                return "text" if self._db.sql(sample).fetchall() else "empty"
            # One frequent word, such as "unknown", may outnumber a column's numbers.
            if 2 * fitting_cells > cells or fitting_values >= max(10, 0.9 * values):
                return kind
        return "text"

    def numbers(self, column: int) -> np.ndarray:
        """The column as float64, NaN where it has no value. Any other text is a `BadCellError`."""
        if self._is_numeric(column):
            values = self._floats(f"SELECT rowid AS i, CAST(c{column} AS DOUBLE) FROM cells")[0]
            sentinels = self._db.execute(
                "SELECT try_cast(unnest(?::VARCHAR[]) AS DOUBLE)", [self._written.missing]
            ).fetchall()
            return np.where(np.isin(values, [v for (v,) in sentinels if v is not None]), np.nan, values)
        return self._convert(column, "number")

    def dates(self, column: int) -> np.ndarray:
        """The column as seconds since 1970, NaN where it has no value. Any other text is a `BadCellError`."""
        return self._convert(column, "date")

    def text(self, column: int) -> Text:
        """The column's cells as written, without the spaces around them."""
        self._db.execute(
            f"""CREATE OR REPLACE TEMP TABLE words AS SELECT v, row_number() OVER (ORDER BY v) - 1 AS code
            FROM (SELECT DISTINCT v FROM ({self._cells(column)}) WHERE v NOT NULL)"""
        ).fetchall()
        values = self._db.sql("SELECT v FROM words ORDER BY code").fetchnumpy()["v"].tolist()
        (codes,) = self._floats(f"SELECT i, code::DOUBLE FROM ({self._cells(column)}) JOIN words USING (v)")
        return Text(values, np.nan_to_num(codes, nan=-1).astype(np.int32))

    def where(self, column: int, row: int) -> str:
        """The start of a message about one cell: its place and its text."""
        text = self._db.sql(f"SELECT CAST(c{column} AS VARCHAR) FROM cells WHERE rowid = {row}").fetchall()[0][0]
        return f"{self.path}, data row {row + 1}, column {self.names[column]!r}: {(text or '')[:60]!r}"

    def learned(self) -> Notation:
        """The notation that the columns read so far have shown, for files too short to show their own."""
        decimal, order = (next(iter(ways)) if len(ways) == 1 else None for ways in self._shown.values())
        given = self._written
        return Notation(given.missing, decimal or given.decimal, order or given.date_order, self.separator)

    @cached_property
    def _folded(self) -> list[str]:
        return [fold(name) for name in self.names]

    def _load_text(self, expected: Sequence[str]) -> list[str]:
        header = delimited.find_header(self._db, self.path, expected)
        self.names, self.separator = header.names, header.separator
        self._check_header(expected)
        delimited.load(self._db, self.path, header)
        return header.names

    def _load_parquet(self) -> list[str]:
        source, file = "read_parquet(?, hive_partitioning = false)", [only_file(self.path)]
        self.names = [row[0].strip() for row in self._db.execute(f"DESCRIBE FROM {source}", file).fetchall()]
        self._check_header(())
        columns = ", ".join(f"c{index}" for index in range(len(self.names)))
        self._db.execute(f"CREATE TABLE cells AS FROM {source} AS file({columns})", file).fetchall()
        return self.names

    def _check_header(self, expected: Sequence[str]) -> None:
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"{self.path} has more than {MAX_COLUMNS:,} columns. Use fewer.")
        for name in expected:
            self.find(name)

    def _is_numeric(self, column: int) -> bool:
        name = self._types[column].split("(")[0]
        return name.removesuffix("EGER").endswith(_NUMERIC_TYPES) and not self._types[column].endswith("]")

    def _is_plain(self, column: int) -> bool:
        """Whether every cell is a number like -12.5 or 1e-05, or empty. Such a column skips the costly expressions."""
        if column not in self._plain:
            plain = f"regexp_full_match(c{column}, '{notation.PLAIN_NUMBER}')"
            query = f"SELECT bool_and({plain} AND NOT list_contains({self._missing}, c{column})) FROM cells"
            self._plain[column] = self._types[column] == "VARCHAR" and bool(self._db.sql(query).fetchall()[0][0])
        return self._plain[column]

    def _cells(self, column: int) -> str:
        """A query for each row's position `i` and trimmed text `v`, which is NULL where it means no value."""
        text = f"CAST(c{column} AS VARCHAR)"
        edge = r"[\s\pZ\x00]"
        trimmed = f"""CASE WHEN regexp_full_match({text}, '[!-~](.*[!-~])?') THEN {text}
            ELSE regexp_replace({text}, '^{edge}+|{edge}+$', '', 'g') END"""
        # IN would become a join, after which LIMIT no longer means the first rows.
        return f"""SELECT i, CASE WHEN NOT list_contains({self._missing}, t) THEN t END AS v
            FROM (SELECT rowid AS i, {trimmed} AS t FROM cells)"""

    def _floats(self, query: str) -> list[np.ndarray]:
        """The query's columns after `i`, placed by it: DuckDB may return the rows in any order."""
        positions, *columns = self._db.sql(query).fetchnumpy().values()
        placed = [np.full(self.rows, np.nan) for _ in columns]
        for row, values in zip(placed, columns, strict=True):
            row[np.asarray(positions)] = np.ma.filled(values, np.nan)
        return placed

    def _readings(self, column: int, kind: str) -> tuple[list[np.ndarray], np.ndarray]:
        """The column read in each of the kind's two ways, and which of its rows hold a value."""
        if kind == "number" and self._is_plain(column):
            readings = self._floats(f"SELECT rowid AS i, {notation.plain_readings(f'c{column}')} FROM cells")
            return readings, ~np.isnan(readings[0])
        both = ", ".join(f"{_read(kind, way)} AS way{n}" for n, way in enumerate(_READINGS[kind]))
        present = f"CAST(coalesce(NOT {notation.is_placeholder('v')}, false) AS DOUBLE) AS present"
        *readings, flags = self._floats(f"SELECT i, {both}, {present} FROM ({self._cells(column)})")
        return readings, flags > 0

    def _convert(self, column: int, kind: str) -> np.ndarray:
        ways = _READINGS[kind]
        readings, present = self._readings(column, kind)
        failed = [present & np.isnan(values) for values in readings]
        if (neither := failed[0] & failed[1]).any():
            place = self.where(column, int(neither.argmax()))
            raise BadCellError(f"{place} is not a {kind}. Correct or empty the cell, or delete the row.")
        if failed[0].any() and failed[1].any():
            usual, odd = (self.where(column, int(rows.argmax())) for rows in sorted(failed, key=np.sum)[::-1])
            raise BadCellError(f"{odd} writes its {kind} in another way than {usual}. Use one way throughout.")
        if failed[0].any() or failed[1].any():
            chosen = int(failed[0].any())
            self._shown[kind].add(ways[chosen])
            return readings[chosen]
        differ = present & (readings[0] != readings[1])
        if not differ.any():
            return readings[0]
        if kind == "number":
            way = self._decimal_mark(has_commas=bool((abs(readings[0]) > abs(readings[1])).any()))
        else:
            way = self._date_order()
        if way is None:
            remedy = {
                "number": "may have a decimal mark or a thousands mark. Save it without thousands marks "
                "and with commas between cells, or train with data.decimal=point or data.decimal=comma",
                "date": "may have the day or the month first. Write dates as 2024-01-31, or train with "
                "data.date_order=day_first or data.date_order=month_first",
            }
            raise InputError(f"{self.where(column, int(differ.argmax()))} {remedy[kind]}.")
        self._shown[kind].add(way)
        return readings[ways.index(way)]

    def _decimal_mark(self, has_commas: bool) -> str | None:
        """The mark for a column like 1.234, 5.678 that can be read with either."""
        given = self._written
        if given.decimal and given.separator is None:
            return given.decimal
        if len(self._marks_in_file) == 1:
            return next(iter(self._marks_in_file))
        if given.decimal and given.separator == self.separator:
            return given.decimal
        # Points between thousands come with semicolons between cells.
        return "." if self.separator in (",", "") and not (has_commas or self._marks_in_file) else None

    def _date_order(self) -> str | None:
        given = self._written
        if given.date_order and given.separator is None:
            return given.date_order
        shown = self._ways_in_file("date")
        return next(iter(shown)) if len(shown) == 1 else None if shown else given.date_order

    @cached_property
    def _marks_in_file(self) -> set[str]:
        return self._ways_in_file("number")

    def _ways_in_file(self, kind: str) -> set[str]:
        """The ways of writing that some column of this kind proves, since it can be read in no other."""
        shown = set()
        for column, stored in enumerate(self._types):
            if stored == "VARCHAR" and self.kind(column) == kind:
                readings, present = self._readings(column, kind)
                fits = [not np.isnan(values[present]).any() for values in readings]
                if fits[0] != fits[1]:
                    shown.add(_READINGS[kind][fits.index(True)])
        return shown


def _read(kind: str, way: str) -> str:
    return notation.number("v", way) if kind == "number" else notation.date("v", way)
