import json
import pickle
from pathlib import Path

import duckdb
import numpy as np
import pytest

import treadle

from kit import Recorder, pause_at


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))


def write_parts(sizes):
    ids = iter(range(sum(sizes)))
    for number, size in enumerate(sizes):
        rows = [{"id": (i := next(ids)), "frames": 1 + i % 7} for _ in range(size)]
        Path(f"part{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [f"part{number}.jsonl" for number in range(len(sizes))]


def identity(row):
    return row["id"]


def test_lists_of_files_as_people_save_them():
    Path("a.jsonl").write_bytes('\ufeff{"text": "é\u2028", "n": "3"}\r\n\r\n  {"text": "b", "n": 4.0}'.encode())
    Path("b c.jsonl").write_text('{"text": "c", "n": 0}\n\n')
    Path("train.list").write_bytes(b'\xef\xbb\xbf# parts\r\n a.jsonl \r\n\r\n"b c.jsonl"')
    manifest = treadle.Manifest("train.list", length="n")
    assert [row["text"] for row in manifest] == ["é\u2028", "b", "c"]
    assert manifest.lengths.tolist() == [3, 4, 0]
    assert pickle.loads(pickle.dumps(manifest))[-1] == {"text": "c", "n": 0}


def test_parquet_rows_keep_their_order_and_bytes():
    query = r"SELECT i, [i, 2] AS l, {'bytes': '\xFF\x5Cn\x00a'::BLOB} AS audio FROM range(5000) t(i)"
    duckdb.sql(query).write_parquet("it's [1].parquet")
    manifest = treadle.Manifest("it's [1].parquet", length="i")
    assert manifest[4321] == {"i": 4321, "l": [4321, 2], "audio": {"bytes": b"\xff\\n\x00a"}}
    assert manifest.lengths.tolist() == list(range(5000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"n": 1}\n\n{"n": 2', "line 3, is not a JSON object"),
        ("[1]\n", "line 1, is not a JSON object"),
        ('{"n": 1}\n{"N": 1}\n', "line 2, has no 'n'. Did you mean 'N'"),
        ('{"n": 1.5}\n', "whole number"),
        ("\n", "has no rows"),
    ],
)
def test_a_bad_row_is_named(text, message):
    Path("bad.jsonl").write_text(text)
    with pytest.raises(treadle.InputError, match=message):
        treadle.Manifest("bad.jsonl", length="n")


def test_the_index_is_built_once_and_notices_an_edit(monkeypatch):
    files = write_parts([30])
    treadle.fit(Recorder(), treadle.Manifest(files, identity), run_dir="run", steps=2)
    with monkeypatch.context() as patch:
        patch.delattr("treadle.data.indexing._build")
        stale = treadle.Manifest(files, identity)
    Path(files[0]).write_text(Path(files[0]).read_text().replace('"frames": 7', '"frames": 70'))
    with pytest.raises(treadle.InputError, match="changed while it was in use"):
        stale[0]
    with pytest.raises(treadle.ChangedRunError, match="files have other contents"):
        treadle.fit(Recorder(), treadle.Manifest(files, identity), run_dir="run", steps=4)


def test_splits_go_group_by_group_and_resume_inside_one():
    manifest = treadle.Manifest(write_parts([10, 10, 7, 0, 13, 20]), identity, splits=3)
    settings = {"batch_size": 4, "epochs": 2, "log_every": 1}
    whole, first, second = Recorder(), Recorder(), Recorder()
    treadle.fit(whole, manifest, **settings)
    treadle.fit(first, manifest, run_dir="run", observers=pause_at(3), **settings)
    treadle.fit(second, manifest, run_dir="run", **settings)
    assert first.seen + second.seen == whole.seen
    for epoch in np.reshape(whole.seen, (2, 60)):
        assert sorted(epoch) == list(range(60))
        assert np.count_nonzero(np.diff(np.searchsorted([20, 27], epoch, "right"))) == 2


def test_a_length_budget_bounds_each_step_and_covers_the_epoch():
    task = Recorder()
    treadle.fit(task, treadle.Manifest(write_parts([50]), identity, "frames"), batch_size=6, batch_length=15)
    assert all(sum(1 + i % 7 for i in step) <= 15 and len(step) <= 6 for step in task.seen)
    assert sorted([i for step in task.seen for i in step][:50]) == list(range(50))


@pytest.mark.parametrize("per", ["example", "batch"])
def test_a_mixture_follows_its_weights_and_each_source_its_epochs(per):
    mixture = treadle.Mixture([range(10), range(10, 1010), [0]], [3, 1, 0], per)
    order = mixture.order(7, 4)
    ids = order(np.arange(80_000))
    assert abs((ids < 10).mean() - 0.75) < 0.01
    assert ids.max() == 1009
    assert (np.sort(ids[ids < 10][:50_000].reshape(-1, 10)) == np.arange(10)).all()
    assert (order(np.arange(70_001, 70_100)) == ids[70_001:70_100]).all()
    pure = (ids < 10).reshape(-1, 4).std(axis=1) == 0
    assert pure.all() == (per == "batch")


def test_a_mixture_per_batch_may_mix_shapes_and_other_weights_are_another_job():
    sources = [np.ones((9, 2)), np.ones((9, 3))]
    task = Recorder()
    treadle.fit(task, treadle.Mixture(sources, [1, 1], "batch"), run_dir="run", batch_size=3, steps=12)
    assert {len(step[0]) for step in task.seen} == {2, 3}
    with pytest.raises(treadle.ChangedRunError):
        treadle.fit(Recorder(), treadle.Mixture(sources, [2, 1], "batch"), run_dir="run", batch_size=3, steps=14)
