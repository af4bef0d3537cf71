import pytest
import torch

import treadle
from treadle.engine.graph import GraphStepper

from kit import (
    SGD,
    Noisy,
    WideTagger,
    assert_same_run,
    classifier,
    exact_classifier,
    pad,
    pause_at,
    points,
    rows,
    sentences,
)

pytestmark = pytest.mark.gpu
SETTINGS = {"steps": 20, "schedule": "cosine", "log_every": 1, "clip_norm": 1, "ema": 0.9, "deterministic": True}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_graph_equals_eager_and_resumes_exactly(precision, monkeypatch, capsys):
    captures, capture = [], GraphStepper._capture
    monkeypatch.setattr(GraphStepper, "_capture", lambda *arguments: captures.append(capture(*arguments)))
    settings = SETTINGS | {"precision": precision}
    treadle.fit(classifier(), points(), points(), run_dir="graph", **settings)
    treadle.fit(classifier(), points(), points(), run_dir="eager", cuda_graph=False, **settings)
    for observers in (pause_at(9), []):
        treadle.fit(classifier(), points(), points(), run_dir="resumed", observers=observers, **settings)
    assert len(captures) == 3 and "Not using" not in capsys.readouterr().err
    losses = [[row["train/loss"] for row in rows(name, "train/loss")] for name in ("graph", "eager")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert_same_run("graph", "resumed")


def test_pinned_loading_from_workers_equals_inline_loading():
    for workers in (0, 2):
        treadle.fit(classifier(), Noisy(), Noisy(), run_dir=f"run{workers}", workers=workers, **SETTINGS)
    assert_same_run("run0", "run2")


def test_a_run_moves_between_the_cpu_and_a_gpu():
    data = points(dtype=torch.float64)
    treadle.fit(whole := exact_classifier(), data, steps=6, device="cpu")
    for steps, device in ((2, "cpu"), (4, "cuda"), (6, "cpu")):
        treadle.fit(moved := exact_classifier(), data, run_dir="run", steps=steps, device=device)
    torch.testing.assert_close(moved.state_dict(), whole.state_dict())


def test_a_recut_step_is_the_padded_whole_ones():
    data = sentences([2000, *range(1, 501)])  # A GPU takes much padding before a pass of its own pays.
    lengths = [len(tokens) for tokens, _ in data]
    settings = {"collate": pad, "batch_size": len(data), "steps": 1, "optimizer": SGD}
    treadle.fit(recut := WideTagger(), data, data, lengths=lengths, **settings)
    treadle.fit(even := WideTagger(), data, micro_batch=16, **settings)
    assert len(recut.shapes) > 1
    torch.testing.assert_close(recut.state_dict(), even.state_dict())
