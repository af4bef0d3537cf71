import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import safetensors
import torch
from torch import nn

import treadle
from treadle.parallel.materialize import materialize
from treadle.parallel.ranks import _from_slurm

import kit
from kit import assert_close, assert_same_run, checkpoint, python, rows, saved_steps, state_of

SCRIPT = Path(__file__).with_name("scenarios.py")
spec = importlib.util.spec_from_file_location("scenarios", SCRIPT)
scenarios = importlib.util.module_from_spec(spec)
spec.loader.exec_module(scenarios)


def assert_alike(first, second):
    torch.testing.assert_close(state_of(first), state_of(second), rtol=1e-6, atol=1e-8)
    for a, b in zip(rows(first), rows(second), strict=True):
        assert a == pytest.approx(b, rel=1e-6)


@pytest.mark.parametrize("devices", [2, 3])
def test_many_ranks_equal_one(devices):
    done = python(SCRIPT, devices, "equalities")
    assert done.stdout.count("Run folder ddp-cut") == 1
    corpus, settings = scenarios.corpus(), scenarios.ELASTIC
    treadle.fit(kit.Tagger(), corpus, run_dir="empty", **settings | {"batch_size": 1})
    with torch.device("meta"):
        blank = kit.Tagger()
    treadle.fit(blank, corpus, run_dir="meta", **settings)
    padded = scenarios.recut("padded", lengths=None).metrics
    assert done.stdout.count("re-cut by length") == 2
    for strategy in ("ddp", "fsdp"):
        torch.testing.assert_close(state_of("padded"), state_of(f"{strategy}-recut"), rtol=1e-6, atol=1e-8)
        assert {name: rows(f"{strategy}-recut")[-1][name] for name in padded} == pytest.approx(padded, rel=1e-6)
        treadle.fit(scenarios.Gated(strategy == "ddp"), corpus, corpus, run_dir=strategy, **settings)
        assert_alike(strategy, f"{strategy}-cut")
        assert [row["step"] for row in rows(f"{strategy}-cut", "val/loss")] == [5, 10, 15]
        assert_alike("meta", f"{strategy}-meta")
        assert_alike("empty", f"{strategy}-empty")

        last = rows(f"{strategy}-eval")[-1]
        assert last["val/seven/accuracy"] == pytest.approx(6 / 7, rel=1e-15)
        assert (last["val/seven/ids"], last["val/one/ids"]) == (90123456, 90)

        assert_same_run(checkpoint(f"{strategy}-nan", 4), checkpoint(f"{strategy}-nan", 5))
        assert [(row["step"], row["cause"]) for row in rows(f"{strategy}-nan", "event")] == [(5, "loss")]

        assert_same_run(f"{strategy}-whole", f"{strategy}-broken")
        assert rows(f"{strategy}-whole") == rows(f"{strategy}-broken")
    assert done.stderr.count("Passing over the damaged checkpoint") == 2
    with safetensors.safe_open(checkpoint("fsdp-meta", 15) / "model-00000.safetensors", "pt") as shard:
        assert len(shard.get_tensor("net.1.0.weight")) == -(-7 // devices)
    assert {ip for path in Path().glob("listening-*") for ip in path.read_text().split()} == {"127.0.0.1"}


def test_a_run_moves_between_ranks_and_strategies():
    corpus = scenarios.corpus()
    treadle.fit(kit.Tagger(), corpus, corpus, run_dir="still", **scenarios.ELASTIC)
    for devices, strategy, step in ((2, "ddp", 3), (3, "fsdp", 7), (2, "fsdp", 11)):
        python(SCRIPT, devices, "elastic", strategy, step)
        assert saved_steps("moved")[-1] == step
    treadle.fit(kit.Tagger(), corpus, corpus, run_dir="moved", **scenarios.ELASTIC)
    assert_alike("still", "moved")


def test_sharded_ranks_may_use_different_weights_and_drop_layers():
    python(SCRIPT, 2, "experts")
    treadle.fit(task := scenarios.Experts(), range(8), **scenarios.EXPERTS)
    for folder in ("new", "old"):
        assert_close(treadle.load_weights(folder), task.state_dict())
    assert saved_steps("dropping") == [6]


def assert_equals_one_rank():
    scenarios.troubled("alone", None)
    assert saved_steps("run")[-1] == 8
    assert_close(treadle.load_weights("run"), treadle.load_weights("alone"))


def assert_no_rank_is_left():
    def gone(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    kit.wait_for(lambda: all(gone(int(path.name[4:])) for path in Path().glob("pid-*")))


@pytest.mark.parametrize(
    ("kind", "code", "message", "newest"),
    [
        ("signal", 75, "Paused at step 5 by SIGTERM", 5),
        ("raise", 1, "Rank 1 failed: Traceback", None),
        ("kill", 1, "Rank 1 was killed by SIGKILL", None),
        ("orphan", -9, "", None),
    ],
)
def test_trouble_on_one_rank_ends_them_all(kind, code, message, newest):
    done = python(SCRIPT, 2, "fault", kind, check=False)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr
    assert newest in (None, saved_steps("run")[-1])
    assert_no_rank_is_left()
    scenarios.troubled("run", None)
    assert_equals_one_rank()


def test_ranks_restart_together_after_one_runs_out_of_memory():
    assert "micro-batches of 3" in python(SCRIPT, 2, "fault", "memory", "fsdp").stdout
    assert_equals_one_rank()


def test_ranks_with_different_data_are_refused():
    assert "other training data than rank 0" in python(SCRIPT, 2, "unseeded", check=False).stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_torchrun_restarts_from_the_last_checkpoint():
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = python("-m", "torch.distributed.run", *options, SCRIPT, 1, "fault", "kill", GLOO_SOCKET_IFNAME="lo")
    assert "Resuming from step 4" in done.stdout
    assert_equals_one_rank()


def test_the_command_line_runs_under_srun_and_starts_ranks_itself():
    job = kit.write_job("steps: 4")
    shared = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": free_port()}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", "treadle", "train", job, "run_dir=srun"],
            env=kit.environment(SLURM_PROCID=rank, SLURM_LOCALID=rank, GLOO_SOCKET_IFNAME="lo", **shared),
        )
        for rank in "01"
    ]
    assert [task.wait(200) for task in tasks] == [0, 0]
    assert kit.cli("train", job, "run_dir=own", "devices=2", "time_limit=0.01", check=False).returncode == 75
    assert "2 ranks (ddp)" in kit.cli("train", job, "run_dir=own", "devices=2", "workers=1").stdout
    assert_same_run("srun", "own")


def test_slurms_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_PROCID": "5"})
    assert _from_slurm() == {}
    os.environ.update(SLURM_STEP_ID="0", SLURM_STEP_NODELIST="gpu[03-05,9],x1", SLURM_STEP_TASKS_PER_NODE="4(x2)")
    assert [_from_slurm()[name] for name in ("RANK", "MASTER_ADDR", "LOCAL_WORLD_SIZE")] == ["5", "gpu03", "4"]


def test_a_notebook_is_told_how_to_launch(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py"])
    with pytest.raises(treadle.InputError, match=r"python train\.py"):
        treadle.fit(kit.Recorder(), range(4), devices=2, device="cpu")


def test_weights_on_the_meta_device_that_nothing_initialises_are_refused():
    with torch.device("meta"):
        model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8), nn.BatchNorm1d(4))
        materialize(model, 0)
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        model.register_parameter("extra", nn.Parameter(torch.zeros(2)))
    with pytest.raises(treadle.InputError, match=r"'extra'.*reset_parameters"):
        materialize(model, 0)
