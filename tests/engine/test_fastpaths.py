import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.engine import dropout

from kit import assert_same_run, pause_at, rows

TORCHS = F.scaled_dot_product_attention


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "float"])
def test_attention_with_quick_dropout_is_torchs_but_for_the_mask(kind, monkeypatch):
    torch.manual_seed(0)
    inputs = [torch.randn(4, 2, length, 32, dtype=torch.float64, requires_grad=True) for length in (20, 24, 24)]
    allowed = (torch.rand(4, 1, 20, 24) < 0.5) & (torch.arange(20) != 3)[:, None]
    masks = {"bool": allowed, "float": torch.randn(4, 2, 20, 24).double().masked_fill(~allowed, -torch.inf)}
    options = {"attn_mask": masks.get(kind), "is_causal": kind == "causal", "scale": 0.3 if kind == "bool" else None}
    expected = TORCHS(*inputs, **options)
    with dropout.quick_dropout(nn.Identity()):
        drawn = torch.stack([F.scaled_dot_product_attention(*inputs, dropout_p=0.25, **options) for _ in range(200)])
        assert (drawn.mean(0) - expected).norm() < 0.1 * expected.norm() < (drawn[0] - expected).norm()
        monkeypatch.setattr(dropout, "_dropped", lambda weights, _: weights)
        found = F.scaled_dot_product_attention(*inputs, dropout_p=0.25, **options)
    assert F.scaled_dot_product_attention is TORCHS
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))


class Lookup(treadle.Task):
    def __init__(self, tied=False, hooked=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.tied = nn.Embedding(1 << 16, 8, padding_idx=0), nn.Linear(8, 1), tied
        if hooked:
            self.table.weight.register_hook(lambda gradient: gradient.view(-1).view_as(gradient))

    def forward(self, batch):
        loss = self.head(self.table(batch[0]) + self.table(batch[0].flip(1))).square().mean()
        loss = loss + self.table.weight[::7].square().mean() if self.tied else loss
        return loss * torch.nan if self.training and self.current_step == 2 else loss


IDS = TensorDataset(torch.randint(300, (40, 6), generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    ("tied", "more"), list(itertools.product([False, True], [{}, {"clip_norm": 0.1, "micro_batch": 3}]))
)
def test_a_table_with_gradients_by_rows_trains_as_a_dense_one(tied, more):
    settings = {"batch_size": 8, "steps": 6, "log_every": 1, "optimizer": {"lr": 0.01, "eps": 1e-3}, **more}
    treadle.fit(dense := Lookup(tied, hooked=True), IDS, run_dir="dense", **settings)
    treadle.fit(quick := Lookup(tied), IDS, run_dir="whole", **settings)
    torch.testing.assert_close(quick.state_dict(), dense.state_dict())
    norms = [[row["grad_norm"] for row in rows(name, "train/loss")] for name in ("dense", "whole")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    for observers in (pause_at(4), []):
        treadle.fit(Lookup(tied), IDS, run_dir="broken", observers=observers, **settings)
    assert_same_run("whole", "broken")
    assert "forward" not in vars(quick.table)


def test_a_task_that_needs_a_dense_gradient_gets_one():
    class Adversarial(Lookup):
        def forward(self, batch):
            (gradient,) = torch.autograd.grad(super().forward(batch), self.table.weight)
            return super().forward(batch) + (F.normalize(gradient, dim=1) * self.table.weight).sum()

    for task in (tasks := [Adversarial(), Adversarial(hooked=True)]):
        treadle.fit(task, IDS, steps=2)
    torch.testing.assert_close(*(task.state_dict() for task in tasks))
