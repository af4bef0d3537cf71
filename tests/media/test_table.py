import gzip
import json
from pathlib import Path

import duckdb
import numpy as np
import pytest

from treadle.errors import InputError
from treadle.media import table as table_module
from treadle.media.notation import Notation
from treadle.media.table import Table

CLEAN = "size,city,kind\n1.5,Zürich,a\n,New York,b\n1234.25,,a\n"


def load(content, expected=("kind",), name="t.csv", **notation):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Table(Path(name), expected, Notation(**notation))


def column(*cells, separator=";", **notation):
    return load(f"x{separator}kind\n" + "".join(f'"{cell}"{separator}a\n' for cell in cells), **notation)


def words(table, name):
    text = table.text(table.find(name))
    return [text.values[code] if code >= 0 else None for code in text.codes]


def assert_clean(table):
    assert table.kind(table.find("size")) == "number"
    np.testing.assert_array_equal(table.numbers(table.find("size")), [1.5, np.nan, 1234.25])
    assert words(table, "city") == ["Zürich", "New York", None]
    assert words(table, "kind") == ["a", "b", "a"]


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "title": 'A "big" survey, by kind\n\n' + CLEAN,
    "windows title": ("\ufeffSurvey,,\n\n\n" + CLEAN).replace("\n", "\r\n"),
    "blank first line": "\n" + CLEAN,
    "title of two lines": '"Survey\n2024",,\n,,\n' + CLEAN,
    "details that name the target": "Target,kind\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("a\n", "a\n\n  \n,,\n"),
    "dashes under the header": CLEAN.replace("kind\n", "kind\n-,--,\n"),
    "NA": CLEAN.replace("\n,", "\nNA,").replace(",,", ",NA,"),
    "spreadsheet error": CLEAN.replace("\n,", "\n#DIV/0!,"),
    "spaces": CLEAN.replace(",", ", "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "header case": CLEAN.replace("size,city,kind", "SIZE ,City, Kind"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_reads_like_the_clean_one(way):
    assert_clean(load(SAVED[way]))


def test_gzip_and_parquet_read_like_csv():
    assert_clean(load(gzip.compress(SAVED["mixed line ends"].encode()), name="t.CSV.gz"))
    load(CLEAN)
    duckdb.sql("COPY (FROM 't.csv') TO 't.parquet'")
    assert_clean(Table(Path("t.parquet")))


def test_paths_and_names_stay_text():
    load("kind\nother\n", name="k=1/it's 1x.csv")
    name = "'); DROP TABLE cells; --"
    table = load(CLEAN.replace("size", name), name="k=1/it's [1]*.csv", missing=["it's"])
    assert table.names == [name, "city", "kind"]
    assert table.rows == 3


def test_a_value_spelled_like_the_target_is_not_the_header():
    assert words(load(",x,spam\n0,1,spam\n1,2,ham\n", ["spam"]), "spam") == ["spam", "ham"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,kind\n", "no rows"),
        ('"Big" survey\nx,kind\n1,"a"\n2,"b"\n', "stray quote above"),
        ("x,knid\n1,a\n", "no column 'kind'. Did you mean 'knid'"),
        ("kind,kind\n1,a\n", "2 columns named"),
        ("x,kind\n1,a\n2\n", "line 3 .* fewer cells"),
        ("x,kind\n1,a\n2,5,b\n", "line 3 .* more cells"),
        ('x,kind\n1,a\n2,"b\n3,c\n', "line 3 .* quote that is not closed"),
        ("x,kind\n1,Zürich\n".encode("latin-1"), "not UTF-8"),
        (("x,kind\n" + "1,a\n" * 5000 + "1,Zürich\n").encode("latin-1"), "not UTF-8"),
        ("x,kind\n1,a\n".encode("utf-16"), "not UTF-8"),
    ],
    ids=range(11),
)
def test_a_broken_file_is_refused_with_its_cause(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_size_limit(monkeypatch):
    monkeypatch.setattr(table_module, "MAX_CELLS", 8)
    with pytest.raises(InputError, match="more than 8 cells"):
        load(CLEAN)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1e3", "+.5", "\u22122", "-inf", "?", "\uff11\uff12"], [1000, 0.5, -2, -np.inf, np.nan, 12]),
        (["$1,200.50", "12%", "12,34,567"], [1200.5, 0.12, 1234567]),
        (["1\u00a0234,5", "3,5 €", "1,5E-1"], [1234.5, 3.5, 0.15]),
        (["1.234", "0.125"], [1.234, 0.125]),
    ],
)
def test_numbers(cells, values):
    np.testing.assert_array_equal(column(*cells).numbers(0), values)


def test_a_number_can_stand_for_no_value():
    np.testing.assert_array_equal(column("-999", "2", missing=["-999"]).numbers(0), [np.nan, 2])


def test_a_stray_word_does_not_turn_numbers_into_categories():
    assert column(*["unknown"] * 50, *range(20)).kind(0) == "number"
    table = column("1", "2", "about 3")
    assert table.kind(0) == "number"
    with pytest.raises(InputError, match="data row 3, column 'x': 'about 3' is not a number"):
        table.numbers(0)


def test_two_decimal_marks_in_a_column_are_refused():
    with pytest.raises(InputError, match="'2,5' writes its number in another way"):
        column("1.5", "2,5", "3.5").numbers(0)


def test_an_ambiguous_number_is_settled_by_evidence_or_refused():
    with pytest.raises(InputError, match=r"data\.decimal"):
        column("1.234", "12").numbers(0)
    with pytest.raises(InputError, match=r"data\.decimal"):
        column("1,234", separator=",").numbers(0)
    assert column("1.234", decimal=",").numbers(0) == 1234
    assert column("1.234", separator=",").numbers(0) == 1.234
    assert load("x;y;kind\n1.234;0,5;a\n").numbers(0) == 1234
    assert load("x;y;kind\n1.234;0.5;a\n").numbers(0) == 1.234


def test_a_learned_decimal_mark_holds_only_for_files_of_the_same_make():
    table = column("1,5")
    table.numbers(0)
    learned = vars(table.learned())
    assert load("x;kind\n1.234;a\n", **learned).numbers(0) == 1234
    assert load("x,kind\n1.234,a\n", **learned).numbers(0) == 1.234


@pytest.mark.parametrize(
    "cell", ["2024-01-31", "2024/01/31", "31.01.2024", "1/31/24", "31 Jan 2024", "Jan 31, 2024", "1/31/2024 12:00 AM"]
)
def test_dates(cell):
    table = column(cell)
    assert table.kind(0) == "date"
    assert table.dates(0) == np.datetime64("2024-01-31", "s").astype(float)


def test_an_ambiguous_date_needs_its_order():
    with pytest.raises(InputError, match=r"data\.date_order"):
        column("01/02/1970").dates(0)
    assert column("01/02/1970", date_order="day_first").dates(0) == 31 * 86400


def test_rows_keep_their_order_in_a_file_read_in_parallel():
    table = load("x,kind\n" + "".join(f"{row},k{row % 7}\n" for row in range(300_000)))
    np.testing.assert_array_equal(table.numbers(0), np.arange(300_000))
    np.testing.assert_array_equal(table.text(1).codes, np.arange(300_000) % 7)


def test_csv_spectrum(real_data):
    files = sorted((real_data / "csv_spectrum/csvs").glob("*.csv"))
    assert files
    for file in files:
        rows = json.loads((file.parent.parent / "json" / f"{file.stem}.json").read_bytes())
        table = Table(file, list(rows[0]))
        for name in rows[0]:
            assert words(table, name) == [row[name] or None for row in rows], file.name
