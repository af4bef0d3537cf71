import pytest
import torch
from torch import nn

import treadle
from treadle.optim.muon import orthogonalised
from treadle.optim.optimizer import Optimizer

from kit import assert_same_run, pause_at, points


@pytest.mark.parametrize("shape", [(24, 70), (70, 24), (32, 32)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_singular_vectors_stay_and_values_come_near_to_one(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    values = torch.logspace(0, -1.5, min(shape))
    found = left.mT @ orthogonalised(left * values * scale @ right, 4) @ right.mT
    diagonal = found.diagonal(0, 1, 2)
    torch.testing.assert_close(found, diagonal.diag_embed(), rtol=0, atol=1e-4)
    assert 0.65 < diagonal.min() < diagonal.max() < 1.25
    assert orthogonalised(torch.randn(1, *shape) * 1e-14, 4).abs().max() < 1e-3


def test_matrices_follow_torchs_muon_and_the_rest_its_adamw():
    ours, theirs = (torch.manual_seed(0) and nn.Linear(48, 20) for _ in range(2))
    start, optimizer = ours.weight.detach().clone(), Optimizer(ours, "muon", {"lr": 0.01, "weight_decay": 0.1})
    peers = [
        torch.optim.Muon([theirs.weight], 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.bias], 0.01, (0.9, 0.98), weight_decay=0),
    ]
    for _ in range(8):
        for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        with torch.no_grad():
            for each in (optimizer, *peers):
                each.step()
    torch.testing.assert_close(ours.bias, theirs.bias)
    assert (ours.weight - theirs.weight).norm() < 0.2 * (theirs.weight - start).norm()


def test_it_resumes_bit_for_bit():
    for folder, observers in (("whole", []), ("broken", pause_at(2)), ("broken", [])):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(6, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 2))
        optimizer = {"name": "muon", "groups": [{"match": "model.2", "orthogonal": False}]}
        settings = {"optimizer": optimizer, "schedule": "cosine", "steps": 5, "log_every": 1, "observers": observers}
        treadle.fit(treadle.Supervised(layers, nn.CrossEntropyLoss()), points(), run_dir=folder, **settings)
    assert_same_run("whole", "broken")
