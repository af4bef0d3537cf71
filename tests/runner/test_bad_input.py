import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle

from kit import Recorder, Tagger, classifier, points, rows, saved_steps, sentences


def returning(make, counts=None):
    class Returning(Recorder):
        def forward(self, batch):
            return make(self.weight * batch)

        def counts(self, batch):
            return counts or {}

    return Returning()


@pytest.mark.parametrize(
    ("task", "train", "settings", "message"),
    [
        (classifier(), points(), {"batchsize": 4}, "Did you mean 'batch_size'"),
        (classifier(), points(), {"lr": 0.1}, "Did you mean 'optimizer.lr'"),
        (classifier(), points(), {"optimizer": {"weight_decy": 0}}, "Did you mean 'weight_decay'"),
        (classifier(), points(), {"optimizer": "adamv"}, "Did you mean 'adam"),
        (classifier(), points(), {"optimizer": {"betas": (2, 2)}}, "Invalid beta"),
        (classifier(), points(), {"optimizer": torch.optim.SGD([torch.ones(1)])}, "Describe it instead"),
        (classifier(), points(), {"steps": 1, "epochs": 1}, "not both"),
        (classifier(), points(), {"time_limit": "soon"}, "time_limit='soon'.*'50m'"),
        (classifier(), points(), {"eval_every": "2 epoks"}, "2 epochs"),
        (classifier(), points(), {"device": "cuda:99"}, "more than this machine has"),
        (classifier(), points(), {"lengths": [1, 2]}, "each of the 40"),
        (classifier(), points(), {"init_from": "weigths.pt"}, "weigths.pt"),
        (classifier(), [], {}, "train is empty"),
        (classifier(), DataLoader(points()), {}, "loader.dataset"),
        (classifier(), iter(points()), {}, "map-style"),
        (classifier(), points().tensors, {}, "TensorDataset"),
        (Tagger(), sentences(), {}, "collate="),
        (nn.Linear(1, 1), points(), {}, "treadle.Supervised"),
        (treadle.Supervised(nn.Linear(6, 1), nn.MSELoss()), points(), {}, "wrong elements"),
        (returning(lambda x: x), range(9), {}, "must be a scalar"),
        (returning(lambda x: (x.mean(), x)), range(9), {}, "returned a tuple"),
        (returning(lambda x: x.mean().detach()), range(9), {}, "does not depend on any trainable"),
        (returning(lambda x: {"cost": x.mean()}), range(9), {}, "no 'loss'"),
        (returning(lambda x: {"loss": x.mean(), "loss/a": x.mean()}), range(9), {}, "count twice"),
        (returning(lambda x: x.mean(), {"tokens": 3}), range(9), {}, r"counts\(\) names 'tokens'"),
    ],
)
def test_bad_input_is_named_before_any_training(task, train, settings, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.fit(task, train, run_dir="run", **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "config.yaml"])
def test_a_users_files_are_never_overwritten(name):
    Path(name).write_text("mine")
    with pytest.raises(treadle.InputError, match="would overwrite"):
        treadle.fit(classifier(), points(), run_dir=".")
    assert Path(name).read_text() == "mine"


class Failing(Recorder):
    def forward(self, batch):
        if self.current_step == 15:
            raise ZeroDivisionError
        return super().forward(batch)


def test_the_users_exception_comes_through_and_the_log_is_wound_back():
    settings = {"run_dir": "run", "steps": 20, "log_every": 1, "save_every": 10}
    with pytest.raises(ZeroDivisionError) as caught:
        treadle.fit(Failing(), range(9), **settings)
    assert caught.traceback[-1].name == "forward"
    assert (saved_steps("run"), rows("run")[-1]["step"]) == ([10], 15)
    treadle.fit(Recorder(), range(9), **settings)
    assert [row["step"] for row in rows("run")] == list(range(1, 21))


def test_much_unsaved_work_is_saved_before_an_exception_comes_through(monkeypatch):
    monkeypatch.setattr("treadle.runner.stage._WORTH_RESCUING", 0)
    with pytest.raises(ZeroDivisionError):
        treadle.fit(Failing(), range(9), run_dir="run", steps=20)
    assert saved_steps("run") == [15]


class Broken:
    def __init__(self, fail):
        self.fail = fail

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.fail() if index == 77 else index


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unreadable_example_is_named(workers):
    with pytest.raises(treadle.ExampleError, match="Example 77 of train cannot be read: ZeroDivisionError"):
        treadle.fit(Recorder(), Broken(lambda: 1 / 0), workers=workers)


def test_the_example_that_kills_a_worker_is_named():
    with pytest.raises(treadle.ExampleError, match=r"died \(exit code -9\) while reading example 77 of train"):
        treadle.fit(Recorder(), Broken(lambda: os.kill(os.getpid(), 9)), workers=2)
    assert not multiprocessing.active_children()
