import errno
import json
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import treadle
from treadle.checkpoint import store as store_module
from treadle.checkpoint.reading import Checkpoint
from treadle.checkpoint.store import Store
from treadle.checkpoint.tensors import whole, write_tensors

from kit import Noisy, assert_same, assert_same_run, checkpoint, classifier, saved_steps, start, status, wait_for


def train(folder="run", **settings):
    return treadle.fit(classifier(), Noisy(), run_dir=folder, **{"steps": 6, "save_every": 2, "keep": 2} | settings)


def test_the_library_reads_what_the_writer_writes():
    tensors = {str(t): (torch.rand(3, 5) * 9).to(t).T for t in (torch.bool, torch.bfloat16, torch.int64, torch.float32)}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "é": torch.arange(9)[::9]}
    with Path("file").open("wb") as file:
        entry = write_tensors(file, tensors)
    assert entry["bytes"] == Path("file").stat().st_size
    assert_same(safetensors.torch.load_file("file"), tensors)


def test_a_kill_at_each_file_operation_leaves_a_whole_checkpoint():
    def killed_at(target):
        calls = iter(range(1000))

        def count(*_):
            if threading.current_thread().name == "treadle-store" and next(calls) == target:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(
            lambda event, _: event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and count()
        )
        train(str(target), keep=1)

    train("whole")
    for target in range(100):
        train(str(target), steps=2)
        if status(start(killed_at, target)) == 0:
            break
        assert [Checkpoint.open(checkpoint(str(target), step)) for step in saved_steps(str(target))]
        train(str(target))
        assert_same_run("whole", str(target))
        assert not list(Path(str(target), "checkpoints").glob(".*"))
    assert 15 < target < 99


def test_a_full_disk_names_the_cause_and_costs_nothing():
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))  # The kernel then fails a write half-way.
        with pytest.raises(treadle.CheckpointError, match=f"step-00000004: {os.strerror(errno.EFBIG)}"):
            train(quiet=True)

    train("whole")
    train(steps=2)
    assert status(start(limited)) == 0
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]
    train()
    assert_same_run("whole", "run")


def flip(path, place=-20):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [flip, lambda path: flip(path, 300), Path.unlink, lambda path: os.truncate(path, 90)]
)
def test_a_damaged_checkpoint_is_passed_over_and_named(name, damage, capsys):
    train("whole")
    train(steps=4)
    damage(checkpoint("run", 4) / name)
    train()
    assert f"step-00000004: {name}" in capsys.readouterr().err
    assert_same_run("whole", "run")
    assert len(list(Path("run/checkpoints").glob("damaged-*"))) == 1


def test_with_no_readable_checkpoint_the_run_stops():
    train()
    for step in saved_steps("run"):
        flip(checkpoint("run", step) / "model.safetensors")
    with pytest.raises(treadle.CheckpointError, match="No checkpoint of this run is readable"):
        train()


def test_a_newer_format_is_refused_by_name():
    train()
    path = checkpoint("run", 6) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 7}))
    with pytest.raises(treadle.InputError, match="format 7"):
        train()


def test_each_checkpoint_of_a_slow_writer_holds_its_own_step(monkeypatch):
    def slow(*arguments):
        time.sleep(0.05)
        return write_tensors(*arguments)

    monkeypatch.setattr(store_module, "write_tensors", slow)
    store, weight = Store(Path("run/checkpoints")), torch.zeros(2_000_000)
    for step in (1, 2, 3):
        store.save(step, {"model": {"weight": weight.fill_(step)}}, {})
        weight.fill_(-1)
    store.wait()
    for step in (1, 2, 3):
        assert (whole(Checkpoint.open(store.path(step)).part("model"))["weight"] == step).all()


def test_pruning_touches_only_what_the_store_wrote():
    train(steps=2)
    mine = [checkpoint("run", 2) / "notes.txt", checkpoint("run", 1) / "x", Path("run/checkpoints/step-best/x")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    train(steps=10)
    assert all(path.exists() for path in mine)
    assert saved_steps("run") == [1, 2, 8, 10]


def test_a_second_writer_is_refused_and_a_dead_ones_lock_is_not_in_the_way():
    holder = start(train, workers=1, observers=[lambda _: Path("holding").touch() or time.sleep(100)])
    wait_for(Path("holding").exists)
    with pytest.raises(treadle.InputError, match="Another process"):
        train()
    holder.kill()
    holder.join()
    assert train().finished
