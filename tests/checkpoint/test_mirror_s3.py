"""The mirror against a real S3 server, which these tests start on loopback."""

import json
import logging
import multiprocessing
import threading
from pathlib import Path

import pytest
import torch
from checkpoint.mirror_kit import Machine, contents, eventually, quick  # noqa: F401
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.checkpoint.reading import newest, steps_in

boto3 = pytest.importorskip("boto3")
moto_server = pytest.importorskip("moto.server")
pytest.importorskip("s3fs")

KEY, SECRET = "dummy-key-id", "dummy/secret+value"


class S3:
    """The objects outlive `stop`, as they outlive an outage."""

    def __init__(self):
        self.port = 0
        self.start()
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def start(self):
        self.server = moto_server.ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def stop(self):
        self.server.stop()

    def objects(self):
        found = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])
        return {
            key.removeprefix("run/"): self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            for key in (entry["Key"] for entry in found)
        }


@pytest.fixture
def s3(monkeypatch, tmp_path):
    server = S3()
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": server.endpoint,
        "DEFAULT_REGION": "us-east-1",
        "MAX_ATTEMPTS": "1",
        "CONFIG_FILE": "none",
        "SHARED_CREDENTIALS_FILE": "none",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.bucket = tmp_path.name.replace("_", "-")
    server.url = f"s3://{server.bucket}/run"
    server.client = boto3.Session().client("s3")
    server.client.create_bucket(Bucket=server.bucket)
    yield server
    server.stop()


def test_an_outage_costs_nothing_and_is_made_up_for(s3, caplog):
    caplog.set_level(logging.INFO, "treadle")
    machine = Machine("a", s3.url)
    machine.save(1)
    machine.settle()
    s3.stop()
    for step in (2, 3, 4):
        machine.save(step, keep=[2])
    eventually(lambda: "cannot be written" in caplog.text)
    assert newest(Path("a/checkpoints")).step == 4
    s3.start()
    eventually(lambda: "has caught up, at step 4" in caplog.text)
    assert machine.mirror.close()
    assert s3.objects() == {name: data for name, data in contents("a").items() if "00000003" not in name}


def test_a_start_during_an_outage_spares_the_later_checkpoints(s3, caplog):
    Machine("a", s3.url).run(8, 9)
    there = s3.objects()
    s3.stop()
    blind = Machine("b", s3.url)
    assert "cannot be reached" in caplog.text
    s3.start()
    for step in (1, 2, 3):
        blind.save(step)
    assert not blind.mirror.close()
    assert s3.objects() == there
    Machine("b", s3.url).mirror.close()
    assert newest(Path("b/checkpoints")).step == 9


def test_a_missing_bucket_is_reported_and_not_created(s3, caplog):
    machine = Machine("a", "s3://a-typo/run")
    machine.save(1)
    assert not machine.mirror.close()
    assert "bucket does not exist" in caplog.text
    assert "a-typo" not in str(s3.client.list_buckets())


def test_a_forked_daemon_mirrors_off_its_main_thread(s3):
    Machine("a", s3.url).run(1)  # Leaves the parent with an event loop, which the child cannot use.

    def work():
        thread = threading.Thread(target=lambda: Machine("b", s3.url).run(2))
        thread.start()
        thread.join()

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    assert steps_in(Path("b/checkpoints")) == [1, 2]
    assert s3.objects() == contents("b")


def fit(run_dir, **settings):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
    task = treadle.Supervised(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)), nn.MSELoss())
    settings = {"steps": 12, "batch_size": 8, "log_every": 1, "eval_every": 2, "keep": {"best": 2}} | settings
    return treadle.fit(task, data, data, run_dir=run_dir, device="cpu", **settings)


def losses(run_dir):
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]


@pytest.mark.parametrize("where", ["s3", "path"])
def test_a_blank_machine_ends_with_the_weights_of_an_unbroken_run(where, s3, monkeypatch, capfd, caplog):
    url = "copy"
    if where == "s3":
        url = s3.url.replace("//", f"//{KEY}:{SECRET}@") + f"?endpoint_url={s3.endpoint}"
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    fit("unbroken")
    fit("a", mirror=url, steps=6)
    assert fit("b", mirror=url, time_limit=1e-3).step == 7
    assert fit("c", mirror=url).finished
    assert fit("d", mirror=url).finished  # A finished run comes back whole, too.
    there = s3.objects() if where == "s3" else contents("copy")
    weights = contents("unbroken")["model.safetensors"]
    assert contents("c")["model.safetensors"] == contents("d")["model.safetensors"] == weights
    assert there["model.safetensors"] == weights
    assert losses("c") == losses("unbroken")
    told = "".join([*capfd.readouterr(), caplog.text]).encode()
    for text in (told, *there.values(), *contents(".").values()):
        assert KEY.encode() not in text and SECRET.encode() not in text
