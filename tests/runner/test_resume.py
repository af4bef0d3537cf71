import json
import multiprocessing
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import treadle

from kit import (
    TESTS,
    Noisy,
    Recorder,
    assert_same,
    assert_same_run,
    checkpoint,
    classifier,
    pause_at,
    points,
    python,
    rows,
    saved_steps,
    state_of,
    write_job,
)


def test_the_ids_before_and_after_a_new_process_are_the_unbroken_runs():
    call = "treadle.fit(t := kit.Recorder(), range(100), run_dir='run', batch_size=4, epochs=2, quiet=True)"
    code = f"import kit, treadle; {call}; print(t.seen)"
    treadle.fit(whole := Recorder(), range(100), batch_size=4, epochs=2)
    treadle.fit(first := Recorder(), range(100), run_dir="run", batch_size=4, steps=7)
    assert first.seen + json.loads(python("-c", code).stdout) == whole.seen
    assert sorted(i for step in whole.seen[:25] for i in step) == list(range(100))


def test_stopping_at_every_step_of_two_epochs_changes_no_bit_and_no_row():
    settings = {"batch_size": 6, "epochs": 2, "log_every": 1, "schedule": {"name": "cosine", "warmup": 2}}
    total = treadle.fit(classifier(width=1024), Noisy(20), Noisy(7), run_dir="whole", **settings).step
    assert total == 7
    for step in range(1, total):
        for observers in (pause_at(step), []):
            result = treadle.fit(
                classifier(width=1024), Noisy(20), Noisy(7), run_dir=str(step), observers=observers, **settings
            )
            assert (result.step, result.finished) == ((step, False) if observers else (total, True))
        assert_same_run("whole", str(step))
        assert rows("whole") == rows(str(step))


@pytest.mark.parametrize("workers", [0, 3])
def test_workers_do_not_change_the_augmentation(workers):
    treadle.fit(classifier(), Noisy(), run_dir="whole", batch_size=6, steps=12)
    treadle.fit(classifier(), Noisy(), run_dir="broken", batch_size=6, steps=5, workers=2)
    treadle.fit(classifier(), Noisy(), Noisy(), run_dir="broken", batch_size=6, steps=12, workers=workers)
    assert_same_run("whole", "broken")
    assert not multiprocessing.active_children()


class Draws:
    def __init__(self, size=10):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return random.random()


def test_draws_differ_by_example_epoch_and_seed_and_repeat_in_a_rerun():
    first, again, other = Recorder(), Recorder(), Recorder()
    for task, seed in ((first, 0), (again, 0), (other, 1)):
        treadle.fit(task, Draws(), batch_size=5, epochs=2, seed=seed)
    assert first.seen == again.seen
    assert len({draw for step in first.seen + other.seen for draw in step}) == 40


def test_a_resume_reads_no_more_at_a_late_step_than_at_an_early_one():
    reads = []
    for steps in (10, 2000):
        treadle.fit(Recorder(), Draws(10**6), run_dir=str(steps), batch_size=2, steps=steps)
        treadle.fit(Recorder(), data := Draws(10**6), run_dir=str(steps), batch_size=2, steps=steps + 1)
        reads.append(len(data.reads))
    assert reads[0] == reads[1] < 60


def edited(**options):
    task = classifier()
    task.loss_fn = nn.CrossEntropyLoss(**options)
    return task


def one_value_changed():
    data = points(400)
    data.tensors[0][321, 2] += 1e-3
    return data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": {"lr": 0.5}}, "optimizer.lr: None -> 0.5"),
        ({"batch_size": 4}, "batch_size: 32 -> 4"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"precision": "bf16"}, "precision: fp32 -> bf16"),
        ({"freeze": "model.0"}, "freeze"),
        ({"steps": 2}, "already at step 4"),
        ({"resume_from": "elsewhere"}, "resume_from"),
        ({"train": lambda: points(401)}, "400 examples -> 401"),
        ({"train": one_value_changed}, "tensors hold other values"),
        ({"train": lambda: [(x * 2, y) for x, y in points(400)]}, "examples have other values"),
        ({"task": lambda: classifier(width=8)}, r"model.0.weight: float32\[16, 6\] -> float32\[8, 6\]"),
        ({"task": lambda: classifier(dropout=0.1)}, "model.3.p: 0.3 -> 0.1"),
        ({"task": lambda: edited(label_smoothing=0.1)}, "the loss's code"),
    ],
)
def test_a_changed_job_is_refused_and_nothing_is_touched(change, message):
    treadle.fit(classifier(), points(400), run_dir="run", steps=4)
    files = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file()}
    settings = {"task": classifier, "train": lambda: points(400), "steps": 8} | change
    with pytest.raises(treadle.ChangedRunError, match=f"(?s){message}.*resume_from=.*step-00000004"):
        treadle.fit(settings.pop("task")(), settings.pop("train")(), run_dir="run", **settings)
    assert files == {path: path.read_bytes() for path in files}


def test_a_run_cannot_be_extended_if_its_schedule_depends_on_its_length():
    treadle.fit(classifier(), points(), run_dir="run", steps=4, schedule="linear")
    with pytest.raises(treadle.ChangedRunError, match="4 steps -> 5, on which the 'linear' schedule"):
        treadle.fit(classifier(), points(), run_dir="run", steps=5, schedule="linear")


def test_a_finished_run_trains_no_further_and_its_last_values_describe_its_file(capsys):
    first = treadle.fit(classifier(), points(), points(9), run_dir="run", epochs=2)
    before, task = rows("run"), classifier()
    nn.init.zeros_(task.model[0].weight)
    assert treadle.fit(task, points(), points(9), run_dir="run", epochs=2) == first
    assert "trains no further" in capsys.readouterr().out
    assert rows("run") == before
    assert_same(task.state_dict(), safetensors.torch.load_file("run/model.safetensors"))
    other = treadle.fit(task, points(), points(20), run_dir="run", epochs=2)
    expected = pytest.approx(task.eval()(points(20).tensors)["loss"].item())
    assert other.metrics["val/loss"] == rows("run")[-1]["val/loss"] == expected


def test_without_run_dir_each_call_starts_anew():
    first, second = (treadle.fit(classifier(), points(), steps=1) for _ in range(2))
    assert first.run_dir != second.run_dir


def test_a_branch_continues_exactly_or_with_other_settings_and_then_needs_no_source():
    treadle.fit(classifier(), Noisy(), run_dir="trunk", steps=6, save_every=2)
    source = checkpoint("trunk", 2)
    treadle.fit(classifier(), Noisy(), run_dir="same", steps=6, resume_from=source)
    assert_same_run("trunk", "same")
    changed = {"resume_from": source, "optimizer": {"lr": 0.0}, "batch_size": 8}
    task = classifier()
    assert treadle.fit(task, Noisy(), run_dir="other", epochs=2, **changed).step == 4
    assert_same(task.model[0].weight, treadle.load_weights(source)["model.0.weight"])
    with pytest.raises(treadle.InputError, match="nothing to train"):
        treadle.fit(classifier(), Noisy(), run_dir="late", steps=2, resume_from=source)
    shutil.rmtree("trunk")
    assert treadle.fit(classifier(), Noisy(), run_dir="other", epochs=3, **changed).step == 9
    with pytest.raises(treadle.InputError, match="does not exist"):
        treadle.fit(classifier(), Noisy(), run_dir="new", resume_from=source)


def test_extra_state_growing_buffers_and_annealing_resume():
    class Stateful(Recorder):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(0))
            self.history = {"pairs": [], 3: None}

        def get_extra_state(self):
            return self.history

        def set_extra_state(self, state):
            self.history = state

        def forward(self, batch):
            return super().forward(batch + len(self.history["pairs"]) + self.queue.sum()) * 0.9**self.current_step

        def after_step(self, step):
            self.queue = torch.cat([self.queue, torch.rand(1)])
            self.history["pairs"].append((step, np.ones(2)))

    for folder, steps in (("whole", 5), ("broken", 2), ("broken", 5)):
        treadle.fit(Stateful(), range(9), run_dir=folder, steps=steps)
    assert_same_run("whole", "broken")


STAGES = [{"steps": 3, "freeze": "model.0"}, {"epochs": 1, "optimizer.lr": 0.01, "schedule": "linear"}]


@pytest.mark.parametrize("step", [2, 3, 5])
def test_stages_share_a_folder_and_resume_as_a_whole(step):
    settings = {"batch_size": 10, "log_every": 1, "stages": STAGES}
    assert treadle.fit(classifier(), Noisy(), points(), run_dir="whole", **settings).step == 7
    for observers in (pause_at(step), []):
        treadle.fit(classifier(), Noisy(), points(), run_dir="broken", observers=observers, **settings)
    assert_same_run("whole", "broken")
    assert rows("whole") == rows("broken")
    assert [(row["stage"], row["lr"]) for row in rows("whole")][2:5] == [(0, 0.001), (1, 0.01), (1, 0.0075)]
    assert_same(treadle.load_weights(checkpoint("whole", 3))["model.0.weight"], classifier().model[0].weight)
    with pytest.raises(treadle.ChangedRunError, match="in stage 1, steps: 3 -> 4"):
        treadle.fit(
            classifier(), Noisy(), run_dir="whole", **settings | {"stages": [STAGES[0] | {"steps": 4}, STAGES[1]]}
        )


def test_a_built_stage_starts_from_the_weights_of_the_one_before():
    job = write_job("stages: [{steps: 3}, {steps: 2, optimizer.lr: 0, model.norm: true, data.size: 20}]")
    treadle.train(job, ["run_dir=run"])
    trained = treadle.load_weights(checkpoint("run", 3))["model.0.weight"]
    assert not torch.equal(trained, classifier().model[0].weight)
    assert_same(treadle.load_weights("run")["model.0.weight"], trained)


def test_the_formats_fixture_resumes():
    shutil.copytree(TESTS / "checkpoint" / "format-1", "run")
    settings = {"batch_size": 8, "steps": 6, "ema": 0.9, "device": "cpu"}
    treadle.fit(classifier(dropout=0), points(), run_dir="run", **settings)
    treadle.fit(classifier(dropout=0), points(), run_dir="new", **settings)
    assert saved_steps("run") == [3, 6]
    for part in ("model", "ema"):  # The first bias has no gradient but rounding noise, which Adam magnifies.
        old, new = ({n: t for n, t in state_of(f)[part].items() if n.endswith("weight")} for f in ("run", "new"))
        torch.testing.assert_close(old, new)
