"""Writes a table of results as CSV, TSV or Parquet."""

import csv
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

import duckdb
import numpy as np

from treadle.errors import InputError, brief
from treadle.media.sql import connect, literal
from treadle.media.table import Text

SUFFIXES = (".csv", ".tsv", ".parquet")
CHUNK_ROWS = 100_000

_FORMULA = re.compile(r"[=+\-@\t\r](?![\d.,]*([eE][+-]?\d+)?%?\Z)")

Columns = Mapping[str, np.ndarray | Text]


def check_destination(output: Path | None, source: Path) -> None:
    """Refuse an output that `write_table` could not write, or that is the input, before the work is done."""
    if output is None:
        return
    if output.exists() and output.samefile(source):
        raise InputError(f"{output} is the input. Give the output another name.")
    if output.suffix.lower() not in SUFFIXES or output.is_dir():
        raise InputError(f"Cannot write {output}: name a file that ends in {', '.join(SUFFIXES)}.")


def write_table(columns: Columns, output: Path | None) -> None:
    """Write the file whole or not at all; without one, write CSV to standard output.

    In CSV and TSV, text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    if output is None:
        _write_text(columns, sys.stdout, ",")
        return
    partial = output.absolute().with_name(f".{output.name}.{os.getpid()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        try:
            if output.suffix.lower() == ".parquet":
                _write_parquet(columns, partial)
            else:
                with partial.open("w", encoding="utf-8", newline="") as file:
                    _write_text(columns, file, "\t" if output.suffix.lower() == ".tsv" else ",")
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"Cannot write {output} ({brief(error)}). Choose another place.") from None


def _write_text(columns: Columns, file: TextIO, separator: str) -> None:
    arrays = []
    for column in columns.values():
        if isinstance(column, Text):
            inert = ["'" + value if _FORMULA.match(value) else value for value in column.values]
            column = np.array(inert, object)[column.codes]
        arrays.append(column)
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    writer.writerow(columns)
    for start in range(0, len(arrays[0]), CHUNK_ROWS):
        writer.writerows(zip(*(array[start : start + CHUNK_ROWS].tolist() for array in arrays), strict=True))


def _write_parquet(columns: Columns, path: Path) -> None:
    arrays, selected, lists = {}, [], []
    for index, (name, column) in enumerate(columns.items()):
        quoted = '"' + name.replace('"', '""') + '"'
        if isinstance(column, Text):
            arrays[f"c{index}"] = column.codes
            selected.append(f"(?::VARCHAR[])[c{index} + 1] AS {quoted}")
            lists.append(column.values)
        else:
            arrays[f"c{index}"] = column
            selected.append(f"c{index} AS {quoted}")
    with connect() as connection:
        connection.register("results", arrays)
        query = f"COPY (SELECT {', '.join(selected)} FROM results) TO {literal(str(path))} (FORMAT parquet)"
        connection.execute(query, lists).fetchall()
