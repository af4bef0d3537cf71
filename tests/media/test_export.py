from pathlib import Path

import duckdb
import numpy as np
import pytest

from treadle.errors import InputError
from treadle.media.export import check_destination, write_table
from treadle.media.table import Text

LABELS = ["=1+1", "-1", "@home", "a,b", "+", "-2+3"]
COLUMNS = {"label": Text(LABELS, np.arange(6)[::-1].copy()), "score": np.arange(6) / 2}


def test_formulas_stay_text_in_csv(capsys):
    write_table(COLUMNS, None)
    printed = capsys.readouterr().out
    assert printed == "label,score\n'-2+3,0.0\n+,0.5\n\"a,b\",1.0\n'@home,1.5\n-1,2.0\n'=1+1,2.5\n"
    write_table(COLUMNS, Path("new/out.csv"))
    assert Path("new/out.csv").read_text() == printed


def test_parquet_keeps_labels_as_they_are():
    write_table(COLUMNS, Path("it's.parquet"))
    assert [path.name for path in Path().iterdir()] == ["it's.parquet"]
    rows = duckdb.execute("FROM read_parquet(?)", ["it's.parquet"]).fetchall()
    assert rows == [(label, index / 2) for index, label in enumerate(LABELS[::-1])]


def test_bad_destinations():
    Path("in.csv").touch()
    Path("link.csv").symlink_to("in.csv")
    with pytest.raises(InputError, match="is the input"):
        check_destination(Path("link.csv"), Path("in.csv"))
    with pytest.raises(InputError, match=r"\.parquet"):
        check_destination(Path("out.xlsx"), Path("in.csv"))
    with pytest.raises(InputError, match="Cannot write"):
        write_table(COLUMNS, Path("in.csv/out.csv"))
