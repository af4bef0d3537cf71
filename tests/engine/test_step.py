import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import treadle
from treadle.engine.step import Stepper

from kit import (
    SGD,
    Recorder,
    Tagger,
    Uncounted,
    assert_close,
    assert_same,
    assert_same_run,
    checkpoint,
    classifier,
    exact_classifier,
    pad,
    pause_at,
    points,
    rows,
    sentences,
    state_of,
    whole_batch_sgd,
)


@pytest.mark.parametrize("micro_batch", [1, 2, 3, 4])
@pytest.mark.parametrize("unlabelled", [(), (2,)])
def test_any_cut_gives_the_whole_batchs_gradient(micro_batch, unlabelled):
    data, task = sentences(unlabelled=unlabelled), Tagger()
    result = treadle.fit(task, data, data, collate=pad, batch_size=4, micro_batch=micro_batch, steps=2, optimizer=SGD)
    assert_close(task.state_dict(), whole_batch_sgd(Tagger(), pad(data), steps=2))
    expected = {f"val/{name}": value.item() for name, value in task(pad(data)).items()}
    expected["val/loss"] = sum(expected.values())
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-12)


WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(ignore_index=1),
        nn.CrossEntropyLoss(WEIGHTS, ignore_index=1),
        nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.NLLLoss(WEIGHTS),
        functools.partial(F.cross_entropy, weight=WEIGHTS, ignore_index=2),
        lambda output, target: (output[:, 0] - target).square().mean(),
    ],
)
def test_supervised_counts_torchs_losses(loss_fn):
    def task():
        torch.manual_seed(0)
        return treadle.Supervised(nn.Linear(6, 3).double(), loss_fn)

    data = TensorDataset(points(10, torch.float64).tensors[0], torch.tensor([1, 1, 1, 1, 1, 1, 1, 0, 2, 0]))
    treadle.fit(cut := task(), data, batch_size=10, micro_batch=4, steps=2, optimizer=SGD)
    assert_close(cut.state_dict(), whole_batch_sgd(task(), data.tensors, steps=2))


def test_a_cut_with_wrong_counts_is_refused_but_a_whole_step_runs():
    with pytest.raises(treadle.InputError, match=r"counts\(batch\).*couples_examples"):
        treadle.fit(Uncounted(), sentences(), collate=pad, batch_size=4, micro_batch=2)
    assert treadle.fit(Uncounted(), sentences(), collate=pad, batch_size=4).finished


def test_coupled_and_noisy_tasks_may_be_cut(capsys):
    class Drawing(Uncounted):
        def forward(self, batch):
            return super().forward(batch)["loss/tokens"] * torch.rand(())

    assert treadle.fit(Drawing(), sentences(), collate=pad, batch_size=4, micro_batch=2).finished
    assert treadle.fit(classifier(), points(), batch_size=8, micro_batch=4).finished
    assert "examples interact" in capsys.readouterr().err


def test_noise_in_collation_or_from_a_private_generator_is_not_taken_for_a_fault():
    def masking(examples):
        x, y = default_collate(examples)
        return x * torch.rand_like(x), y

    def private(examples, generator=np.random.default_rng()):  # noqa: B008
        x, y = default_collate(examples)
        return x * generator.random(), y

    for collate in (masking, private):
        for steps in (2, 4):
            settings = {"run_dir": collate.__name__, "micro_batch": 4, "steps": steps}
            assert treadle.fit(classifier(norm=False), points(), collate=collate, **settings).step == steps


def test_a_step_without_any_label_changes_nothing_and_is_no_fault():
    task, before = classifier(norm=False), classifier(norm=False).state_dict()
    treadle.fit(task, TensorDataset(points().tensors[0], torch.full((40,), -100)), run_dir="run", steps=12)
    assert_same(task.state_dict(), before)
    assert not rows("run", "event")


class Poisoned(treadle.Supervised):
    """Step 3 is not finite."""

    kind = "loss"

    def forward(self, batch):
        values = super().forward(batch)
        if self.training and self.current_step == 2:
            root = (self.model[0].weight * 0).sum().sqrt()
            values["loss"] = values["loss"] + {"loss": torch.nan, "gradient": root}[self.kind]
        return values

    def after_step(self, step):
        self.applied = [*getattr(self, "applied", []), step]


@pytest.fixture(params=["host", "device"])
def decided_on(request, monkeypatch):
    """Also takes the path of accelerators, which never reads the verdict back."""
    prepare = Stepper.__post_init__

    def on_device(self):
        prepare(self)
        self.on_device = self.optimizer.fused

    if request.param == "device":
        monkeypatch.setattr(Stepper, "__post_init__", on_device)


@pytest.mark.parametrize("kind", ["loss", "gradient"])
@pytest.mark.parametrize("optimizer", ["adamw", {"name": "sgd", "momentum": 0.9}, "torch.optim.RMSprop"])
def test_a_non_finite_step_changes_nothing(decided_on, kind, optimizer):
    task = Poisoned(classifier().model, nn.CrossEntropyLoss())
    task.kind = kind
    result = treadle.fit(
        task, points(), run_dir="run", steps=4, batch_size=8, save_every=1, ema=0.9, optimizer=optimizer
    )
    assert_same_run(checkpoint("run", 2), checkpoint("run", 3))
    (event,) = rows("run", "event")
    assert (event["step"], event["event"], event["cause"], len(event["examples"])) == (3, "non-finite", kind, 8)
    assert task.applied == [1, 2, 4]
    assert result.metrics["train/loss"] < 2


def test_no_value_is_read_back_inside_a_step_on_an_accelerators_path(monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "_local_scalar_dense" not in str(function)
            return function(*args, **(kwargs or {}))

    call, steps = Stepper.__call__, []

    def watched(self, *arguments):
        self.on_device = True
        with Watch(), monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", None)
            steps.append(call(self, *arguments))
        return steps[-1]

    settings = {"steps": 3, "clip_norm": 1, "ema": 0.9, "precision": "fp16"}
    treadle.fit(classifier(), points(), run_dir="host", **settings)
    monkeypatch.setattr(Stepper, "__call__", watched)
    treadle.fit(classifier(), points(), run_dir="device", **settings)
    assert len(steps) == 3
    torch.testing.assert_close(state_of("host"), state_of("device"))


def test_a_streak_of_non_finite_steps_stops_the_run():
    x, y = points().tensors
    with pytest.raises(treadle.DivergedError, match=r"10 steps in a row.*non-finite loss"):
        treadle.fit(classifier(), TensorDataset(x * torch.nan, y), run_dir="run", steps=100)
    assert not Path("run/model.safetensors").exists()


def test_an_fp16_overflow_lowers_the_scale_and_clipping_sees_unscaled_gradients(decided_on):
    class Overflowing(treadle.Supervised):
        def forward(self, batch):
            return super().forward(batch)["loss"] * (1e6 if self.current_step == 2 else 0.1)

    for name, precision in {"half": "fp16", "full": "fp32"}.items():
        task = Overflowing(classifier(dropout=0).model, nn.CrossEntropyLoss())
        settings = {"optimizer": SGD, "clip_norm": 0.05, "ema": 0.9, "save_every": 1, "log_every": 1}
        treadle.fit(task, points(), run_dir=name, steps=4, precision=precision, **settings)
    before, after = state_of(checkpoint("half", 2)), state_of(checkpoint("half", 3))
    assert after.pop("scaler")["scale"] == before.pop("scaler")["scale"] / 2
    assert_same(before, after)
    assert rows("half")[-1]["skipped"] == 1
    assert rows("half")[0]["grad_norm"] == pytest.approx(rows("full")[0]["grad_norm"], rel=0.05)
    torch.testing.assert_close(before["model"], state_of(checkpoint("full", 2))["model"], atol=1e-3, rtol=0)


class Hungry(treadle.Supervised):
    """Runs out of memory above 4 examples, in the second pass of step 5 and from then on."""

    passes = 0

    def forward(self, batch):
        values = super().forward(batch)
        self.passes += self.training
        if self.passes >= 10 and len(batch[0]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return values


def test_out_of_memory_cuts_finer_and_redoes_the_step(capsys):
    data, settings = points(dtype=torch.float64), {"batch_size": 16, "micro_batch": 8, "schedule": "cosine", "steps": 8}
    treadle.fit(plain := exact_classifier(), data, **settings)
    for observers in (pause_at(6), []):
        task = Hungry(exact_classifier().model, nn.CrossEntropyLoss())
        task.passes = 0 if observers else 10
        treadle.fit(task, data, data, run_dir="run", log_every=1, observers=observers, **settings)
    assert_close(task.state_dict(), plain.state_dict())
    assert capsys.readouterr().err.count("Lowering micro_batch to 4") == 1


def test_evaluation_counts_each_example_once_and_gathers_in_order():
    class Whole(Recorder):
        def evaluate(self, batch):
            return {"accuracy": (batch > 0).double().mean(), "ids": batch, "words": [str(int(i)) for i in batch]}

        def summarize(self, results):
            assert results["ids"].tolist() == list(range(len(results["ids"])))
            return {"number": int("".join(results["words"]))}

    metrics = treadle.fit(Whole(), range(9), {"seven": range(7), "one": range(1)}, batch_size=3).metrics
    assert (metrics["val/seven/accuracy"], metrics["val/seven/number"]) == (pytest.approx(6 / 7, rel=1e-15), 123456)
    assert metrics["val/one/accuracy"] == 0


def test_the_limit_on_validation_batches_takes_the_same_sample_each_time():
    class Mean(Recorder):
        def evaluate(self, batch):
            return {"ids": batch}

        def summarize(self, results):
            return {"size": len(results["ids"]), "sum": results["ids"].sum()}

    treadle.fit(Mean(), range(8), range(1000), run_dir="run", batch_size=4, epochs=2, eval_batches=3)
    first, second = ((row["val/size"], row["val/sum"]) for row in rows("run", "val/size"))
    assert first == second
    assert first[0] == 12 and first[1] > sum(range(12))
