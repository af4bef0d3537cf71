import dataclasses
import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.engine.dropout import quick_dropout
from treadle.engine.hardware import Hardware

from kit import Recorder, assert_same, assert_same_run, classifier, exact_classifier, pause_at, points


def plan_of(folder):
    return json.loads(Path(folder, "run.json").read_text())["plan"]


def pretend(monkeypatch, **changes):
    real = Hardware.of
    monkeypatch.setattr(Hardware, "of", lambda *arguments: dataclasses.replace(real(*arguments), **changes))


def wide(kind=treadle.Supervised):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(6, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 2))
    return kind(layers, nn.CrossEntropyLoss())


def test_auto_takes_bf16_only_where_the_hardware_has_it_and_the_work_repays_it(monkeypatch):
    pretend(monkeypatch, precisions=("fp32",))
    treadle.fit(wide(), points(), run_dir="without", steps=1, batch_size=80)
    pretend(monkeypatch, precisions=("fp32", "bf16"))
    result = treadle.fit(task := wide(), points(), points(), run_dir="with", steps=1, batch_size=80)
    treadle.fit(classifier(), points(), run_dir="small", steps=1, batch_size=80)
    assert [plan_of(name)["precision"] for name in ("without", "with", "small")] == ["fp32", "bf16", "fp32"]
    assert result.metrics["val/loss"] == pytest.approx(task(points().tensors)["loss"].item(), rel=1e-6)


class Throwing(treadle.Supervised):
    only_in_training = False

    def forward(self, batch):
        output = self.model(batch[0])
        if self.training or not self.only_in_training:
            output.detach().numpy()
        return self.loss_fn(output, batch[1])


class Amplifying(treadle.Supervised):
    def forward(self, batch):
        return (self.model(batch[0]).float() * 30_000).sin().mean()


@pytest.mark.parametrize("kind", [Amplifying, Throwing, type("Late", (Throwing,), {"only_in_training": True})])
def test_a_fast_path_that_disagrees_or_throws_is_dropped(kind, monkeypatch, capsys):
    pretend(monkeypatch, precisions=("fp32", "bf16"))
    treadle.fit(wide(kind), points(), run_dir="auto", steps=2, batch_size=80)
    assert len(capsys.readouterr().err.splitlines()) == 1
    treadle.fit(wide(kind), points(), run_dir="plain", steps=2, batch_size=80, precision="fp32")
    assert_same_run("auto", "plain")


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize(("flatten", "expected"), [(nn.Flatten, True), (Viewing, False)])
def test_channels_last_is_used_where_it_works_and_resumes_exactly(flatten, expected):
    def run(folder, steps):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(32, 3, 16, 16), torch.arange(32) % 2)
        task = treadle.Supervised(
            nn.Sequential(nn.Conv2d(3, 16, 3), flatten(), nn.Linear(3136, 2)), nn.CrossEntropyLoss()
        )
        treadle.fit(task, data, run_dir=folder, steps=steps)
        assert task.model[0].weight.is_contiguous()

    run("whole", 4), run("broken", 2), run("broken", 4)
    assert plan_of("whole")["channels_last"] is expected
    assert_same_run("whole", "broken")


def test_the_rehearsal_leaves_no_trace():
    class Counting(Recorder):
        def __init__(self):
            super().__init__()
            self.register_buffer("passes", torch.zeros(()))
            self.calls = []

        def forward(self, batch):
            self.passes += 1
            self.calls.append(len(batch))
            return super().forward(batch)

    before = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    treadle.fit(task := Counting(), range(20), batch_size=4, micro_batch=2, steps=3, save_every=1)
    assert (task.passes, task.calls) == (6, [2] * 6)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (np.random.get_state()[1].tolist(), random.getstate())


def test_memory_decides_the_micro_batch_and_other_hardware_plans_anew(monkeypatch, capsys):
    treadle.fit(exact_classifier(), points(dtype=torch.float64), run_dir="run", steps=1)
    assert plan_of("run")["micro_batch"] == 32
    pretend(monkeypatch, memory=12_000, name="small")
    treadle.fit(exact_classifier(), points(dtype=torch.float64), run_dir="run", steps=2)
    assert plan_of("run")["micro_batch"] < 16
    assert "hardware has changed" in capsys.readouterr().out


def test_lazy_layers_and_tasks_that_have_a_loss_only_in_training():
    class Detector(treadle.Supervised):
        def forward(self, batch):
            return super().forward(batch) if self.training else [self.model(batch[0])]

    for folder, steps in (("whole", 4), ("broken", 2), ("broken", 4)):
        treadle.fit(Detector(nn.LazyLinear(2), nn.CrossEntropyLoss()), points(), run_dir=folder, steps=steps)
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inplace", [False, True])
def test_quick_dropout_is_dropout(dtype, inplace):
    layer, x = nn.Dropout(0.2, inplace), torch.ones(1001, 203, dtype=dtype, requires_grad=True)
    with quick_dropout(layer):
        y = layer(x * 1)
        assert torch.equal(layer.eval()(x), x)
    y.sum().backward()
    assert (y == 0).float().mean().item() == pytest.approx(0.2, abs=0.004)
    assert y.float().mean().item() == pytest.approx(1, abs=0.005)
    assert_same(x.grad, y.detach())
    assert "forward" not in vars(layer)


def test_torchs_switches_hold_during_a_run_only():
    seen = []

    def switches():
        cudnn = torch.backends.cudnn
        return torch.get_float32_matmul_precision(), cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    before, settings = switches(), {"precision": "tf32", "cudnn": {"benchmark": True}, "deterministic": True}
    treadle.fit(classifier(), points(), observers=[lambda _: seen.append(switches())], **settings)
    assert (seen[0], switches()) == (("high", True, True), before)


def test_compiled_steps_do_not_recompile_and_keep_plain_names(monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(real, backend=backend))
    monkeypatch.setattr("treadle.engine.fastpaths.compiler_missing", lambda device: None)
    settings = {"steps": 30, "schedule": "cosine", "log_every": 1, "save_every": 7, "batch_size": 7}
    treadle.fit(classifier(), points(), points(9), run_dir="compiled", compile=True, **settings)
    assert len(graphs) == 1
    partly = classifier()
    partly.model = torch.compile(partly.model)
    treadle.fit(partly, points(), run_dir="eager", observers=pause_at(9), **settings)
    treadle.fit(classifier(), points(), run_dir="eager", **settings)
    assert_same_run("compiled", "eager")


@pytest.mark.parametrize("fault", ["missing", "broken"])
def test_the_lack_of_a_compiler_is_never_a_failure(fault, monkeypatch, capsys):
    if fault == "missing":
        monkeypatch.setenv("CXX", "no-such-compiler")
    else:
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda *_: 1 / 0))
    treadle.fit(classifier(), points(), run_dir="compiled", compile=True)
    treadle.fit(classifier(), points(), run_dir="eager")
    assert "Not compiling" in capsys.readouterr().err
    assert_same_run("compiled", "eager")


def test_only_torchs_own_layers_and_losses_count_as_static():
    assert classifier().static
    assert not treadle.Supervised(Viewing(), nn.MSELoss()).static
    assert not treadle.Supervised(nn.Linear(1, 1), lambda a, b: a).static
    assert not treadle.Supervised(nn.BatchNorm1d(1, momentum=None), nn.MSELoss()).static
    assert not wide(Throwing).static
