from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import treadle

from kit import Tagger, assert_same, checkpoint, classifier, pad, pause_at, points, rows, saved_steps, sentences


class Scripted(treadle.Supervised):
    """Its validation score is a function of how far it has trained."""

    def __init__(self, scores):
        super().__init__(classifier().model, nn.CrossEntropyLoss())
        self.scores = scores
        self.register_buffer("age", torch.zeros(()))

    def after_step(self, step):
        self.age += 1

    def evaluate(self, batch):
        return {"error": float(np.interp(self.age.item(), range(1, len(self.scores) + 1), self.scores))}


def run(scores, folder="run", **settings):
    task = Scripted(scores)
    settings = {"batch_size": 40, "epochs": len(scores), "log_every": 1} | settings
    return task, treadle.fit(task, points(), points(), run_dir=folder, **settings)


def test_the_newest_and_the_best_are_both_kept_and_the_user_is_told(capsys):
    task, result = run([5, 1, 2, 3, 4, 6], keep={"last": 1, "best": 1, "metric": "error"})
    assert saved_steps("run") == [2, 6]
    assert treadle.load_weights("run")["age"] == 6
    assert task.age == safetensors.torch.load_file("run/model.safetensors")["age"] == 2
    assert result.metrics["val/error"] == rows("run", "val/error")[-1]["val/error"] == 1
    assert "holds the best weights" in capsys.readouterr().out


def test_the_average_is_that_of_exactly_the_best_three_across_a_resume():
    scores, keep = [9, 2, 8, 1, 7, 3, 9], {"last": 1, "best": 3, "metric": "val/error", "final": "average"}
    run(scores, keep=keep, observers=pause_at(5))
    task, _ = run(scores, keep=keep)
    assert saved_steps("run") == [2, 4, 6, 7]
    best = [treadle.load_weights(checkpoint("run", step)) for step in (4, 2, 6)]
    torch.testing.assert_close(task.model[0].weight, sum(each["model.0.weight"] for each in best) / 3)
    assert task.model[1].num_batches_tracked == 4
    for more in ({"average": 5}, {"best": 5, "average": 5}):
        with pytest.raises(treadle.InputError, match="best 5"):
            run(scores, keep=keep | more)


def test_permanent_checkpoints():
    run([1] * 7, save_every=1, keep={"last": 2, "every": "3 epochs"})
    assert saved_steps("run") == [3, 6, 7]


def test_early_stopping_survives_a_restart_after_each_validation():
    settings = {"early_stopping": {"patience": 3, "metric": "error"}}
    whole = run([2] + [1] * 19, "whole", **settings)[1]
    steps = [run([2] + [1] * 19, observers=[lambda r: r.kind == "eval"], **settings)[1].step for _ in range(7)]
    assert (whole.step, whole.finished, steps) == (5, True, [1, 2, 3, 4, 5, 5, 5])
    assert rows("whole") == rows("run")


def test_a_metric_must_exist_and_have_a_direction():
    with pytest.raises(treadle.InputError, match="Did you mean 'val/error'"):
        run([1], keep={"best": 1, "metric": "err"})
    with pytest.raises(treadle.InputError, match=r"keep\.mode"):
        run([1], "other", keep={"best": 1, "metric": "quality"})


def test_exports_load_strictly_with_tied_weights():
    def tied():
        task = Tagger()
        task.net[3].weight = task.net[0].weight
        return task

    treadle.fit(
        task := tied(), sentences(), sentences(), collate=pad, run_dir="run", steps=3, ema=0.5, keep={"best": 2}
    )
    for which in ("final", "last", "best", "average", "ema"):
        treadle.Run("run").export("out.safetensors", which, module="net")
        weights = safetensors.torch.load_file("out.safetensors")
        tied().net.load_state_dict(weights, strict=True)
        assert_same(weights["0.weight"], weights["3.weight"])
        assert which != "final" or torch.equal(weights["0.weight"], task.net[0].weight)
    with pytest.raises(treadle.InputError, match="belongs to the run"):
        treadle.Run("run").export("run/model.safetensors", "ema")


def test_a_finished_run_keeps_its_choice_when_it_is_given_other_validation_data():
    x, y = points().tensors
    settings = {"run_dir": "run", "epochs": 6, "optimizer": {"lr": 0.05}, "keep": {"best": 1}}
    treadle.fit(exact := classifier(), points(), torch.utils.data.TensorDataset(x, 1 - y), **settings)
    before = Path("run/model.safetensors").read_bytes()
    again = treadle.fit(classifier(), points(), points(), **settings)
    assert Path("run/model.safetensors").read_bytes() == before
    assert treadle.evaluate(exact, points()) == {n[4:]: v for n, v in again.metrics.items() if n.startswith("val/")}
    assert exact.training
    treadle.Run("run").export("best.pt")
    assert_same(torch.load("best.pt", weights_only=True), dict(exact.state_dict()))


def test_probes_leave_no_trace_in_a_running_metric():
    class Counting(treadle.Supervised):
        def forward(self, batch):
            self.seen += 0 if self.training else len(batch[0])
            return super().forward(batch)

    task = Counting(classifier().model, torch.nn.CrossEntropyLoss())
    task.seen = torch.zeros(())
    treadle.fit(task, points(), points(9), steps=1, save_every=1)
    assert task.seen == 9
