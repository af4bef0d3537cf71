import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

import treadle

from kit import SGD, Noisy, Recorder, assert_same_run, classifier, rows, saved_steps, start, status, wait_for

SETTINGS = {"batch_size": 8, "steps": 12, "log_every": 2, "eval_every": 5}


def train(folder="run", task=None, data=None, val=None, **settings):
    return treadle.fit(task or classifier(), data or Noisy(), val or Noisy(9), run_dir=folder, **SETTINGS | settings)


class Stalling(Noisy):
    """Hangs from its nth read on, in whichever process."""

    def __init__(self, size, nth):
        super().__init__(size)
        self.left = nth

    def __getitem__(self, index):
        self.left -= 1
        if self.left < 0:
            Path("stalled").touch()
            time.sleep(1000)
        return super().__getitem__(index)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("number", "code", "where"),
    [
        (signal.SIGTERM, 75, lambda: {"data": Stalling(40, 70)}),
        (signal.SIGINT, 130, lambda: {"data": Stalling(40, 70), "workers": 2}),
        (signal.SIGUSR1, 75, lambda: {"data": Stalling(40, 70), "workers": 2}),
        (signal.SIGHUP, 75, lambda: {"val": Stalling(9, 3)}),
        (signal.SIGTERM, 75, lambda: {"data": Stalling(40, 0)}),
    ],
)
def test_a_signal_to_the_group_ends_a_stalled_run_at_a_whole_step(number, code, where):
    train("whole")
    process = start(train, **where())
    wait_for(Path("stalled").exists)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, number)
    assert status(process) == code
    assert not alive(workers)
    assert saved_steps("run") or where().get("data").left == 0
    train()
    assert_same_run("whole", "run")
    assert rows("whole") == rows("run")


@pytest.mark.parametrize(("step", "saved"), [(0, 0), (4, 5)])
def test_a_signal_inside_a_step_abandons_a_slow_one_and_finishes_a_quick_one(step, saved):
    def signalled():
        task = classifier()
        task.model.register_forward_hook(
            lambda *_: signal.raise_signal(signal.SIGTERM) if task.training and task.current_step == step else None
        )
        train(task=task)

    train("whole")
    assert status(start(signalled)) == 75
    assert saved_steps("run") == [saved]
    train()
    assert_same_run("whole", "run")


def test_a_signal_that_other_code_turns_into_an_error_still_pauses():
    class Masking(Noisy):
        def __getitem__(self, index):
            try:
                signal.raise_signal(signal.SIGTERM)
            except BaseException:
                raise ValueError("no such example") from None

    assert status(start(train, data=Masking())) == 75


def test_a_second_ctrl_c_does_not_wait_for_the_save():
    def with_stuck_writer():
        treadle.checkpoint.store.write_tensors = lambda *_: Path("saving").touch() or time.sleep(1000)
        train(data=Stalling(40, 70))

    process = start(with_stuck_writer)
    for sign in ("stalled", "saving"):
        wait_for(Path(sign).exists)
        time.sleep(0.2)
        os.kill(process.pid, signal.SIGINT)
    assert status(process) == 130


def test_workers_do_not_outlive_a_hard_kill():
    process = start(train, data=Stalling(40, 70), workers=2)
    wait_for(Path("stalled").exists)
    workers = psutil.Process(process.pid).children()
    process.kill()
    assert len(workers) == 2
    wait_for(lambda: not alive(workers))


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the model moves, by 10 seconds a step."""
    now = [1000.0]
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])

    def slow_task():
        task = classifier()
        task.model.register_forward_hook(lambda *_: now.__setitem__(0, now[0] + 10 * task.training))
        return task

    return slow_task


def test_reruns_under_a_time_limit_end_in_time_and_add_up_to_the_unbroken_run(clock):
    train("whole")
    steps = []
    while not steps or steps[-1] < 12:
        began = time.monotonic()
        steps.append(train(task=clock(), time_limit="45s").step)
        assert time.monotonic() - began < 45
        assert saved_steps("run")[-1] == steps[-1]
    assert steps == [3, 6, 9, 12]
    assert train(time_limit=1e-3).finished
    assert_same_run("whole", "run")
    assert rows("whole") == rows("run")


def test_even_too_short_a_lease_makes_progress():
    assert any(train(time_limit=1e-6).finished for _ in range(20))


def test_by_default_saves_go_by_the_clock(clock):
    train(task=clock(), steps=20, keep=9, observers=[lambda _: time.sleep(0.03)])
    assert saved_steps("run")[0] == 8 and len(saved_steps("run")) >= 3


def test_fit_works_off_the_main_thread_of_a_daemon():
    def in_thread():
        thread = threading.Thread(target=train, kwargs={"workers": 2, "compile": True})
        thread.start()
        thread.join()

    train("whole")
    process = multiprocessing.get_context("fork").Process(target=in_thread, daemon=True)
    process.start()
    assert status(process) == 0
    assert_same_run("whole", "run")


@pytest.mark.parametrize(("cause", "requeued"), [("end", True), (signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_slurm_jobs_are_requeued_when_their_time_is_up_but_not_when_cancelled(cause, requeued, monkeypatch, tmp_path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > called\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + (3 if cause == "end" else 9999)))
    observers = [] if cause == "end" else [lambda _: signal.raise_signal(cause)]
    assert status(start(train, steps=10**7, observers=observers, quiet=True)) == 75
    assert saved_steps("run")
    assert (Path("called").exists() and Path("called").read_text() == "requeue 41\n") == requeued


def exploding(bad_steps):
    """Ids for `Recorder`, of which those that the given steps draw are huge."""
    treadle.fit(dry := Recorder(), range(200), batch_size=2, steps=100)
    bad = {i for step in bad_steps for i in dry.seen[step - 1]}
    return [1e5 + i if i in bad else 10 + i / 100 for i in range(200)]


def test_a_rollback_passes_over_the_batches_wherever_the_checkpoints_are():
    data, settings = exploding([20, 21, 22]), {"batch_size": 2, "steps": 40, "rollback": True, "optimizer": SGD}
    treadle.fit(Recorder(), data, run_dir="often", save_every=3, log_every=1, **settings)
    result = treadle.fit(Recorder(), data, run_dir="never", **settings)
    assert_same_run("often", "never")
    assert result.step == 40 and result.metrics["train/loss"] < 1
    assert [(row["step"], row["start"], row["end"]) for row in rows("often", "event")] == [(20, 38, 48)]
    assert [row["step"] for row in rows("often", "train/loss")] == list(range(1, 41))


def test_rollbacks_are_bounded():
    with pytest.raises(treadle.DivergedError, match=r"all 2 of rollback\.retries"):
        treadle.fit(Recorder(), exploding(range(20, 60)), batch_size=2, steps=40, rollback={"retries": 2})
