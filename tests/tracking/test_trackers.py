import json
import logging
import os
import signal
import struct
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
import torch

import treadle
from treadle.errors import InputError
from treadle.redaction import HIDDEN, without_secrets
from treadle.tracking import trackers as package
from treadle.tracking.trackers import Trackers, check, link
from treadle.tracking.trackers.client import Start
from treadle.tracking.trackers.snapshot import snapshot

RUN_ID = "0123456789abcdef"
SETTINGS = {"optimizer": {"lr": 0.1}, "data": {"api_key": "hush-1", "url": "s3://me:hush-2@bucket/x"}}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, caplog):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(package, "PAUSE_SECONDS", 110)
    monkeypatch.setattr(package, "FINISH_SECONDS", 110)
    monkeypatch.setattr(logging.getLogger("treadle"), "propagate", True)
    caplog.set_level(logging.WARNING, "treadle")


@pytest.fixture
def repository():
    for name in ("train.py", "run.yaml", "untracked.py"):
        Path(name).write_text("committed")
    Path("link.py").symlink_to("untracked.py")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["add", "train.py", "run.yaml", "link.py"], ["commit", "-qm", "a"]):
        subprocess.run([*git, *command], check=True)
    Path("train.py").write_text("edited-source")


def start(spec, step=0, **settings):
    return Trackers([spec], Path("run"), RUN_ID, {**SETTINGS, "trackers": [spec], **settings}, step)


def interrupted_run(name, **options):
    """Saved at 2, logged to 4, resumed with the code sent, and rolled back from 4 to 3."""
    pytest.importorskip(name)
    trackers = start({"name": name, "code": False, **options}, steps=4)
    for step in (1, 2, 3, 4):
        trackers.log(step, {"train/loss": step, "lr": 0.5})
        trackers.log(step, {"val/recall@5": float("nan") if step == 1 else step})
    trackers.close(finished=False)
    assert not list(Path("run").rglob("*.zip"))
    trackers = start({"name": name, "code": True, **options}, step=2, steps=5)
    trackers.log(3, {"train/loss": 30})
    trackers.log(4, {"train/loss": 999})
    trackers.rewind(3)
    trackers.log(4, {"train/loss": 40})
    trackers.log(5, {"train/loss": 50})
    trackers.close(finished=True)
    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"s3://bucket/x" in written and b"hush-" not in written and b"edited-source" not in written


RESUMED = [(1, 1), (2, 2), (3, 30), (4, 40), (5, 50)]


def tensorboard_values(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


def test_tensorboard_has_one_value_per_step(repository, caplog):
    interrupted_run("tensorboard")
    assert tensorboard_values("run/tensorboard", "train/loss") == RESUMED
    assert tensorboard_values("run/tensorboard", "lr") == [(1, 0.5), (2, 0.5)]
    assert not [record for record in caplog.records if record.name.startswith("treadle")]


def test_fit_resumed_from_before_its_last_row_matches_its_metrics_file():
    pytest.importorskip("tensorboard")

    def fit(**settings):
        torch.manual_seed(0)
        task = treadle.Supervised(torch.nn.Linear(2, 1), torch.nn.MSELoss())
        data = torch.utils.data.TensorDataset(torch.randn(64, 2), torch.randn(64, 1))
        every = {"log_every": 1, "save_every": 10}
        treadle.fit(task, data, run_dir="run", steps=20, trackers="tensorboard", **every, **settings)

    with pytest.raises(ZeroDivisionError):
        fit(observers=[lambda record: 1 / (record.step - 15)])
    fit()
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    expected = [(row["step"], pytest.approx(row["train/loss"])) for row in rows]
    assert tensorboard_values("run/tensorboard", "train/loss") == expected and len(expected) == 20


def wandb_records(file):
    """The records of W&B's transaction log, which is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        parts += data[at + 7 : (at := at + 7 + size)]
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def test_wandb_continues_one_run_drops_nothing_and_sends_code_only_on_request(repository, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    interrupted_run("wandb", project="mine", run_name="first")
    values, files = [], []
    for file, steps in zip(sorted(Path("run").glob("wandb/wandb/offline-*/*.wandb")), "45", strict=True):
        records = list(wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        assert (run.run_id, run.project, run.display_name) == (RUN_ID, "mine", "first")
        assert {item.key: item.value_json for item in run.config.update}["steps"] == steps
        assert not run.git.commit
        assert any(record.metric.step_metric == "step" for record in records)
        for record in records:
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            values += [(row["step"], row["train/loss"])] if "train/loss" in row else []
        files.append({item.path for record in records for item in record.files.files})
    assert values == [(1, 1), (2, 2), (3, 3), (4, 4), (3, 30), (4, 999), (4, 40), (5, 50)]
    assert files == [set(), {"code-00000002.zip"}]
    assert not [record for record in caplog.records if record.name.startswith("treadle")]


def test_wandb_logs_offline_if_it_cannot_log_in(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    from treadle.tracking.trackers.wandb import Tracker

    init = Mock(side_effect=[wandb.UsageError("No API key"), MagicMock(dir="offline-run/files")])
    monkeypatch.setattr(wandb, "init", init)
    told = []
    Tracker(Start(tmp_path, RUN_ID, {}, 0, {}, lambda level, text: told.append(text)))
    assert init.call_args.kwargs == {**init.call_args_list[0].kwargs, "mode": "offline"}
    assert "No API key" in told[0] and "`wandb sync offline-run`" in told[1]


@pytest.mark.filterwarnings("ignore")
def test_mlflow_continues_one_run_in_a_local_store(repository, caplog):
    interrupted_run("mlflow", tags={"team": "a"})
    assert not [record for record in caplog.records if record.name.startswith("treadle")]
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('run/mlflow/mlflow.db').absolute()}")
    (run,) = client.search_runs([client.get_experiment_by_name("treadle").experiment_id])
    history = sorted(client.get_metric_history(run.info.run_id, "train/loss"), key=lambda m: m.timestamp)
    assert list({metric.step: metric.value for metric in history}.items()) == RESUMED
    assert (run.info.status, run.data.metrics["val/recall_5"]) == ("FINISHED", 4)
    assert (run.data.params["optimizer.lr"], run.data.params["steps"]) == ("0.1", "4")
    assert (run.data.tags["resumed.steps"], run.data.tags["team"]) == ("5", "a")
    assert [path.name for path in Path("run/mlflow/artifacts").rglob("*.zip")] == ["code-00000002.zip"]


KILLED = """
import os, pathlib, signal, time
from treadle.tracking.trackers import Trackers
trackers = Trackers([{"name": "tensorboard"}], pathlib.Path("run"), "ab", {}, 0)
for step in (1, 2, 3):
    trackers.log(step, {"loss": step})
while not list(pathlib.Path("run").rglob("events*")):
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_trainers_values_arrive_before_those_of_its_resume():
    pytest.importorskip("tensorboard")
    assert subprocess.run([sys.executable, "-c", KILLED], timeout=100).returncode == -signal.SIGKILL
    trackers = start({"name": "tensorboard"}, step=2)
    trackers.log(3, {"loss": 30})
    trackers.close(finished=True)
    assert tensorboard_values("run/tensorboard", "loss") == [(1, 1), (2, 2), (3, 30)]


def test_failures_are_told_once_and_spare_the_other_trackers(caplog):
    pytest.importorskip("tensorboard")
    Path("run").mkdir()
    Path("run/tensorboard").touch()
    specs = [{}, {"flush_sex": 1}, {"log_dir": "shared", "code": True}]
    trackers = Trackers([{"name": "tensorboard", **spec} for spec in specs], Path("run"), RUN_ID, {}, 0)
    for step in (1, 2):
        trackers.log(step, {"loss": "text"})
        trackers.rewind(step)
    trackers.log(3, {"loss": 3, "absent": None})
    trackers.close(finished=True)
    assert tensorboard_values("shared/run-01234567", "loss") == [(3, 3)]
    for part in ("FileExistsError", "flush_sex", "cannot send the code", "cannot log"):
        assert sum(part in message for message in caplog.messages) == 1


def test_a_tracker_that_hangs_blocks_neither_log_nor_close(caplog, monkeypatch):
    monkeypatch.setattr(package, "FINISH_SECONDS", 0.1)
    trackers = start({"name": "tensorboard"})
    process = trackers._links[0].process
    process.send_signal(signal.SIGSTOP)
    try:
        for step in range(20_000):  # Far more than a pipe holds.
            trackers.log(step, {"loss": 1.0})
        trackers.close(finished=True)
        assert "has not caught up" in caplog.text
    finally:
        process.kill()


def test_a_hung_trackers_backlog_is_bounded(caplog, monkeypatch):
    monkeypatch.setattr(link, "BACKLOG", 100)
    trackers = start({"name": "tensorboard"})
    trackers._links[0].process.send_signal(signal.SIGSTOP)
    for step in range(20_000):
        trackers.log(step, {"loss": 1.0})
    trackers.close(finished=True)
    assert "stopped with status -9" in caplog.text


def test_a_missing_client_names_its_extra_even_beside_a_folder_of_its_logs(monkeypatch, tmp_path):
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=r"pip install 'treadle\[wandb\]'"):
        check([{"name": "wandb"}])


def test_only_mlflows_local_store_needs_a_database_library(monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setitem(sys.modules, "alembic", None)
    check([{"name": "mlflow", "tracking_uri": "databricks"}])
    with pytest.raises(InputError, match=r"alembic is not installed.*treadle\[mlflow\]"):
        check([{"name": "mlflow"}])


def test_a_snapshot_holds_only_tracked_source_files(repository, tmp_path):
    (tmp_path / "inner").mkdir()
    with zipfile.ZipFile(snapshot(tmp_path / "inner", tmp_path / "code.zip")) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {"train.py": b"edited-source"}


def test_secrets_are_hidden_and_ordinary_settings_are_not():
    secret = {"hf_token": "a", "apiKey": "a", "password": 1234, "data.key": "a", "headers": {"X": "a"}}
    secret |= {"AWS_SECRET_ACCESS_KEY": "a", "note": "hf_" + "a" * 34}
    assert without_secrets({"stages": [secret]}) == {"stages": [dict.fromkeys(secret, HIDDEN)]}
    assert without_secrets("host=db;Password=a;port=1") == f"host=db;Password={HIDDEN};port=1"
    ordinary = {"max_tokens": 5, "tokenizer": "gpt2", "pad_token": "<pad>", "author": "me", "token": None}
    assert without_secrets(ordinary) == ordinary
