"""The mirror against a plain folder, driven as the loop drives it."""

import logging
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from checkpoint.mirror_kit import Machine, contents, eventually, quick  # noqa: F401
from fsspec.implementations.memory import MemoryFileSystem

from treadle.checkpoint import manifest, mirror, remote
from treadle.checkpoint.mirror import Mirror
from treadle.checkpoint.reading import newest, steps_in
from treadle.errors import CheckpointError, InputError

COPY = Path("copy")


def mirrored():
    return steps_in(COPY / "checkpoints")


def file_of(root, step, name="model.safetensors"):
    return Path(root) / "checkpoints" / manifest.folder_name(step) / name


def flip(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


class Writes:
    """Records what is written to a folder, and can hold it back or fail it."""

    def __init__(self, monkeypatch):
        self.names, self.failing = [], None
        self.open, self.entered = threading.Event(), threading.Event()
        self.open.set()
        put = remote._Disk._put

        def gated(disk, name, source):
            self.entered.set()
            self.open.wait()
            if self.failing and name.endswith(self.failing):
                raise ConnectionError("the line is down")
            put(disk, name, source)
            self.names.append(name)

        monkeypatch.setattr(remote._Disk, "_put", gated)

    def steps(self):
        return [manifest.step_of(name.split("/")[1]) for name in self.names if name.endswith("manifest.json")]


@pytest.fixture
def writes(monkeypatch):
    writes = Writes(monkeypatch)
    yield writes
    writes.open.set()


def test_a_blank_machine_gets_the_newest_the_kept_and_the_side_files():
    first = Machine("a", COPY)
    assert first.mirror.seconds == 0
    first.run(1, 2, 3, 4, 5, keep=[2])
    assert mirrored() == [2, 4, 5]
    assert first.mirror.seconds > 0

    Machine("b", COPY)
    assert steps_in(Path("b/checkpoints")) == [2, 5]
    assert contents("b").items() < contents("a").items()
    assert {"metrics.jsonl", "config.yaml", "run.json"} < contents("b").keys()


def test_the_manifest_goes_last_and_an_amendment_sends_no_tensors(writes):
    machine = Machine("a", COPY)
    machine.save(1)
    machine.settle()
    assert writes.names[-1].endswith("manifest.json") and "metrics.jsonl" in writes.names
    writes.names.clear()
    machine.store.amend(1, {"job": "job", "finished": True})
    assert machine.mirror.close()
    assert writes.names == ["checkpoints/step-00000001/manifest.json"]
    assert newest(COPY / "checkpoints").record["finished"]


def test_a_backlog_is_skipped_and_what_is_being_read_is_not_pruned(writes):
    machine = Machine("a", COPY)
    writes.open.clear()
    machine.save(1, last=1)
    writes.entered.wait()
    for step in (2, 3, 4, 5):
        machine.save(step, last=1, keep=[3])
    assert steps_in(Path("a/checkpoints")) == [1, 3, 5]
    writes.open.set()
    assert machine.mirror.close()
    assert writes.steps() == [1, 3, 5]
    assert not machine.mirror.in_use()


def test_the_final_weights_and_the_last_lines_of_the_log_arrive():
    machine = Machine("a", COPY)
    machine.save(1)
    Path("a/model.safetensors").write_bytes(b"weights")
    machine.mirror.push_file(Path("a/model.safetensors"))
    machine.settle()
    machine.log(2)
    assert machine.mirror.close()
    assert contents(COPY) == contents("a")


def test_close_gives_up_and_the_next_start_catches_up(writes, caplog):
    writes.failing = "manifest.json"
    machine = Machine("a", COPY)
    machine.save(1)
    Path("a/model.safetensors").write_bytes(b"weights")
    assert not machine.mirror.close()
    assert "is behind" in caplog.text and "the line is down" in caplog.text
    assert caplog.text.count("Training and local checkpoints go on") == 1

    Machine("b", COPY)
    assert newest(Path("b/checkpoints")) is None  # An unfinished upload is no checkpoint, and no damage.
    writes.failing = None
    assert Machine("a", COPY).mirror.close()
    assert contents(COPY) == contents("a")


def test_catching_up_leaves_out_weights_from_before_the_run_was_extended():
    Machine("a", "elsewhere").run(1)
    Path("a/model.safetensors").write_bytes(b"stale")
    os.utime("a/model.safetensors", (0, 0))
    assert Machine("a", COPY).mirror.close()
    assert mirrored() == [1] and not (COPY / "model.safetensors").exists()


def test_close_with_a_timeout_abandons_a_stuck_upload(writes, caplog):
    writes.open.clear()
    machine = Machine("a", COPY)
    machine.save(1)
    assert not machine.mirror.close(0.01)
    assert "is behind" in caplog.text and "step 1 is safe" in caplog.text


def test_a_mirror_that_has_everything_is_not_called_behind_for_lack_of_time(caplog):
    machine = Machine("a", COPY)
    machine.save(1)
    machine.settle()
    assert machine.mirror.close(0) and not caplog.text


def test_a_slow_upload_is_awaited_while_the_server_answers(writes, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE", 0.5)
    monkeypatch.setattr(remote, "_SLOWEST", 0.1)
    monkeypatch.setattr(mirror, "_TRIES", 1)
    writes.open.clear()
    machine = Machine("a", COPY)
    machine.save(1)
    threading.Timer(1.2, writes.open.set).start()
    assert machine.mirror.close()
    assert len(writes.names) == len(set(writes.names))


def test_a_stuck_upload_does_not_hold_the_interpreter():
    script = """
import pathlib, threading, torch
from treadle.checkpoint import mirror, remote, store
entered = threading.Event()
remote._Disk._put = lambda *_: (entered.set(), threading.Event().wait())
copy = mirror.Mirror("copy", pathlib.Path("a"))
store.Store(pathlib.Path("a/checkpoints"), on_commit=copy.push).save(1, {"m": {"w": torch.ones(1)}}, {})
entered.wait()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda: flip(file_of(COPY, 2)), "does not match its hash"),
        (lambda: file_of(COPY, 2).unlink(), "model.safetensors is missing"),
        (lambda: file_of(COPY, 2, "manifest.json").write_text("{"), "is not a manifest"),
    ],
)
def test_damage_there_is_passed_over_and_then_mended(damage, why, caplog):
    Machine("a", COPY).run(1, 2)
    damage()
    second = Machine("b", COPY)
    assert [path.name for path in Path("b/checkpoints").iterdir()] == ["step-00000001"]
    assert why in caplog.text and "step-00000002" in caplog.text
    second.run(2)
    assert contents(COPY) == contents("a")


def test_nothing_readable_anywhere_stops_the_run():
    Machine("a", COPY).run(1, 2)
    flip(file_of(COPY, 1))
    flip(file_of(COPY, 2))
    with pytest.raises(CheckpointError, match=r"(?s)step-00000002.*step-00000001.*another mirror"):
        Machine("b", COPY)
    assert not contents("b")


def test_a_lost_kept_checkpoint_or_log_does_not_cost_the_resume(caplog):
    Machine("a", COPY).run(1, 2, 3, keep=[1])
    flip(file_of(COPY, 1))
    (COPY / "metrics.jsonl").unlink()
    Machine("b", COPY)
    assert steps_in(Path("b/checkpoints")) == [3]
    assert "keeps step 1" in caplog.text and "will have a gap" in caplog.text


def test_a_damaged_local_checkpoint_is_replaced_and_set_aside():
    Machine("a", COPY).run(1, 2)
    flip(file_of("a", 2))
    Machine("a", COPY).mirror.close()
    assert newest(Path("a/checkpoints")).step == 2
    assert len(list(Path("a/checkpoints").glob("damaged-step-00000002-*"))) == 1


def test_a_local_run_that_is_further_on_is_left_alone():
    Machine("a", COPY).run(1)
    Machine("a", "elsewhere").run(2)
    before = contents("a")
    assert Machine("a", COPY).mirror.close()
    assert contents("a") == before == contents(COPY)


def test_another_job_is_neither_fetched_nor_overwritten(caplog):
    Machine("a", COPY).run(4, 5)
    Machine("b", "elsewhere", job="other").run(1)
    there, here = contents(COPY), contents("b")
    other = Machine("b", COPY, job="other")
    assert contents("b") == here and "another job" in caplog.text
    for step in (5, 6, 7):
        other.save(step)
    assert not other.mirror.close()
    assert contents(COPY) == there


def test_a_newer_format_is_refused_and_not_overwritten():
    Machine("a", COPY).run(1)
    file_of(COPY, 1, "manifest.json").write_text('{"format": 99}')
    there = contents(COPY)
    with pytest.raises(InputError, match="format 99"):
        Machine("b", COPY)
    blind = Machine("c", COPY, restore=False)
    blind.save(2)
    assert not blind.mirror.close()
    assert contents(COPY) == there


def test_a_blind_start_writes_nothing_until_it_is_past_the_mirror(caplog):
    Machine("a", COPY).run(4, 5)
    there = contents(COPY)
    blind = Machine("b", COPY, restore=False, noise=1)
    blind.save(1)
    eventually(lambda: "already holds this job at step 5" in caplog.text)
    blind.save(5)
    assert not blind.mirror.close()
    assert contents(COPY) == there
    Machine("b", COPY, restore=False, noise=1).run(6, keep=[1])
    assert mirrored() == [1, 5, 6]


def test_a_run_that_went_back_drops_its_own_later_checkpoints():
    machine = Machine("a", COPY)
    for step in (1, 5):
        machine.save(step)
        machine.settle()
    machine.store.tidy(1)
    machine.run(2)
    assert mirrored() == [1, 2]


def test_pruning_takes_unfinished_uploads_but_nothing_foreign():
    Machine("a", COPY).run(2, 3)
    shutil.copytree(file_of(COPY, 2).parent, file_of(COPY, 1).parent)
    file_of(COPY, 1, "manifest.json").unlink()
    file_of(COPY, 2, "notes.txt").write_text("mine")
    (COPY / "README.md").write_text("mine")
    Machine("a", COPY).run(4, 5)
    assert mirrored() == [2, 4, 5]
    assert file_of(COPY, 2).exists() and (COPY / "README.md").exists()


def test_a_silent_mirror_does_not_hold_the_start(monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(remote, "PATIENCE", 0.05)
    monkeypatch.setattr(MemoryFileSystem, "ls", lambda *_, **__: release.wait())
    Machine("a", "memory://silent")
    release.set()
    assert "cannot be reached (no answer" in caplog.text and "from the beginning" in caplog.text


def test_one_failed_request_does_not_make_a_blank_machine_start_afresh(monkeypatch):
    Machine("a", COPY).run(1)

    def names(*_):
        monkeypatch.delattr(remote._Disk, "names")
        raise remote.RemoteError("the line is down")

    monkeypatch.setattr(remote._Disk, "names", names, raising=False)
    Machine("b", COPY)
    assert steps_in(Path("b/checkpoints")) == [1]


def test_checkpoints_that_are_seen_but_cannot_be_fetched_stop_a_blank_machine(monkeypatch):
    Machine("a", COPY).run(1)

    def fetch(*_):
        raise remote.RemoteError("the line is down")

    monkeypatch.setattr(remote.Remote, "fetch", fetch)
    with pytest.raises(CheckpointError, match=r"cannot be fetched \(the line is down\)"):
        Machine("b", COPY)
    assert not contents("b")


def test_credentials_are_kept_out_of_messages(monkeypatch, caplog):
    url = "memory://alice:s3cr%2Bet@place/run?sig=signed-value"
    monkeypatch.setenv("SOME_TOKEN", "token-from-the-environment")

    def leak(*_, **__):
        raise PermissionError(f"{url} refused s3cr+et, signed-value and token-from-the-environment")

    monkeypatch.setattr(MemoryFileSystem, "ls", leak)
    caplog.set_level(logging.DEBUG, "treadle")
    machine = Machine("a", url)
    machine.save(1)
    machine.mirror.close()
    assert "memory://place/run" in caplog.text and "refused" in caplog.text
    for secret in ("alice", "s3cr", "signed-value", "token-from"):
        assert secret not in caplog.text


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://key:secret@bucket/run", "no protocol 's4'"),
        ("s3:/bucket/run", "two slashes"),
        ("memory://", "names no place"),
        ("hf://spaces/me/demo", "not a model repository"),
        ("hf://me", "hf://OWNER/NAME"),
        ("./a/../a", "the run folder itself"),
        ("file://a", "the run folder itself"),
    ],
)
def test_bad_urls_are_refused(url, message):
    with pytest.raises(InputError, match=message) as caught:
        Mirror(url, Path("a"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("protocol", "extra"), [("s3", "s3"), ("gs", "gcs"), ("hf", "hub")])
def test_a_missing_package_names_its_extra(protocol, extra, monkeypatch):
    def missing(protocol):
        raise ImportError

    monkeypatch.setattr("fsspec.get_filesystem_class", missing)
    with pytest.raises(InputError, match=rf"pip install 'treadle\[{extra}\]'"):
        Mirror(f"{protocol}://owner/name", Path("a"))
