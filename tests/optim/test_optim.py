import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.optim.ema import MovingAverage
from treadle.optim.schedules import schedule

from kit import (
    SGD,
    assert_close,
    assert_same,
    assert_same_run,
    checkpoint,
    classifier,
    exact_classifier,
    pause_at,
    points,
    state_of,
    whole_batch_sgd,
)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("adamw", torch.optim.AdamW, {}),
        ("adamw", torch.optim.AdamW, {"amsgrad": True, "betas": (0.8, 0.9), "weight_decay": 0.3}),
        ("adam", torch.optim.Adam, {"weight_decay": 0.1, "eps": 1e-3}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        ("torch.optim.NAdam", torch.optim.NAdam, {}),
        (torch.optim.Adagrad, torch.optim.Adagrad, {}),
    ],
)
def test_a_resumed_fit_equals_a_plain_loop(name, kind, options):
    data, plain = points(12, torch.float64), exact_classifier()
    weights, biases = ([p for n, p in plain.named_parameters() if n.endswith(end)] for end in ("weight", "bias"))
    optimizer = kind([{"params": weights}, {"params": biases, "lr": 0.3}], lr=0.05, **options)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for _ in range(6):
        optimizer.zero_grad()
        plain(data.tensors)["loss"].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        optimizer.step()
        rates.step()
    chosen = {"name": name, "lr": 0.05, "groups": [{"match": "*.bias", "lr": 0.3}], **options}
    settings = {"steps": 6, "batch_size": 12, "schedule": "cosine", "clip_norm": 0.2, "log_every": 1}
    for observers in (pause_at(3), []):
        treadle.fit(task := exact_classifier(), data, run_dir="run", optimizer=chosen, observers=observers, **settings)
    assert_close(task.state_dict(), plain.state_dict())


def test_sparse_gradients_train():
    def task():
        torch.manual_seed(0)
        return treadle.Supervised(nn.Embedding(5, 3, sparse=True).double(), nn.CrossEntropyLoss())

    data = TensorDataset(torch.arange(5), torch.arange(5) % 3)
    treadle.fit(trained := task(), data, batch_size=5, steps=2, optimizer=SGD, clip_norm=100)
    assert_close(trained.state_dict(), whole_batch_sgd(task(), data.tensors, steps=2))


def test_schedules():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    peer = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=37, cycle_momentum=False)
    for step in range(37):
        assert schedule("one_cycle", 37)(step) == pytest.approx(peer.get_last_lr()[0])
        optimizer.step()
        peer.step()
    assert list(map(schedule("linear", 6, warmup=2, final=0.2), range(6))) == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    assert list(map(schedule("inverse_sqrt", 0, warmup=4), (0, 3, 15))) == [0.25, 1, 0.5]
    assert list(map(schedule("constant", 10, warmup=0.2), range(3))) == [0.5, 1, 1]


def test_an_average_equals_torchs_and_resumes_while_it_validates():
    settings = {"steps": 6, "eval_every": 1, "save_every": 1, "log_every": 1, "keep": 9}
    ema = {"slow": {"decay": 0.9, "warmup": False, "evaluate": True}, "head": {"decay": 0.5, "modules": "model.4"}}
    result = treadle.fit(task := classifier(), points(), points(), run_dir="whole", ema=ema, **settings)
    for observers in (pause_at(3), []):
        treadle.fit(classifier(), points(), points(), run_dir="broken", ema=ema, observers=observers, **settings)
    assert_same_run("whole", "broken")
    treadle.fit(classifier(), points(), run_dir="without", **settings)
    assert_same(treadle.load_weights("whole"), treadle.load_weights("without"))

    live = classifier()
    peer = torch.optim.swa_utils.AveragedModel(live, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9), use_buffers=True)
    peer.update_parameters(live)
    for step in range(1, 7):
        live.load_state_dict(treadle.load_weights(checkpoint("whole", step)))
        peer.update_parameters(live)
    peer.module.model[1].num_batches_tracked.fill_(6)
    torch.testing.assert_close(task.state_dict(), peer.module.state_dict())
    assert result.metrics["val/loss"] == pytest.approx(peer.module.eval()(points().tensors)["loss"].item())
    head = treadle.Run("whole").weights("head")
    assert [name for name, w in live.state_dict().items() if not torch.equal(w, head[name])] == [
        "model.4.weight",
        "model.4.bias",
    ]


def test_an_average_follows_batchnorms_statistics():
    task = treadle.Supervised(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)), nn.CrossEntropyLoss())
    x, y = points().tensors
    treadle.fit(task, TensorDataset(x + 5, y), run_dir="run", steps=50, ema=0.999)
    assert treadle.Run("run").weights("ema")["model.0.running_mean"].min() > 4


def test_an_average_of_half_precision_weights_keeps_small_moves():
    layer = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(layer.weight)
    average = MovingAverage(layer, 0.999, warmup=False)
    nn.init.constant_(layer.weight, 2)
    with torch.no_grad():
        for step in range(100):
            average.update(average.weight(step))
    assert average.tensors["weight"].item() == pytest.approx(2 - 0.999**100, rel=1e-5)


def test_a_teacher_moves_after_each_step_and_resumes():
    class Distilled(treadle.Supervised):
        def __init__(self):
            super().__init__(classifier().model, nn.CrossEntropyLoss())
            self.teacher = copy.deepcopy(self.model).requires_grad_(False)

        def after_step(self, step):
            treadle.ema_update(self.teacher, self.model, 0.75)

    start = Distilled().model[0].weight
    treadle.fit(task := Distilled(), points(), run_dir="broken", steps=1)
    torch.testing.assert_close(task.teacher[0].weight, 0.75 * start + 0.25 * task.model[0].weight)
    for folder in ("broken", "whole"):
        treadle.fit(Distilled(), points(), run_dir=folder, steps=3)
    assert_same_run("whole", "broken")


def test_frozen_parts_do_not_change_and_hold_no_state():
    treadle.fit(task := classifier(), points(), points(), run_dir="run", epochs=3, freeze="model.0, *.1")
    changed = {
        name for name, value in classifier().state_dict().items() if not torch.equal(value, task.state_dict()[name])
    }
    assert changed == set(state_of("run")["optimizer"]) - {"/groups"} == {"model.4.weight", "model.4.bias"}
    assert all(parameter.requires_grad for parameter in task.parameters())
    with pytest.raises(treadle.InputError, match=r"'modle.0' matches nothing. The nearest names: model.0"):
        treadle.fit(classifier(), points(), freeze=["modle.0"])


@pytest.mark.parametrize("when", [{"every": "2 epochs"}, {"at": ["1 epoch", 12]}])
def test_the_step_schedule_and_groups_of_vectors_equal_a_plain_loop(when):
    data, plain = points(8, torch.float64), exact_classifier()
    groups = [
        {"params": [p for p in plain.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, kinds = torch.optim.Adadelta(groups, lr=0.5), torch.optim.lr_scheduler
    scheduler = kinds.StepLR(optimizer, 2, 0.7) if "every" in when else kinds.MultiStepLR(optimizer, [1, 12], 0.7)
    for _ in range(14):
        optimizer.zero_grad()
        plain(data.tensors)["loss"].backward()
        optimizer.step()
        scheduler.step()
    chosen = {"name": "adadelta", "lr": 0.5, "weight_decay": 0.1, "groups": [{"match": "vectors", "weight_decay": 0}]}
    settings = {"optimizer": chosen, "schedule": {"name": "step", "gamma": 0.7, **when}}
    treadle.fit(task := exact_classifier(), data, batch_size=8, epochs=14, **settings)
    torch.testing.assert_close(task.state_dict(), plain.state_dict())
