import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch

import treadle

from kit import classifier, cli, environment, points, python, rows, saved_steps, write_job


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "classifier", "epocs=1"], ["train", "classifier", "data.trian=x"]]
)
def test_help_and_bad_settings_do_not_import_torch(words):
    done = python("-X", "importtime", "-m", "treadle", *words, check=False)
    assert done.returncode == (0 if "--help" in words else 2)
    assert not [line for line in done.stderr.splitlines() if line.endswith("| torch")]
    assert "Traceback" not in done.stderr


def test_a_users_project_gets_every_command():
    job = write_job("steps: 7")
    assert cli("train", job, "time_limit=0.01", check=False).returncode == 75
    assert "Resuming from step 1" in cli("train", job).stdout
    (folder,) = Path("runs").iterdir()
    assert f"val/loss {rows(folder)[-1]['val/loss']:.6g}" in cli("eval", folder).stdout
    cli("export", folder, "--module", "model", "-o", "out.safetensors")
    classifier().model.load_state_dict(safetensors.torch.load_file("out.safetensors"))
    assert treadle.train(folder / "config.yaml").step == 7
    shutil.rmtree(folder / "checkpoints")
    cli("predict", folder, "new.csv", "-o", "out.txt")
    assert Path("out.txt").read_text() == "new.csv 2 9"
    assert "bit for bit" in cli("verify", job).stdout


def test_the_users_exception_keeps_its_traceback():
    Path("project").mkdir()
    Path("project/mine.py").write_text("def build(settings):\n    return 1 / 0\n")
    Path("project/job.yaml").write_text("build: mine.build")
    done = cli("train", "project/job.yaml", check=False)
    assert done.returncode == 1 and 'mine.py", line 2' in done.stderr


def test_devices():
    assert "auto plan" in cli("devices").stdout


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_pauses():
    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "treadle", "train", write_job("steps: 1000000"), "run_dir=run"]
    process = subprocess.Popen(command, env=environment(TERM="xterm"), stdout=follower, stderr=follower)
    os.close(follower)
    shown = b""
    while b" left" not in shown:
        shown += os.read(leader, 4096)
    process.send_signal(signal.SIGINT)
    with pytest.raises(OSError):
        while os.read(leader, 4096):
            pass
    assert process.wait(60) == 75
    assert b"examples/s" in shown and b"\x1b[" in shown
    assert saved_steps("run")


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch):
    from types import SimpleNamespace

    updates = []
    handle = SimpleNamespace(update=lambda data, raw: updates.append(data["text/html"]))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: handle))
    treadle.fit(classifier(), points(), steps=3, log_every=1, observers=[lambda _: time.sleep(0.25)])
    assert "<progress" in updates[0] and updates[-1] == ""
