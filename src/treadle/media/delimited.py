"""Loads CSV and TSV text into DuckDB. DuckDB parses; this module says where the table starts.

DuckDB's sniffer takes a title for the header and a column with `NA` for text, so it is not used. The header
is the row that names the columns the caller expects, and the separator is the one that makes it do so.
"""

import csv
import gzip
import shutil
import tempfile
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb

from treadle.errors import InputError
from treadle.media.sql import only_file

SEPARATORS = ",;\t|"
HEAD_LINES = 200
MAX_COLUMNS = 10_000
MAX_LINE_BYTES = 2_000_000


@dataclass(frozen=True)
class Header:
    """The row of column names, and how many rows stand above it."""

    names: list[str]
    separator: str
    skip: int


def fold(name: str) -> str:
    """What is left of a name without its letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_header(connection: duckdb.DuckDBPyConnection, path: Path, expected: Sequence[str]) -> Header:
    """The row that names most of `expected`. Of equals the widest wins, which passes over export details."""
    query = """FROM read_csv(?, auto_detect = false, header = false, delim = '\x1f', quote = '', escape = '',
        strict_mode = false, hive_partitioning = false, compression = ?, columns = {'line': 'VARCHAR'})
        LIMIT ?"""
    head = connection.execute(query, [only_file(path), _compression(path), HEAD_LINES]).fetchall()
    # The csv module refuses NUL before Python 3.11.
    lines = [(line or "").replace("\0", "") + "\n" for (line,) in head]
    wanted = {fold(name) for name in expected}
    candidates = []
    for separator in SEPARATORS:
        rows = _split(lines, separator)
        widest = max(map(len, rows), default=0)
        for skip, names in enumerate(rows):
            if names:
                named = len(wanted.intersection(map(fold, names)))
                rank = (named, len(names), len(names) == widest, -skip)
                candidates.append((rank, Header(names, separator, skip)))
    if not candidates:
        raise InputError(f"{path} is empty. Export the table again.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def load(connection: duckdb.DuckDBPyConnection, path: Path, header: Header) -> None:
    """Create the table `cells`, of text columns c0, c1, ..., from the rows that hold any value."""
    try:
        _parse(connection, path, _compression(path), header)
    except duckdb.InvalidInputException as error:
        if "state machine" not in str(error):
            raise
        # DuckDB takes mixed line ends only in its lenient mode, which also drops cells without a word.
        opener = gzip.open if _compression(path) == "gzip" else open
        with tempfile.TemporaryDirectory() as folder:
            uniform = Path(folder, "table.csv")
            with opener(path, "rt", encoding="latin-1") as old, uniform.open("w", encoding="latin-1") as new:
                shutil.copyfileobj(old, new)
            _parse(connection, uniform, "none", header)
    _refuse_broken_rows(connection, path, header)
    # Dashes right under the header are a rule or a row of units, not an example.
    first = connection.sql("FROM cells WHERE rowid = 0").fetchall()
    if first and len(first[0]) > 1 and not "".join(filter(None, first[0])).strip(" -"):
        connection.execute("CREATE OR REPLACE TABLE cells AS FROM cells WHERE rowid > 0").fetchall()


def not_utf8(path: Path) -> InputError:
    """The error for a file in another encoding."""
    return InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or as Parquet.")


def _compression(path: Path) -> str:
    return "gzip" if path.suffix.lower() == ".gz" else "none"


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """The cells of each row, without the empty ones at its end."""
    rows = []
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            rows.append(cells)
    except csv.Error:
        pass  # A cell too long for the csv module: the wrong separator, or a row below the header.
    return rows


def _parse(connection: duckdb.DuckDBPyConnection, path: Path, compression: str, header: Header) -> None:
    columns = [f"c{index}" for index in range(len(header.names))]
    has_value = f"coalesce(trim(c0) <> '', false) OR trim(concat({', '.join(columns)})) <> ''"
    source = f"""read_csv(?, auto_detect = false, skip = ?, delim = ?, quote = '"', escape = '"',
        compression = ?, columns = ?, max_line_size = {MAX_LINE_BYTES}, hive_partitioning = false"""
    arguments = [only_file(path), header.skip, header.separator, compression, dict.fromkeys(columns, "VARCHAR")]
    if header.skip:
        # A stray quote in a title makes DuckDB skip rows of data along with it.
        query = f"FROM {source}, header = false, ignore_errors = true) LIMIT 1"
        first = [fold(cell or "") for row in connection.execute(query, arguments).fetchall() for cell in row]
        if first != [fold(name) for name in header.names]:
            raise InputError(f"{path} has a stray quote above its header. Delete the rows above the header.")
    query = f"CREATE TABLE cells AS FROM {source}, header = true, store_rejects = true) WHERE {has_value}"
    connection.execute(query, arguments).fetchall()


def _refuse_broken_rows(connection: duckdb.DuckDBPyConnection, path: Path, header: Header) -> None:
    rejected = connection.execute(
        r"""SELECT line, error_type, csv_line FROM reject_errors
        WHERE NOT regexp_full_match(csv_line, '[\s\pZ,;|\x1a]*') ORDER BY line, error_type DESC LIMIT 1"""
    ).fetchall()
    if not rejected:
        return
    line, problem, text = rejected[0]
    if problem == "INVALID ENCODING":
        raise not_utf8(path)
    width = len(header.names)
    cause = {
        "MISSING COLUMNS": f"has fewer cells than the header's {width}. Complete the row or delete it",
        "TOO MANY COLUMNS": f"has more cells than the header's {width}. Name every column, and put "
        f"values that contain {header.separator!r} in double quotes",
        "UNQUOTED VALUE": 'has a quote that is not closed. Close it, and write a quote inside a value as ""',
    }.get(problem, f"is longer than the limit of {MAX_LINE_BYTES:,} bytes. Shorten it")
    raise InputError(f"{path}, line {line} ({text.strip()[:60]!r}) {cause}.")
